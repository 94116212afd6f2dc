"""From a row of QKV to the cache: the heads' norms, the keys' rotation, and the write."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout_engine.arrays import ceil_div
from rollout_engine.cache import layout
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
from rollout_engine.kernels.cuda.partial_sums import as_partial_sums, load_sum
from rollout_engine.kernels.cuda.records import word, words
from rollout_engine.kernels.cuda.target import Target
from rollout_engine.kernels.protocol import HeadNorm
from rollout_engine.kernels.quantised import unquantised_dtype
from rollout_engine.kernels.sum_tree import PartialSums

_HEAD_BLOCK = 16

PAGE_SIZE = tl.constexpr(layout.PAGE_SIZE)
ROW_WORDS, POSITION, SLOT = words(ROW), word(ROW, "position"), word(ROW, "slot")
SHIFTED = word(ROW, "shifted")


class Queries(NamedTuple):
    """Each is [rows, heads, head_dim]."""

    rotated: Tensor  # to each row's position, and rounded for the product with the keys
    unrotated: Tensor  # in fp32, and written only for rows that read with a shift


def store_keys_and_values(
    target: Target,
    qkv: Tensor | PartialSums,
    rows: Tensor,
    rotary: Tensor,
    pages: Tensor,
    norm: HeadNorm | None,
) -> Queries:
    """`pages` is a layer's [pages, *page_shape]."""
    sums = as_partial_sums(qkv)
    _, count, features = sums.nodes.shape
    _, _, kv_heads, slots, head_dim = pages.shape
    heads = features // head_dim - 2 * kv_heads
    shape = (count, heads, head_dim)
    queries = Queries(
        target.empty(shape, unquantised_dtype(pages.dtype)),
        target.empty(shape, torch.float32),
    )
    norms = (norm.query, norm.key, norm.eps) if norm else (None, None, 0.0)
    target.launch(
        _store,
        (ceil_div(count * features // head_dim, _HEAD_BLOCK),),
        *(sums.nodes, count, rows, rotary, pages, *queries, *norms),
        FANOUTS=sums.fanouts,
        HEADS=heads,
        KV_HEADS=kv_heads,
        SLOTS=slots,
        HALF=head_dim // 2,
        HEAD_BLOCK=_HEAD_BLOCK,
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
def _sum_in_pairs(x: Block) -> Block:
    """Adds neighbours until one column is left. No layout can change the order of such a sum."""
    if x.shape[1] > 1:
        return _sum_in_pairs(tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), 2))
    else:
        return x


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


@triton.jit(do_not_specialize=["count"])
def _store(
    qkv: Pointer,
    count: Scalar,
    rows: Pointer,
    rotary: Pointer,
    pages: Pointer,
    queries: Pointer,
    unrotated: Pointer,
    query_norm: Pointer,
    key_norm: Pointer,
    eps: Scalar,
    FANOUTS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SLOTS: tl.constexpr,
    HALF: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
) -> None:
    """The query, key and value heads of all rows form one list, and a program takes a block."""
    ALL_HEADS: tl.constexpr = HEADS + 2 * KV_HEADS
    index = tl.program_id(0) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    column = tl.arange(0, HALF_BLOCK)[None, :]
    row, head = (index // ALL_HEADS).to(tl.int64), index % ALL_HEADS
    real = row < count
    inside = real & (column < HALF)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    position = tl.load(rows + row * ROW_WORDS + POSITION, real, 0).to(tl.int64)
    slot = tl.load(rows + row * ROW_WORDS + SLOT, real, -1).to(tl.int64)

    at = qkv + index.to(tl.int64) * 2 * HALF + column
    stride = tl.cast(count, tl.int64) * ALL_HEADS * 2 * HALF
    low, high = load_sum(at, inside, stride, FANOUTS), load_sum(at + HALF, inside, stride, FANOUTS)
    if query_norm is not None:
        scale = tl.rsqrt(_sum_in_pairs(low * low + high * high) / (2 * HALF) + eps)
        weight = tl.where(is_query, query_norm, key_norm) + column
        low = tl.where(is_value, low, low * scale * tl.load(weight, inside, 0.0))
        high = tl.where(is_value, high, high * scale * tl.load(weight + HALF, inside, 0.0))

    query = (row * HEADS + head) * 2 * HALF + column
    shifted = tl.load(rows + row * ROW_WORDS + SHIFTED, real, 0) != 0
    _store_heads(unrotated + query, inside & is_query & shifted, low, high, HALF)
    angles = rotary + position * 2 * HALF + column
    cos, sin = tl.load(angles, inside, 0.0), tl.load(angles + HALF, inside, 0.0)
    rotated_low, rotated_high = low * cos - high * sin, high * cos + low * sin
    low, high = tl.where(is_value, low, rotated_low), tl.where(is_value, high, rotated_high)
    _store_heads(queries + query, inside & is_query, low, high, HALF)

    # In a page the values' heads follow the keys', as they do here. A padding row has no slot.
    heads = pages + (slot // PAGE_SIZE * 2 * KV_HEADS + head - HEADS) * SLOTS * 2 * HALF
    _store_in_page(heads, (slot >= 0) & (head >= HEADS), slot % PAGE_SIZE, low, high, HALF)


@triton.jit
def _load_from_page(
    heads: Pointer, real: Block, offset: Scalar, column: Block, HALF: tl.constexpr
) -> tuple[Block, Block]:
    at, inside = heads + offset * 2 * HALF + column, real & (column < HALF)
    low, high = widen(tl.load(at, inside, 0.0)), widen(tl.load(at + HALF, inside, 0.0))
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
