"""From a row of QKV to the cache: the heads' norms, the keys' rotation, and the write."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout_engine.arrays import ceil_div
from rollout_engine.cache import layout
from rollout_engine.kernels.cuda.attention_plan import ROW
from rollout_engine.kernels.cuda.fp8 import encode
from rollout_engine.kernels.cuda.heads import (
    Heads,
    columns_of,
    fp8_scale,
    head_sizes,
    load_angles,
    load_heads,
    multiplied,
    rotated,
    selected,
    store_heads,
)
from rollout_engine.kernels.cuda.language import MAX_REGISTERS, Block, Pointer, Scalar, padded
from rollout_engine.kernels.cuda.partial_sums import as_partial_sums
from rollout_engine.kernels.cuda.records import word, words
from rollout_engine.kernels.cuda.target import Target
from rollout_engine.kernels.protocol import CacheShape, HeadNorm
from rollout_engine.kernels.quantised import unquantised_dtype
from rollout_engine.kernels.sum_tree import PartialSums
from rollout_engine.media import ROPE_AXES

_HEAD_BLOCK = 16

PAGE_SIZE = tl.constexpr(layout.PAGE_SIZE)
ROW_WORDS, POSITION, SLOT = words(ROW), word(ROW, "position"), word(ROW, "slot")
SHIFTED = word(ROW, "shifted")
AXES = tl.constexpr(ROPE_AXES)


class Queries(NamedTuple):
    rotated: Tensor  # [rows, heads, head_dim] at each row's position, rounded as the keys are
    unrotated: Tensor  # [rows, heads, rotary_dim] in fp32, only for rows that read with a shift


class Mrope(NamedTuple):
    positions: Tensor  # [rows, ROPE_AXES]
    axes: Tensor  # `CacheShape.mrope_axes`


def store_keys_and_values(
    target: Target,
    shape: CacheShape,
    qkv: Tensor | PartialSums,
    rows: Tensor,
    rotary: Tensor,
    pages: Tensor,
    norm: HeadNorm | None,
    mrope: Mrope | None,
) -> Queries:
    """`rotary` is a layer's table, and `pages` are its [pages, *page_shape]."""
    sums = as_partial_sums(qkv)
    _, count, features = sums.nodes.shape
    queries = Queries(
        target.empty((count, shape.heads, shape.head_dim), unquantised_dtype(pages.dtype)),
        target.empty((count, shape.heads, shape.rotary_dim), torch.float32),
    )
    norms = (norm.query, norm.key, norm.eps) if norm else (None, None, 0.0)
    target.launch(
        _store,
        (ceil_div(count * features // shape.head_dim, _HEAD_BLOCK),),
        *(sums.nodes, count, rows, rotary, *(mrope or (None, None)), pages, *queries, *norms),
        FANOUTS=sums.fanouts,
        HEADS=shape.heads,
        HEAD_BLOCK=_HEAD_BLOCK,
        **_sizes(shape, rotary, pages),
        num_warps=8,
        maxnreg=MAX_REGISTERS,
    )
    return queries


def move_keys(
    target: Target,
    shape: CacheShape,
    moves: Tensor,
    rotary: Tensor,
    ropes: Tensor | None,
    pool: Tensor,
) -> None:
    """As `KVCache.move_keys`. `ropes` is `shape.ropes` on the device, if there are any."""
    layers, pages = pool.shape[:2]
    target.launch(
        _move,
        (moves.numel() // 3, layers),
        *(moves, rotary, ropes, pool, pages),
        KV_HEAD_BLOCK=padded(shape.kv_heads),
        **_sizes(shape, rotary, pool),
        num_warps=8,
    )


def _sizes(shape: CacheShape, rotary: Tensor, pages: Tensor) -> dict[str, int]:
    page = {"VECTORS": shape.vectors_per_token, "SLOTS": pages.shape[-2]}
    return head_sizes(shape) | page | {"KV_HEADS": shape.kv_heads, "ANGLES": rotary.stride(0)}


@triton.jit
def _sum_in_pairs(x: Block) -> Block:
    """Adds neighbours until one column is left. No layout can change the order of such a sum."""
    if x.shape[1] > 1:
        return _sum_in_pairs(tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), 2))
    else:
        return x


@triton.jit
def _normed(
    heads: Heads, weight: Pointer, real: Block, eps: Scalar, HALF: tl.constexpr, REST: tl.constexpr
) -> Heads:
    squares = _sum_in_pairs(heads[0] * heads[0] + heads[1] * heads[1])
    if REST:
        squares += _sum_in_pairs(heads[2] * heads[2])
    scale = tl.rsqrt(squares / (2 * HALF + REST) + eps)
    weights = load_heads(weight, real, HALF, REST)
    normed = ()  # type: Heads
    for part in tl.static_range(len(heads)):
        normed += (heads[part] * scale * weights[part],)
    return normed


@triton.jit
def scales_in(head: Pointer, HEAD_DIM: tl.constexpr) -> Pointer:
    """In an FP8 page, they follow a head's keys or values."""
    return (head + PAGE_SIZE * HEAD_DIM).to(tl.pointer_type(tl.float32))


@triton.jit
def _store_in_page(
    in_page: Pointer,
    real: Block,
    offset: Scalar,
    heads: Heads,
    HALF: tl.constexpr,
    REST: tl.constexpr,
) -> None:
    HEAD_DIM: tl.constexpr = 2 * HALF + REST
    at = in_page + offset * HEAD_DIM
    if in_page.dtype.element_ty == tl.float8e4nv:
        scale = fp8_scale(heads)
        tl.store(scales_in(in_page, HEAD_DIM) + offset, scale, real)
        for part in tl.static_range(len(heads)):
            column, exists = columns_of(part, HALF, REST)
            tl.store(at + column, encode(heads[part], scale), real & exists)
    else:
        store_heads(at, real, heads, HALF, REST)


@triton.jit(do_not_specialize=["count"])
def _store(
    qkv: Pointer,
    count: Scalar,
    rows: Pointer,
    rotary: Pointer,
    rope_positions: Pointer,
    axes: Pointer,
    pages: Pointer,
    queries: Pointer,
    unrotated: Pointer,
    query_norm: Pointer,
    key_norm: Pointer,
    eps: Scalar,
    FANOUTS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    VECTORS: tl.constexpr,
    SLOTS: tl.constexpr,
    HALF: tl.constexpr,
    REST: tl.constexpr,
    ANGLES: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
) -> None:
    """The query, key and value heads of all rows form one list, and a program takes a block."""
    ALL_HEADS: tl.constexpr = HEADS + VECTORS
    HEAD_DIM: tl.constexpr = 2 * HALF + REST
    index = tl.program_id(0) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    row, head = (index // ALL_HEADS).to(tl.int64), index % ALL_HEADS
    real = row < count
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    if axes is None:
        position = tl.load(rows + row * ROW_WORDS + POSITION, real, 0)
    else:  # each frequency has its own
        frequency, exists = columns_of(0, HALF, REST)
        axis = tl.load(axes + frequency, exists, 0)
        position = tl.load(rope_positions + row * AXES + axis, real, 0)
    slot = tl.load(rows + row * ROW_WORDS + SLOT, real, -1).to(tl.int64)

    stride = tl.cast(count, tl.int64) * ALL_HEADS * HEAD_DIM
    heads = load_heads(qkv + index.to(tl.int64) * HEAD_DIM, real, HALF, REST, stride, FANOUTS)
    if query_norm is not None:
        weight = tl.where(is_query, query_norm, key_norm)
        heads = selected(is_value, heads, _normed(heads, weight, real, eps, HALF, REST))

    query = row * HEADS + head
    shifted = tl.load(rows + row * ROW_WORDS + SHIFTED, real, 0) != 0
    store_heads(unrotated + query * 2 * HALF, real & is_query & shifted, heads, HALF, 0)
    cos, sin = load_angles(rotary, position, real, HALF, ANGLES)
    heads = selected(is_value, heads, rotated(heads, cos, sin))
    store_heads(queries + query * HEAD_DIM, real & is_query, heads, HALF, REST)

    # In a page the values' heads follow the keys', as they do here. A padding row has no slot.
    in_page = pages + (slot // PAGE_SIZE * VECTORS + head - HEADS) * SLOTS * HEAD_DIM
    _store_in_page(in_page, (slot >= 0) & (head >= HEADS), slot % PAGE_SIZE, heads, HALF, REST)


@triton.jit
def _load_from_page(
    in_page: Pointer, real: Block, offset: Scalar, HALF: tl.constexpr, REST: tl.constexpr
) -> Heads:
    HEAD_DIM: tl.constexpr = 2 * HALF + REST
    heads = load_heads(in_page + offset * HEAD_DIM, real, HALF, REST)
    if in_page.dtype.element_ty == tl.float8e4nv:
        heads = multiplied(heads, tl.load(scales_in(in_page, HEAD_DIM) + offset, real, 0.0))
    return heads


@triton.jit(do_not_specialize=["pages"])
def _move(
    moves: Pointer,
    rotary: Pointer,
    ropes: Pointer,
    pool: Pointer,
    pages: Scalar,
    KV_HEADS: tl.constexpr,
    VECTORS: tl.constexpr,
    SLOTS: tl.constexpr,
    HALF: tl.constexpr,
    REST: tl.constexpr,
    ANGLES: tl.constexpr,
    KV_HEAD_BLOCK: tl.constexpr,
) -> None:
    HEAD: tl.constexpr = SLOTS * (2 * HALF + REST)  # the size of a head's part of a page
    PAGE: tl.constexpr = VECTORS * HEAD
    moves += 3 * tl.program_id(0)
    layer = tl.program_id(1).to(tl.int64)
    source, target = tl.load(moves).to(tl.int64), tl.load(moves + 1).to(tl.int64)
    if ropes is not None:
        rotary += tl.load(ropes + layer) * 2 * HALF
    head = tl.arange(0, KV_HEAD_BLOCK)[:, None]
    real, offset = head < KV_HEADS, target % PAGE_SIZE
    cos, sin = load_angles(rotary, tl.load(moves + 2), tl.full((1, 1), 1, tl.int1), HALF, ANGLES)
    scale = tl.load(rotary)

    in_layer = pool + layer * pages * PAGE + head * HEAD
    old, new = in_layer + source // PAGE_SIZE * PAGE, in_layer + target // PAGE_SIZE * PAGE
    keys = _load_from_page(old, real, source % PAGE_SIZE, HALF, REST)
    _store_in_page(new, real, offset, rotated(keys, cos / scale, sin / scale), HALF, REST)
    if VECTORS > KV_HEADS:
        values = _load_from_page(old + KV_HEADS * HEAD, real, source % PAGE_SIZE, HALF, REST)
        _store_in_page(new + KV_HEADS * HEAD, real, offset, values, HALF, REST)
