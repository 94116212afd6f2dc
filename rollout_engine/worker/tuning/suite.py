"""The probes that a model needs, each under the name that an error gives it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from rollout_engine.config import EngineConfig
from rollout_engine.kernels.cuda.flashinfer_attention import FlashInferAttention
from rollout_engine.kernels.cuda.target import Target
from rollout_engine.kernels.cuda.training import CudaTrainingKernels
from rollout_engine.kernels.quantised import FP8, QUANTISED, unquantised_dtype
from rollout_engine.kernels.sum_tree import SumTree
from rollout_engine.kernels.training import LOGITS_AT_ONCE
from rollout_engine.layers.parameters import head_dtype
from rollout_engine.models.spec import ModelSpec
from rollout_engine.models.sum_trees import SumTrees
from rollout_engine.worker.cuda_backend import cuda_kernels
from rollout_engine.worker.cuda_sampling import LOGIT_ROWS
from rollout_engine.worker.tuning.attention_probe import AttentionProbe
from rollout_engine.worker.tuning.gradient_probes import (
    AttentionBackwardProbe,
    NormBackwardProbe,
    SwigluBackwardProbe,
)
from rollout_engine.worker.tuning.probe import Probe, Sizes
from rollout_engine.worker.tuning.product_probes import (
    EmbeddingProbe,
    ExactProductProbe,
    ExpertsProbe,
    MatrixShape,
    ProductProbe,
)
from rollout_engine.worker.tuning.row_probes import (
    NormProbe,
    PartialSumsProbe,
    QuantiserProbe,
    RouterProbe,
)
from rollout_engine.worker.tuning.sampler_probe import SamplerProbe
from rollout_engine.worker.tuning.sums import SumsShape

Probes = dict[str, Callable[[], Probe]]

_RESIDUAL_CHANGES = ("output", "down", "experts'")


def probes_for(
    target: Target, config: EngineConfig, spec: ModelSpec, dtype: torch.dtype, exact_mode: bool
) -> Probes:
    """Simple kernels come before those that use them, so that a fault is laid on the right one."""
    sizes, trees = Sizes.for_device(target.device), SumTrees.of(spec, dtype)
    kernels = cuda_kernels(target, config, dtype, sizes.context)
    on, hidden, invariant = (kernels, sizes), spec.hidden_size, config.batch_invariant
    matrices = _matrices(spec, dtype, trees)
    if exact_mode:
        return _added_by_exact_mode(CudaTrainingKernels(kernels), sizes, spec, dtype, matrices)
    sums = {name: matrix.sums(invariant) for name, matrix in matrices.items()}
    if spec.experts:
        sums["experts'"] = SumsShape(hidden, trees.experts.fanouts, torch.float32)

    probes: Probes = {}
    if dtype in QUANTISED:
        probes["the quantiser"] = partial(QuantiserProbe, *on, hidden, dtype)
    probes["the embedding"] = partial(EmbeddingProbe, *on, spec.vocab_size, hidden)
    for name, shape in _distinct(sums).items():
        if shape.fanouts:
            probes[f"the addition of the {name} sums"] = partial(PartialSumsProbe, *on, shape)
    norm = partial(NormProbe, *on, hidden, spec.norm_eps)
    probes["the first norm"] = partial(norm, None, operand=True)
    changes = {name: shape for name, shape in sums.items() if name in _RESIDUAL_CHANGES}
    for name, shape in _distinct(changes).items():
        probes[f"the norm of the {name} sums"] = partial(norm, shape, operand=False)
        if dtype == FP8:
            probes[f"the quantising norm of the {name} sums"] = partial(norm, shape, operand=True)
    for name, matrix in matrices.items():
        probes[f"the {name} product"] = partial(ProductProbe, *on, matrix, invariant)
    if experts := spec.experts:
        probes["the router"] = partial(RouterProbe, *on, experts, sums["router's"])
        mixture = partial(ExpertsProbe, kernels, sizes, experts, trees.experts, hidden, dtype)
        probes["the mixture of experts"] = mixture

    # Without the one rule, `plan` prefers FlashInfer. An engine's small steps still use our kernel.
    ours = cuda_kernels(target, replace(config, batch_invariant=True), dtype, sizes.context)
    attentions = {"attention": ours}
    if not invariant and FlashInferAttention.can_serve(spec.cache_shape, kernels.kv_dtype):
        attentions["FlashInfer's attention"] = kernels
    for name, its_kernels in attentions.items():
        for window in dict.fromkeys(spec.windows):
            probe = partial(AttentionProbe, its_kernels, sizes, spec, sums["QKV"], window)
            probes[f"{name} in a window" if window else name] = probe
    probes["the sampler"] = partial(SamplerProbe, *on, spec.vocab_size)
    return probes


def _added_by_exact_mode(
    kernels: CudaTrainingKernels,
    sizes: Sizes,
    spec: ModelSpec,
    dtype: torch.dtype,
    engines_matrices: dict[str, MatrixShape],
) -> Probes:
    """A matrix of one module takes an engine's launches, but the head takes more rows at once."""
    matrices = {name: shape for name, shape in engines_matrices.items() if len(shape.parts) > 1}
    head = engines_matrices["head's"]
    matrices["head's"] = replace(head, most_rows=LOGITS_AT_ONCE["cuda"] // spec.vocab_size)
    on, hidden = (kernels, sizes), spec.hidden_size
    if spec.experts:  # it runs one expert after another
        inner = spec.experts.intermediate_size
        matrices["expert's gate and up"] = MatrixShape((inner, inner), SumTree(hidden), dtype, True)
        matrices["expert's down"] = MatrixShape((hidden,), SumTree(inner), dtype)
    probes: Probes = {}
    for name, matrix in matrices.items():
        probes[f"exact mode's {name} product"] = partial(ExactProductProbe, *on, matrix)
        if matrix.gated:
            probes[f"the {name} gradient"] = partial(SwigluBackwardProbe, *on, matrix.parts[0])
    norm = partial(NormBackwardProbe, *on, eps=spec.norm_eps)
    probes["the norm's gradient"] = partial(norm, hidden)
    if spec.head_norm:
        probes["the gradient of the heads' norm"] = partial(norm, spec.cache_shape.head_dim)
    for window in dict.fromkeys(spec.windows):
        name = "attention's gradient in a window" if window else "attention's gradient"
        probes[name] = partial(AttentionBackwardProbe, *on, spec, window)
    return probes


def _matrices(spec: ModelSpec, dtype: torch.dtype, trees: SumTrees) -> dict[str, MatrixShape]:
    shape, hidden, inner = spec.cache_shape, spec.hidden_size, spec.intermediate_size
    q, kv = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    plain, unsplit = unquantised_dtype(dtype), SumTree(hidden)
    matrices = {
        "QKV": MatrixShape((q, kv, kv), trees.qkv, dtype, bias=spec.qkv_bias),
        "output": MatrixShape((hidden,), trees.output, dtype, bias=spec.output_bias),
        "head's": MatrixShape(
            (len(spec.head_rows),), unsplit, head_dtype(dtype), most_rows=LOGIT_ROWS
        ),
    }
    if spec.route_shape[0] < shape.layers:
        matrices["gate and up"] = MatrixShape((inner, inner), unsplit, dtype, True, spec.mlp_bias)
        matrices["down"] = MatrixShape((hidden,), trees.down, dtype, bias=spec.mlp_bias)
    if experts := spec.experts:
        matrices["router's"] = MatrixShape((experts.count,), trees.router, plain)
    return matrices


def _distinct(shapes: dict[str, SumsShape]) -> dict[str, SumsShape]:
    """Each under the first of its names."""
    first_names: dict[SumsShape, str] = {}
    for name, shape in shapes.items():
        first_names.setdefault(shape, name)
    return {name: shape for shape, name in first_names.items()}
