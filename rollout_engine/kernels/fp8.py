"""The one definition of FP8, for rollouts and training. Faster quantisers give the same bits.

Values are E4M3 codes, and each block of them shares an fp32 scale. Blocks are counted from the
first row and column, so those at the far edges may be smaller.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from rollout_engine.arrays import ceil_div

FP8 = torch.float8_e4m3fn
LARGEST = 448.0
LEAST_PEAK = 2.0**-100  # keeps the scale of zeros a normal float, yet spares the tiniest gradients
SIDE = 128

Tiling: TypeAlias = tuple[int, int]  # a block's rows and columns
BLOCKS: Tiling = (SIDE, SIDE)  # of weights
GROUPS: Tiling = (1, SIDE)  # of activations and their gradients
TOKEN_GROUPS: Tiling = (SIDE, 1)  # of the same, for a weight's gradient


@dataclass(frozen=True)
class Quantised:
    codes: Tensor
    scales: Tensor
    tiling: Tiling

    def transposed(self) -> "Quantised":
        return Quantised(self.codes.T, self.scales.T, self.tiling[::-1])

    def dequantise(self) -> Tensor:
        return self.codes.float().mul_(_spread(self.scales, self.tiling, self.codes.shape))


Operand: TypeAlias = Tensor | Quantised
Quantiser: TypeAlias = Callable[[Tensor, Tiling], Quantised]


def plain(operand: Operand) -> Tensor:
    """Where nothing can have been quantised."""
    assert isinstance(operand, Tensor)
    return operand


def quantise(x: Tensor, tiling: Tiling) -> Quantised:
    """A NaN or an infinity makes its block's scale NaN, and so every product with that block."""
    x, (height, width) = x.float(), tiling
    padded = functional.pad(x.abs(), (0, -x.shape[1] % width, 0, -x.shape[0] % height))
    rows, columns = scales_shape(x.shape, tiling)
    peaks = padded.reshape(rows, height, columns, width).amax((1, 3))
    scales = peaks.clamp(min=LEAST_PEAK) * (1 / LARGEST)  # torch on a GPU would not divide
    scales += scales - scales  # turns infinity into NaN
    codes = (x / _spread(scales, tiling, x.shape)).clamp(-LARGEST, LARGEST).to(FP8)
    return Quantised(codes, scales, tiling)


def quantise_weight(weight: Tensor, quantiser: Quantiser) -> Quantised:
    """By way of bf16, so that a trainer's fp32 weights and their bf16 copy give the same codes."""
    return quantiser(weight.detach().to(unquantised_dtype(FP8)), BLOCKS)


def unquantised_dtype(dtype: torch.dtype) -> torch.dtype:
    """Of the embedding, the head, norms and biases, in a model of `dtype`."""
    return torch.bfloat16 if dtype == FP8 else dtype


def scales_shape(shape: Sequence[int], tiling: Tiling) -> tuple[int, int]:
    return ceil_div(shape[0], tiling[0]), ceil_div(shape[1], tiling[1])


class WeightScales:
    """Of a matrix that stacks several modules' weights, each quantised alone and written whole."""

    def __init__(
        self, parts: Sequence[int], inputs: int, device: torch.device, quantiser: Quantiser
    ) -> None:
        self._quantiser = quantiser
        heights = [scales_shape((part, inputs), BLOCKS)[0] for part in parts]
        starts = list(accumulate(heights, initial=0))
        self._start_at_row = dict(zip(accumulate(parts, initial=0), starts, strict=True))
        self.table = torch.zeros(
            starts[-1], ceil_div(inputs, SIDE), dtype=torch.float32, device=device
        )
        rows = [
            s + row // SIDE for s, part in zip(starts, parts, strict=False) for row in range(part)
        ]
        self.rows = torch.tensor(rows, dtype=torch.int32, device=device)
        """For each row of weights, its row of `table`."""

    def keep(self, first_row: int, weight: Operand) -> Tensor:
        """Records one module's scales, and returns its codes."""
        if isinstance(weight, Tensor):
            weight = quantise_weight(weight.to(self.table.device), self._quantiser)
        start = self._start_at_row[first_row]
        self.table[start : start + len(weight.scales)].copy_(weight.scales)
        return weight.codes


def _spread(scales: Tensor, tiling: Tiling, shape: Sequence[int]) -> Tensor:
    """A scale for each value."""
    for axis, side in enumerate(tiling):
        if side > 1:
            scales = scales.repeat_interleave(side, axis).narrow(axis, 0, shape[axis])
    return scales
