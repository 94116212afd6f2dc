"""The value that a tensor has once it is stored in a narrower type."""

from typing import Any

import torch
from torch import Tensor

from rollout_engine.kernels.fp8 import quantise
from rollout_engine.kernels.quantised import FP8


def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """In the type of `x`, with the gradient of `x` itself.

    In FP8 each vector along the last axis has a scale, as a key or a value has in the cache.
    """
    return x if dtype == x.dtype else _Rounded.apply(x, dtype)


class _Rounded(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, dtype: torch.dtype) -> Tensor:
        if dtype != FP8:
            return x.to(dtype).to(x.dtype)
        return quantise(x.flatten(0, -2), (1, x.shape[-1])).dequantise().view(x.shape).to(x.dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
