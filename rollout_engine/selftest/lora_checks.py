"""LoRA adapters: against `reference`, in other batches and pools, and as exact mode runs them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from rollout_engine.adapter_slots import NO_ADAPTER
from rollout_engine.arrays import Ints
from rollout_engine.kernels.formats import Epilogue, Matrix, MatrixSpec
from rollout_engine.kernels.lora import AdapterFactors, Factors, Lora, LoraPool, LoraSite
from rollout_engine.kernels.protocol import Kernels
from rollout_engine.kernels.quantised import FP8, INT8, QUANTISED, Operand, Quantised
from rollout_engine.kernels.reference import ReferenceKernels
from rollout_engine.kernels.sum_tree import SumTree, summed
from rollout_engine.kernels.training import TrainingKernels
from rollout_engine.selftest.subject import Figures, Subject, error_within, randn, require

Adapters = Mapping[int, AdapterFactors]  # by slot

_EMPTY_SLOT = 2
# For each slot, the ranks that modules take in turn. A module with none has no factors.
_RANKS = {0: (16,), 1: (3, 0, 40), 5: (0, 1)}


class Site:
    """Random weights, which are the same on every back end."""

    def __init__(self, name: str, spec: MatrixSpec, experts: int = 0) -> None:
        self.spec, self._experts = spec, experts
        parts = range(len(spec.parts))
        self.names = [[f"{name}.{i}.{part}" for part in parts] for i in range(experts or 1)]

    def on(self, kernels: Kernels) -> LoraSite:
        spec, count = self.spec, self._experts
        matrices = kernels.new_experts(count, spec) if count else [kernels.new_matrix(spec)]
        for index, matrix in enumerate(matrices):
            self._fill(matrix, index, kernels.device)
        return LoraSite(spec, matrices, self.names, of_experts=bool(count))

    def in_exact_mode(self, kernels: TrainingKernels, index: int) -> LoraSite:
        spec = replace(self.spec, epilogue=Epilogue.NONE)
        self._fill(matrix := kernels.new_matrix(spec), index, kernels.forward.device)
        return LoraSite(spec, [matrix], [self.names[index]])

    def _fill(self, matrix: Matrix, index: int, device: torch.device) -> None:
        parts, inputs, dtype = self.spec.parts, self.spec.inputs, self.spec.weight_format.dtype
        for first, rows in zip(accumulate(parts, initial=0), parts, strict=False):
            weight = (randn(rows, inputs, seed=index * sum(parts) + first) / inputs**0.5).to(device)
            matrix.write_rows(first, weight if dtype in QUANTISED else weight.to(dtype))
            if not self._experts:
                matrix.write_bias(first, randn(rows, seed=1).to(device))


def random_adapters(sites: Sequence[Site]) -> Adapters:
    """Their terms are as large as the matrices' own. The last has a B that fp16 could not hold."""
    modules = [
        (name, outputs, site.spec.inputs)
        for site in sites
        for names in site.names
        for name, outputs in zip(names, site.spec.parts, strict=True)
    ]
    adapters: dict[int, dict[str, Factors]] = {slot: {} for slot in _RANKS}
    for slot, ranks in _RANKS.items():
        scale = 1e8 if slot == max(_RANKS) else 2.0
        for index, (name, outputs, inputs) in enumerate(modules):
            if rank := ranks[index % len(ranks)]:
                a = randn(rank, inputs, seed=1000 * slot + index + 1) / inputs**0.5
                b = randn(outputs, rank, seed=~(1000 * slot + index)) / rank**0.5 / scale
                adapters[slot][name] = Factors(a, b, scale)
    return adapters


def filled_pool(kernels: Kernels, sites: Sequence[LoraSite], adapters: Adapters) -> LoraPool:
    pool = kernels.new_lora_pool(sites, 512)
    names = {name for site in sites for names in site.weights for name in names}
    for slot, factors in adapters.items():
        pool.write(slot, {name: factors[name] for name in factors if name in names})
    return pool


