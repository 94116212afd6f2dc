"""Paged attention over the tiles of an `AttentionPlan`: one kernel for prefill, decode and verify.

A query's keys go through an online softmax in blocks, which starts afresh at each split, and the
splits are folded in order. A partial result is a softmax that is not yet normalised: its peak, its
total, and its weighted values.

A tile is narrow, with 64 queries and 4 warps, or on Hopper also wide, with 128 and 8. In both, a
warp holds 16 whole queries, so a query's sums stay inside one warp and have one order. Neither
shape depends on the number of heads, so tensor parallelism does not change that order either.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout_engine.arrays import ceil_div
from rollout_engine.cache import layout
from rollout_engine.kernels.cuda import attention_plan
from rollout_engine.kernels.cuda.attention_plan import ROW, TILE, TileCounts, TileSizes
from rollout_engine.kernels.cuda.fp8 import pointers, quantise_results, store_quantised
from rollout_engine.kernels.cuda.heads import load_angles, load_heads, rotated, store_heads
from rollout_engine.kernels.cuda.language import (
    INFINITY,
    MAX_REGISTERS,
    Block,
    Pointer,
    Scalar,
    bound,
    dot,
    narrow,
    padded,
    widen,
)
from rollout_engine.kernels.cuda.records import word, words
from rollout_engine.kernels.cuda.rope import Queries, scales_in
from rollout_engine.kernels.cuda.target import Target
from rollout_engine.kernels.protocol import CacheShape
from rollout_engine.kernels.quantised import SIDE, Operand

NARROW_QUERIES, WIDE_QUERIES = 64, 128  # a tile's rows, times the query heads that share a key head
MAX_GROUP = NARROW_QUERIES  # query heads for each key head

MOST_KEYS_IN_A_BLOCK = 64  # a block is loaded whole, even if a window hides its first keys
_QUERIES_OF_A_WARP = 16
_MOST_COLUMNS = 128  # of the values in one program, whose registers hold two sets of them
_NARROW_PROGRAMS = 2  # that fit on a multiprocessor
MOST_WAVES = 4
_MOST_FOLDED_VALUES = 2048  # of a partial result, in one program
GUESSED_SPLITS = 16  # of a row in a graph
NO_WINDOW = 2**30

PAGE_SIZE, SPLIT = tl.constexpr(layout.PAGE_SIZE), tl.constexpr(attention_plan.SPLIT)
NO_PEAK = tl.constexpr(-1e30)  # finite, so that folding two empty results gives no NaN

ROW_WORDS, POSITION, ROW_IS_WHOLE = words(ROW), word(ROW, "position"), word(ROW, "whole")
FIRST_PARTIAL, END_PARTIAL = word(ROW, "first_partial"), word(ROW, "end_partial")
COUNT_WORDS, TILE_WORDS = tl.constexpr(len(TileCounts._fields)), words(TILE)
FIRST_ROW, ROWS, ORIGIN = word(TILE, "first_row"), word(TILE, "rows"), word(TILE, "origin")
FIRST_KEY, END_KEY = word(TILE, "first_key"), word(TILE, "end_key")
EARLIEST, LATEST, WHOLE = word(TILE, "earliest"), word(TILE, "latest"), word(TILE, "whole")
PREFIX_PAGES, OWN_PAGES = word(TILE, "prefix_pages"), word(TILE, "own_pages")
OWN_START, SHIFTS, PARTIALS = word(TILE, "own_start"), word(TILE, "shifts"), word(TILE, "partials")


@dataclass(frozen=True)
class Partials:
    values: Tensor  # [capacity, heads, value_dim]
    scales: Tensor  # [capacity, heads, (peak, total)]


@dataclass(frozen=True)
class DevicePlan:
    rows: Tensor
    work: Tensor
    page_table: Tensor
    tiles: TileCounts | None  # None in a graph, whose replays find the counts in `work`
    rope_positions: Tensor | None  # for a model with M-RoPE


def tile_sizes(target: Target, shape: CacheShape, dtype: torch.dtype) -> TileSizes:
    group, wide_from = shape.heads // shape.kv_heads, None
    # Other GPUs and fp32 spread a tile over warps in other ways, so they keep to one shape.
    if has_wgmma(target, dtype):
        rows_to_fill = min(ceil_div(WIDE_QUERIES, shape.heads), 16)  # one multiprocessor
        wide_from = rows_to_fill * target.multiprocessors
    at_once = ceil_div(_NARROW_PROGRAMS * target.multiprocessors, shape.kv_heads)
    return TileSizes(NARROW_QUERIES // group, WIDE_QUERIES // group, wide_from, at_once)


def has_wgmma(target: Target, dtype: torch.dtype) -> bool:
    return target.capability[0] == 9 and dtype != torch.float32


def _keys_in_a_block(target: Target, dtype: torch.dtype, width: int) -> int:
    """The bits depend on it, so it follows only from the GPU, the cache's type and the head."""
    if dtype == torch.float32:
        return 16
    keys = MOST_KEYS_IN_A_BLOCK if has_wgmma(target, dtype) else 32
    return keys if width <= _MOST_COLUMNS else keys // 2


