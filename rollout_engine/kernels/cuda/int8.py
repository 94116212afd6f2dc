"""The quantiser of kernels/int8.py."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout_engine.arrays import ceil_div
from rollout_engine.kernels import int8
from rollout_engine.kernels.cuda.fp8 import LEAST_PEAK_BITS, SIDE, load_groups, peak_bits
from rollout_engine.kernels.cuda.language import Block, Pointer, Scalar
from rollout_engine.kernels.cuda.target import Target
from rollout_engine.kernels.quantised import GROUPS, INT8, Quantised, scales_shape

LARGEST, RUN, SCALE_OF_PEAK = map(tl.constexpr, (int8.LARGEST, int8.RUN, int8.SCALE_OF_PEAK))
_ROWS = 16


def quantise(target: Target, x: Tensor, bounds_pairs: bool) -> Quantised:
    """`bounds_pairs` is for activations."""
    codes = target.empty(tuple(x.shape), INT8)
    scales = target.empty(scales_shape(x.shape, GROUPS), torch.float32)
    grid = (ceil_div(len(x), _ROWS), scales.shape[1])
    target.launch(
        _quantise_int8,
        grid,
        x,
        codes,
        scales,
        *x.shape,
        *x.stride(),
        ROWS=_ROWS,
        BOUNDS_PAIRS=bounds_pairs,
    )
    return Quantised(codes, scales, GROUPS)


@triton.jit
def _hadamard(x: Block, DISTANCE: tl.constexpr = 1) -> Block:
    if DISTANCE < RUN:
        pairs = tl.reshape(x, (x.shape[0], SIDE // (2 * DISTANCE), 2, DISTANCE))
        low, high = tl.split(tl.permute(pairs, (0, 1, 3, 2)))
        mixed = tl.permute(tl.join(low + high, low - high), (0, 1, 3, 2))
        x = _hadamard(tl.reshape(mixed, x.shape), 2 * DISTANCE)
    return x


@triton.jit(do_not_specialize=["rows"])
def _quantise_int8(
    x: Pointer,
    codes: Pointer,
    scales: Pointer,
    rows: Scalar,
    columns: Scalar,
    row_stride: Scalar,
    column_stride: Scalar,
    ROWS: tl.constexpr,
    BOUNDS_PAIRS: tl.constexpr,
) -> None:
    group, groups = tl.program_id(1), tl.num_programs(1)
    values, row, column, inside = load_groups(x, rows, columns, row_stride, column_stride, ROWS)
    rotated = _hadamard(values)
    bits = tl.maximum(peak_bits(rotated, 1), LEAST_PEAK_BITS)
    if BOUNDS_PAIRS:
        even, odd = tl.split(tl.reshape(rotated, (ROWS, SIDE // 2, 2)))
        bits = tl.maximum(bits, peak_bits(even + odd, 1))
    peak = bits.to(tl.float32, bitcast=True)
    scale = peak * SCALE_OF_PEAK
    tl.store(scales + row * groups + group, scale + (scale - scale), row < rows)
    # Adding 1.5 * 2^23 rounds to an integer, which it leaves in the low bits.
    anchored = rotated * (tl.math.div_rn(1.0, peak) * LARGEST) + 12582912.0
    tl.store(
        codes + row * columns + column, anchored.to(tl.int32, bitcast=True).to(tl.int8), inside
    )
