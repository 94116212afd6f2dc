"""Attention over a latent cache, on the tiles and with the splits of `attention.py`.

All heads read one vector for each token. A program loads a block of those once, and uses it both as
keys and as values. One set of weighted latents already fills half of its registers. So the splits
that it has folded wait in the tile's partial result, where `attention.py` keeps a second set.

A GPU has one shape of program for any number of rows and heads, so a query's sums have one order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout_engine.arrays import ceil_div
from rollout_engine.kernels.cuda.attention import (
    COUNT_WORDS,
    EARLIEST,
    END_KEY,
    FIRST_KEY,
    FIRST_ROW,
    GUESSED_SPLITS,
    LATEST,
    MOST_WAVES,
    NO_PEAK,
    NO_WINDOW,
    ORIGIN,
    OWN_PAGES,
    OWN_START,
    PAGE_SIZE,
    PARTIALS,
    POSITION,
    PREFIX_PAGES,
    ROW_WORDS,
    ROWS,
    SHIFTS,
    SPLIT,
    TILE_WORDS,
    WHOLE,
    DevicePlan,
    Partials,
    fold_partials,
    fold_scales,
    fold_values,
    has_wgmma,
    normalised,
    page_of_each,
    pages_from,
    rotate_again,
    score_scale,
)
from rollout_engine.kernels.cuda.attention_plan import TileSizes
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
from rollout_engine.kernels.cuda.rope import Queries, scales_in
from rollout_engine.kernels.cuda.target import Target
from rollout_engine.kernels.protocol import CacheShape
from rollout_engine.kernels.quantised import Operand, plain

_TILE_QUERIES = 64  # a tile's rows times the heads, unless one row has more

RUN = tl.constexpr(64)  # neighbouring columns that stay together in a piece of a result


class _Program(NamedTuple):
    queries: int
    keys: int  # in a block
    warps: int
    stages: int
    resident: int  # on a multiprocessor


def _program(target: Target, dtype: torch.dtype) -> _Program:
    """The bits depend on its queries, keys and warps. Shared memory limits the rest."""
    if dtype == torch.float32:
        return _Program(16, 16, warps=8, stages=1, resident=1)
    if has_wgmma(target, dtype):
        return _Program(64, 32, warps=8, stages=4, resident=1)
    # Two programs hide each other's loads. Where only one fits, it loads a block ahead.
    if target.shared_bytes < 128 << 10:
        return _Program(16, 32, warps=4, stages=3, resident=1)
    return _Program(16, 32, warps=4, stages=2 if target.shared_bytes < 192 << 10 else 3, resident=2)


def _tile_rows_and_jobs(shape: CacheShape, program: _Program) -> tuple[int, int]:
    rows = max(_TILE_QUERIES // shape.heads, 1)
    return rows, ceil_div(rows * shape.heads, program.queries)


def tile_sizes(target: Target, shape: CacheShape, dtype: torch.dtype) -> TileSizes:
    program = _program(target, dtype)
    rows, _ = _tile_rows_and_jobs(shape, program)
    jobs_of_a_row = ceil_div(shape.heads, program.queries)
    at_once = ceil_div(program.resident * target.multiprocessors, jobs_of_a_row)
    return TileSizes(rows, rows, None, at_once)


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
    rows, program = len(queries.rotated), _program(target, pages.dtype)
    _, jobs_of_a_tile = _tile_rows_and_jobs(shape, program)
    tiles = plan.tiles.narrow if plan.tiles else max(GUESSED_SPLITS * rows, sizes.at_once)
    programs = min(tiles, MOST_WAVES * sizes.at_once) * jobs_of_a_tile
    rotary_width = padded(shape.rotary_dim, least=16)
    shifted = target.empty((programs, program.queries, rotary_width), queries.rotated.dtype)
    target.launch(
        _attend_latents,
        (programs,),
        *(*queries, shifted, plan.rows, plan.work, plan.page_table, rotary, pages),
        *(partials.values, partials.scales, plain(y)),
        min(window or NO_WINDOW, NO_WINDOW),
        SCALE=score_scale(shape),
        HEADS=shape.heads,
        SLOTS=pages.shape[3],
        ANGLES=rotary.stride(0),
        ROTARY=shape.rotary_dim,
        LATENT=shape.value_dim,
        ROTARY_WIDTH=rotary_width,
        WIDTH=padded(shape.value_dim, least=16),
        QUERIES=program.queries,
        KEYS=program.keys,
        JOBS=jobs_of_a_tile,
        num_warps=program.warps,
        num_stages=program.stages,
        maxnreg=MAX_REGISTERS,
    )
    fold_partials(target, rows, plan, partials, y, skip_whole=True)


@triton.jit
def _load(at: Pointer, real: Block, SIZE: tl.constexpr, WIDTH: tl.constexpr) -> Block:
    column = tl.arange(0, WIDTH)[None, :]
    return tl.load(at[:, None] + column, real[:, None] & (column < SIZE), 0.0)


@triton.jit
def _in_pieces(x: Block) -> tuple[Block, ...]:
    """Deals runs of columns out to four pieces, so that registers can hold one more piece beside.

    A thread has its share of every run, so nothing moves.
    """
    ROWS: tl.constexpr = x.shape[0]
    WIDTH: tl.constexpr = x.shape[1]
    if WIDTH < 4 * RUN:
        pieces = (x,)  # type: tuple[Block, ...]
    else:
        runs = tl.permute(tl.reshape(x, (ROWS, WIDTH // (4 * RUN), 2, 2, RUN)), (0, 1, 4, 3, 2))
        early, late = tl.split(tl.reshape(runs, (ROWS, WIDTH // 4, 2, 2)))
        first, second = tl.split(early)
        third, fourth = tl.split(late)
        pieces = (first, second, third, fourth)
    return pieces


@triton.jit
def _columns_of(PIECE: tl.constexpr, PIECES: tl.constexpr, WIDTH: tl.constexpr) -> Block:
    column = tl.arange(0, WIDTH // PIECES)[None, :]
    return (column // RUN * PIECES + PIECE) * RUN + column % RUN


@triton.jit
def _attend_split(
    q_rotary: Block,
    q_latent: Block,
    position: Block,
    window: Scalar,
    tile: Pointer,
    first_key: Scalar,
    page_table: Pointer,
    pool: Pointer,
    SCALE: tl.constexpr,
    SLOTS: tl.constexpr,
    ROTARY: tl.constexpr,
    LATENT: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[Block, Block, Block]:
    """From `first_key` to the end of its split."""
    QUERIES: tl.constexpr = q_latent.shape[0]
    HEAD_DIM: tl.constexpr = ROTARY + LATENT
    SCALED: tl.constexpr = pool.dtype.element_ty == tl.float8e4nv
    DTYPE: tl.constexpr = q_latent.dtype
    key = tl.arange(0, KEYS)
    end_key = tl.minimum(tl.load(tile + END_KEY), (first_key // SPLIT + 1) * SPLIT)
    # Every row sees all of a block that starts between these two, so it needs no mask.
    first_plain = tl.load(tile + LATEST) - window + 1
    last_plain = tl.minimum(tl.load(tile + EARLIEST) + 1, end_key) - KEYS
    own_start = tl.load(tile + OWN_START)
    own_pages = tl.load(tile + OWN_PAGES) - own_start // PAGE_SIZE
    lists = (end_key, own_start, tl.load(tile + PREFIX_PAGES), own_pages, page_table)
    peak, total = tl.full((QUERIES,), NO_PEAK, tl.float32), tl.full((QUERIES,), 0, tl.float32)
    values = tl.full(q_latent.shape, 0, tl.float32)
    pages = pages_from(first_key, *lists, KEYS // PAGE_SIZE)
    for start in range(bound(first_key), bound(end_key), KEYS):
        page = pool + page_of_each(key, pages) * (SLOTS * HEAD_DIM)
        at, stored = page + key % PAGE_SIZE * HEAD_DIM, key < end_key - start
        k_rotary = _load(at, stored, ROTARY, q_rotary.shape[1])
        latents = _load(at + ROTARY, stored, LATENT, q_latent.shape[1])
        pages = pages_from(start + KEYS, *lists, KEYS // PAGE_SIZE)
        if SCALED:  # a token's scale goes into its scores, and into its weights
            k_rotary, latents = narrow(widen(k_rotary), DTYPE), narrow(widen(latents), DTYPE)
            scales = tl.load(scales_in(page, HEAD_DIM) + key % PAGE_SIZE, stored, 0.0)[None, :]

        # If Triton saw one product feed another, both groups of warps would compute all of it. So
        # neither of these is the other's accumulator, and the mask's branch hides the third.
        zeros = tl.full((QUERIES, KEYS), 0, tl.float32)
        of_rotary = dot(q_rotary, tl.trans(k_rotary), zeros)
        scores = tl.fma(dot(q_latent, tl.trans(latents), zeros), SCALE, of_rotary * SCALE)
        if SCALED:
            scores *= scales
        if start < first_plain or start > last_plain:
            last_seen = (tl.minimum(position, end_key - 1) - start)[:, None]
            last_hidden = (position - window - start)[:, None]
            seen = (key[None, :] <= last_seen) & (key[None, :] > last_hidden)
            scores = tl.where(seen, scores, -INFINITY)

        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, old = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        scaled = weights * scales if SCALED else weights
        values = dot(narrow(scaled, DTYPE), latents, values * old[:, None])
        peak, total = higher, tl.fma(total, old, tl.sum(weights, 1))
    return peak, total, values


@triton.jit(do_not_specialize=["window"])
def _attend_latents(
    queries: Pointer,
    unrotated: Pointer,
    scratch: Pointer,
    rows: Pointer,
    work: Pointer,
    page_table: Pointer,
    rotary: Pointer,
    pool: Pointer,
    partial_values: Pointer,
    partial_scales: Pointer,
    y: Pointer,
    window: Scalar,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    SLOTS: tl.constexpr,
    ANGLES: tl.constexpr,
    ROTARY: tl.constexpr,
    LATENT: tl.constexpr,
    ROTARY_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    JOBS: tl.constexpr,
) -> None:
    """The heads of a tile's rows form one list of queries, and a job is QUERIES of them."""
    first_job, count, programs = tl.program_id(0), tl.load(work), tl.num_programs(0)
    for job in tl.range(bound(first_job), bound(count * JOBS), bound(programs), disable_licm=True):
        # The jobs of a tile run together, and so find its latents in the L2 cache.
        tile, skipped = work + COUNT_WORDS + job // JOBS * TILE_WORDS, job % JOBS * QUERIES
        in_tile, first_row = tl.load(tile + ROWS) * HEADS, tl.load(tile + FIRST_ROW)
        if skipped < in_tile:
            query, first_query = skipped + tl.arange(0, QUERIES), first_row.to(tl.int64) * HEADS
            row, real, shifts = query // HEADS, query < in_tile, tl.load(tile + SHIFTS)
            position = tl.load(rows + (first_row + row) * ROW_WORDS + POSITION, real, 0)
            at_q = queries + (first_query + query) * (ROTARY + LATENT)
            at_rotary = at_q
            if shifts >= 0:
                position -= tl.load(work + shifts + row, real, 0)
                at_rotary = scratch + (first_job * QUERIES + tl.arange(0, QUERIES)) * ROTARY_WIDTH
                source = unrotated + (first_query + query) * ROTARY
                rotate_again(source, rotary, position, real, at_rotary, ROTARY // 2, ANGLES)
            q_rotary = _load(at_rotary, real, ROTARY, ROTARY_WIDTH)
            q_latent = _load(at_q + ROTARY, real, LATENT, WIDTH)
            position -= tl.load(tile + ORIGIN)

            first_key = tl.maximum(tl.load(tile + FIRST_KEY), tl.load(tile + EARLIEST) - window + 1)
            first_key = first_key // KEYS * KEYS
            # A tile that sees no key still takes one turn, which stores an empty result.
            first_split = first_key // SPLIT
            last_split = tl.maximum(tl.load(tile + END_KEY) - 1, first_key) // SPLIT

            partial = tl.load(work + tl.load(tile + PARTIALS) + row, real, 0) * HEADS
            partial += query % HEADS
            peak = tl.full((QUERIES,), NO_PEAK, tl.float32)
            total = tl.full((QUERIES,), 0, tl.float32)
            for split in tl.range(bound(first_split), bound(last_split + 1), disable_licm=True):
                start = tl.maximum(first_key, split * SPLIT)
                next_peak, next_total, more = _attend_split(
                    q_rotary,
                    q_latent,
                    position,
                    window,
                    tile,
                    start,
                    page_table,
                    pool,
                    SCALE,
                    SLOTS,
                    ROTARY,
                    LATENT,
                    KEYS,
                )
                peak, total, old, new = fold_scales(peak, total, next_peak, next_total)
                at_partial = (partial_values + partial.to(tl.int64) * LATENT)[:, None]
                finished = split == last_split and tl.load(tile + WHOLE) != 0
                pieces = _in_pieces(more)
                for piece in tl.static_range(len(pieces)):
                    column = _columns_of(piece, len(pieces), WIDTH)
                    inside = real[:, None] & (column < LATENT)
                    values = tl.full(inside.shape, 0, tl.float32)
                    if split > first_split:
                        values = tl.load(at_partial + column, inside, 0.0)
                    values = fold_values(values, old, pieces[piece], new)
                    if finished:
                        result = narrow(normalised(values, total), y.dtype.element_ty)
                        tl.store(
                            y + (first_query + query)[:, None] * LATENT + column, result, inside
                        )
                    else:
                        tl.store(at_partial + column, values, inside)
                tl.debug_barrier()  # other threads may load what this one has stored
            tl.store(partial_scales + 2 * partial, peak, real)
            tl.store(partial_scales + 2 * partial + 1, total, real)
