"""How a matrix is stored, and what its product does with the sums."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from typing import Protocol

import torch
from torch import Tensor

from rollout_engine.kernels.quantised import BLOCKS, FP8, GROUPS, INT8, Operand
from rollout_engine.kernels.sum_tree import SumTree


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return "fp8" if dtype == FP8 else str(dtype).removeprefix("torch.")


def named_dtype(name: str) -> torch.dtype:
    return FP8 if name == "fp8" else getattr(torch, name)


@dataclass(frozen=True)
class WeightFormat:
    """The type of a matrix's elements, and the blocks that share a scale if it is quantised."""

    dtype: torch.dtype
    block: tuple[int, int] | None = None

    @classmethod
    def of(cls, dtype: torch.dtype) -> "WeightFormat":
        return cls(dtype, {FP8: BLOCKS, INT8: GROUPS}.get(dtype))

    @property
    def quantised(self) -> bool:
        return self.block is not None


class Epilogue(Enum):
    """What a product computes from its sums before it stores them."""

    NONE = auto()
    SWIGLU = auto()
    """silu(gate) * up. The matrix has the gate's rows, and then as many of the up projection."""
    GEGLU = auto()
    """The same with GELU, in its tanh approximation, in place of SiLU."""


@dataclass(frozen=True)
class MatrixSpec:
    """All that a back end needs to allocate a matrix and to choose its product."""

    parts: tuple[int, ...]
    """The rows of each linear module that it stacks."""
    tree: SumTree
    """The order in which the inputs are summed, which only the reference back end ignores."""
    weight_format: WeightFormat
    epilogue: Epilogue = Epilogue.NONE

    @classmethod
    def of(
        cls,
        parts: Iterable[int],
        inputs: int,
        dtype: torch.dtype,
        gated: bool = False,
        tree: SumTree | None = None,
    ) -> "MatrixSpec":
        epilogue = Epilogue.SWIGLU if gated else Epilogue.NONE
        return cls(tuple(parts), tree or SumTree(inputs), WeightFormat.of(dtype), epilogue)

    @property
    def inputs(self) -> int:
        return len(self.tree.terms)

    @property
    def gated(self) -> bool:
        return self.epilogue is not Epilogue.NONE


class Matrix(Protocol):
    """A linear layer's weights in a back end's own layout, filled in a run of rows at a time.

    A quantised matrix takes one of its parts at a time. In FP8, that may be quantised already.
    """

    def write_rows(self, first_row: int, rows: Operand) -> None: ...

    def write_bias(self, first_row: int, bias: Tensor) -> None: ...
