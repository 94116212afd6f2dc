"""The one definition of int8, for weights and activations. Faster quantisers give the same bits.

A few activations are far larger than the rest, and would leave the rest of their block few codes.
So each run of 32 values is first rotated by the Hadamard transform, which spreads a large value
over the run. The weights get the same rotation, so it leaves their products as they were.
"""

import math

import torch
from torch import Tensor

from rollout_engine.kernels.quantised import GROUPS, INT8, Quantised, peaks_of, spread

LARGEST = 127
RUN = 32
SCALE_OF_PEAK = 1 / (LARGEST * math.sqrt(RUN))  # the transform's sums are that root too large


def quantise_weights(x: Tensor) -> Quantised:
    """Rows must be whole runs. A NaN or an infinity makes its block's scale NaN."""
    rotated = _hadamard(x.float())
    return _round(rotated, peaks_of(rotated, GROUPS))


def quantise_activations(x: Tensor) -> Quantised:
    """The same, but the sum of each pair of neighbours must fit a code too.

    Then the pair's products with any two bytes add up within 16 bits. AVX2's fastest integer
    product needs that, and it costs the activations less than half a bit.
    """
    rotated = _hadamard(x.float())
    pairs = (rotated[:, ::2] + rotated[:, 1::2]).repeat_interleave(2, dim=1)
    return _round(rotated, peaks_of(rotated.abs().maximum(pairs.abs()), GROUPS))


def _round(rotated: Tensor, peaks: Tensor) -> Quantised:
    codes = (rotated * spread(peaks.reciprocal() * LARGEST, GROUPS, rotated.shape)).round()
    scales = peaks * SCALE_OF_PEAK
    return Quantised(codes.to(INT8), scales + (scales - scales), GROUPS)


def _hadamard(x: Tensor) -> Tensor:
    """Replaces pairs by their sum and their difference: neighbours first, and then farther ones."""
    shape, distance = x.shape, 1
    while distance < RUN:
        low, high = x.reshape(-1, 2, distance).unbind(1)
        x, distance = torch.stack([low + high, low - high], dim=1), 2 * distance
    return x.reshape(shape)
