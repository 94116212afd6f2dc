"""The addressed noise of docs/sampling.md, in Triton."""

import math

import triton
import triton.language as tl

from rollout_engine.kernels.cuda.language import Block, Scalar
from rollout_engine.sampling import noise

TOKEN_STREAM = tl.constexpr(noise.TOKEN_STREAM)
LOWEST_NOISE = tl.constexpr(-3.14)
_BITS_OF_2_TO_32 = tl.constexpr((127 + 32) << 23)
_NATS_PER_UNIT = tl.constexpr(math.log(2) / 2**23)


@triton.jit
def token_words(key: Scalar, position: Scalar, counters: Block) -> Block:
    """[counters, 4]: the random word of each token `4 * counter + column`."""
    zero = tl.full(counters.shape, 0, tl.int32)
    a, b, c, d = tl.philox(key, zero + TOKEN_STREAM, zero + position, counters, zero)
    column = tl.arange(0, 4)[None, :]
    low = tl.where(column == 0, a[:, None], b[:, None])
    return tl.where(column < 2, low, tl.where(column == 2, c[:, None], d[:, None]))


@triton.jit
def gumbel(words: Block) -> Block:
    # In fp64, 1 - v is exact, so log serves for log1p.
    return -tl.log(-tl.log(1 - (words.to(tl.float64) + 0.5) * 2.0**-32))


@triton.jit
def noise_bound(words: Block) -> Block:
    """At least `gumbel`, with room for fp32's rounding of a score, in a few instructions.

    The noise is below -log(v), and a float's bits, read as an integer, never overstate its log2.
    """
    bits = (words.to(tl.float32) + 0.5).to(tl.int32, bitcast=True)
    return (bits - _BITS_OF_2_TO_32).to(tl.float32) * -_NATS_PER_UNIT + 1e-3
