"""Heads in a kernel's registers, and their rotation.

`Heads` is a tuple of blocks with a row for each head: the HALF low dimensions of rope's pairs, the
HALF high ones, and the REST that rope leaves alone, if there are any. In memory they lie in that
order. Pointers and masks have one column.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from rollout_engine.kernels.cuda.fp8 import peak_bits, scale_of
from rollout_engine.kernels.cuda.language import Block, Pointer, Scalar, narrow, padded, widen
from rollout_engine.kernels.cuda.partial_sums import load_sum
from rollout_engine.kernels.protocol import CacheShape

Heads: TypeAlias = tl.tuple

block_for = triton.constexpr_function(padded)


def head_sizes(shape: CacheShape) -> dict[str, int]:
    return {"HALF": shape.rotary_dim // 2, "REST": shape.unrotated}


@triton.jit
def columns_of(PART: tl.constexpr, HALF: tl.constexpr, REST: tl.constexpr) -> tuple[Block, Block]:
    """A part's columns in a head, and which of them exist."""
    SIZE: tl.constexpr = REST if PART == 2 else HALF
    column = tl.arange(0, block_for(SIZE))[None, :]
    return PART * HALF + column, column < SIZE


@triton.jit
def load_heads(
    at: Pointer,
    real: Block,
    HALF: tl.constexpr,
    REST: tl.constexpr,
    stride: Scalar = None,
    FANOUTS: tl.constexpr = None,
) -> Heads:
    """In fp32, with zeros for padding. The last two arguments are those of `load_sum`."""
    heads = ()  # type: Heads
    for part in tl.static_range(3 if REST else 2):
        column, exists = columns_of(part, HALF, REST)
        if FANOUTS is None:
            heads += (widen(tl.load(at + column, real & exists, 0.0)),)
        else:
            heads += (load_sum(at + column, real & exists, stride, FANOUTS),)
    return heads


@triton.jit
def store_heads(
    at: Pointer, real: Block, heads: Heads, HALF: tl.constexpr, REST: tl.constexpr
) -> None:
    for part in tl.static_range(3 if REST else 2):
        column, exists = columns_of(part, HALF, REST)
        tl.store(at + column, narrow(heads[part], at.dtype.element_ty), real & exists)


@triton.jit
def added(heads: Heads, more: Heads) -> Heads:
    sums = ()  # type: Heads
    for part in tl.static_range(len(heads)):
        sums += (heads[part] + more[part],)
    return sums


@triton.jit
def multiplied(heads: Heads, factor: Block) -> Heads:
    products = ()  # type: Heads
    for part in tl.static_range(len(heads)):
        products += (heads[part] * factor,)
    return products


@triton.jit
def selected(condition: Block, if_true: Heads, if_false: Heads) -> Heads:
    heads = ()  # type: Heads
    for part in tl.static_range(len(if_true)):
        heads += (tl.where(condition, if_true[part], if_false[part]),)
    return heads


@triton.jit
def load_angles(
    table: Pointer, position: Block, real: Block, HALF: tl.constexpr, STRIDE: tl.constexpr
) -> Heads:
    """The cosines and the sines, from a rotary table whose rows are STRIDE apart."""
    return load_heads(table + position.to(tl.int64) * STRIDE, real, HALF, 0)


@triton.jit
def rotated(heads: Heads, cos: Block, sin: Block) -> Heads:
    low, high = heads[0], heads[1]
    turned = (low * cos - high * sin, high * cos + low * sin)  # type: Heads
    if len(heads) > 2:
        turned += (heads[2],)
    return turned


@triton.jit
def fp8_scale(heads: Heads) -> Block:
    """One for each head, whose padding must be zeros."""
    peak = peak_bits(heads[0], 1)
    for part in tl.static_range(1, len(heads)):
        peak = tl.maximum(peak, peak_bits(heads[part], 1))
    return scale_of(peak)
