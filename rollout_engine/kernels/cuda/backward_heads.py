"""The two ends of attention's backward pass: the heads' rotation and rounding, and its transpose.

Between them, rows fill whole blocks and heads fill a power of two, so that no load needs a mask.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout_engine.arrays import ceil_div
from rollout_engine.kernels.cuda.fp8 import encode, peak_bits, scale_of
from rollout_engine.kernels.cuda.language import Block, Pointer, Scalar, narrow, padded, widen
from rollout_engine.kernels.cuda.target import Target
from rollout_engine.kernels.protocol import CacheShape
from rollout_engine.kernels.quantised import FP8

_ROWS = 16  # of one head, in a program
_TRITON_TYPES = {
    torch.float32: tl.float32,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    FP8: tl.float8e4nv,
}


def width_of(shape: CacheShape) -> int:
    return padded(shape.head_dim, least=16)


def rotate_heads(
    target: Target,
    shape: CacheShape,
    qkv: Tensor,
    dy: Tensor,
    positions: Tensor,
    rotary: Tensor,
    kv_dtype: torch.dtype,
    dtype: torch.dtype,
) -> Tensor:
    """[positions, heads, width] in `dtype`: the queries, the keys, the values, and then `dy`."""
    heads = 2 * (shape.heads + shape.kv_heads)
    operands = target.empty((len(positions), heads, width_of(shape)), dtype)
    target.launch(
        _rotate_heads,
        (len(positions) // _ROWS, heads),
        *(qkv, dy, positions, rotary, operands, len(qkv)),
        KV_DTYPE=_TRITON_TYPES[kv_dtype],
        **_sizes(shape),
    )
    return operands


def rotate_back(
    target: Target, shape: CacheShape, parts: Tensor, positions: Tensor, rotary: Tensor, rows: int
) -> Tensor:
    """The gradient of `qkv`, from each query head's part of it as [rows, 3, heads, width]."""
    heads = shape.heads + 2 * shape.kv_heads
    gradient = target.empty((rows, heads * shape.head_dim), torch.float32)
    target.launch(
        _rotate_back,
        (ceil_div(rows, _ROWS), heads),
        *(parts, positions, rotary, gradient, rows),
        SCALE=shape.head_dim**-0.5,
        **_sizes(shape),
    )
    return gradient


def _sizes(shape: CacheShape) -> dict[str, int]:
    heads = {"HEADS": shape.heads, "KV_HEADS": shape.kv_heads}
    return heads | {"HALF": shape.head_dim // 2, "WIDTH": width_of(shape), "ROWS": _ROWS}


@triton.jit
def _rotated(
    low: Block, high: Block, angles: Pointer, inside: Block, HALF: tl.constexpr, SIGN: tl.constexpr
) -> tuple[Block, Block]:
    cos, sin = tl.load(angles, inside, 0.0), tl.load(angles + HALF, inside, 0.0) * SIGN
    return low * cos - high * sin, high * cos + low * sin


@triton.jit
def _as_cached(low: Block, high: Block, KV_DTYPE: tl.constexpr) -> tuple[Block, Block]:
    if tl.float8e4nv == KV_DTYPE:
        scale = scale_of(tl.maximum(peak_bits(low, 1), peak_bits(high, 1)))
        low, high = widen(encode(low, scale)) * scale, widen(encode(high, scale)) * scale
    else:
        low, high = widen(narrow(low, KV_DTYPE)), widen(narrow(high, KV_DTYPE))
    return low, high


@triton.jit(do_not_specialize=["rows"])
def _rotate_heads(
    qkv: Pointer,
    dy: Pointer,
    positions: Pointer,
    rotary: Pointer,
    operands: Pointer,
    rows: Scalar,
    KV_DTYPE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Each half of a head is padded with zeros on its own, which changes no product."""
    QKV_HEADS: tl.constexpr = HEADS + 2 * KV_HEADS
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    head, column = tl.program_id(1), tl.arange(0, WIDTH // 2)[None, :]
    inside = (row < rows) & (column < HALF)
    if head < QKV_HEADS:
        source = qkv + (row * QKV_HEADS + head) * 2 * HALF + column
    else:
        source = dy + (row * HEADS + head - QKV_HEADS) * 2 * HALF + column
    low, high = tl.load(source, inside, 0.0), tl.load(source + HALF, inside, 0.0)
    if head < HEADS + KV_HEADS:
        angles = rotary + tl.load(positions + row).to(tl.int64) * 2 * HALF + column
        low, high = _rotated(low, high, angles, inside, HALF, 1)
    if head >= HEADS and head < QKV_HEADS:
        low, high = _as_cached(low, high, KV_DTYPE)
    at = operands + (row * (QKV_HEADS + HEADS) + head) * WIDTH + column
    tl.store(at, narrow(low, operands.dtype.element_ty))
    tl.store(at + WIDTH // 2, narrow(high, operands.dtype.element_ty))


@triton.jit(do_not_specialize=["rows"])
def _rotate_back(
    parts: Pointer,
    positions: Pointer,
    rotary: Pointer,
    gradient: Pointer,
    rows: Scalar,
    SCALE: tl.constexpr,  # of the scores, which the parts leave out
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A key head or a value head adds up the parts of its group, in their order."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    head, column = tl.program_id(1), tl.arange(0, WIDTH // 2)[None, :]
    inside = (row < rows) & (column < HALF)
    first = tl.where(head < HEADS, head, HEADS + (head - HEADS) * GROUP)
    source = parts + (row * 3 * HEADS + first) * WIDTH + column
    low, high = tl.load(source), tl.load(source + WIDTH // 2)
    if head >= HEADS:
        for member in range(1, GROUP):
            low += tl.load(source + member * WIDTH)
            high += tl.load(source + member * WIDTH + WIDTH // 2)
    if head < HEADS + KV_HEADS:
        angles = rotary + tl.load(positions + row).to(tl.int64) * 2 * HALF + column
        low, high = _rotated(low * SCALE, high * SCALE, angles, inside, HALF, -1)
    at = gradient + (row * (HEADS + 2 * KV_HEADS) + head) * 2 * HALF + column
    tl.store(at, low, inside)
    tl.store(at + HALF, high, inside)
