"""A mixture of experts in five launches, none of which the host waits for, so graphs can hold it.

A pair is a row and one of its experts. The products are `matmul`'s, on each expert's list of pairs,
and a row's results are added in the order of its choices.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout_engine.kernels.cuda import matmul
from rollout_engine.kernels.cuda.language import INFINITY, Pointer, Scalar, bound, padded, widen
from rollout_engine.kernels.cuda.matmul import CudaMatrix, Pairs
from rollout_engine.kernels.cuda.target import Target
from rollout_engine.kernels.fp8 import Operand, plain
from rollout_engine.kernels.layout import ceil_div
from rollout_engine.kernels.protocol import Matrix

_BLOCK = 1024


@dataclass(frozen=True)
class CudaExpert:
    """A run of rows in a matrix that stacks all the experts of a layer."""

    stack: CudaMatrix
    first_row: int

    def write_rows(self, first_row: int, rows: Operand) -> None:
        self.stack.write_rows(self.first_row + first_row, rows)

    def write_bias(self, first_row: int, bias: Tensor) -> None:
        self.stack.write_bias(self.first_row + first_row, bias)


def route(target: Target, scores: Tensor, normalise: bool, chosen: Tensor) -> Tensor:
    (rows, experts), count = scores.shape, chosen.shape[1]
    weights = target.empty((rows, count), torch.float32)
    sizes = (experts, count, normalise, padded(experts), padded(count))
    target.launch(_route, (rows,), scores, chosen, weights, *sizes, num_warps=1)
    return weights


def mix(
    target: Target,
    x: Operand,
    chosen: Tensor,
    weights: Tensor,
    gate_up: Sequence[Matrix],
    down: Sequence[Matrix],
) -> Tensor:
    (rows, count), experts = chosen.shape, len(down)
    lists, lengths = (target.empty(shape, torch.int32) for shape in ((experts, rows), (experts,)))
    target.launch(_list_pairs, (experts,), chosen, lists, lengths, rows, count, _BLOCK)
    first, second = _stack(gate_up), _stack(down)
    inner = matmul.linear(target, x, first, second.weight.dtype, Pairs(lists, lengths, count))
    results = plain(matmul.linear(target, inner, second, torch.float32, Pairs(lists, lengths, 1)))
    size = results.shape[1]
    y = target.empty((rows, size), torch.float32)
    target.launch(_add_up, (rows, ceil_div(size, _BLOCK)), results, weights, y, size, count, _BLOCK)
    return y


def _stack(experts: Sequence[Matrix]) -> CudaMatrix:
    assert isinstance(experts[0], CudaExpert)
    return experts[0].stack


@triton.jit
def _route(
    scores: Pointer,
    chosen: Pointer,
    weights: Pointer,
    EXPERTS: tl.constexpr,
    COUNT: tl.constexpr,
    NORMALISE: tl.constexpr,
    BLOCK: tl.constexpr,
    PLACES: tl.constexpr,
) -> None:
    row, expert, place = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.arange(0, PLACES)
    free = expert < EXPERTS
    score = tl.where(free, widen(tl.load(scores + row * EXPERTS + expert, free, 0.0)), -INFINITY)
    rank = tl.where(score == score, score, -INFINITY)  # a row of NaN still needs real experts
    share = tl.exp(score - tl.max(rank))
    best, kept = tl.full((PLACES,), 0, tl.int32), tl.full((PLACES,), 0, tl.float32)
    for i in tl.static_range(COUNT):
        peak = tl.max(tl.where(free, rank, -INFINITY))
        winner = tl.min(tl.where(free & (rank == peak), expert, BLOCK))
        free &= expert != winner
        best = tl.where(place == i, winner, best)
        kept = tl.where(place == i, tl.sum(tl.where(expert == winner, share, 0.0)), kept)
    total = tl.sum(share)
    if NORMALISE:
        total = tl.sum(kept) + (total - total)  # a NaN must reach the logits
    tl.store(chosen + row * COUNT + place, best, place < COUNT)
    tl.store(weights + row * COUNT + place, kept / total, place < COUNT)


@triton.jit(do_not_specialize=["rows"])
def _list_pairs(
    chosen: Pointer,
    lists: Pointer,
    lengths: Pointer,
    rows: Scalar,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    expert, length = tl.program_id(0), 0
    lists += expert.to(tl.int64) * rows
    for start in range(0, bound(tl.cast(rows * COUNT, tl.int32)), BLOCK):
        pair = start + tl.arange(0, BLOCK)
        own = tl.load(chosen + pair, pair < rows * COUNT, -1) == expert
        tl.store(lists + length + tl.cumsum(own.to(tl.int32), 0) - 1, pair, own)
        length += tl.sum(own.to(tl.int32))
    tl.store(lengths + expert, length)


@triton.jit
def _add_up(
    results: Pointer,
    weights: Pointer,
    y: Pointer,
    SIZE: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.full((BLOCK,), 0, tl.float32)
    for i in tl.static_range(COUNT):
        pair = row * COUNT + i
        total += tl.load(weights + pair) * tl.load(results + pair * SIZE + column, column < SIZE)
    tl.store(y + row * SIZE + column, total, column < SIZE)
