"""The gradients of RMSNorm, in one pass over the rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout_engine.arrays import ceil_div
from rollout_engine.kernels.cuda.language import MAX_REGISTERS, Pointer, Scalar, bound, padded
from rollout_engine.kernels.cuda.target import Target

_TILE = 2048  # elements. A head's norm has short rows, and takes several at a time
_PROGRAMS_ON_A_MULTIPROCESSOR = 4


def rms_norm_backward(
    target: Target, x: Tensor, weight: Tensor, eps: float, dy: Tensor
) -> tuple[Tensor, Tensor]:
    """Each program sums the weight's gradient over its own rows, which needs no atomics."""
    rows, size = x.shape
    together = ceil_div(_TILE, padded(size))
    programs = min(ceil_div(rows, together), _PROGRAMS_ON_A_MULTIPROCESSOR * target.multiprocessors)
    dx, dweights = (target.empty((count, size), torch.float32) for count in (rows, programs))
    target.launch(
        _rms_norm_backward,
        (programs,),
        *(x, weight, dy, dx, dweights, eps, rows, size, together, padded(size)),
        num_warps=8,
        maxnreg=MAX_REGISTERS,
    )
    return dx, dweights.sum(0)


@triton.jit(do_not_specialize=["rows"])
def _rms_norm_backward(
    x: Pointer,
    weight: Pointer,
    dy: Pointer,
    dx: Pointer,
    dweights: Pointer,
    eps: Scalar,
    rows: Scalar,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    program, column = tl.program_id(0), tl.arange(0, BLOCK)
    factors = tl.load(weight + column, column < SIZE, 0.0)[None, :]
    dweight = tl.full((ROWS, BLOCK), 0, tl.float32)
    for first in range(bound(program * ROWS), bound(rows), bound(tl.num_programs(0) * ROWS)):
        row = tl.cast(first, tl.int64) + tl.arange(0, ROWS)[:, None]
        at, inside = row * SIZE + column[None, :], (row < rows) & (column[None, :] < SIZE)
        values, d = tl.load(x + at, inside, 0.0), tl.load(dy + at, inside, 0.0)
        scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / SIZE + eps)
        unit, scaled = tl.where(inside, values * scale, 0.0), d * factors
        along = tl.sum(scaled * unit, 1, keep_dims=True) / SIZE
        tl.store(dx + at, (scaled - unit * along) * scale, inside)
        dweight += d * unit
    tl.store(dweights + program * SIZE + column, tl.sum(dweight, 0), column < SIZE)
