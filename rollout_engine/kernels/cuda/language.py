"""What the kernels share: names for annotations, and the operations that need two definitions.

Triton's interpreter has no bf16 arithmetic, truncates where a GPU rounds, and multiplies with a
BLAS whose order depends on the tile. Its definitions here give a GPU's results instead.
It also cannot `&` a scalar condition with a block, so kernels use `tl.where` for that.
"""

from typing import TypeAlias

import triton
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

Pointer: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor

# Triton's own functions are fixed when it is imported, and ours now. Both must be interpreted.
INTERPRETED = triton.knobs.runtime.interpret and not isinstance(tl.sum, triton.JITFunction)

INFINITY = tl.constexpr(float("inf"))
MAX_REGISTERS = 255  # left to itself, ptxas may spill a few to fit one more program

if INTERPRETED:

    def widen(x: Block) -> Block:
        if x.dtype == tl.bfloat16:
            return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
        if x.dtype == tl.float8e4nv:  # in the right bits of a float16, it is 256 times too small
            shifted = (x.to(tl.int8, bitcast=True).to(tl.int32) << 7 & 0xBF80).to(tl.uint16)
            return shifted.to(tl.float16, bitcast=True).to(tl.float32) * 256
        return x.to(tl.float32)

    def narrow(x: Block, dtype: tl.constexpr) -> Block:
        if dtype != tl.bfloat16:
            return x.to(dtype)
        bits = x.to(tl.uint32, bitcast=True)
        rounded = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        return rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)

    def dot(a: Block, b: Block, total: Block) -> Block:
        """Like a tensor core, it adds runs of a fixed length, however long the blocks are."""
        left, right = (widen(x).handle.data.astype("float64") for x in (a, b))
        sums, run = total.handle.data, 1024 // a.dtype.primitive_bitwidth
        for k in range(0, len(right), run):
            sums = sums + (left[:, k : k + run] @ right[k : k + run]).astype("float32")
        return tl.tensor(TensorHandle(sums, tl.float32), total.type)

    def dot_in_tf32(a: Block, b: Block, total: Block) -> Block:
        return dot(_round_to_tf32(a), _round_to_tf32(b), total)

    def bound(x: Scalar) -> Scalar:
        """Of a loop. Triton 3.6 cannot make an integer of it under NumPy 2.4."""
        return x.handle.data.item()

else:

    @triton.jit
    def widen(x: Block) -> Block:
        return x.to(tl.float32)

    @triton.jit
    def narrow(x: Block, dtype: tl.constexpr) -> Block:
        return x.to(dtype)

    @triton.jit
    def dot(a: Block, b: Block, total: Block) -> Block:
        return tl.dot(a, b, total, input_precision="ieee")  # fp32 stays fp32, off the tensor cores

    @triton.jit
    def dot_in_tf32(a: Block, b: Block, total: Block) -> Block:
        return tl.dot(_round_to_tf32(a), _round_to_tf32(b), total, input_precision="tf32")

    @triton.jit
    def bound(x: Scalar) -> Scalar:
        return x


@triton.jit
def _round_to_tf32(x: Block) -> Block:
    """The tensor cores would cut the low bits off, which pulls every product towards zero."""
    bits = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(x == x, bits.to(tl.float32, bitcast=True), x)


def padded(size: int, least: int = 1) -> int:
    """The block that holds `size` elements."""
    return max(1 << (size - 1).bit_length(), least)
