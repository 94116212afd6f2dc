"""Allocates a model's weights, and knows where each of a checkpoint's tensors goes in them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rollout_engine.kernels.fp8 import FP8, unquantised_dtype
from rollout_engine.kernels.protocol import Matrix, Operations
from rollout_engine.kernels.rounding import rounded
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
        self._destinations: dict[str, _Destination] = {}

    def vector(self, module: str, size: int) -> Tensor:
        vector = torch.zeros(size, dtype=torch.float32, device=self._kernels.device)
        self._destinations[f"{module}.weight"] = _Destination((size,), vector.copy_)
        return vector

    def table(self, module: str, tokens: int, size: int) -> Matrix:
        """The embedding or the head."""
        table = self._kernels.new_matrix([tokens], size, self.unquantised_dtype)
        write = partial(table.write_rows, 0)
        self._destinations[f"{module}.weight"] = _Destination((tokens, size), write)
        return table

    def matrix(
        self, modules: Mapping[str, int], inputs: int, bias: bool = False, gated: bool = False
    ) -> Matrix:
        """One matrix for several linear modules with the same input, given with their outputs."""
        quantised = self.dtype == FP8
        matrix = self._kernels.new_matrix(list(modules.values()), inputs, self.dtype, gated)
        first_row = 0
        for module, outputs in modules.items():
            write = partial(matrix.write_rows, first_row)
            self._destinations[f"{module}.weight"] = _Destination(
                (outputs, inputs), write, quantised
            )
            if bias:
                write = partial(matrix.write_bias, first_row)
                self._destinations[f"{module}.bias"] = _Destination((outputs,), write)
            first_row += outputs
        return matrix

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
