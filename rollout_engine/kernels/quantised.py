"""What FP8 and int8 share: codes of one byte, and an fp32 scale for each block of them.

Blocks are counted from the first row and column, so those at the far edges may be smaller.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from rollout_engine.arrays import ceil_div

FP8, INT8 = torch.float8_e4m3fn, torch.int8
QUANTISED = (FP8, INT8)
LEAST_PEAK = 2.0**-100  # keeps the scale of zeros a normal float, yet spares the tiniest gradients
SIDE = 128

Tiling: TypeAlias = tuple[int, int]  # a block's rows and columns
BLOCKS: Tiling = (SIDE, SIDE)  # of FP8 weights
GROUPS: Tiling = (1, SIDE)  # of activations and their gradients, and of int8 weights
TOKEN_GROUPS: Tiling = (SIDE, 1)  # of activations and their gradients, for a weight's gradient


@dataclass(frozen=True)
class Quantised:
    codes: Tensor
    scales: Tensor
    tiling: Tiling

    def transposed(self) -> "Quantised":
        return Quantised(self.codes.T, self.scales.T, self.tiling[::-1])

    def dequantise(self) -> Tensor:
        """In int8, these are the rotated values."""
        return self.codes.float().mul_(spread(self.scales, self.tiling, self.codes.shape))


Operand: TypeAlias = Tensor | Quantised
Quantiser: TypeAlias = Callable[[Tensor], Quantised]


class Quantisers(NamedTuple):
    """One format's, for the two sides of a product."""

    weights: Quantiser
    activations: Quantiser


def plain(operand: Operand) -> Tensor:
    """Where nothing can have been quantised."""
    assert isinstance(operand, Tensor)
    return operand


def unquantised_dtype(dtype: torch.dtype) -> torch.dtype:
    """Of the tensors that a model of `dtype` does not quantise, such as its embedding."""
    return torch.bfloat16 if dtype in QUANTISED else dtype


def scales_shape(shape: Sequence[int], tiling: Tiling) -> tuple[int, int]:
    return ceil_div(shape[0], tiling[0]), ceil_div(shape[1], tiling[1])


def peaks_of(x: Tensor, tiling: Tiling) -> Tensor:
    """The largest magnitude in each block."""
    (height, width), (rows, columns) = tiling, scales_shape(x.shape, tiling)
    padded = functional.pad(x.abs(), (0, -x.shape[1] % width, 0, -x.shape[0] % height))
    return padded.reshape(rows, height, columns, width).amax((1, 3)).clamp(min=LEAST_PEAK)


def spread(scales: Tensor, tiling: Tiling, shape: Sequence[int]) -> Tensor:
    """A scale for each value."""
    for axis, side in enumerate(tiling):
        if side > 1:
            scales = scales.repeat_interleave(side, axis).narrow(axis, 0, shape[axis])
    return scales
