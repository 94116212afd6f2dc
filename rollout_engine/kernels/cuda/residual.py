"""The residual stream, which stays in fp32: its start, and each addition with the next norm."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout_engine.kernels.cuda.fp8 import new_operand, pointers, store_quantised
from rollout_engine.kernels.cuda.language import Pointer, Scalar, narrow, padded, widen
from rollout_engine.kernels.cuda.partial_sums import add_up_to, as_partial_sums, load_sum
from rollout_engine.kernels.cuda.target import Target
from rollout_engine.kernels.quantised import Operand
from rollout_engine.kernels.sum_tree import PartialSums, Sums

_MOST_LOADED = 1 << 16  # values for one program. More would not fit a multiprocessor's registers


def embed(target: Target, tokens: Tensor, table: Tensor, scale: float) -> Tensor:
    rows, size = len(tokens), table.shape[1]
    residual = target.empty((rows, size), torch.float32)
    target.launch(_embed, (rows,), tokens, table, residual, float(scale), size, **_shape(size))
    return residual


def add_rms_norm(
    target: Target,
    x: Sums | None,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    dtype: torch.dtype,
) -> Operand:
    rows, size = residual.shape
    y = new_operand(target, (rows, size), dtype)
    sums = None if x is None else _loadable(target, x)
    target.launch(
        _add_rms_norm,
        (rows,),
        *(sums.nodes if sums else None, residual, weight, *pointers(y), eps, size),
        FANOUTS=sums.fanouts if sums else (),
        **_shape(size),
    )
    return y


def rms_norm(target: Target, x: Sums, weight: Tensor, eps: float) -> Tensor:
    sums = _loadable(target, x)
    _, rows, size = sums.nodes.shape
    y = target.empty((rows, size), torch.float32)
    arguments = (sums.nodes, None, weight, y, None, eps, size)
    target.launch(_add_rms_norm, (rows,), *arguments, FANOUTS=sums.fanouts, **_shape(size))
    return y


def _loadable(target: Target, x: Sums) -> PartialSums:
    """Many nodes of wide rows are added in a launch of their own, which changes no bit."""
    sums = as_partial_sums(x)
    nodes, _, size = sums.nodes.shape
    return sums if nodes * padded(size) <= _MOST_LOADED else add_up_to(target, sums, 0)


def _shape(size: int) -> dict[str, int]:
    """One program for each row, whose order of summing follows from the size alone."""
    return {"BLOCK": padded(size), "num_warps": min(max(padded(size) // 512, 1), 16)}


@triton.jit
def _embed(
    tokens: Pointer,
    table: Pointer,
    residual: Pointer,
    scale: Scalar,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    values = tl.load(table + tl.load(tokens + row).to(tl.int64) * SIZE + column, column < SIZE)
    tl.store(residual + row * SIZE + column, widen(values) * scale, column < SIZE)


@triton.jit
def _add_rms_norm(
    x: Pointer,
    residual: Pointer,
    weight: Pointer,
    y: Pointer,
    y_scales: Pointer,
    eps: Scalar,
    SIZE: tl.constexpr,
    FANOUTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at, inside = row * SIZE + column, column < SIZE
    if x is None:
        total = tl.load(residual + at, inside, 0.0)
    else:
        total = load_sum(x + at, inside, tl.num_programs(0).to(tl.int64) * SIZE, FANOUTS)
        if residual is not None:
            total += tl.load(residual + at, inside, 0.0)
            tl.store(residual + at, total, inside)
    normed = total * tl.rsqrt(tl.sum(total * total) / SIZE + eps) * tl.load(weight + column, inside)
    if y_scales is None:
        tl.store(y + at, narrow(normed, y.dtype.element_ty), inside)
    else:
        store_quantised(normed, y, y_scales, row, 0, SIZE)
