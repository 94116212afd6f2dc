"""Products by cuBLAS, for `batch_invariant=False`.

cuBLAS picks its order of summing by the exact number of rows. Equal bits in a probe would say
nothing of other batches, so it is never a candidate under the one rule.
"""

from functools import partial

import torch
from torch import Tensor

from rollout_engine.kernels.cuda.matrix import GATE_RUN, CudaMatrix
from rollout_engine.kernels.cuda.swiglu import swiglu
from rollout_engine.kernels.cuda.target import Target
from rollout_engine.kernels.quantised import plain


def linear(target: Target, x: Tensor, matrix: CudaMatrix) -> Tensor:
    """In the type of the weights."""
    x = plain(matrix.operand(target, x))
    product = target.empty((len(x), len(matrix.weight)), x.dtype)
    target.submit(partial(torch.mm, x, matrix.weight.T, out=product))
    if matrix.bias is not None:
        target.submit(partial(product.add_, matrix.bias))
    if not matrix.gated:
        return product
    return plain(swiglu(target, product, matrix.outputs, GATE_RUN, x.dtype, matrix.epilogue))
