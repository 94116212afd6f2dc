"""The backward pass of attention over a prefix tree, after FlashAttention-2.

One kernel holds a block of queries and walks the keys that they see. Another holds a block of keys
and walks the queries that see them. Each computes the scores again and owns all that it writes, so
there are no atomics, and the same input always gives the same bits.

A program takes one query head. The keys of a shared prompt have far more readers than the rest, and
a program that took a whole group of heads there would finish long after all others.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout_engine.kernels.cuda.attention import NO_PEAK, NO_WINDOW, score_scale
from rollout_engine.kernels.cuda.backward_heads import angles_of_rows, rotate_back, rotate_heads
from rollout_engine.kernels.cuda.backward_plan import JOB, RUN, in_whole_blocks, plan_visits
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
)
from rollout_engine.kernels.cuda.records import word, words
from rollout_engine.kernels.cuda.target import Target
from rollout_engine.kernels.cuda.upload import Upload
from rollout_engine.kernels.protocol import CacheShape
from rollout_engine.kernels.training import TreeMask

JOB_WORDS, OWN_BLOCK = words(JOB), word(JOB, "block")
FIRST_RUN, END_RUN = word(JOB, "first_run"), word(JOB, "end_run")
RUN_WORDS, FIRST_BLOCK, END_BLOCK = words(RUN), word(RUN, "first_block"), word(RUN, "end_block")


class _Tiles(NamedTuple):
    block: int  # rows that a program holds
    key_step: int  # keys in one pass of the loop over them
    query_step: int  # fewer, since that kernel holds the gradients of both keys and values
    warps: int
    stages: int
    key_warps: int | None = None  # if the gradients of keys and values need more registers


def _tiles(target: Target, dtype: torch.dtype, width: int) -> _Tiles:
    """The largest that the registers hold. With 64 rows and 4 warps, a warp has whole rows."""
    if dtype == torch.float32:  # off the tensor cores
        return _Tiles(32 if width <= 64 else 16, 16, 16, warps=8, stages=2)
    if width > 128 and target.capability[0] == 9:
        return _Tiles(64, 32, 16, warps=4, stages=2, key_warps=8)
    if width > 128:
        return _Tiles(32, 32, 16, warps=8, stages=2)
    if target.capability[0] == 9:
        return _Tiles(64, 64, 64 if width <= 64 else 32, warps=4, stages=3 if width <= 64 else 2)
    return _Tiles(64, 32, 32 if width <= 64 else 16, warps=4, stages=2)


class TreeAttentionBackward:
    """An `AttentionBackward` whose products are in `dtype`."""

    def __init__(
        self,
        target: Target,
        shape: CacheShape,
        rotary: Tensor,
        mask: TreeMask,
        kv_dtype: torch.dtype,
        dtype: torch.dtype,
    ) -> None:
        self._target, self._shape, self._dtypes = target, shape, (kv_dtype, dtype)
        self._width = padded(shape.head_dim, least=16)
        self._tiles = _tiles(target, dtype, self._width)
        self._mask = in_whole_blocks(mask, self._tiles.block)
        self._angles = angles_of_rows(target, shape, rotary, mask)
        self._plans: dict[int | None, list[Tensor]] = {}  # by window

    def __call__(self, qkv: Tensor, dy: Tensor, window: int | None) -> Tensor:
        target, shape, tiles, angles = self._target, self._shape, self._tiles, self._angles
        window = min(window, NO_WINDOW) if window else None  # it must fit 32 bits
        positions, ends, query_jobs, key_runs, key_jobs, query_runs = self._plan(window)
        inputs = qkv.contiguous(), dy.contiguous(), angles, len(positions)
        operands = rotate_heads(target, shape, *inputs, self._width, *self._dtypes)
        rows, _, width = operands.shape
        blocks = rows // tiles.block
        statistics = target.empty((blocks, shape.heads, 2, tiles.block), torch.float32)
        parts = target.empty((rows, 3 * shape.heads, width), torch.float32)
        grid = (blocks * shape.heads,)
        shared = (operands, positions, ends, window, statistics, parts)
        meta = {
            "SCALE": score_scale(shape),
            "HEADS": shape.heads,
            "KV_HEADS": shape.kv_heads,
            "WIDTH": width,
            "BLOCK": tiles.block,
            "num_warps": tiles.warps,
            "num_stages": tiles.stages,
            "maxnreg": MAX_REGISTERS,
        }
        target.launch(
            _query_gradients, grid, query_jobs, key_runs, *shared, STEP=tiles.key_step, **meta
        )
        meta["num_warps"] = tiles.key_warps or tiles.warps
        target.launch(
            _key_gradients, grid, key_jobs, query_runs, *shared, STEP=tiles.query_step, **meta
        )
        return rotate_back(target, shape, parts, angles, shape.softmax_scale)

    def _plan(self, window: int | None) -> list[Tensor]:
        if window not in self._plans:
            of_queries, of_keys = plan_visits(self._mask, self._tiles.block, window)
            arrays = [*self._mask[:2], *of_queries, *of_keys]
            self._plans[window] = Upload(self._target).send(arrays)
        return self._plans[window]


@triton.jit
def _rows_of_head(
    head: Pointer, first: Scalar, COUNT: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr
) -> Pointer:
    """[COUNT, WIDTH] from row `first` on, where a row has HEADS. `head` points into row 0."""
    within = tl.arange(0, COUNT)[:, None] * (HEADS * WIDTH) + tl.arange(0, WIDTH)[None, :]
    return head + tl.cast(first, tl.int64) * (HEADS * WIDTH) + within


@triton.jit
def _steps_of(run: Pointer, STEPS_IN_A_BLOCK: tl.constexpr) -> tuple[Scalar, Scalar]:
    first, end = tl.load(run + FIRST_BLOCK), tl.load(run + END_BLOCK)
    return first * STEPS_IN_A_BLOCK, end * STEPS_IN_A_BLOCK


@triton.jit
def visible(query: Block, key: Block, positions: Pointer, ends: Pointer, window: Scalar) -> Block:
    """For these rows of a `TreeMask`."""
    seen = (key <= query) & (query < tl.load(ends + key))
    if window is not None:
        seen &= tl.load(positions + query) - window < tl.load(positions + key)
    return seen


@triton.jit
def add_to_statistics(
    peak: Block, total: Block, mean: Block, scores: Block, dweights: Block, SCALE: tl.constexpr
) -> tuple[Block, Block, Block]:
    """One more block of keys in an online softmax. `mean` is not yet divided by `total`."""
    higher = tl.maximum(peak, tl.max(scores, 1) * SCALE)
    weights, old = tl.exp2(tl.fma(scores, SCALE, -higher[:, None])), tl.exp2(peak - higher)
    total = tl.fma(total, old, tl.sum(weights, 1))
    return higher, total, tl.fma(mean, old, tl.sum(weights * dweights, 1))


@triton.jit
def _scores_and_weight_gradients(
    q_or_k: Block,
    k_or_q: Block,
    dy_or_v: Block,
    v_or_dy: Block,
    query: Block,
    key: Block,
    positions: Pointer,
    ends: Pointer,
    window: Scalar,
) -> tuple[Block, Block]:
    """Either the queries or the keys run down the tile. `query` and `key` are their rows."""
    seen = visible(query, key, positions, ends, window)
    zeros = tl.full(seen.shape, 0, tl.float32)
    scores = dot(q_or_k, tl.trans(k_or_q), zeros)
    return tl.where(seen, scores, -INFINITY), dot(dy_or_v, tl.trans(v_or_dy), zeros)


@triton.jit(do_not_specialize=["window"])
def _query_gradients(
    jobs: Pointer,
    runs: Pointer,
    operands: Pointer,
    positions: Pointer,
    ends: Pointer,
    window: Scalar,
    statistics: Pointer,
    parts: Pointer,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """It walks the keys twice. The first walk finds two statistics of each query.

    They are the logarithm of its softmax's total, and the weighted mean of its weights' gradients.
    Since the mean comes from the very products that it is taken from later, their rounding cancels.
    """
    ALL_HEADS: tl.constexpr = 2 * (HEADS + KV_HEADS)
    job, head = jobs + tl.program_id(0) // HEADS * JOB_WORDS, tl.program_id(0) % HEADS
    block = tl.load(job + OWN_BLOCK)
    first_run, end_run = tl.load(job + FIRST_RUN), tl.load(job + END_RUN)
    query = block * BLOCK + tl.arange(0, BLOCK)[:, None]
    at_q = _rows_of_head(operands + head * WIDTH, block * BLOCK, BLOCK, ALL_HEADS, WIDTH)
    q, dy = tl.load(at_q), tl.load(at_q + (HEADS + 2 * KV_HEADS) * WIDTH)
    keys = operands + (HEADS + head // (HEADS // KV_HEADS)) * WIDTH

    peak = tl.full((BLOCK,), NO_PEAK, tl.float32)
    total, mean = tl.full((BLOCK,), 0, tl.float32), tl.full((BLOCK,), 0, tl.float32)
    for run in range(bound(first_run), bound(end_run)):
        first_step, end_step = _steps_of(runs + run * RUN_WORDS, BLOCK // STEP)
        for step in range(bound(first_step), bound(end_step)):
            at_k = _rows_of_head(keys, step * STEP, STEP, ALL_HEADS, WIDTH)
            k, v = tl.load(at_k), tl.load(at_k + KV_HEADS * WIDTH)
            key = step * STEP + tl.arange(0, STEP)[None, :]
            scores, dweights = _scores_and_weight_gradients(
                q, k, dy, v, query, key, positions, ends, window
            )
            peak, total, mean = add_to_statistics(peak, total, mean, scores, dweights, SCALE)
    log_total, mean = peak + tl.log2(total), mean / total
    at = statistics + (block.to(tl.int64) * HEADS + head) * 2 * BLOCK + tl.arange(0, BLOCK)
    tl.store(at, log_total)
    tl.store(at + BLOCK, mean)

    dq = tl.full((BLOCK, WIDTH), 0, tl.float32)
    for run in range(bound(first_run), bound(end_run)):
        first_step, end_step = _steps_of(runs + run * RUN_WORDS, BLOCK // STEP)
        for step in range(bound(first_step), bound(end_step)):
            at_k = _rows_of_head(keys, step * STEP, STEP, ALL_HEADS, WIDTH)
            k, v = tl.load(at_k), tl.load(at_k + KV_HEADS * WIDTH)
            key = step * STEP + tl.arange(0, STEP)[None, :]
            scores, dweights = _scores_and_weight_gradients(
                q, k, dy, v, query, key, positions, ends, window
            )
            weights = tl.exp2(tl.fma(scores, SCALE, -log_total[:, None]))
            dq = dot(narrow(weights * (dweights - mean[:, None]), k.dtype), k, dq)
    tl.store(_rows_of_head(parts + head * WIDTH, block * BLOCK, BLOCK, 3 * HEADS, WIDTH), dq)


@triton.jit(do_not_specialize=["window"])
def _key_gradients(
    jobs: Pointer,
    runs: Pointer,
    operands: Pointer,
    positions: Pointer,
    ends: Pointer,
    window: Scalar,
    statistics: Pointer,
    parts: Pointer,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Of the keys and the values. Its tiles are transposed, so they feed the next product as is."""
    ALL_HEADS: tl.constexpr = 2 * (HEADS + KV_HEADS)
    STEPS: tl.constexpr = BLOCK // STEP
    job, head = jobs + tl.program_id(0) // HEADS * JOB_WORDS, tl.program_id(0) % HEADS
    first_key = tl.load(job + OWN_BLOCK) * BLOCK
    key = first_key + tl.arange(0, BLOCK)[:, None]
    keys = operands + (HEADS + head // (HEADS // KV_HEADS)) * WIDTH
    at_k = _rows_of_head(keys, first_key, BLOCK, ALL_HEADS, WIDTH)
    k, v = tl.load(at_k), tl.load(at_k + KV_HEADS * WIDTH)

    dk, dv = tl.full((BLOCK, WIDTH), 0, tl.float32), tl.full((BLOCK, WIDTH), 0, tl.float32)
    for run in range(bound(tl.load(job + FIRST_RUN)), bound(tl.load(job + END_RUN))):
        first_step, end_step = _steps_of(runs + run * RUN_WORDS, STEPS)
        for step in range(bound(first_step), bound(end_step)):
            at_q = _rows_of_head(operands + head * WIDTH, step * STEP, STEP, ALL_HEADS, WIDTH)
            q, dy = tl.load(at_q), tl.load(at_q + (HEADS + 2 * KV_HEADS) * WIDTH)
            at = statistics + (tl.cast(step // STEPS, tl.int64) * HEADS + head) * 2 * BLOCK
            at += step % STEPS * STEP + tl.arange(0, STEP)
            log_total, mean = tl.load(at)[None, :], tl.load(at + BLOCK)[None, :]
            query = step * STEP + tl.arange(0, STEP)[None, :]
            scores, dweights = _scores_and_weight_gradients(
                k, q, v, dy, query, key, positions, ends, window
            )
            weights = tl.exp2(tl.fma(scores, SCALE, -log_total))
            dv = dot(narrow(weights, dy.dtype), dy, dv)
            dk = dot(narrow(weights * (dweights - mean), q.dtype), q, dk)
    at_dk = _rows_of_head(parts + (HEADS + head) * WIDTH, first_key, BLOCK, 3 * HEADS, WIDTH)
    tl.store(at_dk, dk)
    tl.store(at_dk + HEADS * WIDTH, dv)
