"""The native quantiser. torch's own casts to and from FP8 are many times slower."""

from collections.abc import Callable

import torch
from torch import Tensor

from rollout_engine import _native
from rollout_engine.kernels.quantised import FP8, Quantised, Tiling, scales_shape


def quantise(device: _native.Device, x: Tensor, tiling: Tiling) -> Quantised:
    values = x.detach().float().contiguous()
    codes = values.new_empty(x.shape, dtype=FP8)
    result = Quantised(codes, values.new_empty(scales_shape(x.shape, tiling)), tiling)
    _convert(_native.quantise, device, values, result)
    return result


def dequantise(device: _native.Device, x: Quantised) -> Tensor:
    if not x.codes.is_contiguous() and x.codes.T.is_contiguous():
        return dequantise(device, x.transposed()).T
    values = x.scales.new_empty(x.codes.shape)
    _convert(_native.dequantise, device, values, x)
    return values


def _convert(
    native: Callable[..., None], device: _native.Device, values: Tensor, x: Quantised
) -> None:
    native(device, values.numpy(), x.codes.view(torch.uint8).numpy(), x.scales.numpy(), *x.tiling)
