"""Products by cuBLAS, for `batch_invariant=False`.

cuBLAS picks its order of summing by the exact number of rows. Equal bits in a probe would say
nothing of other batches, so it is never a candidate under the one rule.
"""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout_engine.arrays import ceil_div
from rollout_engine.kernels.cuda.language import Pointer, Scalar, narrow, widen
from rollout_engine.kernels.cuda.matmul_tile import RUN, silu_and_mul
from rollout_engine.kernels.cuda.matrix import CudaMatrix
from rollout_engine.kernels.cuda.target import Target

_BLOCK = 1024


def linear(target: Target, x: Tensor, matrix: CudaMatrix) -> Tensor:
    """In the type of `x`."""
    rows, outputs = len(x), matrix.outputs
    product = target.empty((rows, len(matrix.weight)), x.dtype)
    target.submit(partial(torch.mm, x, matrix.weight.T, out=product))
    if matrix.bias is not None:
        target.submit(partial(product.add_, matrix.bias))
    if not matrix.gated:
        return product
    y = target.empty((rows, outputs), x.dtype)
    target.launch(
        _gate, (rows, ceil_div(outputs, _BLOCK)), product, y, len(matrix.weight), outputs, _BLOCK
    )
    return y


@triton.jit
def _gate(
    product: Pointer, y: Pointer, height: Scalar, outputs: Scalar, BLOCK: tl.constexpr
) -> None:
    row, output = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = product + row * height + output // RUN * 2 * RUN + output % RUN
    gate, up = widen(tl.load(at, output < outputs)), widen(tl.load(at + RUN, output < outputs))
    gated = narrow(silu_and_mul(gate, up), y.dtype.element_ty)
    tl.store(y + row * outputs + output, gated, output < outputs)
