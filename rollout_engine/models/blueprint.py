"""A model's tensors by name and shape: enough to size it, and to check weights for it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import torch
from torch import Tensor

from rollout_engine.errors import WeightError
from rollout_engine.kernels.fp8 import Operand, unquantised_dtype
from rollout_engine.kernels.protocol import Operations
from rollout_engine.models.decoder import Decoder
from rollout_engine.models.names import is_projection
from rollout_engine.models.spec import ModelSpec
from rollout_engine.models.tensors import Shape


@dataclass(frozen=True)
class Blueprint:
    spec: ModelSpec
    dtype: torch.dtype
    tied: bool  # the head is the embedding, and has no name of its own

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        void = cast(Operations, _Void())
        return Decoder(self.spec, void, self.dtype, self.tied).parameters.shapes

    @property
    def unquantised_dtype(self) -> torch.dtype:
        return unquantised_dtype(self.dtype)

    @property
    def nbytes(self) -> int:
        return sum(
            math.prod(shape) * (self.dtype if is_projection(n) else self.unquantised_dtype).itemsize
            for n, shape in self.shapes.items()
        )

    def check(self, shapes: Mapping[str, Shape]) -> None:
        """Refuses anything but exactly the model's tensors."""
        for problem, names in (
            ("unknown", shapes.keys() - self.shapes),
            ("missing", self.shapes.keys() - shapes),
        ):
            if names:
                listed = ", ".join(sorted(names)[:3]) + (", ..." if len(names) > 3 else "")
                raise WeightError(f"{problem} tensors ({len(names)}): {listed}")
        for name, shape in shapes.items():
            self.check_one(name, shape)

    def check_one(self, name: str, shape: Shape) -> None:
        if name not in self.shapes:
            raise WeightError(f"unknown tensor {name}: the model's config describes none such")
        if shape != (expected := self.shapes[name]):
            raise WeightError(f"{name} has shape {shape}, but the config says {expected}")


class _Void:
    """As much of a back end as building a model takes, and its own matrix. It stores nothing."""

    device = torch.device("meta")

    def new_matrix(self, *shape: object, **more: object) -> "_Void":
        return self

    def new_experts(self, count: int, *shape: object) -> "list[_Void]":
        return [self] * count

    def write_rows(self, first_row: int, rows: Operand) -> None: ...

    def write_bias(self, first_row: int, bias: Tensor) -> None: ...
