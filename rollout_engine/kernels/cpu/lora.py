"""LoRA adapters on the native extension, which keeps their factors in fp32."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from rollout_engine import _native
from rollout_engine.arrays import Ints
from rollout_engine.kernels.cpu import products
from rollout_engine.kernels.cpu.conversions import native_tree
from rollout_engine.kernels.cpu.launcher import Launcher, view_of
from rollout_engine.kernels.cpu.matrix import CpuMatrix
from rollout_engine.kernels.formats import Matrix
from rollout_engine.kernels.lora import AdapterFactors, LoraSite
from rollout_engine.kernels.quantised import Operand, plain
from rollout_engine.kernels.sum_tree import Sums, SumTree, summed


class _Place(NamedTuple):
    site: int
    matrix: int  # among the site's


class CpuLoraPool:
    def __init__(
        self, device: _native.Device, launcher: Launcher, sites: Sequence[LoraSite]
    ) -> None:
        self._launcher, self._sites = launcher, tuple(sites)
        self._places = {
            id(matrix): _Place(site, index)
            for site, each in enumerate(sites)
            for index, matrix in enumerate(each.matrices)
        }
        names = (name for site in sites for name in chain.from_iterable(site.weights))
        self._parts = {name: part for part, name in enumerate(names)}
        shapes = [(s.spec.parts, native_tree(s.spec.tree), len(s.matrices)) for s in sites]
        self._native = _native.LoraPool(device, shapes)

    def write(self, slot: int, factors: AdapterFactors) -> bool:
        sources = [
            (self._parts[name], _floats(a), _floats(b), scale)
            for name, (a, b, scale) in factors.items()
            if name in self._parts
        ]
        return self._native.write(slot, sources)

    def plan(self, slots: Ints) -> None:
        self._native.plan(slots)

    def select_rows(self, rows: Ints) -> None:
        self._native.select_rows(rows)

    def adapts(self, matrix: Matrix) -> bool:
        return self._shrunk_size(self._places[id(matrix)].site) > 0

    def shrink(self, x: Operand, matrix: Matrix) -> Sums:
        x, place = plain(x).contiguous(), self._places[id(matrix)]
        tree = self._sites[place.site].spec.tree
        shape = (len(x), products.top_nodes(tree) * self._shrunk_size(place.site))
        shrunk = self._launcher.launch(_native.Program.lora_shrink, shape, x, self._native, *place)
        return products.as_sums(shrunk, tree)

    def expand(self, y: Sums, shrunk: Sums, matrix: Matrix) -> Tensor:
        arguments = (summed(shrunk), self._native, *self._places[id(matrix)])
        return self._launcher.launch_into(_native.Program.lora_expand, summed(y), *arguments)

    def gated(self, x: Operand, matrix: Matrix) -> Tensor:
        assert isinstance(matrix, CpuMatrix)
        launch, native, x = self._launcher.launch, matrix.native, plain(x)
        shrunk, operand = self.shrink(x, matrix), products.operand(self._launcher, x, matrix)
        rows, outputs = len(x), matrix.outputs
        halves = launch(_native.Program.linear_halves, (rows, 2 * outputs), operand, native)
        halves = self.expand(halves, shrunk, matrix)
        return launch(_native.Program.gate_halves, (rows, outputs), halves, native)

    def mix(
        self,
        x: Tensor,
        chosen: Tensor,
        weights: Tensor,
        gate_up: Sequence[Matrix],
        down: Sequence[Matrix],
        tree: SumTree,
    ) -> Sums:
        first, second = (self._places[id(half[0])].site for half in (gate_up, down))
        # Each pair of a row and an expert has its sums before the gate, and one shrunk row.
        size = sum(self._sites[first].spec.parts) + max(map(self._shrunk_size, (first, second)))
        workspace = self._launcher.buffer((len(x), chosen.shape[1] * size))
        adapters = _native.ExpertAdapters(
            self._native, first, second, view_of(x), view_of(workspace)
        )
        return products.mix(self._launcher, x, chosen, weights, gate_up, down, tree, adapters)

    def _shrunk_size(self, site: int) -> int:
        """Each part has room for the largest rank that the site has ever held."""
        return len(self._sites[site].spec.parts) * self._native.rank(site)


def _floats(factor: Tensor) -> NDArray[np.float32]:
    return factor.float().contiguous().numpy(force=True)