def _folded_together(heads: int, value_dim: int) -> int:
    return min(padded(heads), 8, _MOST_FOLDED_VALUES // padded(value_dim))


def can_quantise(heads: int, head_dim: int) -> bool:
    """Whether the heads that one program folds are whole groups of the result."""
    together = _folded_together(heads, head_dim)
    whole_groups = heads <= together or together * head_dim % SIDE == 0
    return head_dim == padded(head_dim, least=16) and whole_groups


def _programs(
    target: Target, plan: DevicePlan, rows: int, sizes: TileSizes, jobs_of_a_tile: int
) -> tuple[int, int]:
    """How many to launch for the narrow tiles, and for the wide.

    A graph has to guess, so a program takes any number of jobs. With a few waves of programs, the
    GPU evens out their loads as it starts them.
    """
    wave = _NARROW_PROGRAMS * target.multiprocessors
    wide = ceil_div(rows, sizes.wide_rows) if sizes.has_wide_tiles(rows) else 0
    tiles = plan.tiles or TileCounts(max(GUESSED_SPLITS * rows, sizes.at_once), wide)
    return min(tiles.narrow * jobs_of_a_tile, MOST_WAVES * wave), tiles.wide * jobs_of_a_tile


def attend(
    target: Target,
    shape: CacheShape,
    queries: Queries,
    plan: DevicePlan,
    sizes: TileSizes,
    rotary: Tensor,
    pages: Tensor,
    partials: Partials,
    window: int | None,
    y: Operand,
) -> None:
    rows, heads, head_dim = queries.rotated.shape
    kv_heads, width = pages.shape[2], padded(head_dim, least=16)
    columns = min(width, _MOST_COLUMNS)
    in_fp32 = pages.dtype == torch.float32  # then its products need twice the room
    # A tile can quantise its result only if no group of it spans two heads.
    finishes = isinstance(y, Tensor) or head_dim % SIDE == 0
    narrow_programs, wide_programs = _programs(
        target, plan, rows, sizes, kv_heads * width // columns
    )
    # For queries that a program rotates by a shift. Wide tiles have no shifts.
    shifted = target.empty((narrow_programs, NARROW_QUERIES, width), queries.rotated.dtype)
    for programs, tile_queries, scratch in (
        (narrow_programs, NARROW_QUERIES, shifted),
        (wide_programs, WIDE_QUERIES, None),
    ):
        if not programs:
            continue
        target.launch(
            _attend,
            (programs,),
            *(*queries, scratch, plan.rows, plan.work, plan.page_table, rotary, pages),
            *(partials.values, partials.scales),
            *pointers(y),
            min(window or NO_WINDOW, NO_WINDOW),
            SCALE=score_scale(shape),
            HEADS=heads,
            KV_HEADS=kv_heads,
            SLOTS=pages.shape[3],
            HEAD_DIM=head_dim,
            HALF=shape.rotary_dim // 2,
            ANGLES=rotary.stride(0),
            WIDTH=width,
            COLUMNS=columns,
            QUERIES=tile_queries,
            KEYS=_keys_in_a_block(target, pages.dtype, width),
            WGMMA=has_wgmma(target, pages.dtype),
            WIDE=tile_queries == WIDE_QUERIES,
            FINISH_WHOLE=finishes,
            num_warps=8 if in_fp32 else tile_queries // _QUERIES_OF_A_WARP,
            maxnreg=MAX_REGISTERS,
            num_stages=2 if in_fp32 else 3,
        )
    fold_partials(target, rows, plan, partials, y, finishes)


def score_scale(shape: CacheShape) -> float:
    """Kernels take powers of two, and not of e."""
    return math.log2(math.e) * shape.softmax_scale


def fold_partials(
    target: Target, rows: int, plan: DevicePlan, partials: Partials, y: Operand, skip_whole: bool
) -> None:
    _, heads, value_dim = partials.values.shape
    together = _folded_together(heads, value_dim)
    target.launch(
        _fold_partials,
        (rows, ceil_div(heads, together)),
        *(plan.rows, partials.values, partials.scales, *pointers(y)),
        HEADS=heads,
        HEAD_DIM=value_dim,
        WIDTH=padded(value_dim, least=16),
        TOGETHER=together,
        SKIP_WHOLE=skip_whole,
    )


@triton.jit
def fold_scales(
    peak: Block, total: Block, next_peak: Block, next_total: Block
) -> tuple[Block, Block, Block, Block]:
    """The peak and the total of two results together, and then the factor of each one's values."""
    higher = tl.maximum(peak, next_peak)
    old, new = tl.exp2(peak - higher), tl.exp2(next_peak - higher)
    return higher, total * old + next_total * new, old, new


@triton.jit
def fold_values(values: Block, old: Block, more: Block, new: Block) -> Block:
    return tl.fma(values, old[:, None], more * new[:, None])


@triton.jit
def _fold(
    peak: Block, total: Block, values: Block, next_peak: Block, next_total: Block, more: Block
) -> tuple[Block, Block, Block]:
    """Exact if either side is empty: the other's factor is then 1."""
    peak, total, old, new = fold_scales(peak, total, next_peak, next_total)
    return peak, total, fold_values(values, old, more, new)


@triton.jit
def normalised(values: Block, total: Block) -> Block:
    """A padding row has read nothing, and gets zeros."""
    return values * tl.math.div_rn(1.0, tl.where(total == 0, 1.0, total))[:, None]


@triton.jit
def rotate_again(
    unrotated: Pointer,
    rotary: Pointer,
    position: Block,
    real: Block,
    scratch: Pointer,
    HALF: tl.constexpr,
    ANGLES: tl.constexpr,
) -> None:
    """Stores the rotary dimensions of queries that read with a shift, at their shifted positions.

    They go through memory, because wgmma reads only a loaded block from shared memory.
    """
    real = real[:, None]
    cos, sin = load_angles(rotary, tl.maximum(position, 0)[:, None], real, HALF, ANGLES)
    queries = rotated(load_heads(unrotated[:, None], real, HALF, 0), cos, sin)
    store_heads(scratch[:, None], real, queries, HALF, 0)
    tl.debug_barrier()


@triton.jit
def _sum_of_weights(weights: Block, dtype: tl.constexpr, WGMMA: tl.constexpr) -> Block:
    """Without wgmma, this is a product with ones.

    Triton then divides a chain of products among warps by the shape of the last product. If that
    has few columns, a warp holds whole queries, and their softmax needs no barrier.
    """
    if WGMMA or dtype == tl.float32:
        sums = tl.sum(weights, 1)
    else:
        ones = narrow(tl.full((weights.shape[1], 16), 1, tl.float32), dtype)
        zeros = tl.full((weights.shape[0], 16), 0, tl.float32)
        sums = tl.max(dot(narrow(weights, dtype), ones, zeros), 1)  # of equal columns
    return sums


@triton.jit
def pages_from(
    start: Scalar,
    end_key: Scalar,
    own_start: Scalar,
    prefix_pages: Scalar,
    own_pages: Scalar,
    page_table: Pointer,
    COUNT: tl.constexpr,
) -> tuple[Scalar, ...]:
    pages = ()  # type: tuple[Scalar, ...]
    for index in tl.static_range(COUNT):
        first = start + index * PAGE_SIZE
        listed = tl.where(first < own_start, prefix_pages, own_pages) + first // PAGE_SIZE
        pages += (tl.load(page_table + listed, first < end_key),)
    return pages


@triton.jit
def page_of_each(key: Block, pages: tl.tuple) -> Block:
    page = tl.full(key.shape, 0, tl.int32)
    for index in tl.static_range(len(pages)):
        page = tl.where(key // PAGE_SIZE == index, pages[index], page)
    return page.to(tl.uint32).to(tl.int64)


@triton.jit
def _attend_keys(
    q: Block,
    position: Block,
    window: Scalar,
    tile: Pointer,
    page_table: Pointer,
    keys: Pointer,
    first_column: Scalar,
    SCALE: tl.constexpr,
    SIDE: tl.constexpr,  # the size of a page's keys, or of its values
    HEAD_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    KEYS: tl.constexpr,
    WGMMA: tl.constexpr,
) -> tuple[Block, Block, Block]:
    """One loop over the blocks of all the tile's splits, so that its loads never pause."""
    QUERIES: tl.constexpr = q.shape[0]
    SCALED: tl.constexpr = keys.dtype.element_ty == tl.float8e4nv
    key = tl.arange(0, KEYS)
    key_column = tl.arange(0, q.shape[1])[None, :]
    value_column = first_column + tl.arange(0, COLUMNS)[None, :]
    own_start = tl.load(tile + OWN_START)
    prefix_pages = tl.load(tile + PREFIX_PAGES)
    own_pages = tl.load(tile + OWN_PAGES) - own_start // PAGE_SIZE

    # Blocks that no row sees are skipped. For a row, one that it does not see changes no bit.
    earliest, end_key = tl.load(tile + EARLIEST), tl.load(tile + END_KEY)
    first_key = tl.maximum(tl.load(tile + FIRST_KEY), earliest - window + 1) // KEYS * KEYS
    # Every row sees all of a block that starts between these two, so it needs no mask.
    first_plain = tl.load(tile + LATEST) - window + 1
    last_plain = tl.minimum(earliest + 1, end_key) - KEYS

    no_peak, no_total = tl.full((QUERIES,), NO_PEAK, tl.float32), tl.full((QUERIES,), 0, tl.float32)
    no_values = tl.full((QUERIES, COLUMNS), 0, tl.float32)
    folded_peak, folded_total, folded_values = no_peak, no_total, no_values
    peak, total, values = no_peak, no_total, no_values
    # Page numbers are read a block ahead by hand. Triton would wait for all loads to get them.
    lists = (end_key, own_start, prefix_pages, own_pages, page_table)
    pages = pages_from(first_key, *lists, KEYS // PAGE_SIZE)
    for start in range(bound(first_key), bound(end_key), KEYS):
        page_at = page_of_each(key, pages) * (2 * SIDE)
        stored = key < end_key - start
        at = (keys + page_at + key % PAGE_SIZE * HEAD_DIM)[:, None]
        k = tl.load(at + key_column, stored[:, None] & (key_column < HEAD_DIM), 0.0)
        v = tl.load(at + SIDE + value_column, stored[:, None] & (value_column < HEAD_DIM), 0.0)
        pages = pages_from(start + KEYS, *lists, KEYS // PAGE_SIZE)
        if SCALED:  # a key's scale goes into its scores, and a value's into its weights
            k, v = narrow(widen(k), q.dtype), narrow(widen(v), q.dtype)
            scales = scales_in(keys + page_at, HEAD_DIM) + key % PAGE_SIZE

        scores = dot(q, tl.trans(k), tl.full((QUERIES, KEYS), 0, tl.float32))
        if SCALED:
            scores *= tl.load(scales, stored, 0.0)[None, :]
        needs_mask, masked = start < first_plain or start > last_plain, scores
        if needs_mask:
            last_seen = (tl.minimum(position, end_key - 1) - start)[:, None]
            last_hidden = (position - window - start)[:, None]
            seen = (key[None, :] <= last_seen) & (key[None, :] > last_hidden)
            masked = tl.where(seen, scores, -INFINITY)
        # Triton gives a warp whole queries only if it sees one product feed the other, and it does
        # not look through a branch.
        scores = tl.where(needs_mask, masked, scores)
        block_peak = tl.max(scores, 1) * SCALE

        # Using the scores keeps this branch late, so the previous block's product overlaps theirs.
        if start > first_key and start == start // SPLIT * SPLIT:
            folded_peak, folded_total, folded_values = _fold(
                folded_peak, folded_total, folded_values, peak, total, values
            )
            peak, total, values = tl.maximum(no_peak, block_peak), no_total, no_values

        higher = tl.maximum(peak, block_peak)
        weights, old = tl.exp2(tl.fma(scores, SCALE, -higher[:, None])), tl.exp2(peak - higher)
        scaled = weights * tl.load(scales + SIDE // 4, stored, 0.0)[None, :] if SCALED else weights
        values = dot(narrow(scaled, q.dtype), v, values * old[:, None])
        peak, total = higher, tl.fma(total, old, _sum_of_weights(weights, q.dtype, WGMMA))
    peak, total, values = _fold(folded_peak, folded_total, folded_values, peak, total, values)
    return peak, total, values


@triton.jit(do_not_specialize=["window"])
def _attend(
    queries: Pointer,
    unrotated: Pointer,
    scratch: Pointer,
    rows: Pointer,
    work: Pointer,
    page_table: Pointer,
    rotary: Pointer,
    pages: Pointer,
    partial_values: Pointer,
    partial_scales: Pointer,
    y: Pointer,
    y_scales: Pointer,
    window: Scalar,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SLOTS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HALF: tl.constexpr,
    ANGLES: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    WGMMA: tl.constexpr,
    WIDE: tl.constexpr,
    FINISH_WHOLE: tl.constexpr,
) -> None:
    """A job is one tile, one key head, and COLUMNS of the values."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    SIDE: tl.constexpr = KV_HEADS * SLOTS * HEAD_DIM
    PARTS: tl.constexpr = WIDTH // COLUMNS
    row, in_group = tl.arange(0, QUERIES) // GROUP, tl.arange(0, QUERIES) % GROUP
    query = row * HEADS + in_group  # counted from the job's first
    tiles, count = work + COUNT_WORDS, tl.load(work)
    if WIDE:
        tiles, count = tiles + count * TILE_WORDS, tl.load(work + 1)
    first_job, jobs, programs = tl.program_id(0), count * KV_HEADS * PARTS, tl.num_programs(0)
    # Addresses that the compiler hoisted out of this loop would spill registers.
    for job in tl.range(bound(first_job), bound(jobs), bound(programs), disable_licm=True):
        tile = tiles + job // (KV_HEADS * PARTS) * TILE_WORDS
        kv_head, part = job // PARTS % KV_HEADS, job % PARTS
        real, shifts = row < tl.load(tile + ROWS), tl.load(tile + SHIFTS)
        first_row = tl.load(tile + FIRST_ROW)
        first_query = first_row.to(tl.int64) * HEADS + kv_head * GROUP
        positions = rows + first_row * ROW_WORDS + POSITION + row * ROW_WORDS
        feature = tl.arange(0, WIDTH)[None, :]
        features = real[:, None] & (feature < HEAD_DIM)
        at_q = queries + first_query * HEAD_DIM + (query[:, None] * HEAD_DIM + feature)
        if scratch is not None and shifts >= 0:
            shifted = tl.load(positions, real, 0) - tl.load(work + shifts + row, real, 0)
            source = unrotated + first_query * 2 * HALF + query * 2 * HALF
            own = scratch + (first_job * QUERIES + tl.arange(0, QUERIES)) * WIDTH
            rotate_again(source, rotary, shifted, real, own, HALF, ANGLES)
            if 2 * HALF == HEAD_DIM:
                at_q = own[:, None] + feature
            else:
                at_q = tl.where(feature < 2 * HALF, own[:, None] + feature, at_q)
        q = tl.load(at_q, features, 0.0)

        position = tl.load(positions, real, 0) - tl.load(tile + ORIGIN)
        position -= tl.load(work + shifts + row, tl.where(shifts >= 0, real, False), 0)
        keys, first_column = pages + kv_head * SLOTS * HEAD_DIM, part * COLUMNS
        peak, total, values = _attend_keys(
            q,
            position,
            window,
            tile,
            page_table,
            keys,
            first_column,
            SCALE,
            SIDE,
            HEAD_DIM,
            COLUMNS,
            KEYS,
            WGMMA,
        )

        column = first_column + tl.arange(0, COLUMNS)[None, :]
        inside = real[:, None] & (column < HEAD_DIM)
        if FINISH_WHOLE and tl.load(tile + WHOLE) != 0:
            result = normalised(values, total)
            at = y + first_query * HEAD_DIM + (query[:, None] * HEAD_DIM + column)
            if y_scales is None:
                tl.store(at, narrow(result, y.dtype.element_ty), inside)
            else:
                codes, scale = quantise_results(result, inside, 1)
                tl.store(at, codes, inside)
                group = (first_query + query[:, None]) * PARTS + part
                tl.store(y_scales + group, scale, real[:, None])
        else:
            partial = tl.load(work + tl.load(tile + PARTIALS) + row, real, 0) * HEADS
            partial += kv_head * GROUP + in_group
            at_values = partial_values + partial.to(tl.int64)[:, None] * HEAD_DIM + column
            tl.store(at_values, values, inside)
            if part == 0:
                tl.store(partial_scales + 2 * partial, peak, real)
                tl.store(partial_scales + 2 * partial + 1, total, real)


@triton.jit
def _fold_partials(
    rows: Pointer,
    partial_values: Pointer,
    partial_scales: Pointer,
    y: Pointer,
    y_scales: Pointer,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    TOGETHER: tl.constexpr,
    SKIP_WHOLE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * TOGETHER + tl.arange(0, TOGETHER)
    column = tl.arange(0, WIDTH)[None, :]
    inside = (head < HEADS)[:, None] & (column < HEAD_DIM)
    first = tl.load(rows + row * ROW_WORDS + FIRST_PARTIAL)
    end = tl.load(rows + row * ROW_WORDS + END_PARTIAL)
    if SKIP_WHOLE and tl.load(rows + row * ROW_WORDS + ROW_IS_WHOLE) != 0:
        return

    peak = tl.full((TOGETHER,), NO_PEAK, tl.float32)
    total = tl.full((TOGETHER,), 0, tl.float32)
    values = tl.full((TOGETHER, WIDTH), 0, tl.float32)
    for index in tl.range(bound(first), bound(end), num_stages=6):
        partial = tl.cast(index, tl.int64) * HEADS + head
        next_peak = tl.load(partial_scales + 2 * partial, head < HEADS)
        next_total = tl.load(partial_scales + 2 * partial + 1, head < HEADS)
        more = tl.load(partial_values + partial[:, None] * HEAD_DIM + column, inside)
        peak, total, values = _fold(peak, total, values, next_peak, next_total, more)
    values = normalised(values, total)
    if y_scales is None:
        at = y + (row * HEADS + head[:, None]) * HEAD_DIM + column
        tl.store(at, narrow(values, y.dtype.element_ty), inside)
    else:
        RUN: tl.constexpr = TOGETHER * HEAD_DIM
        run = tl.reshape(values, (RUN,))
        store_quantised(run, y, y_scales, row, tl.program_id(1) * RUN, HEADS * HEAD_DIM)
