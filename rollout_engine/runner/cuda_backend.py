"""Sets the CUDA back end up for a model: its target, its types, and the memory left for pages."""

import math
from dataclasses import replace

import torch

from rollout_engine.config import EngineConfig
from rollout_engine.errors import ArgumentError, CheckpointError
from rollout_engine.kernels.cuda.cache import CacheOptions, check_shape, page_shape
from rollout_engine.kernels.cuda.kernels import CudaKernels
from rollout_engine.kernels.cuda.language import INTERPRETED
from rollout_engine.kernels.cuda.sampler import SCRATCH_BYTES_PER_LOGIT
from rollout_engine.kernels.cuda.target import Interpreter, Target
from rollout_engine.kernels.cuda.truncation import MAX_VOCABULARY
from rollout_engine.kernels.fp8 import FP8, unquantised_dtype
from rollout_engine.kernels.layout import MAX_SHIFTED_READS, PAGE_SIZE, Ints
from rollout_engine.models.blueprint import Blueprint
from rollout_engine.models.decoder import Decoder
from rollout_engine.models.spec import ModelSpec
from rollout_engine.runner.graph_runner import GRAPH_ROWS, LOGIT_ROWS, GraphRunner
from rollout_engine.runner.sizing import Room, cache_dtype
from rollout_engine.scheduling.limits import Limits

_SPARE_PARTIALS = MAX_SHIFTED_READS  # also enough to spread 256 rows of 16,384 keys
_SLACK_BYTES = 1 << 30  # graphs, compiled kernels, cuBLAS, and the allocators' rounding


def open_target(device: torch.device, for_trainer: bool = False) -> Target:
    if device.type == "cpu":
        if not INTERPRETED:
            raise ArgumentError(
                "backend='cuda' without a GPU runs in Triton's interpreter: set "
                "TRITON_INTERPRET=1 before Triton is imported, or use backend='cpu'"
            )
        return Interpreter()
    if INTERPRETED:
        raise ArgumentError(f"device is '{device}', but TRITON_INTERPRET is set; unset it")
    from rollout_engine.kernels.cuda import gpu  # needs cuda-bindings, as the above does not

    return (gpu.TrainersGpu if for_trainer else gpu.Gpu)(device)


def cuda_kernels(
    target: Target, config: EngineConfig, dtype: torch.dtype, rows: int
) -> CudaKernels:
    """For weights of `dtype`, and steps of up to `rows`."""
    kv_dtype = _kv_dtype(config, dtype)
    for option, chosen in (("dtype", dtype), ("kv_dtype", kv_dtype)):
        if chosen == FP8 and not target.has_fp8:
            raise ArgumentError(
                f"{option} is 'fp8', but {target.device} has no FP8 arithmetic, which needs "
                f"compute capability 8.9 (Ada, Hopper or later); pass {option}='bfloat16'"
            )
    options = CacheOptions(kv_dtype, rows + _SPARE_PARTIALS, config.batch_invariant)
    return CudaKernels(target, dtype, options)


class CudaBackend:
    name = "cuda"

    def __init__(self, device: torch.device, config: EngineConfig, blueprint: Blueprint) -> None:
        spec = blueprint.spec
        check_shape(spec.cache_shape)
        if spec.vocab_size > MAX_VOCABULARY:
            raise CheckpointError(
                f"the CUDA back end takes up to {MAX_VOCABULARY} tokens; "
                f"the model has {spec.vocab_size}"
            )
        target = self._target = open_target(device)
        self._config = config
        kv_dtype = _kv_dtype(config, blueprint.dtype)

        free, total = target.free_and_total_bytes()
        shape = spec.cache_shape
        token_bytes = (
            shape.layers * math.prod(page_shape(shape, kv_dtype)) * kv_dtype.itemsize // PAGE_SIZE
        )
        room = (Room.of_gpu if device.type == "cuda" else Room.of_host)(total, token_bytes)
        step_tokens = room.step_tokens_for(config)
        self.kernels = cuda_kernels(target, config, blueprint.dtype, step_tokens)
        working = self.kernels.cache_options.workspace_bytes(shape) + _step_bytes(spec, step_tokens)
        self.room = replace(room, free_bytes=free - blueprint.nbytes - working)
        if self.room.free_bytes < token_bytes * PAGE_SIZE:
            raise ArgumentError(
                f"device {device} has {free / 2**30:.1f} GiB free, but the weights take "
                f"{blueprint.nbytes / 2**30:.1f} GiB, and steps of max_step_tokens={step_tokens} "
                f"{working / 2**30:.1f} GiB"
            )

    def new_runner(self, model: Decoder, limits: Limits, context: int, banned: Ints) -> GraphRunner:
        rotary = model.spec.rope.table(min(context, limits.pool_tokens))
        cache = self.kernels.new_cache(model.spec.cache_shape, limits.pages, rotary)
        runner = GraphRunner(model, self._target, cache, banned, self._config, limits)
        if not INTERPRETED:  # where it would take minutes
            runner.capture_all(limits.max_step_tokens)
        return runner


def _kv_dtype(config: EngineConfig, weights: torch.dtype) -> torch.dtype:
    return cache_dtype(config, unquantised_dtype(weights))


def _step_bytes(spec: ModelSpec, tokens: int) -> int:
    """A bound on what steps allocate: each kind of activation at once, in fp32, in graphs too."""
    shape = spec.cache_shape
    attention = (3 * shape.heads + 2 * shape.kv_heads) * shape.head_dim
    hidden = (3 + spec.route_shape[1]) * spec.hidden_size
    activations = (tokens + GRAPH_ROWS) * (hidden + 2 * spec.active_features + attention)
    logits = LOGIT_ROWS * spec.vocab_size
    return 4 * activations + (4 + SCRATCH_BYTES_PER_LOGIT) * logits + _SLACK_BYTES
