"""Allocates a model's weights, and knows where each of a checkpoint's tensors goes in them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from rollout_engine.errors import CheckpointError
from rollout_engine.kernels.protocol import Kernels, Matrix

Shape = tuple[int, ...]


@dataclass(frozen=True)
class _Destination:
    shape: Shape
    write: Callable[[Tensor], object]


class Parameters:
    def __init__(self, kernels: Kernels, dtype: torch.dtype) -> None:
        self._kernels = kernels
        self.dtype = dtype
        self._destinations: dict[str, _Destination] = {}

    def vector(self, module: str, size: int) -> Tensor:
        vector = torch.zeros(size, dtype=torch.float32, device="cpu")
        self._destinations[f"{module}.weight"] = _Destination((size,), vector.copy_)
        return vector

    def matrix(
        self, modules: Mapping[str, int], inputs: int, bias: bool = False, gated: bool = False
    ) -> Matrix:
        """One matrix for several linear modules with the same input, given with their outputs."""
        rows = sum(modules.values())
        matrix = self._kernels.new_matrix(rows // 2 if gated else rows, inputs, self.dtype, gated)
        first_row = 0
        for module, outputs in modules.items():
            write = partial(matrix.write_rows, first_row)
            self._destinations[f"{module}.weight"] = _Destination((outputs, inputs), write)
            if bias:
                write = partial(matrix.write_bias, first_row)
                self._destinations[f"{module}.bias"] = _Destination((outputs,), write)
            first_row += outputs
        return matrix

    def check(self, shapes: Mapping[str, Shape]) -> None:
        """Refuses anything but exactly the model's tensors."""
        for problem, names in (
            ("tensors that its config does not describe", shapes.keys() - self._destinations),
            ("missing tensors", self._destinations.keys() - shapes),
        ):
            if names:
                listed = ", ".join(sorted(names)[:3]) + (", ..." if len(names) > 3 else "")
                raise CheckpointError(f"the model has {len(names)} {problem}: {listed}")
        for name, shape in shapes.items():
            if shape != (expected := self._destinations[name].shape):
                raise CheckpointError(f"{name} has shape {shape}, but the config says {expected}")

    def write(self, name: str, tensor: Tensor) -> None:
        self._destinations[name].write(tensor)
