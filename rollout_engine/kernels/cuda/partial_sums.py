"""Adds up the nodes of a `SumTree`: inside the kernel that reads a product's result, or alone."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout_engine.arrays import ceil_div
from rollout_engine.kernels.cuda.language import Block, Pointer, Scalar, widen
from rollout_engine.kernels.cuda.target import Target
from rollout_engine.kernels.sum_tree import PartialSums, Sums

_BLOCK = 1024


def as_partial_sums(x: Sums) -> PartialSums:
    """A finished result is a tree's only node."""
    return x if isinstance(x, PartialSums) else PartialSums(x[None], ())


def add_up_to(target: Target, x: PartialSums, depth: int) -> PartialSums:
    """The nodes at a depth nearer the root."""
    if not (fanouts := x.fanouts[depth:]):
        return x
    count, elements = len(x.nodes) // math.prod(fanouts), x.nodes[0].numel()
    nodes = target.empty((count, *x.nodes.shape[1:]), torch.float32)
    target.launch(
        _add_nodes,
        (ceil_div(elements, _BLOCK), count),
        *(x.nodes, nodes, *x.nodes.shape[1:]),
        FANOUTS=fanouts,
        NODES=math.prod(fanouts),
        BLOCK=_BLOCK,
    )
    return PartialSums(nodes, x.fanouts[:depth])


def add_up(target: Target, x: Sums) -> Tensor:
    return add_up_to(target, x, 0).nodes[0] if isinstance(x, PartialSums) else x


@triton.constexpr_function
def children(fanouts: tuple[int, ...], depth: int) -> int:
    """Triton 3.6 does not take an item of a tuple as a constant."""
    return fanouts[depth]


@triton.constexpr_function
def leaves_below(fanouts: tuple[int, ...], depth: int) -> int:
    return math.prod(fanouts[depth + 1 :])


@triton.jit
def load_sum(
    at: Pointer, inside: Block, stride: Scalar, FANOUTS: tl.constexpr, DEPTH: tl.constexpr = 0
) -> Block:
    """Loads a block of each node, and adds them in the tree's order.

    `at` points into the first node, and the nodes lie `stride` elements apart, which must be a
    64-bit integer. With no fanouts, this is a plain load.
    """
    if len(FANOUTS) == DEPTH:
        total = widen(tl.load(at, inside, 0.0))
    else:
        total = load_sum(at, inside, stride, FANOUTS, DEPTH + 1)
        for child in tl.static_range(1, children(FANOUTS, DEPTH)):
            first = at + child * leaves_below(FANOUTS, DEPTH) * stride
            total += load_sum(first, inside, stride, FANOUTS, DEPTH + 1)
    return total


@triton.jit(do_not_specialize=["rows"])
def _add_nodes(
    nodes: Pointer,
    sums: Pointer,
    rows: Scalar,
    SIZE: tl.constexpr,
    FANOUTS: tl.constexpr,
    NODES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    stride, parent = tl.cast(rows, tl.int64) * SIZE, tl.program_id(1)
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = load_sum(nodes + parent * NODES * stride + at, at < stride, stride, FANOUTS)
    tl.store(sums + parent * stride + at, total, at < stride)
