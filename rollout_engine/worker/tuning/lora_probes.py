"""Probes of products and experts whose rows have LoRA adapters of several ranks, or none."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rollout_engine.adapter_slots import NO_ADAPTER
from rollout_engine.arrays import Ints
from rollout_engine.kernels.formats import MatrixSpec
from rollout_engine.kernels.lora import Factors, LoraSite
from rollout_engine.kernels.protocol import Kernels
from rollout_engine.kernels.quantised import FP8, Operand
from rollout_engine.kernels.reference import QUANTISERS
from rollout_engine.kernels.sum_tree import SumTree
from rollout_engine.layers.feed_forward import Experts
from rollout_engine.worker.tuning.probe import Batch, Probe, Sizes, batch_of
from rollout_engine.worker.tuning.product_probes import ExpertsProbe, MatrixShape, ProductProbe
from rollout_engine.worker.tuning.sums import added_up
from rollout_engine.worker.tuning.tolerances import Expected, storage_error, sum_error

_RANKS = (16, 40)  # of each slot
_SCALE = 2.0
# These probes run beside a full cache, so they keep small.
_MOST_ROWS, _MOST_EXPERTS = 1024, 8


class _Adapters:
    """Random ones on every module of some sites. A probe's rows take the slots in turn."""

    def __init__(self, probe: Probe, sites: Sequence[LoraSite]) -> None:
        self._dtype = probe.kernels.operand_dtype
        self._slots = np.resize(np.array([1, NO_ADAPTER, 0], np.int32), probe.sizes.distinct_rows)
        self.pool = probe.kernels.new_lora_pool(sites, _MOST_ROWS)
        self._factors: list[dict[str, Factors]] = [{} for _ in _RANKS]
        for slot, rank in enumerate(_RANKS):
            for spec, _, weights, _ in sites:
                for names in weights:
                    for name, outputs in zip(names, spec.parts, strict=True):
                        a = probe.randn(rank, spec.inputs).mul_(spec.inputs**-0.5)
                        b = probe.randn(outputs, rank).mul_(rank**-0.5 / _SCALE)
                        factors = Factors(a.to(self._dtype), b.to(self._dtype), _SCALE)
                        self._factors[slot][name] = factors
            self.pool.write(slot, self._factors[slot])

    def slots_of(self, rows: Tensor) -> Ints:
        slots: Ints = self._slots[rows.cpu().numpy()]
        return slots

    def base_batch(self, run: Callable[[Tensor], Operand], device: torch.device) -> Batch:
        """The rows without an adapter, on the plain kernels, which must give them the same bits."""
        rows = torch.from_numpy(np.flatnonzero(self._slots == NO_ADAPTER)).to(device)
        return replace(batch_of(rows, partial(run, rows)), description="a step without adapters")

    def added_to(self, sums: Expected, names: Sequence[str], x: Expected, slots: Ints) -> Expected:
        """`sums` are of the modules `names`, side by side, on the inputs `x`."""
        assert sums.tolerance is not None
        values, tolerance = sums.values.clone(), sums.tolerance.clone()
        for slot, adapter in enumerate(self._factors):
            own = torch.from_numpy(slots == slot).to(values.device)[:, None]
            terms, errors = zip(*(self._term(x, adapter[name]) for name in names), strict=True)
            values += own * torch.cat(terms, dim=1)
            tolerance += own * torch.cat(errors, dim=1)
        return Expected(values, tolerance)

    def _term(self, x: Expected, factors: Factors) -> tuple[Tensor, Tensor]:
        inputs, a, b = x.values.double(), factors.a.double().T, factors.b.double().T * _SCALE
        shrunk, spread = inputs @ a, (inputs.square() @ a.square()).sqrt()
        error = (sum_error(len(a)) + sum_error(len(b))) * (spread + shrunk.abs())
        error += storage_error(shrunk, self._dtype)
        # Errors meet factors of random signs, so they add as squares.
        variance = error.square()
        if x.tolerance is not None:
            variance += x.tolerance.double().square() @ a.square()
        return shrunk @ b, 2 * (variance @ b.square()).sqrt()


