"""One tile of x @ W.T, which plain products and those of experts compute alike.

The weights are the left operand, so a tile is [outputs, rows]. Hopper's wgmma needs 64 rows on the
left, and this way one token and a thousand go through the same instruction.

In FP8 and int8, each block of 128 inputs is summed on the tensor cores, and then scaled and added
in fp32.
"""

import math

import triton
import triton.language as tl

from rollout_engine.kernels.cuda.fp8 import quantise_results
from rollout_engine.kernels.cuda.language import Block, Pointer, Scalar, dot, narrow
from rollout_engine.kernels.cuda.matrix import GATE_RUN

RUN = tl.constexpr(GATE_RUN)
GELU_SLOPE, GELU_CUBIC = tl.constexpr(2 * math.sqrt(2 / math.pi)), tl.constexpr(0.044715)


@triton.jit
def gate_logit(gate: Block, GELU: tl.constexpr) -> Block:
    """Both activations are `gate` times the sigmoid of this."""
    return (gate + gate * gate * gate * GELU_CUBIC) * GELU_SLOPE if GELU else gate


@triton.jit
def act_and_mul(gate: Block, up: Block, GELU: tl.constexpr) -> Block:
    return gate / (1 + tl.exp(-gate_logit(gate, GELU))) * up


@triton.jit
def rows_from(first: Scalar, end: Scalar, COUNT: tl.constexpr) -> Block:
    """The indices of a tile's rows. Past the matrix's edge, it reads the last row again."""
    return tl.minimum(first + tl.arange(0, COUNT), end - 1)


@triton.jit
def apply_gate(tile: Block, GELU: tl.constexpr) -> Block:
    """Turns the sums of a gated matrix's rows into half as many outputs."""
    OUTPUTS: tl.constexpr = tile.shape[0] // 2
    runs = tl.reshape(tile, (OUTPUTS // RUN, 2, RUN, tile.shape[1]))
    gate, up = tl.split(tl.permute(runs, (0, 2, 3, 1)))
    return tl.reshape(act_and_mul(gate, up, GELU), (OUTPUTS, tile.shape[1]))


@triton.jit
def _load_block(
    matrix: Pointer,
    first_row: Scalar,
    row: Block,
    start: Scalar,
    end: Scalar,
    inputs: Scalar,
    STEP: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    TMA: tl.constexpr,
) -> Block:
    """[rows, STEP] from input `start` on, with zeros from `end` on."""
    if TMA:  # the copy engine fills whatever lies outside the matrix with zeros
        block = matrix.load([first_row, tl.where(start < end, start, inputs)])
    else:
        # Rounding changes nothing, but shows the compiler that it may load whole vectors.
        start, end = start // ALIGNMENT * ALIGNMENT, end // ALIGNMENT * ALIGNMENT
        k = tl.arange(0, STEP)[None, :]
        at = matrix + row[:, None].to(tl.int64) * inputs + start + k
        block = tl.load(at, k < end - start, 0.0)
    return block


@triton.jit
def multiply_step(
    total: Block,
    x: Pointer,
    x_scales: Pointer,
    first_row: Scalar,
    row: Block,
    weight: Pointer,
    scales: Pointer,
    scale_rows: Pointer,
    first_weight_row: Scalar,
    weight_row: Block,
    inputs: Scalar,
    start: Scalar,
    end: Scalar,
    STEP: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    TMA: tl.constexpr,
) -> Block:
    """Adds the products of STEP inputs from `start` on. Those from `end` on add exact zeros."""
    tokens = tl.trans(_load_block(x, first_row, row, start, end, inputs, STEP, ALIGNMENT, TMA))
    weights = _load_block(
        weight, first_weight_row, weight_row, start, end, inputs, STEP, ALIGNMENT, TMA
    )
    if scales is None:
        total = dot(weights, tokens, total)
    else:
        groups = (inputs + STEP - 1) // STEP
        group = tl.minimum(start // STEP, groups - 1)
        weight_scale = tl.load(scales + tl.load(scale_rows + weight_row) * groups + group)
        x_scale = tl.load(x_scales + row.to(tl.int64) * groups + group)
        if weights.dtype == tl.int8:
            block = tl.dot(weights, tokens).to(tl.float32)
        else:
            block = dot(weights, tokens, tl.full(total.shape, 0, tl.float32))
        total += block * (weight_scale[:, None] * x_scale[None, :])
    return total


@triton.jit
def store_tile(
    total: Block,
    y: Pointer,
    y_scales: Pointer,
    row: Block,
    real_row: Block,
    output_tile: Scalar,
    outputs: Scalar,
    row_stride: Scalar,
) -> None:
    """If the result is quantised, the tile's outputs must be one whole group."""
    OUTPUTS: tl.constexpr = total.shape[0]
    output = output_tile * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    row, real_row = row[None, :].to(tl.int64), real_row[None, :]
    if y_scales is None:
        results = narrow(total, y.dtype.element_ty)
    else:
        results, scale = quantise_results(total, output < outputs, 0)
        groups = (outputs + OUTPUTS - 1) // OUTPUTS
        tl.store(y_scales + row * groups + output_tile, scale, real_row)
    tl.store(y + row * row_stride + output, results, real_row & (output < outputs))
