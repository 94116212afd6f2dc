"""LoRA in plain torch, one adapter after another. The other back ends are tested on it."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from rollout_engine.arrays import Ints
from rollout_engine.kernels.formats import Epilogue, Matrix, MatrixSpec
from rollout_engine.kernels.lora import AdapterFactors, Factors, LoraSite
from rollout_engine.kernels.quantised import Operand, plain
from rollout_engine.kernels.sum_tree import Sums, SumTree, summed


class _Adaptable(NamedTuple):
    spec: MatrixSpec
    names: Sequence[str]  # of its parts
    site_names: frozenset[str]


class ReferenceLoraPool:
    """`product` is a matrix's own, before its epilogue. `gate` is the epilogue."""

    def __init__(
        self,
        sites: Sequence[LoraSite],
        product: Callable[[Tensor, Matrix], Tensor],
        gate: Callable[[Tensor, Epilogue], Tensor],
    ) -> None:
        self._product, self._gate = product, gate
        self._matrices: dict[int, _Adaptable] = {}
        for site in sites:
            site_names = frozenset(name for names in site.weights for name in names)
            for matrix, names in zip(site.matrices, site.weights, strict=True):
                self._matrices[id(matrix)] = _Adaptable(site.spec, names, site_names)
        self._adapters: dict[int, AdapterFactors] = {}

    def write(self, slot: int, factors: AdapterFactors) -> bool:
        copy = partial(Tensor.to, device="cpu", dtype=torch.float32, copy=True)
        self._adapters[slot] = {
            name: Factors(copy(a), copy(b), scale) for name, (a, b, scale) in factors.items()
        }
        return False

    def plan(self, slots: Ints) -> None:
        self._slots = torch.from_numpy(slots.copy())

    def adapts(self, matrix: Matrix) -> bool:
        names = self._matrices[id(matrix)].site_names
        return any(not names.isdisjoint(adapter) for adapter in self._adapters.values())

    def shrink(self, x: Operand, matrix: Matrix) -> Tensor:
        return self._shrink(plain(x), matrix, self._slots)

    def expand(self, y: Sums, shrunk: Sums, matrix: Matrix) -> Tensor:
        return self._expand(summed(y), summed(shrunk), matrix, self._slots)

    def gated(self, x: Operand, matrix: Matrix) -> Tensor:
        return self._linear(plain(x), matrix, self._slots)

    def mix(
        self,
        x: Tensor,
        chosen: Tensor,
        weights: Tensor,
        gate_up: Sequence[Matrix],
        down: Sequence[Matrix],
        tree: SumTree,
    ) -> Tensor:
        results = x.new_zeros((*chosen.shape, x.shape[1]))
        for expert, first, second in zip(tree.terms, gate_up, down, strict=True):
            rows, places = (chosen == expert).nonzero(as_tuple=True)
            if len(rows):
                slots = self._slots[rows]
                inner = self._linear(x[rows], first, slots)
                results[rows, places] = self._linear(inner, second, slots)
        return (weights[..., None] * results).sum(1)

    def _linear(self, x: Tensor, matrix: Matrix, slots: Tensor) -> Tensor:
        y = self._expand(self._product(x, matrix), self._shrink(x, matrix, slots), matrix, slots)
        spec = self._matrices[id(matrix)].spec
        return self._gate(y, spec.epilogue) if spec.gated else y

    def _shrink(self, x: Tensor, matrix: Matrix, slots: Tensor) -> Tensor:
        parts = len(self._matrices[id(matrix)].names)
        ranks = (len(f.a) for adapter in self._adapters.values() for f in adapter.values())
        shrunk = x.new_zeros((len(x), parts, max(ranks, default=1)))
        for rows, part, _, factors in self._terms(matrix, slots):
            shrunk[rows, part, : len(factors.a)] = x[rows] @ factors.a.T
        return shrunk.flatten(1)

    def _expand(self, y: Tensor, shrunk: Tensor, matrix: Matrix, slots: Tensor) -> Tensor:
        shrunk = shrunk.unflatten(1, (len(self._matrices[id(matrix)].names), -1))
        for rows, part, outputs, (a, b, scale) in self._terms(matrix, slots):
            y[rows, outputs] += shrunk[rows, part, : len(a)] @ b.T * scale
        return y

    def _terms(self, matrix: Matrix, slots: Tensor) -> Iterator[tuple[Tensor, int, slice, Factors]]:
        """For each adapter and each part that it changes: the rows, the part and its outputs."""
        spec, names, _ = self._matrices[id(matrix)]
        outputs = [slice(*ends) for ends in pairwise(accumulate(spec.parts, initial=0))]
        for slot, adapter in self._adapters.items():
            for part, name in enumerate(names):
                if name in adapter:
                    yield slots == slot, part, outputs[part], adapter[name]
