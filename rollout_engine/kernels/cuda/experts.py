"""A mixture of experts in four launches, none of which the host waits for, so graphs can hold it.

A pair is a row and one of its experts. Each expert multiplies its list of pairs as a plain product
would, and its results are rounded to the type of the operands. A row's results are then added in a
tree over the experts' numbers, and within one leaf in the order of the row's choices.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout_engine.arrays import ceil_div
from rollout_engine.kernels.cuda.fp8 import new_operand, pointers, result_dtype
from rollout_engine.kernels.cuda.language import (
    MAX_REGISTERS,
    Block,
    Pointer,
    Scalar,
    bound,
    padded,
    widen,
)
from rollout_engine.kernels.cuda.matmul_configs import Product, row_class
from rollout_engine.kernels.cuda.matmul_tile import (
    apply_gate,
    multiply_step,
    rows_from,
    store_tile,
)
from rollout_engine.kernels.cuda.matrix import CudaMatrix
from rollout_engine.kernels.cuda.partial_sums import (
    children,
    leaves_below,
)
from rollout_engine.kernels.cuda.target import Target
from rollout_engine.kernels.formats import Epilogue, Matrix
from rollout_engine.kernels.quantised import Operand, plain, unquantised_dtype
from rollout_engine.kernels.sum_tree import PartialSums, Sums, SumTree, top_depth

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


@dataclass(frozen=True)
class Pairs:
    lists: Tensor  # [experts, rows]: the pairs of each, numbered row after row
    lengths: Tensor  # [experts]
    count: int  # of all pairs, those of other ranks' experts included
    expected: int  # in one list


def mix(
    target: Target,
    x: Operand,
    chosen: Tensor,
    weights: Tensor,
    gate_up: Sequence[Matrix],
    down: Sequence[Matrix],
    tree: SumTree,
) -> Sums:
    pairs, first, second = list_pairs(target, chosen, tree), stack_of(gate_up), stack_of(down)
    inner = multiply(target, x, first, pairs, result_dtype(second.weight.dtype))
    results = multiply(target, inner, second, pairs, unquantised_dtype(second.weight.dtype))
    return add_results(target, plain(results), chosen, weights, tree)


def list_pairs(target: Target, chosen: Tensor, tree: SumTree, order: Tensor | None = None) -> Pairs:
    """Each list follows the order of the rows, or `order` if it is given."""
    (rows, count), experts = chosen.shape, len(tree.terms)
    lists, lengths = (target.empty(shape, torch.int32) for shape in ((experts, rows), (experts,)))
    arguments = (chosen, order, lists, lengths, rows, tree.terms.start, count, _BLOCK)
    target.launch(_list_pairs, (experts,), *arguments)
    # Popular experts have more than the mean, and a second tile would read their weights again.
    expected = min(row_class(rows), row_class(ceil_div(2 * row_class(rows) * count, tree.size)))
    return Pairs(lists, lengths, rows * count, expected)


def add_results(
    target: Target, results: Tensor, chosen: Tensor, weights: Tensor, tree: SumTree
) -> Sums:
    """`results` has a row for each pair. Those of other ranks' experts are not read."""
    (rows, count), size = chosen.shape, results.shape[-1]
    depth = top_depth(tree.fanouts, tree.ranks)
    nodes = target.empty((tree.nodes(depth), rows, size), torch.float32)
    leaves = math.prod(tree.fanouts[depth:])
    block = _BLOCK if leaves <= 32 else _BLOCK // 4  # or the leaves' sums spill from the registers
    target.launch(
        _add_results,
        (rows, ceil_div(size, block), len(nodes)),
        *(results, chosen, weights, nodes, tree.rank * len(nodes)),
        EXPERTS=tree.size,
        ALL_LEAVES=tree.all_leaves,
        LEAVES=leaves,
        FANOUTS=tree.fanouts[depth:],
        SIZE=size,
        COUNT=count,
        BLOCK=block,
    )
    return PartialSums(nodes, tree.fanouts[:depth]) if depth else nodes[0]


def stack_of(experts: Sequence[Matrix]) -> CudaMatrix:
    assert isinstance(experts[0], CudaExpert)
    return experts[0].stack


def multiply(
    target: Target, x: Operand, stack: CudaMatrix, pairs: Pairs, dtype: torch.dtype
) -> Operand:
    """`x` has a row for each row of the step, or for each pair."""
    (experts, rows), weight, x = pairs.lists.shape, stack.weight, stack.operand(target, x)
    height, inputs = len(weight) // experts, weight.shape[1]
    y = new_operand(target, (pairs.count, stack.outputs), dtype)
    product = Product(
        *(pairs.expected, height, inputs, weight.dtype, dtype, stack.gated),
        alignment=math.gcd(128, inputs),
        copies=experts,
        gathers=True,
    )
    config = product.config("grouped_linear", target)
    # Each list may end in a tile that is not full.
    row_tiles = ceil_div(pairs.count, config.rows) + min(experts, pairs.count) - 1
    target.launch(
        _grouped_linear,
        (row_tiles * ceil_div(height, config.width),),
        *(*pointers(x), weight, *stack.scale_pointers, *pointers(y)),
        *(pairs.lists, pairs.lengths, rows, height, stack.outputs, inputs),
        EXPERTS=experts,
        PADDED_EXPERTS=padded(experts),
        PAIRS_OF_INPUT=pairs.count // len(pointers(x)[0]),
        GATED=stack.gated,
        GELU=stack.epilogue is Epilogue.GEGLU,
        ROWS=config.rows,
        WIDTH=config.width,
        STEP=config.step,
        ALIGNMENT=min(product.alignment, config.step),
        STAGES=config.stages,
        num_warps=config.warps,
        maxnreg=MAX_REGISTERS,
    )
    return y


