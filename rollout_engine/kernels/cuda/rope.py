"""From a row of QKV to the cache: the heads' norms, the keys' rotation, and the write."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout_engine.kernels import layout
from rollout_engine.kernels.cuda.attention_plan import ROW
from rollout_engine.kernels.cuda.fp8 import encode, peak_bits, scale_of
from rollout_engine.kernels.cuda.language import (
    MAX_REGISTERS,
    Block,
    Pointer,
    Scalar,
    narrow,
    padded,
    widen,
)
from rollout_engine.kernels.cuda.records import word, words
from rollout_engine.kernels.cuda.target import Target
from rollout_engine.kernels.protocol import HeadNorm

PAGE_SIZE = tl.constexpr(layout.PAGE_SIZE)
ROW_WORDS, POSITION, SLOT = words(ROW), word(ROW, "position"), word(ROW, "slot")


def store_keys_and_values(
    target: Target,
    qkv: Tensor,
    rows: Tensor,
    rotary: Tensor,
    pages: Tensor,
    norm: HeadNorm | None,
    rotate_queries: bool,
) -> Tensor:
    """`pages` is a layer's [pages, *page_shape]. Returns the queries.

    They stay in fp32 for our attention, which rotates them for each segment.
    """
    _, _, kv_heads, slots, head_dim = pages.shape
    heads = qkv.shape[1] // head_dim - 2 * kv_heads
    dtype = pages.dtype if rotate_queries else torch.float32
    queries = target.empty((len(qkv), heads, head_dim), dtype)
    norms = (norm.query, norm.key, norm.eps) if norm else (None, None, 0.0)
    target.launch(
        _store,
        (len(qkv),),
        *(qkv, rows, rotary, pages, queries, *norms),
        ROTATE_QUERIES=rotate_queries,
        HEADS=heads,
        KV_HEADS=kv_heads,
        SLOTS=slots,
        HALF=head_dim // 2,
        HEAD_BLOCK=padded(heads),
        KV_HEAD_BLOCK=padded(kv_heads),
        HALF_BLOCK=padded(head_dim // 2),
        num_warps=8,
        maxnreg=MAX_REGISTERS,
    )
    return queries


def move_keys(target: Target, moves: Tensor, rotary: Tensor, pool: Tensor) -> None:
    """As `KVCache.move_keys`."""
    layers, pages, _, kv_heads, slots, head_dim = pool.shape
    target.launch(
        _move,
        (moves.numel() // 3, layers),
        *(moves, rotary, pool, pages),
        KV_HEADS=kv_heads,
        SLOTS=slots,
        HALF=head_dim // 2,
        KV_HEAD_BLOCK=padded(kv_heads),
        HALF_BLOCK=padded(head_dim // 2),
        num_warps=8,
    )


@triton.jit
def _load_heads(
    at: Pointer, inside: Block, weight: Pointer, eps: Scalar, HALF: tl.constexpr
) -> tuple[Block, Block]:
    """The two halves of each head, normed if there is a weight."""
    low, high = widen(tl.load(at, inside, 0.0)), widen(tl.load(at + HALF, inside, 0.0))
    if weight is not None:
        column = tl.arange(0, at.shape[1])[None, :]
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + eps)[:, None]
        low = low * scale * tl.load(weight + column, column < HALF)
        high = high * scale * tl.load(weight + HALF + column, column < HALF)
    return low, high


@triton.jit
def _store_heads(at: Pointer, inside: Block, low: Block, high: Block, HALF: tl.constexpr) -> None:
    tl.store(at, narrow(low, at.dtype.element_ty), inside)
    tl.store(at + HALF, narrow(high, at.dtype.element_ty), inside)


@triton.jit
def scales_in(head: Pointer, HEAD_DIM: tl.constexpr) -> Pointer:
    """In an FP8 page, they follow a head's keys or values."""
    return (head + PAGE_SIZE * HEAD_DIM).to(tl.pointer_type(tl.float32))


@triton.jit
def _store_in_page(
    heads: Pointer, real: Block, offset: Scalar, low: Block, high: Block, HALF: tl.constexpr
) -> None:
    column = tl.arange(0, low.shape[1])[None, :]
    at, inside = heads + offset * 2 * HALF + column, real & (column < HALF)
    if heads.dtype.element_ty == tl.float8e4nv:
        low, high = tl.where(inside, low, 0.0), tl.where(inside, high, 0.0)
        scale = scale_of(tl.maximum(peak_bits(low, 1), peak_bits(high, 1)))
        tl.store(scales_in(heads, 2 * HALF) + offset, scale, real)
        tl.store(at, encode(low, scale), inside)
        tl.store(at + HALF, encode(high, scale), inside)
    else:
        _store_heads(at, inside, low, high, HALF)


