"""LoRA's two products, for many adapters in one launch, after Punica.

They take lists of items, which are a step's rows or an expert's pairs, sorted by adapter. A tile is
a run of a list, and is multiplied once for each adapter in it. A tile has one shape in every batch
and for every rank, and an item's sums go only as far as its own adapter's rank. So its bits depend
on nothing but itself and its adapter.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout_engine.arrays import ceil_div
from rollout_engine.kernels.cuda.experts import Pairs, find_expert
from rollout_engine.kernels.cuda.fp8 import SIDE, pointers
from rollout_engine.kernels.cuda.language import (
    MAX_REGISTERS,
    Block,
    Pointer,
    Scalar,
    bound,
    dot,
    dot_in_tf32,
    narrow,
    padded,
    widen,
)
from rollout_engine.kernels.cuda.lora_adapter import (
    ADDRESS_OF_A,
    ADDRESS_OF_B,
    ENTRY_WORDS,
    RANK,
    SCALE,
)
from rollout_engine.kernels.cuda.matmul_tile import RUN, act_and_mul, rows_from, store_tile
from rollout_engine.kernels.cuda.partial_sums import (
    add_up_to,
    as_partial_sums,
    children,
    load_sum,
)
from rollout_engine.kernels.cuda.target import Target
from rollout_engine.kernels.formats import Epilogue, MatrixSpec
from rollout_engine.kernels.quantised import Operand, unquantised_dtype
from rollout_engine.kernels.sum_tree import PartialSums, Sums, SumTree

# With fewer than 64 rows, a product takes mma.sync on every GPU.
ROWS = tl.constexpr(32)
RANKS = tl.constexpr(32)  # that are multiplied at a time
OUTPUTS = SIDE  # of a tile, which is then a whole group of a result in FP8

_LEAF, _MOST_LEAVES = 1024, 8
_MOST_TURNS, _PROGRAMS_PER_MULTIPROCESSOR = 8, 4
_MOST_REREAD_BYTES, _MOST_LOADED_NODES = 1 << 20, 12
_TRITON_TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


class RowGroups(NamedTuple):
    """A step's rows, in a group for each adapter. The groups are numbered along `order`."""

    order: Tensor  # [rows]
    groups: Tensor  # [rows]: that of each row
    directories: Tensor  # the address of each group's, as two words. The base model's is 0


@dataclass(frozen=True)
class Modules:
    """Those that a matrix stacks. Each of a layer's experts has as many, after the last one's."""

    spec: MatrixSpec
    first: int  # their first line in a directory
    capacity: int  # the columns that each has in `shrunk`, which is a multiple of RANKS


