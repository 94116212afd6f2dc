"""The probes that a model needs, each under the name that an error gives it."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from itertools import chain

import torch

from rollout_engine.config import EngineConfig
from rollout_engine.kernels.cuda.flashinfer_attention import FlashInferAttention
from rollout_engine.kernels.cuda.kernels import CudaKernels
from rollout_engine.kernels.cuda.target import Target
from rollout_engine.kernels.cuda.training import CudaTrainingKernels
from rollout_engine.kernels.formats import Epilogue
from rollout_engine.kernels.quantised import QUANTISED
from rollout_engine.kernels.sum_tree import SumTree
from rollout_engine.kernels.training import LOGITS_AT_ONCE
from rollout_engine.models.spec import ModelSpec
from rollout_engine.models.sum_trees import SumTrees
from rollout_engine.worker.cuda_kernels import cuda_kernels
from rollout_engine.worker.tuning.attention_probe import AttentionProbe, MropeProbe
from rollout_engine.worker.tuning.elementwise_probes import (
    GateProbe,
    GatherProbe,
    PlainNormProbe,
    SharedExpertProbe,
)
from rollout_engine.worker.tuning.gradient_probes import (
    AttentionBackwardProbe,
    NormBackwardProbe,
    SwigluBackwardProbe,
)
from rollout_engine.worker.tuning.lora_probes import LoraExpertsProbe, LoraProductProbe
from rollout_engine.worker.tuning.probe import Probe, Sizes
from rollout_engine.worker.tuning.product_probes import (
    EmbeddingProbe,
    ExactProductProbe,
    ExpertsProbe,
    HeadProductsProbe,
    MatrixShape,
    ProductProbe,
)
from rollout_engine.worker.tuning.recurrence_probe import RecurrenceProbe
from rollout_engine.worker.tuning.row_probes import (
    NormProbe,
    PartialSumsProbe,
    QuantiserProbe,
    RouterProbe,
)
from rollout_engine.worker.tuning.sampler_probe import SamplerProbe
from rollout_engine.worker.tuning.trace import Calls, trace

Probes = dict[str, Callable[[], Probe]]
_Named = Iterable[tuple[str, Callable[[], Probe]]]


class Suite(Enum):
    """The kernels of an engine, or those that a feature adds to them."""

    ENGINE = auto()
    EXACT_MODE = auto()
    LORA = auto()


def probes_for(
    target: Target, config: EngineConfig, spec: ModelSpec, dtype: torch.dtype, suite: Suite
) -> Probes:
    """Simple kernels come before those that use them, so that a fault is laid on the right one."""
    sizes, calls = Sizes.for_device(target.device), trace(spec, dtype, config.batch_invariant)
    kernels = cuda_kernels(target, config, dtype, sizes.context)
    if suite is Suite.LORA:
        return _by_name(_added_by_lora(kernels, sizes, spec, dtype, calls))
    if suite is Suite.EXACT_MODE:
        return _by_name(
            _added_by_exact_mode(CudaTrainingKernels(kernels), sizes, spec, dtype, calls)
        )

    # Without the one rule, `plan` prefers FlashInfer. An engine's small steps still use our kernel.
    ours = cuda_kernels(target, replace(config, batch_invariant=True), dtype, sizes.context)
    attentions = {"attention": ours}
    if not config.batch_invariant and FlashInferAttention.can_serve(
        spec.cache_shape, kernels.kv_dtype
    ):
        attentions["FlashInfer's attention"] = kernels
    return _by_name(
        chain(
            _of_rows(kernels, sizes, spec, dtype, calls),
            _of_matrices(kernels, sizes, spec, dtype, calls),
            (
                (name + where, partial(AttentionProbe, its_kernels, sizes, spec, *call))
                for name, its_kernels in attentions.items()
                for call, where in calls.attentions.items()
            ),
            (
                (f"M-RoPE{where}", partial(MropeProbe, ours, sizes, spec, *call))
                for call, where in calls.attentions.items()
                if spec.cache_shape.mrope_axes
            ),
            _of_recurrences(kernels, sizes, spec, calls),
            [("the sampler", partial(SamplerProbe, kernels, sizes, spec.vocab_size))],
        )
    )


def _of_rows(
    kernels: CudaKernels, sizes: Sizes, spec: ModelSpec, dtype: torch.dtype, calls: Calls
) -> _Named:
    on, hidden = (kernels, sizes), spec.hidden_size
    if dtype in QUANTISED:
        yield "the quantiser", partial(QuantiserProbe, *on, hidden, dtype)
    yield (
        "the embedding",
        partial(EmbeddingProbe, *on, spec.vocab_size, hidden, spec.embedding_scale),
    )
    for sums, name in calls.sums.items():
        if sums.fanouts:
            yield f"the addition of {name}", partial(PartialSumsProbe, *on, sums)
    for (size, eps, change, operand), name in calls.norms.items():
        yield f"the {name}", partial(NormProbe, *on, size, eps, change, operand)
    for (sums, eps), name in calls.plain_norms.items():
        yield f"the fp32 norm of {name}", partial(PlainNormProbe, *on, sums, eps)
    for gather, name in calls.gathers.items():
        yield f"the gathering of {name}", partial(GatherProbe, *on, *gather)
    for size, name in calls.gates.items():
        yield f"the gate of {name}", partial(GateProbe, *on, size)
    for shapes, name in calls.shared_experts.items():
        yield f"the addition of {name}", partial(SharedExpertProbe, *on, shapes)


def _of_matrices(
    kernels: CudaKernels, sizes: Sizes, spec: ModelSpec, dtype: torch.dtype, calls: Calls
) -> _Named:
    on, invariant = (kernels, sizes), kernels.cache_options.batch_invariant
    for matrix, name in calls.products.items():
        yield f"the {name} product", partial(ProductProbe, *on, matrix, invariant)
    for (heads, stored, input_dtype), name in calls.head_products.items():
        yield (
            f"each head's product of {name}",
            partial(HeadProductsProbe, *on, heads, stored, input_dtype),
        )
    if experts := spec.experts:
        for scores in calls.routers:
            yield "the router", partial(RouterProbe, *on, experts, scores)
        tree, hidden = SumTrees.of(spec, dtype).experts, spec.hidden_size
        yield "the mixture of experts", partial(ExpertsProbe, *on, experts, tree, hidden, dtype)


def _of_recurrences(kernels: CudaKernels, sizes: Sizes, spec: ModelSpec, calls: Calls) -> _Named:
    if shape := spec.recurrent_shape:
        for sums, name in calls.recurrences.items():
            yield name, partial(RecurrenceProbe, kernels, sizes, shape, spec.norm_eps, *sums)


def _added_by_lora(
    kernels: CudaKernels, sizes: Sizes, spec: ModelSpec, dtype: torch.dtype, calls: Calls
) -> _Named:
    on, invariant = (kernels, sizes), kernels.cache_options.batch_invariant
    *adaptable, _head = calls.products.items()
    for matrix, name in adaptable:
        yield f"LoRA on the {name} product", partial(LoraProductProbe, *on, matrix, invariant)
    if experts := spec.experts:
        yield "LoRA on experts", partial(LoraExpertsProbe, *on, experts, spec.hidden_size, dtype)


def _added_by_exact_mode(
    kernels: CudaTrainingKernels, sizes: Sizes, spec: ModelSpec, dtype: torch.dtype, calls: Calls
) -> _Named:
    """A matrix of one module takes an engine's launches, but the head takes more rows at once."""
    on, hidden = (kernels, sizes), spec.hidden_size
    matrices = {shape: name for shape, name in calls.products.items() if len(shape.parts) > 1}
    *_, head = calls.products
    matrices[replace(head, most_rows=LOGITS_AT_ONCE["cuda"] // spec.vocab_size)] = "head's"
    if spec.experts:  # it runs one expert after another
        inner = spec.experts.intermediate_size
        gate_up = MatrixShape((inner, inner), SumTree(hidden), dtype, Epilogue.SWIGLU)
        matrices.setdefault(gate_up, "expert's gate and up")
        matrices.setdefault(MatrixShape((hidden,), SumTree(inner), dtype), "expert's down")
    for matrix, name in matrices.items():
        yield f"exact mode's {name} product", partial(ExactProductProbe, *on, matrix)
        if matrix.gated:
            gradient = partial(SwigluBackwardProbe, *on, matrix.parts[0], matrix.epilogue)
            yield f"the {name} gradient", gradient
    norm = partial(NormBackwardProbe, *on, eps=spec.norm_eps)
    yield "the norm's gradient", partial(norm, hidden)
    if spec.head_norm:
        yield "the gradient of the heads' norm", partial(norm, spec.cache_shape.head_dim)
    others = {each.size for each in calls.norms} | {sums.features for sums, _ in calls.plain_norms}
    for size in sorted(others - {hidden}):
        yield f"the gradient of the norm of {size} columns", partial(norm, size)
    for (_, window), where in calls.attentions.items():
        yield f"attention's gradient{where}", partial(AttentionBackwardProbe, *on, spec, window)


def _by_name(named: _Named) -> Probes:
    """Probes that share a name are numbered from the second on."""
    probes: Probes = {}
    seen: Counter[str] = Counter()
    for name, make in named:
        seen[name] += 1
        probes[name if seen[name] == 1 else f"{name} ({seen[name]})"] = make
    return probes
