"""Operations with no sum along a row. They add up partial sums as they load them."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout_engine.arrays import ceil_div
from rollout_engine.kernels.cuda.fp8 import new_operand, pointers, store_quantised
from rollout_engine.kernels.cuda.language import Block, Pointer, narrow, widen
from rollout_engine.kernels.cuda.partial_sums import as_partial_sums, load_sum
from rollout_engine.kernels.cuda.target import Target
from rollout_engine.kernels.quantised import Operand
from rollout_engine.kernels.sum_tree import Sums

_BLOCK = 1024  # whole groups of FP8
_MOST_SOURCES = 4


def gather_columns(target: Target, sources: Sequence[Sums], columns: Tensor) -> Tensor:
    parts = list(map(as_partial_sums, sources))
    rows, size = parts[0].nodes.shape[1], len(columns)
    y = target.empty((rows, size), torch.float32)
    given = [each for x in parts for each in (x.nodes, x.nodes.shape[2], x.fanouts)]
    absent = [None, 0, ()] * (_MOST_SOURCES - len(parts))
    grid = (rows, ceil_div(size, _BLOCK))
    target.launch(_gather_columns, grid, columns, y, *given, *absent, size, _BLOCK)
    return y


def gate(target: Target, x: Tensor, gates: Tensor, dtype: torch.dtype) -> Operand:
    rows, size = x.shape
    y = new_operand(target, (rows, size), dtype)
    target.launch(_gate, (rows, ceil_div(size, _BLOCK)), x, gates, *pointers(y), size, _BLOCK)
    return y


def add_shared_expert(target: Target, mixed: Sums, shared: Sums, gates: Sums | None) -> Tensor:
    mixed, shared = as_partial_sums(mixed), as_partial_sums(shared)
    gates = None if gates is None else as_partial_sums(gates)
    _, rows, size = mixed.nodes.shape
    y = target.empty((rows, size), torch.float32)
    target.launch(
        _add_shared_expert,
        (rows, ceil_div(size, _BLOCK)),
        *(mixed.nodes, shared.nodes, gates.nodes if gates else None, y),
        *(mixed.fanouts, shared.fanouts, gates.fanouts if gates else (), size, _BLOCK),
    )
    return y


@triton.jit
def _row_of_sums(
    x: Pointer, column: Block, inside: Block, SIZE: tl.constexpr, FANOUTS: tl.constexpr
) -> Block:
    """The grid's first axis counts the rows."""
    row, rows = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    return load_sum(x + row * SIZE + column, inside, rows * SIZE, FANOUTS)


@triton.jit
def _take_from(
    values: Block, column: Block, x: Pointer, SIZE: tl.constexpr, FANOUTS: tl.constexpr
) -> tuple[Block, Block]:
    """Fills in the values that `x` has, and counts the columns from the next source's start."""
    if x is not None:
        inside = (column >= 0) & (column < SIZE)
        values = tl.where(inside, _row_of_sums(x, column, inside, SIZE, FANOUTS), values)
    return values, column - SIZE


@triton.jit
def _gather_columns(
    columns: Pointer,
    y: Pointer,
    a: Pointer,
    A_SIZE: tl.constexpr,
    A_FANOUTS: tl.constexpr,
    b: Pointer,
    B_SIZE: tl.constexpr,
    B_FANOUTS: tl.constexpr,
    c: Pointer,
    C_SIZE: tl.constexpr,
    C_FANOUTS: tl.constexpr,
    d: Pointer,
    D_SIZE: tl.constexpr,
    D_FANOUTS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    output = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values, column = tl.full((BLOCK,), 0, tl.float32), tl.load(columns + output, output < SIZE, -1)
    values, column = _take_from(values, column, a, A_SIZE, A_FANOUTS)
    values, column = _take_from(values, column, b, B_SIZE, B_FANOUTS)
    values, column = _take_from(values, column, c, C_SIZE, C_FANOUTS)
    values, column = _take_from(values, column, d, D_SIZE, D_FANOUTS)
    tl.store(y + tl.program_id(0).to(tl.int64) * SIZE + output, values, output < SIZE)


@triton.jit
def _gate(
    x: Pointer,
    gates: Pointer,
    y: Pointer,
    y_scales: Pointer,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    column = first + tl.arange(0, BLOCK)
    at, inside = row * SIZE + column, column < SIZE
    gated = widen(tl.load(x + at, inside)) / (1 + tl.exp(-widen(tl.load(gates + at, inside))))
    if y_scales is None:
        tl.store(y + at, narrow(gated, y.dtype.element_ty), inside)
    else:
        store_quantised(gated, y, y_scales, row, first, SIZE)


@triton.jit
def _add_shared_expert(
    mixed: Pointer,
    shared: Pointer,
    gates: Pointer,
    y: Pointer,
    MIXED_FANOUTS: tl.constexpr,
    SHARED_FANOUTS: tl.constexpr,
    GATE_FANOUTS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < SIZE
    total = _row_of_sums(shared, column, inside, SIZE, SHARED_FANOUTS)
    if gates is not None:
        only = tl.arange(0, 1)
        total /= 1 + tl.exp(-_row_of_sums(gates, only, only == 0, 1, GATE_FANOUTS))
    total += _row_of_sums(mixed, column, inside, SIZE, MIXED_FANOUTS)
    tl.store(y + tl.program_id(0).to(tl.int64) * SIZE + column, total, inside)
