"""Multiplies each head of a row by a matrix of its own, in one launch for all the heads."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout_engine.arrays import ceil_div
from rollout_engine.kernels.cuda.language import Pointer, Scalar, dot, narrow, widen
from rollout_engine.kernels.cuda.matmul_configs import row_class, step_of
from rollout_engine.kernels.cuda.matmul_tile import rows_from
from rollout_engine.kernels.cuda.target import Target

_WIDTH = 64  # the least that wgmma takes on the left


def linear_per_head(target: Target, x: Tensor, weight: Tensor, heads: int) -> Tensor:
    """`weight` stacks the heads' matrices. `x` is rounded to its type as it is loaded."""
    rows, outputs, inputs = len(x), len(weight) // heads, weight.shape[1]
    y = target.empty((rows, heads * outputs), torch.float32)
    tile_rows = min(row_class(rows), 32 if weight.dtype == torch.float32 else 64)
    target.launch(
        _linear_per_head,
        (ceil_div(rows, tile_rows) * ceil_div(outputs, _WIDTH), heads),
        *(x, weight, y, rows, heads, outputs, inputs),
        ROWS=tile_rows,
        WIDTH=_WIDTH,
        STEP=step_of(weight.dtype),
        num_stages=3,
    )
    return y


@triton.jit(do_not_specialize=["rows"])
def _linear_per_head(
    x: Pointer,
    weight: Pointer,
    y: Pointer,
    rows: Scalar,
    HEADS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    # The tiles that read the same rows run at about the same time, so those stay in L2.
    OUTPUT_TILES: tl.constexpr = (OUTPUTS + WIDTH - 1) // WIDTH
    tile, head = tl.program_id(0), tl.program_id(1)
    first_row, first_output = tile // OUTPUT_TILES * ROWS, tile % OUTPUT_TILES * WIDTH
    x += (rows_from(first_row, rows, ROWS).to(tl.int64)[:, None] * HEADS + head) * INPUTS
    weight += (head * OUTPUTS + rows_from(first_output, OUTPUTS, WIDTH))[:, None] * INPUTS
    total = tl.full((WIDTH, ROWS), 0, tl.float32)
    for start in range(0, INPUTS, STEP):
        k = start + tl.arange(0, STEP)[None, :]
        tokens = tl.load(x + k, k < INPUTS, 0.0)
        if tokens.dtype != weight.dtype.element_ty:
            tokens = narrow(widen(tokens), weight.dtype.element_ty)
        total = dot(tl.load(weight + k, k < INPUTS, 0.0), tl.trans(tokens), total)
    row = first_row + tl.arange(0, ROWS).to(tl.int64)[None, :]
    output = first_output + tl.arange(0, WIDTH)[:, None]
    tl.store(y + (row * HEADS + head) * OUTPUTS + output, total, (row < rows) & (output < OUTPUTS))
