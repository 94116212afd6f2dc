"""Allocates a model's weights, and knows where each of a checkpoint's tensors goes in them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rollout_engine.kernels.fp8 import FP8, unquantised_dtype
from rollout_engine.kernels.protocol import Matrix, Operations
from rollout_engine.kernels.rounding import rounded
from rollout_engine.kernels.sum_tree import SumTree
from rollout_engine.models.tensors import Shape, StoredTensor


@dataclass(frozen=True)
class _Destination:
    shape: Shape
    write: Callable[[Any], object]
    quantised: bool = False


class Parameters:
    def __init__(self, kernels: Operations, dtype: torch.dtype) -> None:
        self._kernels = kernels
        self.dtype = dtype
        self.unquantised_dtype = unquantised_dtype(dtype)
        self.matrices: list[Matrix] = []
        self._destinations: dict[str, _Destination] = {}

    def vector(self, module: str, size: int) -> Tensor:
        vector = torch.zeros(size, dtype=torch.float32, device=self._kernels.device)
        self._destinations[f"{module}.weight"] = _Destination((size,), vector.copy_)
        return vector

    def table(self, module: str, rows: int, size: int, tree: SumTree | None = None) -> Matrix:
        """A matrix that is never quantised: the embedding, the head or a router."""
        table = self._kernels.new_matrix([rows], size, self.unquantised_dtype, tree=tree)
        self.matrices.append(table)
        write = partial(table.write_rows, 0)
        self._destinations[f"{module}.weight"] = _Destination((rows, size), write)
        return table

    def matrix(
        self, modules: Mapping[str, int], tree: SumTree, bias: bool = False, gated: bool = False
    ) -> Matrix:
        """One matrix for several linear modules with the same input, given with their outputs."""
        inputs = len(tree.terms)
        matrix = self._kernels.new_matrix(list(modules.values()), inputs, self.dtype, gated, tree)
        self._register(matrix, modules, inputs, bias)
        return matrix

    def experts(
        self, name: str, held: range, modules: Mapping[str, int], inputs: int, gated: bool = False
    ) -> Sequence[Matrix]:
        """As `matrix`, for the same modules of each expert."""
        parts = list(modules.values())
        experts = self._kernels.new_experts(len(held), parts, inputs, self.dtype, gated)
        for index, expert in zip(held, experts, strict=True):
            own = {f"{name}.{index}.{module}": outputs for module, outputs in modules.items()}
            self._register(expert, own, inputs, bias=False)
        return experts

    @property
    def shapes(self) -> dict[str, Shape]:
        return {name: destination.shape for name, destination in self._destinations.items()}

    def write(self, name: str, stored: StoredTensor, round_vectors: bool) -> None:
        """Norms and biases are stored in fp32. They are rounded if asked, and always under FP8."""
        destination = self._destinations[name]
        if destination.quantised and stored.read_quantised:
            destination.write(stored.read_quantised())
        elif len(stored.shape) == 1 and (round_vectors or self.dtype == FP8):
            destination.write(rounded(stored.read(), self.unquantised_dtype))
        else:
            destination.write(stored.read())
        self._kernels.wait()  # its owner may change it next, on another stream

    def _register(
        self, matrix: Matrix, modules: Mapping[str, int], inputs: int, bias: bool
    ) -> None:
        self.matrices.append(matrix)
        first_row, quantised = 0, self.dtype == FP8
        for module, rows in modules.items():
            write = partial(matrix.write_rows, first_row)
            self._destinations[f"{module}.weight"] = _Destination((rows, inputs), write, quantised)
            if bias:
                write = partial(matrix.write_bias, first_row)
                self._destinations[f"{module}.bias"] = _Destination((rows,), write)
            first_row += rows