class LoraProductProbe(ProductProbe):
    def __init__(
        self, kernels: Kernels, sizes: Sizes, shape: MatrixShape, batch_invariant: bool
    ) -> None:
        super().__init__(kernels, sizes, shape, batch_invariant)
        self._names = [str(part) for part in range(len(shape.parts))]
        self._adapters = _Adapters(self, [LoraSite(shape.spec, [self._matrix], [self._names])])

    def batches(self) -> Iterator[Batch]:
        for rows in self.selections(_MOST_ROWS):
            slots = self._adapters.slots_of(rows)
            yield batch_of(rows, partial(self._run_adapted, self._x[rows], slots))
        yield self._adapters.base_batch(lambda rows: self._run(self._x[rows]), self.device)

    def _run_adapted(self, x: Tensor, slots: Ints) -> Operand:
        pool, matrix, ranks = self._adapters.pool, self._matrix, self._shape.tree.ranks
        pool.plan(slots)
        if self._shape.gated:
            return pool.gated(x, matrix)
        y, shrunk = self.kernels.linear_parts(x, matrix), pool.shrink(x, matrix)
        if ranks > 1:
            y, shrunk = added_up(y, ranks), added_up(shrunk, ranks)
        return pool.expand(y, shrunk, matrix)

    def _sums(self, rows: Tensor) -> Expected:
        x = _as_read(self._x[rows], self._shape.dtype, self.kernels.operand_dtype)
        slots = self._adapters.slots_of(rows)
        return self._adapters.added_to(super()._sums(rows), self._names, x, slots)


class LoraExpertsProbe(ExpertsProbe):
    def __init__(
        self, kernels: Kernels, sizes: Sizes, experts: Experts, hidden: int, dtype: torch.dtype
    ) -> None:
        count = min(experts.count, max(_MOST_EXPERTS, experts.per_token + 1))
        inner = experts.intermediate_size
        super().__init__(
            kernels, sizes, replace(experts, count=count), SumTree(count), hidden, dtype
        )
        gate_up = [[f"{index}.gate", f"{index}.up"] for index in range(count)]
        down = [[f"{index}.down"] for index in range(count)]
        self._sites = (
            LoraSite(MatrixSpec.of([inner] * 2, hidden, dtype, True), self._gate_up, gate_up, True),
            LoraSite(MatrixSpec.of([hidden], inner, dtype), self._down, down, True),
        )
        self._adapters = _Adapters(self, self._sites)
        self._all_slots = self._adapters.slots_of(torch.arange(sizes.distinct_rows))

    def batches(self) -> Iterator[Batch]:
        for rows in self.selections(_MOST_ROWS):
            slots = self._adapters.slots_of(rows)
            yield batch_of(rows, partial(self._run_adapted, *self._routed(rows), slots))
        yield self._adapters.base_batch(lambda rows: self._run(*self._routed(rows)), self.device)

    def _routed(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self._x[rows], self._chosen[rows], self._shares[rows]

    def _run_adapted(self, x: Tensor, chosen: Tensor, shares: Tensor, slots: Ints) -> Tensor:
        (pool := self._adapters.pool).plan(slots)
        return added_up(pool.mix(x, chosen, shares, self._gate_up, self._down, self._tree), 1)

    def _first_sums(self, index: int) -> Expected:
        x = _as_read(self._x, self._dtype, self.kernels.operand_dtype)
        names = self._sites[0].weights[index]
        return self._adapters.added_to(super()._first_sums(index), names, x, self._all_slots)

    def _second_sums(self, index: int, inner: Expected) -> Expected:
        assert inner.tolerance is not None
        stored = FP8 if self._dtype == FP8 else self.kernels.operand_dtype
        x = Expected(inner.values, inner.tolerance + storage_error(inner.values, stored))
        sums, names = super()._second_sums(index, inner), self._sites[1].weights[index]
        return self._adapters.added_to(sums, names, x, self._all_slots)


def _as_read(x: Tensor, weights: torch.dtype, operand: torch.dtype) -> Expected:
    """In FP8, an adapter reads the quantised inputs, which it rounds again."""
    if weights != FP8:
        return Expected(x.to(operand))
    values = QUANTISERS[FP8].activations(x).dequantise()
    return Expected(values, storage_error(values, operand))