@triton.jit(do_not_specialize=["rows", "first_expert"])
def _list_pairs(
    chosen: Pointer,
    order: Pointer,
    lists: Pointer,
    lengths: Pointer,
    rows: Scalar,
    first_expert: Scalar,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    expert, length = tl.program_id(0), 0
    lists += expert.to(tl.int64) * rows
    for start in range(0, bound(tl.cast(rows * COUNT, tl.int32)), BLOCK):
        pair = start + tl.arange(0, BLOCK)
        real = pair < rows * COUNT
        if order is not None:
            pair = tl.load(order + pair // COUNT, real, 0) * COUNT + pair % COUNT
        own = tl.load(chosen + pair, real, -1) == first_expert + expert
        tl.store(lists + length + tl.cumsum(own.to(tl.int32), 0) - 1, pair, own)
        length += tl.sum(own.to(tl.int32))
    tl.store(lengths + expert, length)


@triton.jit
def find_expert(
    lengths: Pointer, row: Scalar, EXPERTS: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr
) -> tuple[Scalar, Scalar, Scalar]:
    """Of a row in the experts' lists, laid end to end in whole tiles: its expert, its place in
    that list, and the list's length. Beyond the last, the length is 0."""
    expert = tl.arange(0, BLOCK)
    length = tl.load(lengths + expert, expert < EXPERTS, 0)
    room = (length + ROWS - 1) // ROWS * ROWS
    before = tl.cumsum(room, 0) <= row
    found = tl.sum(before.to(tl.int32))
    place = row - tl.sum(tl.where(before, room, 0))
    return found, place, tl.sum(tl.where(expert == found, length, 0))


@triton.jit(do_not_specialize=["rows"])
def _grouped_linear(
    x: Pointer,
    x_scales: Pointer,
    weight: Pointer,
    scales: Pointer,
    scale_rows: Pointer,
    y: Pointer,
    y_scales: Pointer,
    lists: Pointer,
    lengths: Pointer,
    rows: Scalar,
    height: Scalar,  # the rows of `weight` that each expert has
    outputs: Scalar,
    inputs: Scalar,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    PAIRS_OF_INPUT: tl.constexpr,  # consecutive pairs that read the same row of `x`
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    # An expert's tiles run at about the same time, so its weights and its rows stay in L2.
    tile, output_tiles = tl.program_id(0), (height + WIDTH - 1) // WIDTH
    first_row, output_tile = tile // output_tiles * ROWS, tile % output_tiles
    expert, place, length = find_expert(lengths, first_row, EXPERTS, PADDED_EXPERTS, ROWS)
    if place >= length:
        return
    pair = tl.load(lists + expert.to(tl.int64) * rows + rows_from(place, length, ROWS))
    weight_row = expert * height + rows_from(output_tile * WIDTH, height, WIDTH)
    total = tl.full((WIDTH, ROWS), 0, tl.float32)
    for start in tl.range(0, bound(tl.cast(inputs, tl.int32)), STEP, num_stages=STAGES):
        total = multiply_step(
            *(total, x, x_scales, 0, pair // PAIRS_OF_INPUT),
            *(weight, scales, scale_rows, 0, weight_row, inputs, start, inputs),
            STEP,
            ALIGNMENT,
            TMA=False,
        )
    if GATED:
        total = apply_gate(total, GELU)
    real = place + tl.arange(0, ROWS) < length
    store_tile(total, y, y_scales, pair, real, output_tile, outputs, outputs)


@triton.jit
def _sum_of_node(
    terms: "tuple[Block, ...]",  # quoted, or Triton would try to evaluate it
    leaves: "tuple[Scalar, ...]",
    first_leaf: tl.constexpr,
    FANOUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> Block:
    """Each of `terms` belongs to its leaf in `leaves`."""
    total = tl.full(terms[0].shape, 0, tl.float32)
    if len(FANOUTS) == DEPTH:
        for i in tl.static_range(len(terms)):
            total = tl.where(leaves[i] == first_leaf, total + terms[i], total)
    else:
        for child in tl.static_range(children(FANOUTS, DEPTH)):
            total += _sum_of_node(
                terms, leaves, first_leaf + child * leaves_below(FANOUTS, DEPTH), FANOUTS, DEPTH + 1
            )
    return total


@triton.jit(do_not_specialize=["first_node"])
def _add_results(
    results: Pointer,
    chosen: Pointer,
    weights: Pointer,
    nodes: Pointer,
    first_node: Scalar,
    EXPERTS: tl.constexpr,
    ALL_LEAVES: tl.constexpr,
    LEAVES: tl.constexpr,  # of the node that a program computes
    FANOUTS: tl.constexpr,  # below that node
    SIZE: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, node = tl.program_id(0).to(tl.int64), tl.program_id(2)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    terms = ()  # type: tuple[Block, ...]
    leaves = ()  # type: tuple[Scalar, ...]
    for i in tl.static_range(COUNT):
        pair = row * COUNT + i
        # The inverse of `SumTree.edges`, counted from this node's first leaf.
        leaf = ((tl.load(chosen + pair) + 1) * ALL_LEAVES - 1) // EXPERTS
        leaf -= (first_node + node) * LEAVES
        inside = tl.where((leaf >= 0) & (leaf < LEAVES), column < SIZE, False)
        result = widen(tl.load(results + pair * SIZE + column, inside, 0.0))
        terms, leaves = terms + (tl.load(weights + pair) * result,), leaves + (leaf,)  # noqa: RUF005
    at = (node * tl.num_programs(0) + row) * SIZE + column
    tl.store(nodes + at, _sum_of_node(terms, leaves, 0, FANOUTS, 0), column < SIZE)
