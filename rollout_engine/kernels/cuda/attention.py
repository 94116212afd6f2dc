"""Paged attention over the tiles of an `AttentionPlan`: one kernel for prefill, decode and verify.

A tile has one shape whatever it holds, so a row's sums have one order. A partial result is a
softmax that is not yet normalised: its peak, its total, and its weighted values.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout_engine.kernels import fp8, layout
from rollout_engine.kernels.cuda import attention_plan
from rollout_engine.kernels.cuda.attention_plan import ROW, TILE
from rollout_engine.kernels.cuda.fp8 import pointers, store_quantised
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
from rollout_engine.kernels.cuda.rope import scales_in
from rollout_engine.kernels.cuda.target import Target
from rollout_engine.kernels.layout import ceil_div

MAX_GROUP = 64  # query heads for each key head

PAGE_SIZE, SPLIT = tl.constexpr(layout.PAGE_SIZE), tl.constexpr(attention_plan.SPLIT)
NO_PEAK = tl.constexpr(-1e30)  # finite, so that folding two empty results gives no NaN
NO_WINDOW = 2**31 - 1

ROW_WORDS, POSITION = words(ROW), word(ROW, "position")
FIRST_PARTIAL, END_PARTIAL = word(ROW, "first_partial"), word(ROW, "end_partial")
TILE_WORDS, FIRST_ROW, ROWS = words(TILE), word(TILE, "first_row"), word(TILE, "rows")
FIRST_KEY, END_KEY = word(TILE, "first_key"), word(TILE, "end_key")
STEM_PAGES, OWN_PAGES = word(TILE, "stem_pages"), word(TILE, "own_pages")
OWN_START, SHIFTS, PARTIALS = word(TILE, "own_start"), word(TILE, "shifts"), word(TILE, "partials")


@dataclass(frozen=True)
class Partials:
    values: Tensor  # [capacity, heads, head_dim]
    scales: Tensor  # [capacity, heads, (peak, total)]


@dataclass(frozen=True)
class DevicePlan:
    rows: Tensor
    work: Tensor
    tiles: int | None  # None in a graph, whose replays find the number in `work`


def tile_queries(group: int) -> int:
    """A tile's rows, times the query heads that share a key head. With 64, registers spill."""
    return padded(group, least=32)


def _folded_together(heads: int) -> int:
    return min(padded(heads), 8)


def can_quantise(heads: int, head_dim: int) -> bool:
    """Whether the heads that one program folds are whole groups of the result."""
    together = _folded_together(heads)
    whole_groups = heads <= together or together * head_dim % fp8.SIDE == 0
    return head_dim == padded(head_dim, least=16) and whole_groups


