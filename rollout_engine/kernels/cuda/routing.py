"""Chooses each row's experts, as `kernels/routing.py` defines it. A row takes one warp."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout_engine.kernels import routing
from rollout_engine.kernels.cuda.language import INFINITY, Block, Pointer, Scalar, padded
from rollout_engine.kernels.cuda.partial_sums import as_partial_sums, load_sum
from rollout_engine.kernels.cuda.target import Target
from rollout_engine.kernels.routing import SigmoidRouting
from rollout_engine.kernels.sum_tree import Sums

SUM_EPS = tl.constexpr(routing.SUM_EPS)
_NOBODY = tl.constexpr(2**31 - 1)


def route(
    target: Target, scores: Sums, normalise: bool, chosen: Tensor, sigmoid: SigmoidRouting | None
) -> Tensor:
    scores = as_partial_sums(scores)
    (_, rows, experts), count = scores.nodes.shape, chosen.shape[1]
    weights = target.empty((rows, count), torch.float32)
    common = (scores.nodes, chosen, weights, scores.fanouts, experts, count, normalise)
    if not sigmoid:
        target.launch(_route, (rows,), *common, padded(experts), padded(count), num_warps=1)
        return weights
    groups = sigmoid.groups if sigmoid.best_groups < sigmoid.groups else 1
    target.launch(
        _route_by_sigmoid,
        (rows,),
        *(*common, sigmoid.bias, float(sigmoid.scale)),
        GROUPS=groups,
        BEST_GROUPS=sigmoid.best_groups,
        PADDED_GROUPS=padded(groups),
        PADDED_MEMBERS=padded(experts // groups),
        PLACES=padded(count),
        num_warps=1,
    )
    return weights


@triton.jit
def _best(rank: Block, index: Block, free: Block, AXIS: tl.constexpr = None) -> tuple[Block, Block]:
    """The highest rank among the free, and the lowest index that has it."""
    peak = tl.max(tl.where(free, rank, -INFINITY), AXIS, keep_dims=AXIS is not None)
    first = tl.where(free & (rank == peak), index, _NOBODY)
    return peak, tl.min(first, AXIS, keep_dims=AXIS is not None)


@triton.jit
def _route(
    scores: Pointer,
    chosen: Pointer,
    weights: Pointer,
    FANOUTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    COUNT: tl.constexpr,
    NORMALISE: tl.constexpr,
    BLOCK: tl.constexpr,
    PLACES: tl.constexpr,
) -> None:
    row, expert, place = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.arange(0, PLACES)
    free, stride = expert < EXPERTS, tl.num_programs(0).to(tl.int64) * EXPERTS
    score = load_sum(scores + row * EXPERTS + expert, free, stride, FANOUTS)
    score = tl.where(free, score, -INFINITY)
    rank = tl.where(score == score, score, -INFINITY)  # a row of NaN still needs real experts
    share = tl.exp(score - tl.max(rank))
    best, kept = tl.full((PLACES,), 0, tl.int32), tl.full((PLACES,), 0, tl.float32)
    for i in tl.static_range(COUNT):
        _, winner = _best(rank, expert, free)
        free &= expert != winner
        best = tl.where(place == i, winner, best)
        kept = tl.where(place == i, tl.sum(tl.where(expert == winner, share, 0.0)), kept)
    total = tl.sum(share)
    if NORMALISE:
        total = tl.sum(kept) + (total - total)  # a NaN must reach the logits
    tl.store(chosen + row * COUNT + place, best, place < COUNT)
    tl.store(weights + row * COUNT + place, kept / total, place < COUNT)


@triton.jit
def _route_by_sigmoid(
    scores: Pointer,
    chosen: Pointer,
    weights: Pointer,
    FANOUTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    COUNT: tl.constexpr,
    NORMALISE: tl.constexpr,
    bias: Pointer,
    scale: Scalar,
    GROUPS: tl.constexpr,
    BEST_GROUPS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    PADDED_MEMBERS: tl.constexpr,
    PLACES: tl.constexpr,
) -> None:
    row, place = tl.program_id(0).to(tl.int64), tl.arange(0, PLACES)
    group, member = tl.arange(0, PADDED_GROUPS)[:, None], tl.arange(0, PADDED_MEMBERS)[None, :]
    expert = group * (EXPERTS // GROUPS) + member
    free = (group < GROUPS) & (member < EXPERTS // GROUPS)
    stride = tl.num_programs(0).to(tl.int64) * EXPERTS
    share = 1 / (1 + tl.exp(-load_sum(scores + row * EXPERTS + expert, free, stride, FANOUTS)))
    rank = share + tl.load(bias + expert, free, 0.0)
    spoilt = tl.sum(rank - rank)  # a NaN must reach the logits
    rank = tl.where(rank == rank, rank, -INFINITY)  # and its row still needs real experts

    if GROUPS > 1:
        first, leader = _best(rank, expert, free, 1)
        second, _ = _best(rank, expert, free & (expert != leader), 1)
        left_out = group < GROUPS
        for _i in tl.static_range(BEST_GROUPS):
            left_out &= group != _best(first + second, group, left_out)[1]
        free &= ~left_out

    best, kept, total = tl.full((PLACES,), 0, tl.int32), tl.full((PLACES,), 0, tl.float32), 0.0
    for i in tl.static_range(COUNT):
        _, winner = _best(rank, expert, free)
        won = free & (expert == winner)
        weight = tl.sum(tl.where(won, share, 0.0))
        free &= ~won
        best, kept = tl.where(place == i, winner, best), tl.where(place == i, weight, kept)
        total += weight
    if NORMALISE:
        kept /= total + SUM_EPS
    tl.store(chosen + row * COUNT + place, best, place < COUNT)
    tl.store(weights + row * COUNT + place, kept * scale + spoilt, place < COUNT)
