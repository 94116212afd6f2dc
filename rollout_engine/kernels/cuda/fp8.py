"""The quantiser of kernels/fp8.py: inside the kernels that feed a product, and on its own."""

import struct

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout_engine.arrays import ceil_div
from rollout_engine.kernels import fp8, quantised
from rollout_engine.kernels.cuda.language import Block, Pointer, Scalar, narrow, widen
from rollout_engine.kernels.cuda.target import Target
from rollout_engine.kernels.quantised import (
    FP8,
    GROUPS,
    Operand,
    Quantised,
    Tiling,
    scales_shape,
    unquantised_dtype,
)

SIDE, LARGEST = tl.constexpr(quantised.SIDE), tl.constexpr(fp8.LARGEST)
LEAST_PEAK_BITS = tl.constexpr(struct.unpack("i", struct.pack("f", quantised.LEAST_PEAK))[0])
_ROWS_OF_GROUPS = 32


def result_dtype(weights: torch.dtype) -> torch.dtype:
    """Of a kernel's result that a product reads next. Only FP8 is quantised as it is stored."""
    return FP8 if weights == FP8 else unquantised_dtype(weights)


def new_operand(target: Target, shape: tuple[int, int], dtype: torch.dtype) -> Operand:
    values = target.empty(shape, dtype)
    if dtype != FP8:
        return values
    return Quantised(values, target.empty(scales_shape(shape, GROUPS), torch.float32), GROUPS)


def pointers(operand: Operand) -> tuple[Tensor, Tensor | None]:
    """As kernels take it: the values, and their scales if they have any."""
    return (operand, None) if isinstance(operand, Tensor) else (operand.codes, operand.scales)


def quantise(target: Target, x: Tensor, tiling: Tiling) -> Quantised:
    """`x` may have any strides. The codes of a group lie together, as a product needs them."""
    if tiling[1] == 1:
        return quantise(target, x.T, tiling[::-1]).transposed()
    codes = target.empty(tuple(x.shape), FP8)
    scales = target.empty(scales_shape(x.shape, tiling), torch.float32)
    rows = max(tiling[0], _ROWS_OF_GROUPS)
    target.launch(
        _quantise,
        (ceil_div(len(x), rows), scales.shape[1]),
        *(x, codes, scales, *x.shape, *x.stride()),
        ROWS=rows,
        ONE_SCALE=tiling[0] > 1,
        num_warps=rows // 8,
    )
    return Quantised(codes, scales, tiling)


@triton.jit
def peak_bits(x: Block, AXIS: tl.constexpr) -> Block:
    """Magnitudes are compared as integers, where NaN is the largest and so reaches the scale."""
    return tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, AXIS, keep_dims=True)


@triton.jit
def scale_of(peak: Block) -> Block:
    scale = tl.maximum(peak, LEAST_PEAK_BITS).to(tl.float32, bitcast=True) * (1 / LARGEST)
    return scale + (scale - scale)  # turns infinity into NaN


@triton.jit
def encode(x: Block, scale: Block) -> Block:
    """Rounds by arithmetic, to nearest with ties to even: the interpreter's own cast is wrong."""
    x, scale = tl.broadcast(x, scale)
    scaled = tl.math.div_rn(x, scale)
    bits = scaled.to(tl.int32, bitcast=True)
    magnitude = tl.minimum(bits & 0x7FFFFFFF, 0x43E00000)  # 448
    normal = ((magnitude + 0x7FFFF + (magnitude >> 20 & 1)) >> 20) - ((127 - 7) << 3)
    # Floats near 2^14 are spaced as the subnormals are, so adding it rounds.
    anchored = magnitude.to(tl.float32, bitcast=True) + 16384.0
    subnormal = anchored.to(tl.int32, bitcast=True) & 0xF
    code = tl.where(magnitude < ((127 - 6) << 23), subnormal, normal)
    code = tl.where(scaled == scaled, code, 0x7F) | (bits >> 24 & 0x80)
    return code.to(tl.uint8).to(tl.float8e4nv, bitcast=True)


@triton.jit
def quantise_results(x: Block, inside: Block, AXIS: tl.constexpr) -> tuple[Block, Block]:
    """Groups along an axis, rounded first as they would be if a kernel stored them."""
    x = tl.where(inside, widen(narrow(x, tl.bfloat16)), 0.0)
    scale = scale_of(peak_bits(x, AXIS))
    return encode(x, scale), scale


@triton.jit
def store_quantised(
    run: Block, codes: Pointer, scales: Pointer, row: Scalar, first: Scalar, SIZE: tl.constexpr
) -> None:
    """Stores whole groups of a row of SIZE, from column `first` on."""
    WIDTH: tl.constexpr = min(run.shape[0], SIDE)
    COUNT: tl.constexpr = run.shape[0] // WIDTH
    start = first + tl.arange(0, COUNT)[:, None] * WIDTH
    column = start + tl.arange(0, WIDTH)[None, :]
    encoded, scale = quantise_results(tl.reshape(run, (COUNT, WIDTH)), column < SIZE, 1)
    tl.store(codes + row * SIZE + column, encoded, column < SIZE)
    tl.store(scales + row * ((SIZE + SIDE - 1) // SIDE) + start // SIDE, scale, start < SIZE)


@triton.jit
def load_groups(
    x: Pointer,
    rows: Scalar,
    columns: Scalar,
    row_stride: Scalar,
    column_stride: Scalar,
    ROWS: tl.constexpr,
) -> tuple[Block, Block, Block, Block]:
    """A quantiser's program takes one group of ROWS rows: their values, places and mask."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1).to(tl.int64) * SIDE + tl.arange(0, SIDE)[None, :]
    inside = (row < rows) & (column < columns)
    values = widen(tl.load(x + row * row_stride + column * column_stride, inside, 0.0))
    return values, row, column, inside


@triton.jit(do_not_specialize=["rows"])
def _quantise(
    x: Pointer,
    codes: Pointer,
    scales: Pointer,
    rows: Scalar,
    columns: Scalar,
    row_stride: Scalar,
    column_stride: Scalar,
    ROWS: tl.constexpr,
    ONE_SCALE: tl.constexpr,
) -> None:
    band, group, groups = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    values, row, column, inside = load_groups(x, rows, columns, row_stride, column_stride, ROWS)
    if ONE_SCALE:
        scale = scale_of(tl.max(peak_bits(values, 1)))
        tl.store(scales + band * groups + group, scale)
    else:
        scale = scale_of(peak_bits(values, 1))
        tl.store(scales + row * groups + group, scale, row < rows)
    tl.store(codes + row * columns + column, encode(values, scale), inside)
