"""The probes that a model needs, each under the name that an error gives it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from rollout_engine.config import EngineConfig
from rollout_engine.kernels.cuda.fp8 import quantise
from rollout_engine.kernels.cuda.target import Target
from rollout_engine.kernels.fp8 import FP8, unquantised_dtype
from rollout_engine.models.spec import ModelSpec
from rollout_engine.runner.cuda_backend import cuda_kernels
from rollout_engine.runner.tuning.attention_probe import AttentionProbe
from rollout_engine.runner.tuning.probe import Probe, Sizes
from rollout_engine.runner.tuning.product_probes import (
    EmbeddingProbe,
    ExpertsProbe,
    MatrixShape,
    ProductProbe,
)
from rollout_engine.runner.tuning.row_probes import NormProbe, QuantiserProbe, RouterProbe
from rollout_engine.runner.tuning.sampler_probe import SamplerProbe


def probes_for(
    target: Target, config: EngineConfig, spec: ModelSpec, dtype: torch.dtype, sizes: Sizes
) -> dict[str, Callable[[], Probe]]:
    """Simple kernels come before those that use them, so that a fault is laid on the right one."""
    kernels = cuda_kernels(target, config, dtype, sizes.context)
    hidden, on = spec.hidden_size, (kernels, sizes)
    probes: dict[str, Callable[[], Probe]] = {}
    if dtype == FP8:
        probes["the FP8 quantiser"] = partial(
            QuantiserProbe, *on, partial(quantise, target), hidden
        )
    probes["the embedding"] = partial(EmbeddingProbe, *on, spec.vocab_size, hidden)
    norm = partial(NormProbe, *on, hidden, spec.norm_eps)
    probes["the first norm"] = partial(norm, adds=False, operand=True)
    probes["the norm"] = partial(norm, adds=True, operand=False)
    if dtype == FP8:
        probes["the quantising norm"] = partial(norm, adds=True, operand=True)
    for name, shape in _matrices(spec, dtype).items():
        probes[f"the {name} product"] = partial(ProductProbe, *on, shape, config.batch_invariant)
    if experts := spec.experts:
        probes["the router"] = partial(RouterProbe, *on, experts)
        probes["the mixture of experts"] = partial(ExpertsProbe, *on, experts, hidden, dtype)
    # Without the one rule, a cache would give every batch to FlashInfer. Small steps use ours.
    ours = cuda_kernels(target, replace(config, batch_invariant=True), dtype, sizes.context)
    for window in dict.fromkeys(spec.windows):
        name = "attention in a window" if window else "attention"
        probes[name] = partial(AttentionProbe, ours, sizes, spec, window)
    probes["the sampler"] = partial(SamplerProbe, *on, spec.vocab_size)
    return probes


def _matrices(spec: ModelSpec, dtype: torch.dtype) -> dict[str, MatrixShape]:
    shape, hidden, inner = spec.cache_shape, spec.hidden_size, spec.intermediate_size
    q, kv = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    matrices = {
        "QKV": MatrixShape((q, kv, kv), hidden, dtype, bias=spec.qkv_bias),
        "output": MatrixShape((hidden,), q, dtype, bias=spec.output_bias),
        "head's": MatrixShape((spec.vocab_size,), hidden, unquantised_dtype(dtype)),
    }
    if spec.route_shape[0] < shape.layers:
        matrices["gate and up"] = MatrixShape((inner, inner), hidden, dtype, True, spec.mlp_bias)
        matrices["down"] = MatrixShape((hidden,), inner, dtype, bias=spec.mlp_bias)
    if experts := spec.experts:
        matrices["router's"] = MatrixShape((experts.count,), hidden, unquantised_dtype(dtype))
    return matrices