def linear(subject: Subject, dtype: torch.dtype) -> Figures:
    kernels, errors = subject.kernels(dtype), []
    outputs, inputs, rows = (133, 256, 40) if subject.interpreted else (1413, 2304, 300)
    x, slots = _inputs(subject, kernels, rows, inputs)
    for spec in (
        MatrixSpec.of((outputs, 5, 64), inputs, dtype, tree=SumTree.with_leaves(2, inputs, 128)),
        MatrixSpec.of((outputs, outputs), inputs, dtype, gated=True),
    ):
        site = Site("linear", spec)
        adapters, ours = random_adapters([site]), site.on(kernels)
        run = partial(_product, kernels, ours, x)
        y = _in_any_batch(kernels, [ours], adapters, slots, run)
        errors.append(_error(y, _expected(site, adapters, x, slots), subject, dtype))
        exact = _in_exact_mode(subject.training_kernels(dtype), site, 0, adapters, x, slots)
        require(_values(exact).equal(y), "exact mode has the engine's bits")
    return {"error": max(errors)}


def beside_cublas(subject: Subject) -> Figures:
    kernels, errors = subject.cuda_kernels(torch.bfloat16, batch_invariant=False), []
    x, slots = _inputs(subject, kernels, 9, 150)
    for gated in (False, True):
        site = Site("linear", MatrixSpec.of((77, 77), 150, torch.bfloat16, gated))
        adapters, ours = random_adapters([site]), site.on(kernels)
        (pool := filled_pool(kernels, [ours], adapters)).plan(slots)
        y, base = (_product(kernels, ours, x, lora, slice(None)) for lora in (pool, None))
        _require_base_bits(y, base, slots)
        errors.append(_error(y, _expected(site, adapters, x, slots), subject, torch.bfloat16))
    return {"error": max(errors)}


def experts(subject: Subject, dtype: torch.dtype) -> Figures:
    count, per_token, hidden, inner, rows = (
        (3, 2, 60, 37, 12) if subject.interpreted else (12, 4, 2048, 768, 300)
    )
    if dtype == INT8:  # it takes whole runs of 32
        hidden, inner = hidden + -hidden % 32, inner + -inner % 32
    kernels, reference = subject.kernels(dtype), ReferenceKernels()
    x, slots = _inputs(subject, kernels, rows, hidden)
    best = randn(rows, count, seed=1).topk(per_token)
    chosen, weights = subject.put(best.indices.int()), subject.put(best.values.softmax(1))
    gate_up = Site("gate_up", MatrixSpec.of((inner, inner), hidden, dtype, gated=True), count)
    down = Site("down", MatrixSpec.of((hidden,), inner, dtype), count)
    tree, adapters = SumTree.with_leaves(3, count, 1), random_adapters([gate_up, down])
    ours, theirs = ([gate_up.on(each), down.on(each)] for each in (kernels, reference))

    def run(lora: Lora | None, part: slice) -> Tensor:
        routed = x[part], chosen[part], weights[part]
        return summed((lora or kernels).mix(*routed, ours[0].matrices, ours[1].matrices, tree))

    y = _in_any_batch(kernels, ours, adapters, slots, run)
    exact, results = subject.training_kernels(dtype), y.new_zeros((rows, per_token, hidden))
    for expert in range(count):
        own, places = (chosen == expert).nonzero(as_tuple=True)
        own_slots = slots[own.cpu().numpy()]
        between = _in_exact_mode(exact, gate_up, expert, adapters, x[own], own_slots)
        result = _in_exact_mode(exact, down, expert, adapters, between, own_slots)
        results[own, places] = _values(result)
    in_turn = kernels.add_expert_results(results, weights, chosen, tree)
    require(in_turn.equal(y), "exact mode has the engine's bits")

    (pool := filled_pool(reference, theirs, adapters)).plan(slots)
    routed = x.cpu().float(), chosen.cpu(), weights.cpu()
    expected = summed(pool.mix(*routed, theirs[0].matrices, theirs[1].matrices, tree))
    return {"error": _error(y, expected, subject, dtype)}