@triton.jit
def _store(
    qkv: Pointer,
    rows: Pointer,
    rotary: Pointer,
    pages: Pointer,
    queries: Pointer,
    query_norm: Pointer,
    key_norm: Pointer,
    eps: Scalar,
    ROTATE_QUERIES: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SLOTS: tl.constexpr,
    HALF: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    KV_HEAD_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    qkv += row * (HEADS + 2 * KV_HEADS) * 2 * HALF
    column = tl.arange(0, HALF_BLOCK)[None, :]
    angles = rotary + tl.load(rows + row * ROW_WORDS + POSITION).to(tl.int64) * 2 * HALF + column
    cos, sin = tl.load(angles, column < HALF), tl.load(angles + HALF, column < HALF)

    head = tl.arange(0, HEAD_BLOCK)[:, None]
    at, inside = head * 2 * HALF + column, (head < HEADS) & (column < HALF)
    low, high = _load_heads(qkv + at, inside, query_norm, eps, HALF)
    if ROTATE_QUERIES:
        low, high = low * cos - high * sin, high * cos + low * sin
    _store_heads(queries + row * HEADS * 2 * HALF + at, inside, low, high, HALF)

    slot = tl.load(rows + row * ROW_WORDS + SLOT).to(tl.int64)
    if slot < 0:  # a padding row
        return
    head = tl.arange(0, KV_HEAD_BLOCK)[:, None]
    real, offset = head < KV_HEADS, slot % PAGE_SIZE
    at, inside = (HEADS + head) * 2 * HALF + column, real & (column < HALF)
    keys = pages + (slot // PAGE_SIZE * 2 * KV_HEADS + head) * SLOTS * 2 * HALF
    low, high = _load_heads(qkv + at, inside, key_norm, eps, HALF)
    _store_in_page(keys, real, offset, low * cos - high * sin, high * cos + low * sin, HALF)
    low, high = _load_heads(qkv + KV_HEADS * 2 * HALF + at, inside, None, eps, HALF)
    _store_in_page(keys + KV_HEADS * SLOTS * 2 * HALF, real, offset, low, high, HALF)


@triton.jit
def _load_from_page(
    heads: Pointer, real: Block, offset: Scalar, column: Block, HALF: tl.constexpr
) -> tuple[Block, Block]:
    at = heads + offset * 2 * HALF + column
    low, high = _load_heads(at, real & (column < HALF), None, 0.0, HALF)
    if heads.dtype.element_ty == tl.float8e4nv:
        scale = tl.load(scales_in(heads, 2 * HALF) + offset, real, 0.0)
        low, high = low * scale, high * scale
    return low, high


@triton.jit(do_not_specialize=["pages"])
def _move(
    moves: Pointer,
    rotary: Pointer,
    pool: Pointer,
    pages: Scalar,
    KV_HEADS: tl.constexpr,
    SLOTS: tl.constexpr,
    HALF: tl.constexpr,
    KV_HEAD_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
) -> None:
    SIDE: tl.constexpr = KV_HEADS * SLOTS * 2 * HALF
    moves += 3 * tl.program_id(0)
    source, target = tl.load(moves).to(tl.int64), tl.load(moves + 1).to(tl.int64)
    head, column = tl.arange(0, KV_HEAD_BLOCK)[:, None], tl.arange(0, HALF_BLOCK)[None, :]
    angles, scale = rotary + tl.load(moves + 2).to(tl.int64) * 2 * HALF + column, tl.load(rotary)
    cos = tl.load(angles, column < HALF, 0.0) / scale
    sin = tl.load(angles + HALF, column < HALF, 0.0) / scale

    heads = pool + tl.program_id(1).to(tl.int64) * pages * 2 * SIDE + head * SLOTS * 2 * HALF
    old, new = heads + source // PAGE_SIZE * 2 * SIDE, heads + target // PAGE_SIZE * 2 * SIDE
    real, offset = head < KV_HEADS, target % PAGE_SIZE
    low, high = _load_from_page(old, real, source % PAGE_SIZE, column, HALF)
    _store_in_page(new, real, offset, low * cos - high * sin, high * cos + low * sin, HALF)
    low, high = _load_from_page(old + SIDE, real, source % PAGE_SIZE, column, HALF)
    _store_in_page(new + SIDE, real, offset, low, high, HALF)