def attend(
    target: Target,
    queries: Tensor,
    plan: DevicePlan,
    rotary: Tensor,
    pages: Tensor,
    partials: Partials,
    window: int | None,
    y: fp8.Operand,
) -> None:
    rows, heads, head_dim = queries.shape
    kv_heads, width = pages.shape[2], padded(head_dim, least=16)
    keys = 64 if pages.dtype != torch.float32 and width <= 128 else 16
    if pages.dtype == fp8.FP8 and width == 128:
        keys = 32  # they are widened in registers, which have no room for more
    programs = 2 * target.multiprocessors if plan.tiles is None else plan.tiles * kv_heads
    shape = {"HEADS": heads, "HEAD_DIM": head_dim, "WIDTH": width}
    target.launch(
        _attend,
        (programs,),
        *(queries, plan.rows, plan.work, rotary, pages, partials.values, partials.scales),
        min(window or NO_WINDOW, NO_WINDOW),
        SCALE=math.log2(math.e) / math.sqrt(head_dim),
        KV_HEADS=kv_heads,
        SLOTS=pages.shape[3],
        QUERIES=tile_queries(heads // kv_heads),
        KEYS=keys,
        **shape,
        num_warps=4,
        maxnreg=MAX_REGISTERS,
        num_stages=5,  # two blocks of keys in flight, and the page numbers of two more
    )
    together = _folded_together(heads)
    target.launch(
        _fold_partials,
        (rows, ceil_div(heads, together)),
        *(plan.rows, partials.values, partials.scales, *pointers(y)),
        TOGETHER=together,
        **shape,
    )


@triton.jit
def _fold(
    peak: Block, total: Block, values: Block, next_peak: Block, next_total: Block, more: Block
) -> tuple[Block, Block, Block]:
    """Exact if either side is empty: the other's factor is then 1."""
    higher = tl.maximum(peak, next_peak)
    old, new = tl.exp2(peak - higher), tl.exp2(next_peak - higher)
    return higher, total * old + next_total * new, values * old[:, None] + more * new[:, None]


@triton.jit
def _rotated(
    query: Pointer, angles: Pointer, real: Block, HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr
) -> Block:
    HALF: tl.constexpr = HEAD_DIM // 2
    column = tl.arange(0, WIDTH)[None, :]
    inside = real[:, None] & (column < HEAD_DIM)
    own = tl.load(query[:, None] + column, inside, 0.0)
    own *= tl.load(angles[:, None] + column % HALF, inside, 0.0)
    other = tl.load(query[:, None] + (column + HALF) % HEAD_DIM, inside, 0.0)
    other *= tl.load(angles[:, None] + HALF + column % HALF, inside, 0.0)
    return tl.where(column < HALF, own - other, own + other)


@triton.jit
def _attend_split(
    q: Block,
    position: Block,
    window: Scalar,
    first_key: Scalar,
    end_key: Scalar,
    tile: Pointer,
    work: Pointer,
    keys: Pointer,
    SCALE: tl.constexpr,
    SIDE: tl.constexpr,  # the size of a page's keys, or of its values
    HEAD_DIM: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[Block, Block, Block]:
    """An online softmax over blocks of KEYS that start at multiples of KEYS."""
    QUERIES: tl.constexpr = q.shape[0]
    SCALED: tl.constexpr = keys.dtype.element_ty == tl.float8e4nv
    column = tl.arange(0, q.shape[1])[None, :]
    own_start = tl.load(tile + OWN_START)
    stem_pages, own_pages = tl.load(tile + STEM_PAGES), tl.load(tile + OWN_PAGES)
    peak = tl.full((QUERIES,), NO_PEAK, tl.float32)
    total = tl.full((QUERIES,), 0, tl.float32)
    values = tl.full(q.shape, 0, tl.float32)
    for start in range(bound(first_key // KEYS * KEYS), bound(end_key), KEYS):
        key = start + tl.arange(0, KEYS)
        stored = (key >= first_key) & (key < end_key)
        offset = tl.where(key < own_start, key, key - own_start)
        listed = tl.where(key < own_start, stem_pages, own_pages) + offset // PAGE_SIZE
        page = tl.load(work + listed, stored, 0).to(tl.int64)
        at = keys + (page * 2 * SIDE + offset % PAGE_SIZE * HEAD_DIM)[:, None] + column
        inside = stored[:, None] & (column < HEAD_DIM)
        k, v = tl.load(at, inside, 0.0), tl.load(at + SIDE, inside, 0.0)
        if SCALED:  # a key's scale goes into its scores, and a value's into its weights
            k, v = narrow(widen(k), q.dtype), narrow(widen(v), q.dtype)
            scales = scales_in(keys + page * 2 * SIDE, HEAD_DIM) + offset % PAGE_SIZE

        scores = dot(q, tl.trans(k), tl.full((QUERIES, KEYS), 0, tl.float32)) * SCALE
        if SCALED:
            scores *= tl.load(scales, stored, 0.0)[None, :]
        distance = position[:, None] - key[None, :]
        scores = tl.where(
            stored[None, :] & (distance >= 0) & (distance < window), scores, -INFINITY
        )
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, old = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        peak, total = higher, total * old + tl.sum(weights, 1)
        if SCALED:
            weights *= tl.load(scales + SIDE // 4, stored, 0.0)[None, :]
        values = dot(narrow(weights, q.dtype), v, values * old[:, None])
    return peak, total, values


@triton.jit(do_not_specialize=["window"])
def _attend(
    queries: Pointer,
    rows: Pointer,
    work: Pointer,
    rotary: Pointer,
    pages: Pointer,
    partial_values: Pointer,
    partial_scales: Pointer,
    window: Scalar,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SLOTS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = HEADS // KV_HEADS
    SIDE: tl.constexpr = KV_HEADS * SLOTS * HEAD_DIM
    STORED: tl.constexpr = pages.dtype.element_ty
    column = tl.arange(0, WIDTH)[None, :]
    row = tl.arange(0, QUERIES) // GROUP
    jobs = tl.load(work) * KV_HEADS
    # Addresses that the compiler hoisted out of these loops would spill registers.
    first_job, programs = tl.program_id(0), tl.num_programs(0)
    for job in tl.range(bound(first_job), bound(jobs), bound(programs), disable_licm=True):
        tile, kv_head = work + 1 + job // KV_HEADS * TILE_WORDS, job % KV_HEADS
        head = kv_head * GROUP + tl.arange(0, QUERIES) % GROUP
        real = row < tl.load(tile + ROWS)
        in_step = (tl.load(tile + FIRST_ROW) + row).to(tl.int64)
        shifts = tl.load(tile + SHIFTS)
        position = tl.load(rows + in_step * ROW_WORDS + POSITION, real, -1)
        position -= tl.load(work + shifts + row, tl.where(shifts >= 0, real, False), 0)
        angles = rotary + tl.maximum(position, 0).to(tl.int64) * HEAD_DIM
        q = _rotated(queries + (in_step * HEADS + head) * HEAD_DIM, angles, real, HEAD_DIM, WIDTH)
        q = narrow(q, tl.bfloat16 if tl.float8e4nv == STORED else STORED)

        # Blocks that no row sees are skipped. For a row, one that it does not see changes no bit.
        earliest = tl.maximum(tl.min(tl.where(real, position, 2**31 - 1)), 0)
        first_key = tl.maximum(tl.load(tile + FIRST_KEY), earliest - window + 1)
        end_key = tl.minimum(tl.load(tile + END_KEY), tl.max(position) + 1)
        keys = pages + kv_head * SLOTS * HEAD_DIM

        # Between splits the folded values wait in memory: registers have no room for two sets.
        peak = tl.full((QUERIES,), NO_PEAK, tl.float32)
        total = tl.full((QUERIES,), 0, tl.float32)
        first_split = first_key // SPLIT * SPLIT
        end_split = tl.maximum(end_key, first_split + 1)  # even an empty result is written
        for split in tl.range(bound(first_split), bound(end_split), SPLIT, disable_licm=True):
            low, high = tl.maximum(first_key, split), tl.minimum(end_key, split + SPLIT)
            next_peak, next_total, more = _attend_split(
                q, position, window, low, high, tile, work, keys, SCALE, SIDE, HEAD_DIM, KEYS
            )
            partial = tl.load(work + tl.load(tile + PARTIALS) + row, real, 0) * HEADS + head
            at = partial_values + partial.to(tl.int64)[:, None] * HEAD_DIM + column
            kept = real[:, None] & (column < HEAD_DIM)
            values = tl.load(at, tl.where(split > first_split, kept, False), 0.0)
            peak, total, values = _fold(peak, total, values, next_peak, next_total, more)
            tl.store(at, values, kept)
            tl.store(partial_scales + 2 * partial, peak, real)
            tl.store(partial_scales + 2 * partial + 1, total, real)
            tl.debug_barrier()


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
) -> None:
    row = tl.program_id(0).to(tl.int64)
    head, column = (
        tl.program_id(1) * TOGETHER + tl.arange(0, TOGETHER),
        tl.arange(0, WIDTH)[None, :],
    )
    inside = (head < HEADS)[:, None] & (column < HEAD_DIM)
    first = tl.load(rows + row * ROW_WORDS + FIRST_PARTIAL)
    end = tl.load(rows + row * ROW_WORDS + END_PARTIAL)

    peak = tl.full((TOGETHER,), NO_PEAK, tl.float32)
    total = tl.full((TOGETHER,), 0, tl.float32)
    values = tl.full((TOGETHER, WIDTH), 0, tl.float32)
    for index in tl.range(bound(first), bound(end), num_stages=4):
        partial = tl.cast(index, tl.int64) * HEADS + head
        next_peak = tl.load(partial_scales + 2 * partial, head < HEADS)
        next_total = tl.load(partial_scales + 2 * partial + 1, head < HEADS)
        more = tl.load(partial_values + partial[:, None] * HEAD_DIM + column, inside)
        peak, total, values = _fold(peak, total, values, next_peak, next_total, more)
    values /= tl.where(total == 0, 1.0, total)[:, None]  # a padding row has read nothing
    if y_scales is None:
        at = y + (row * HEADS + head[:, None]) * HEAD_DIM + column
        tl.store(at, narrow(values, y.dtype.element_ty), inside)
    else:
        RUN: tl.constexpr = TOGETHER * HEAD_DIM
        run = tl.reshape(values, (RUN,))
        store_quantised(run, y, y_scales, row, tl.program_id(1) * RUN, HEADS * HEAD_DIM)