def shrink(
    target: Target, x: Operand, modules: Modules, rows: RowGroups, pairs: Pairs | None = None
) -> PartialSums:
    """The tree's leaves, for each row or pair. `x` has a row for each row, or for each pair."""
    spec, (values, scales) = modules.spec, pointers(x)
    tree, items = _tree_of(spec.tree), pairs.count if pairs else len(rows.order)
    width = len(spec.parts) * modules.capacity
    nodes = target.empty((tree.leaves, items, width), torch.float32)
    if items:
        dtype = unquantised_dtype(spec.weight_format.dtype)
        tiles, columns, turns = _grid(target, rows, pairs, tree.leaves * width // RANKS.value)
        target.launch(
            _shrink,
            (tiles * columns, turns),
            *(values, scales, nodes, *_lists(rows, pairs), modules.first, modules.capacity),
            *(ceil_div(tree.size, tree.unit), tree.unit, tree.all_leaves, tree.rank * tree.leaves),
            LEAVES=tree.leaves,
            INPUTS=spec.inputs,
            PARTS=len(spec.parts),
            ITEMS_OF_INPUT=items // len(values),
            DTYPE=_TRITON_TYPES[dtype],
            # In FP8, a step is one group of the scales.
            STEP=SIDE.value if dtype == torch.bfloat16 else 32,
            ALIGNMENT=math.gcd(16, *tree.edges),
            **_list_sizes(rows, pairs),
            num_stages=4,
            maxnreg=MAX_REGISTERS,
        )
    return PartialSums(nodes, tree.fanouts)


def expand(
    target: Target,
    y: Sums,
    shrunk: Sums,
    result: Operand,
    epilogue: Epilogue,
    modules: Modules,
    rows: RowGroups,
    pairs: Pairs | None = None,
) -> None:
    """Fills `result`, which may be `y`. With an epilogue, `y` is in the order of a `CudaMatrix`."""
    sums, low, spec = as_partial_sums(y), as_partial_sums(shrunk), modules.spec
    if not len(rows.order):
        return
    # Every tile of the outputs adds these again. Adding them first changes no bit.
    if low.nodes.nbytes > _MOST_REREAD_BYTES or len(low.nodes) > _MOST_LOADED_NODES:
        low = add_up_to(target, low, 0)
    if len(sums.nodes) > _MOST_LOADED_NODES:
        sums = add_up_to(target, sums, 0)
    dtype = unquantised_dtype(spec.weight_format.dtype)
    gated, (values, scales) = epilogue is not Epilogue.NONE, pointers(result)
    sizes = (values.shape[1],) if gated else spec.parts
    target.launch(
        _expand,
        _grid(target, rows, pairs, sum(ceil_div(size, OUTPUTS.value) for size in sizes)),
        *(sums.nodes, low.nodes, values, scales, *_lists(rows, pairs)),
        *(modules.first, modules.capacity),
        SIZES=sizes,
        COLUMNS=sums.nodes.shape[2],
        Y_FANOUTS=sums.fanouts,
        SHRUNK_FANOUTS=low.fanouts,
        GATED=gated,
        GELU=epilogue is Epilogue.GEGLU,
        DTYPE=_TRITON_TYPES[dtype],
        ALIGNMENT=math.gcd(16, *sizes),
        **_list_sizes(rows, pairs),
        num_warps=8,
        num_stages=1,
        # It is bound by memory, so two programs run at once wherever that spills nothing.
        maxnreg=128 if dtype == torch.bfloat16 and len(sums.nodes) <= 4 else MAX_REGISTERS,
    )


def shrunk_bytes(spec: MatrixSpec, capacity: int) -> int:
    """For one item: the leaves, their sum, and what tensor-parallel ranks send and receive."""
    tree = _tree_of(spec.tree)
    nodes = tree.leaves + 1 + (2 * tree.all_leaves if tree.ranks > 1 else 0)
    return nodes * len(spec.parts) * capacity * torch.float32.itemsize


def _tree_of(tree: SumTree) -> SumTree:
    """A has so few rows that it needs several leaves, even where the matrix does with one."""
    leaves = min(tree.size // _LEAF, _MOST_LEAVES)
    return tree if tree.fanouts or leaves < 2 else SumTree(tree.size, SIDE.value, (leaves,))


def _lists(rows: RowGroups, pairs: Pairs | None) -> tuple[Tensor | int | None, ...]:
    lists = (pairs.lists, pairs.lengths) if pairs else (rows.order, None)
    return *lists, rows.groups, rows.directories.view(torch.int64), len(rows.order)


def _list_sizes(rows: RowGroups, pairs: Pairs | None) -> dict[str, int]:
    lists, items = (len(pairs.lists), pairs.count // len(rows.order)) if pairs else (1, 1)
    return {"LISTS": lists, "PADDED_LISTS": padded(lists), "ITEMS_OF_ROW": items}


def _grid(target: Target, rows: RowGroups, pairs: Pairs | None, columns: int) -> tuple[int, ...]:
    """While the GPU has room, several programs take turns with the adapters of a tile."""
    count = len(rows.order)
    lists, items = (len(pairs.lists), pairs.count) if pairs else (1, count)
    tiles = ceil_div(items, ROWS.value) + min(lists, items) - 1  # each list may end inside one
    room = _PROGRAMS_PER_MULTIPROCESSOR * target.multiprocessors // (tiles * columns)
    return tiles, columns, max(1, min(room, count, _MOST_TURNS))


@triton.jit
def _find_tile(
    tile: Scalar, lengths: Pointer, rows: Scalar, LISTS: tl.constexpr, PADDED_LISTS: tl.constexpr
) -> tuple[Scalar, Scalar, Scalar]:
    """Its list, its place there, and the list's length."""
    first = tile * ROWS
    if lengths is None:
        return tl.cast(0, tl.int32), first, rows
    else:
        expert, place, length = find_expert(lengths, first, LISTS, PADDED_LISTS, ROWS)
        return expert, place, length


@triton.jit
def _load_tile(
    items: Pointer, place: Scalar, length: Scalar, groups: Pointer, ITEMS_OF_ROW: tl.constexpr
) -> tuple[Block, Block, Scalar, Scalar]:
    """Its items, their groups, and the range of those. Past the list's end, the group is -1."""
    item = tl.load(items + rows_from(place, length, ROWS))
    group = tl.load(groups + item // ITEMS_OF_ROW, place + tl.arange(0, ROWS) < length, -1)
    first, last = tl.load(items + place), tl.load(items + tl.minimum(place + ROWS, length) - 1)
    first, last = tl.load(groups + first // ITEMS_OF_ROW), tl.load(groups + last // ITEMS_OF_ROW)
    return item.to(tl.int64), group, first, last + 1


@triton.jit
def _look_up(directory: Scalar, module: Scalar, COLUMN: tl.constexpr) -> Scalar:
    entry = directory.to(tl.pointer_type(tl.int64)) + module * ENTRY_WORDS
    return tl.load(entry + COLUMN, directory != 0, 0)


@triton.jit
def _factor_at(address: Scalar, DTYPE: tl.constexpr, ALIGNMENT: tl.constexpr) -> Pointer:
    """In `factor_dtype`. Its rows are multiples of ALIGNMENT, and so is its place in its stack."""
    if tl.bfloat16 == DTYPE:
        return tl.multiple_of(address.to(tl.pointer_type(tl.bfloat16)), 2 * ALIGNMENT)
    else:
        return tl.multiple_of(address.to(tl.pointer_type(tl.float32)), 4 * ALIGNMENT)


@triton.jit
def _multiply(x: Block, factor: Block, total: Block, DTYPE: tl.constexpr) -> Block:
    if tl.float16 == DTYPE:
        return dot_in_tf32(widen(x), factor, total)
    elif x.dtype == DTYPE:
        return dot(x, factor, total)
    else:
        return dot(narrow(x, DTYPE), factor, total)


@triton.jit(do_not_specialize=["rows", "first_module", "units", "unit", "all_leaves", "first_leaf"])
def _shrink(
    x: Pointer,
    x_scales: Pointer,
    nodes: Pointer,
    lists: Pointer,
    lengths: Pointer,
    groups: Pointer,
    directories: Pointer,
    rows: Scalar,
    first_module: Scalar,
    capacity: Scalar,
    units: Scalar,  # these four place the leaves, as in `SumTree.edges`
    unit: Scalar,
    all_leaves: Scalar,
    first_leaf: Scalar,
    LEAVES: tl.constexpr,  # of this rank
    INPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    ITEMS_OF_INPUT: tl.constexpr,  # consecutive items that read the same row of `x`
    DTYPE: tl.constexpr,  # of the model's operands
    STEP: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    LISTS: tl.constexpr,
    PADDED_LISTS: tl.constexpr,
    ITEMS_OF_ROW: tl.constexpr,
) -> None:
    """A program takes RANKS columns of one leaf. Those beyond an item's rank are zeros."""
    # A tile's programs run at about the same time, so its inputs come from memory only once.
    width = PARTS * capacity
    programs = LEAVES * width // RANKS
    tile, share = tl.program_id(0) // programs, tl.program_id(0) % programs
    own_list, place, length = _find_tile(tile, lengths, rows, LISTS, PADDED_LISTS)
    if place >= length:
        return
    items = lists + own_list.to(tl.int64) * rows
    item, group, first_group, end_group = _load_tile(items, place, length, groups, ITEMS_OF_ROW)
    leaf, column = share * RANKS // width, share * RANKS % width
    module, first_rank = first_module + own_list * PARTS + column // capacity, column % capacity
    origin = first_leaf * units // all_leaves * unit
    start = (first_leaf + leaf) * units // all_leaves * unit - origin
    end = tl.minimum((first_leaf + leaf + 1) * units // all_leaves * unit - origin, INPUTS)
    # Rounding changes nothing, but shows the compiler that it may load whole vectors.
    start, end = start // ALIGNMENT * ALIGNMENT, end // ALIGNMENT * ALIGNMENT
    source, k = (item // ITEMS_OF_INPUT)[:, None], tl.arange(0, STEP)[None, :]
    a_row = first_rank + tl.arange(0, RANKS)[:, None]
    node = leaf.to(tl.int64) * rows * ITEMS_OF_ROW + item[:, None]
    destination = nodes + node * width + column + tl.arange(0, RANKS)[None, :]

    first_turn, turns = first_group + tl.program_id(1), tl.num_programs(1)
    for turn in range(bound(first_turn), bound(end_group), bound(turns)):
        own = (group == turn)[:, None]
        if lengths is None or tl.max(own.to(tl.int32)) > 0:  # an expert may have none of a group
            directory = tl.load(directories + turn)
            rank = _look_up(directory, module, RANK)
            a = _factor_at(_look_up(directory, module, ADDRESS_OF_A), DTYPE, ALIGNMENT)
            total = tl.full((ROWS, RANKS), 0, tl.float32)
            for at in range(bound(start), bound(tl.where(first_rank < rank, end, start)), STEP):
                inside = k < end - at
                tokens = tl.load(x + source * INPUTS + at + k, own & inside, 0.0)
                if x_scales is not None:
                    scale = x_scales + source * ((INPUTS + STEP - 1) // STEP) + at // STEP
                    tokens = widen(tokens) * tl.load(scale, own, 0.0)
                factor = tl.load(a + a_row * INPUTS + at + k, (a_row < rank) & inside, 0.0)
                total = _multiply(tokens, tl.trans(factor), total, DTYPE)
            tl.store(destination, total, own)


@triton.jit
def _find_part(SIZES: tl.constexpr) -> tuple[Scalar, Scalar, Scalar, Scalar]:
    """This program's part, its first output, its size, and the program's tile in it."""
    tile = tl.program_id(1)
    part, start = tl.cast(0, tl.int32), tl.cast(0, tl.int32)
    size = tl.cast(children(SIZES, 0), tl.int32)
    for later in tl.static_range(1, len(SIZES)):
        tiles = (size + OUTPUTS - 1) // OUTPUTS
        beyond = tile >= tiles
        tile, start = tl.where(beyond, tile - tiles, tile), tl.where(beyond, start + size, start)
        part, size = tl.where(beyond, later, part), tl.where(beyond, children(SIZES, later), size)
    return part, start, size, tile


@triton.jit
def _adapted(
    sums: Block,
    shrunk: Pointer,  # to each item's columns for the module
    module: Scalar,
    stride: Scalar,
    own: Block,
    directory: Scalar,
    output: Block,
    size: Scalar,
    FANOUTS: tl.constexpr,
    DTYPE: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> Block:
    """Adds one module's term. Without one, not even the sign of a zero changes."""
    rank = _look_up(directory, module, RANK).to(tl.int32)
    scale = _look_up(directory, module, SCALE).to(tl.int32).to(tl.float32, bitcast=True)
    b = _factor_at(_look_up(directory, module, ADDRESS_OF_B), DTYPE, ALIGNMENT)
    term = tl.full((ROWS, OUTPUTS), 0, tl.float32)
    for first in range(0, bound(rank), RANKS):
        r = first + tl.arange(0, RANKS)
        low = load_sum((shrunk + r[None, :])[None, :, :], own[None, :, :], stride, FANOUTS)
        # This changes no value. Without it, every warp would load and add all the leaves.
        low = tl.sum(low.to(tl.int32, bitcast=True), 0).to(tl.float32, bitcast=True)
        factor = tl.load(b + r[:, None] * size + output, (r[:, None] < rank) & (output < size), 0.0)
        term = _multiply(low, factor, term, DTYPE)
    return tl.where(rank > 0, sums + term * scale, sums)


@triton.jit(do_not_specialize=["rows", "first_module"])
def _expand(
    y: Pointer,
    shrunk: Pointer,
    result: Pointer,
    result_scales: Pointer,
    lists: Pointer,
    lengths: Pointer,
    groups: Pointer,
    directories: Pointer,
    rows: Scalar,
    first_module: Scalar,
    capacity: Scalar,
    SIZES: tl.constexpr,  # of the result's parts. A gate and its up projection give one
    COLUMNS: tl.constexpr,  # of `y`
    Y_FANOUTS: tl.constexpr,
    SHRUNK_FANOUTS: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    DTYPE: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    LISTS: tl.constexpr,
    PADDED_LISTS: tl.constexpr,
    ITEMS_OF_ROW: tl.constexpr,
) -> None:
    """A program takes OUTPUTS columns of one part."""
    PARTS: tl.constexpr = 2 if GATED else len(SIZES)
    own_list, place, length = _find_tile(tl.program_id(0), lengths, rows, LISTS, PADDED_LISTS)
    if place >= length:
        return
    items = lists + own_list.to(tl.int64) * rows
    item, group, first_group, end_group = _load_tile(items, place, length, groups, ITEMS_OF_ROW)
    part, start, size, tile = _find_part(SIZES)
    start, size = start // ALIGNMENT * ALIGNMENT, size // ALIGNMENT * ALIGNMENT
    module, count = first_module + own_list * PARTS + part, rows.to(tl.int64) * ITEMS_OF_ROW
    output = tile * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    column = output // RUN * 2 * RUN + output % RUN if GATED else start + output
    at = y + item[:, None] * COLUMNS + column
    low = shrunk + (item[:, None] * PARTS + part) * capacity
    y_stride, low_stride = count * COLUMNS, count * PARTS * capacity

    first_turn, turns = first_group + tl.program_id(2), tl.num_programs(2)
    for turn in range(bound(first_turn), bound(end_group), bound(turns)):
        own = group == turn
        if lengths is None or tl.max(own.to(tl.int32)) > 0:  # an expert may have none of a group
            directory, inside = tl.load(directories + turn), own[:, None] & (output < size)
            shared = low_stride, own[:, None], directory, output, size
            total = load_sum(at, inside, y_stride, Y_FANOUTS)
            total = _adapted(total, low, module, *shared, SHRUNK_FANOUTS, DTYPE, ALIGNMENT)
            if GATED:
                up, up_low = load_sum(at + RUN, inside, y_stride, Y_FANOUTS), low + capacity
                up = _adapted(up, up_low, module + 1, *shared, SHRUNK_FANOUTS, DTYPE, ALIGNMENT)
                total = act_and_mul(total, up, GELU)
            row_stride = size if GATED else COLUMNS
            store_tile(
                tl.trans(total), result + start, result_scales, item, own, tile, size, row_stride
            )
