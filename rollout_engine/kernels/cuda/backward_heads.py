"""The two ends of attention's backward pass: the heads' rotation and rounding, and its transpose.

Between them, rows fill whole blocks and zeros pad each head, so that loads need no masks.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout_engine.arrays import ceil_div
from rollout_engine.kernels.cuda.fp8 import encode
from rollout_engine.kernels.cuda.heads import (
    Heads,
    added,
    block_for,
    fp8_scale,
    head_sizes,
    load_angles,
    load_heads,
    multiplied,
    rotated,
    store_heads,
)
from rollout_engine.kernels.cuda.language import Pointer, Scalar, narrow, widen
from rollout_engine.kernels.cuda.target import Target
from rollout_engine.kernels.protocol import CacheShape
from rollout_engine.kernels.quantised import FP8
from rollout_engine.kernels.reference import mrope_angles
from rollout_engine.kernels.training import TreeMask

_ROWS = 16  # of one head, in a program
_TRITON_TYPES = {
    torch.float32: tl.float32,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    FP8: tl.float8e4nv,
}


def angles_of_rows(target: Target, shape: CacheShape, rotary: Tensor, mask: TreeMask) -> Tensor:
    """Each row's cosines and sines, on the device."""
    if shape.mrope_axes and mask.rope_positions is not None:
        positions = torch.from_numpy(mask.rope_positions).to(rotary.device)
        return mrope_angles(rotary, positions, shape.mrope_axes).to(target.device)
    return rotary[torch.from_numpy(mask.positions)].to(target.device)


def rotate_heads(
    target: Target,
    shape: CacheShape,
    qkv: Tensor,
    dy: Tensor,
    angles: Tensor,
    padded_rows: int,
    width: int,
    kv_dtype: torch.dtype,
    dtype: torch.dtype,
) -> Tensor:
    """[padded_rows, heads, width] in `dtype`: the queries, the keys, any values, and then `dy`.

    With a latent cache, `dy` lies in the columns that the latent has in a key.
    """
    heads = 2 * shape.heads + shape.vectors_per_token
    operands = target.empty((padded_rows, heads, width), dtype)
    target.launch(
        _rotate_heads,
        (padded_rows // _ROWS, heads),
        *(qkv, dy, angles, operands, len(qkv)),
        KV_DTYPE=_TRITON_TYPES[kv_dtype],
        VALUE_DIM=shape.value_dim,
        **_sizes(shape, width),
    )
    return operands


def rotate_back(
    target: Target, shape: CacheShape, parts: Tensor, angles: Tensor, scale: float
) -> Tensor:
    """The gradient of `qkv`. The parts of queries and keys have yet to be multiplied by `scale`.

    `parts` is [rows, parts, width]: one for each query, then equally many for each key and value.
    """
    rows, (_, heads, width) = len(angles), parts.shape
    gradient = target.empty((rows, shape.qkv_features), torch.float32)
    target.launch(
        _rotate_back,
        (ceil_div(rows, _ROWS), shape.heads + shape.vectors_per_token),
        *(parts, angles, gradient, rows),
        SCALE=scale,
        PARTS=(heads - shape.heads) // shape.vectors_per_token,
        **_sizes(shape, width),
    )
    return gradient


def _sizes(shape: CacheShape, width: int) -> dict[str, int]:
    heads = {"HEADS": shape.heads, "KV_HEADS": shape.kv_heads, "VECTORS": shape.vectors_per_token}
    return heads | head_sizes(shape) | {"WIDTH": width, "ROWS": _ROWS}


@triton.jit
def _as_cached(heads: Heads, KV_DTYPE: tl.constexpr) -> Heads:
    cached = ()  # type: Heads
    if tl.float8e4nv == KV_DTYPE:
        scale = fp8_scale(heads)
        for part in tl.static_range(len(heads)):
            cached += (widen(encode(heads[part], scale)) * scale,)
    else:
        for part in tl.static_range(len(heads)):
            cached += (widen(narrow(heads[part], KV_DTYPE)),)
    return cached


@triton.jit
def _store_zeros(at: Pointer, COUNT: tl.constexpr) -> None:
    if COUNT > 0:
        column = tl.arange(0, block_for(COUNT))[None, :]
        tl.store(
            at + column,
            narrow(tl.full(column.shape, 0, tl.float32), at.dtype.element_ty),
            column < COUNT,
        )


@triton.jit(do_not_specialize=["rows"])
def _rotate_heads(
    qkv: Pointer,
    dy: Pointer,
    angles: Pointer,
    operands: Pointer,
    rows: Scalar,
    KV_DTYPE: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    VECTORS: tl.constexpr,
    HALF: tl.constexpr,
    REST: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    QKV_HEADS: tl.constexpr = HEADS + VECTORS
    HEAD_DIM: tl.constexpr = 2 * HALF + REST
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    head, real, every_row = tl.program_id(1), row < rows, tl.full((ROWS, 1), 1, tl.int1)
    at = operands + (row * (QKV_HEADS + HEADS) + head) * WIDTH
    if head < QKV_HEADS:
        heads = load_heads(qkv + (row * QKV_HEADS + head) * HEAD_DIM, real, HALF, REST)
        if head < HEADS + KV_HEADS:
            cos, sin = load_angles(angles, row, real, HALF, 2 * HALF)
            heads = rotated(heads, cos, sin)
        if head >= HEADS:
            heads = _as_cached(heads, KV_DTYPE)
        store_heads(at, every_row, heads, HALF, REST)
    else:
        column = tl.arange(0, block_for(VALUE_DIM))[None, :]
        source = dy + (row * HEADS + head - QKV_HEADS) * VALUE_DIM + column
        values = narrow(tl.load(source, real & (column < VALUE_DIM), 0.0), at.dtype.element_ty)
        tl.store(at + (HEAD_DIM - VALUE_DIM) + column, values, column < VALUE_DIM)
        _store_zeros(at, HEAD_DIM - VALUE_DIM)
    _store_zeros(at + HEAD_DIM, WIDTH - HEAD_DIM)


@triton.jit(do_not_specialize=["rows"])
def _rotate_back(
    parts: Pointer,
    angles: Pointer,
    gradient: Pointer,
    rows: Scalar,
    SCALE: tl.constexpr,
    PARTS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    VECTORS: tl.constexpr,
    HALF: tl.constexpr,
    REST: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A key head or a value head adds up its PARTS in their order."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    head, real = tl.program_id(1), row < rows
    first = tl.where(head < HEADS, head, HEADS + (head - HEADS) * PARTS)
    source = parts + (row * (HEADS + VECTORS * PARTS) + first) * WIDTH
    heads = load_heads(source, real, HALF, REST)
    if head >= HEADS:
        for member in range(1, PARTS):
            heads = added(heads, load_heads(source + member * WIDTH, real, HALF, REST))
    if head < HEADS + KV_HEADS:
        cos, sin = load_angles(angles, row, real, HALF, 2 * HALF)
        heads = rotated(multiplied(heads, SCALE), cos, -sin)
    at = gradient + (row * (HEADS + VECTORS) + head) * (2 * HALF + REST)
    store_heads(at, real, heads, HALF, REST)
