"""The LoraPool protocol on Triton. An adapted matrix takes two launches beside its own product."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollout_engine.adapter_slots import NO_ADAPTER
from rollout_engine.arrays import Ints
from rollout_engine.kernels.cuda import experts, lora_products
from rollout_engine.kernels.cuda.fp8 import new_operand, pointers, quantise, result_dtype
from rollout_engine.kernels.cuda.language import padded
from rollout_engine.kernels.cuda.lora_adapter import DeviceAdapter, factor_dtype
from rollout_engine.kernels.cuda.lora_products import RANKS, Modules, RowGroups
from rollout_engine.kernels.cuda.matrix import CudaMatrix, rounded_to
from rollout_engine.kernels.cuda.partial_sums import as_partial_sums
from rollout_engine.kernels.cuda.target import Target
from rollout_engine.kernels.cuda.upload import Upload
from rollout_engine.kernels.formats import Epilogue, Matrix
from rollout_engine.kernels.lora import AdapterFactors, LoraSite
from rollout_engine.kernels.protocol import Operations
from rollout_engine.kernels.quantised import FP8, GROUPS, Operand, plain, unquantised_dtype
from rollout_engine.kernels.sum_tree import Sums, SumTree


class _Place(NamedTuple):
    site: int
    module: int  # its line in a directory. A matrix has that of its first part


class CudaLoraPool:
    """`kernels` compute the matrices' own products."""

    def __init__(
        self, target: Target, kernels: Operations, sites: Sequence[LoraSite], dtype: torch.dtype
    ) -> None:
        self._target, self._kernels, self._sites = target, kernels, sites
        self._dtype = factor_dtype(dtype)
        self._modules: dict[str, _Place] = {}
        self._matrices: dict[int, _Place] = {}
        for index, site in enumerate(sites):
            for matrix, names in zip(site.matrices, site.weights, strict=True):
                self._matrices[id(matrix)] = _Place(index, len(self._modules))
                for name in names:
                    self._modules[name] = _Place(index, len(self._modules))
        self._adapters: dict[int, DeviceAdapter] = {}  # by slot
        self.capacities: Mapping[int, int] = {}
        """The rank that each adapted site has room for. It is all that a graph depends on."""

    def write(self, slot: int, factors: AdapterFactors) -> bool:
        """The copies are only queued, since exact mode comes here for every product."""
        before, capacities = self.capacities, self.capacities_with(factors)
        self.put(slot, self.copy_to_device(factors) if factors else None)
        self.capacities = capacities
        return capacities != before

    def capacities_with(self, factors: AdapterFactors) -> Mapping[int, int]:
        """They never shrink, so that adapters can take turns in the same graphs."""
        capacities = dict(self.capacities)
        for name, (a, _, _) in factors.items():
            site = self._modules[name].site
            capacities[site] = max(capacities.get(site, 0), padded(len(a), least=RANKS.value))
        return capacities

    def bytes_of(self, factors: AdapterFactors) -> int:
        """On the device."""
        return sum(a.numel() + b.numel() for a, b, _ in factors.values()) * self._dtype.itemsize

    def scratch_bytes(self, capacities: Mapping[int, int], rows: int, pairs_of_row: int) -> int:
        """A bound on the activations whose size depends on the ranks."""
        most = 0
        for index, capacity in capacities.items():
            site = self._sites[index]
            items = rows * pairs_of_row if site.of_experts else rows
            most = max(most, items * lora_products.shrunk_bytes(site.spec, capacity))
        return most

    def copy_to_device(self, factors: AdapterFactors) -> DeviceAdapter:
        numbered = {self._modules[name].module: each for name, each in factors.items()}
        return DeviceAdapter.of(self._target, numbered, len(self._modules), self._dtype)

    def put(self, slot: int, adapter: DeviceAdapter | None) -> None:
        """No queued work may still read the slot's last adapter, unless it is in this stream."""
        self._adapters.pop(slot, None)
        if adapter:
            self._adapters[slot] = adapter

    def prepare(self, slots: Ints, rows: int) -> tuple[Ints, Ints, Ints]:
        """`RowGroups` for a step that is padded to `rows`, whose sizes follow from that alone.

        Send them to the device, then `bind` them.
        """
        of_rows = np.full(rows, NO_ADAPTER, np.int32)
        of_rows[: len(slots)] = slots
        distinct, groups = np.unique(of_rows, return_inverse=True)
        directories = np.zeros(rows, np.int64)
        for group, slot in enumerate(distinct.tolist()):
            if adapter := self._adapters.get(slot):
                directories[group] = adapter.directory.data_ptr()
        order = groups.argsort(kind="stable")
        return order.astype(np.int32), groups.astype(np.int32), directories.view(np.int32)

    def bind(self, rows: RowGroups) -> None:
        self._rows = rows

    def plan(self, slots: Ints) -> None:
        self.bind(RowGroups(*Upload(self._target).send(self.prepare(slots, len(slots)))))

    def adapts(self, matrix: Matrix) -> bool:
        return self._matrices[id(matrix)].site in self.capacities

    def shrink(self, x: Operand, matrix: Matrix) -> Sums:
        modules = self._modules_of(matrix)
        return lora_products.shrink(self._target, self._read(x, modules), modules, self._rows)

    def expand(self, y: Sums, shrunk: Sums, matrix: Matrix) -> Tensor:
        nodes = as_partial_sums(y).nodes
        in_place = len(nodes) == 1 and nodes.dtype == torch.float32
        result = nodes[0] if in_place else self._target.empty(nodes.shape[1:], torch.float32)
        modules = self._modules_of(matrix)
        lora_products.expand(self._target, y, shrunk, result, Epilogue.NONE, modules, self._rows)
        return result

    def gated(self, x: Operand, matrix: Matrix) -> Operand:
        assert isinstance(matrix, CudaMatrix)
        target, modules = self._target, self._modules_of(matrix)
        x = self._read(x, modules)
        y = self._kernels.linear_parts(x, _without_epilogue(matrix))
        shape = len(pointers(x)[0]), matrix.outputs
        result = new_operand(target, shape, result_dtype(matrix.weight.dtype))
        shrunk = lora_products.shrink(target, x, modules, self._rows)
        lora_products.expand(target, y, shrunk, result, matrix.epilogue, modules, self._rows)
        return result

    def mix(
        self,
        x: Tensor,
        chosen: Tensor,
        weights: Tensor,
        gate_up: Sequence[Matrix],
        down: Sequence[Matrix],
        tree: SumTree,
    ) -> Sums:
        pairs = experts.list_pairs(self._target, chosen, tree, self._rows.order)
        dtype = experts.stack_of(down).weight.dtype
        inner = self._multiply_pairs(x, gate_up, pairs, result_dtype(dtype))
        results = self._multiply_pairs(inner, down, pairs, unquantised_dtype(dtype))
        return experts.add_results(self._target, plain(results), chosen, weights, tree)

    def _multiply_pairs(
        self, x: Operand, matrices: Sequence[Matrix], pairs: experts.Pairs, dtype: torch.dtype
    ) -> Operand:
        target, stack = self._target, experts.stack_of(matrices)
        if not self.adapts(matrices[0]):
            return experts.multiply(target, x, stack, pairs, dtype)
        modules = self._modules_of(matrices[0])
        x, ungated = self._read(x, modules), _without_epilogue(stack, len(matrices))
        y = plain(experts.multiply(target, x, ungated, pairs, torch.float32))
        result = new_operand(target, (pairs.count, stack.outputs), dtype)
        shrunk = lora_products.shrink(target, x, modules, self._rows, pairs)
        lora_products.expand(target, y, shrunk, result, stack.epilogue, modules, self._rows, pairs)
        return result

    def _modules_of(self, matrix: Matrix) -> Modules:
        site, module = self._matrices[id(matrix)]
        return Modules(self._sites[site].spec, module, self.capacities.get(site, RANKS.value))

    def _read(self, x: Operand, modules: Modules) -> Operand:
        """In one form however it comes, since that may depend on the number of ranks."""
        if not isinstance(x, Tensor):
            assert x.codes.dtype == FP8  # the codes of int8 are rotated, and no kernel gives them
            return x
        if (dtype := modules.spec.weight_format.dtype) == FP8:
            return quantise(self._target, x, GROUPS)
        return rounded_to(self._target, x, unquantised_dtype(dtype))


def _without_epilogue(matrix: CudaMatrix, stacked: int = 1) -> CudaMatrix:
    """Its product has a column for each stored row."""
    return replace(matrix, epilogue=Epilogue.NONE, outputs=len(matrix.weight) // stacked)