def _inputs(subject: Subject, kernels: Kernels, rows: int, inputs: int) -> tuple[Tensor, Ints]:
    """The rows take the slots in turn, so that they must be sorted."""
    slots = np.resize(np.array([*_RANKS, NO_ADAPTER, _EMPTY_SLOT], np.int32), rows)
    return subject.put(randn(rows, inputs, seed=-7).to(kernels.operand_dtype)), slots


def _product(kernels: Kernels, site: LoraSite, x: Tensor, lora: Lora | None, part: slice) -> Tensor:
    [matrix], x = site.matrices, x[part].clone()
    if site.spec.gated:
        return _values(lora.gated(x, matrix) if lora else kernels.linear_operand(x, matrix))
    if not lora:
        return kernels.linear(x, matrix).float()
    return lora.expand(kernels.linear_parts(x, matrix), lora.shrink(x, matrix), matrix)


def _expected(site: Site, adapters: Adapters, x: Tensor, slots: Ints) -> Tensor:
    theirs = site.on(reference := ReferenceKernels())
    (pool := filled_pool(reference, [theirs], adapters)).plan(slots)
    return _product(reference, theirs, x.cpu().float(), pool, slice(None))


def _in_any_batch(
    kernels: Kernels,
    sites: Sequence[LoraSite],
    adapters: Adapters,
    slots: Ints,
    run: Callable[[Lora | None, slice], Tensor],
) -> Tensor:
    """The result of all the rows, after it has checked what their bits do not depend on."""
    (pool := filled_pool(kernels, sites, adapters)).plan(slots)
    y = run(pool, slice(None))
    _require_base_bits(y, run(None, slice(None)), slots)
    for part in (slice(1, 2), slice(7, len(slots) // 2 + 3)):
        pool.plan(slots[part])
        require(run(pool, part).equal(y[part]), "rows have the bits that they have in a batch")
    (alone := filled_pool(kernels, sites, {3: adapters[0]})).plan(np.array([3], np.int32))
    require(run(alone, slice(1)).equal(y[:1]), "an adapter has its bits in any slot of any pool")
    return y


def _require_base_bits(y: Tensor, base: Tensor, slots: Ints) -> None:
    unchanged = (y == base).all(1).cpu().numpy()
    has_none = np.isin(slots, (NO_ADAPTER, _EMPTY_SLOT))
    require(unchanged[has_none].all(), "rows without an adapter have the base model's bits")


def _in_exact_mode(
    kernels: TrainingKernels, site: Site, index: int, adapters: Adapters, x: Operand, slots: Ints
) -> Operand:
    lora_site = site.in_exact_mode(kernels, index)
    [matrix] = lora_site.matrices
    (pool := filled_pool(kernels.forward, [lora_site], adapters)).plan(slots)
    y = kernels.linear(x, matrix)
    if pool.adapts(matrix):
        y = pool.expand(y, pool.shrink(x, matrix), matrix)
    return kernels.swiglu(y) if site.spec.gated else y


def _error(y: Tensor, expected: Tensor, subject: Subject, dtype: torch.dtype) -> float:
    """Relative to each row's size. A, B, `shrunk` and the result may each be rounded once."""
    rounding = torch.finfo(subject.arithmetic(torch.bfloat16 if dtype in QUANTISED else dtype)).eps
    # In FP8 a GPU's adapters read quantised inputs, and its gated results are quantised too.
    quantising = {FP8: 0.1, INT8: 0.02}.get(dtype, 0)
    misses = (y.cpu() - expected).norm(dim=1) / expected.norm(dim=1)
    return error_within(misses, torch.zeros_like(misses), 1e-5 + 2 * rounding + quantising)


def _values(operand: Operand) -> Tensor:
    return operand.dequantise() if isinstance(operand, Quantised) else operand.float()
