"""Quantising and multiplying in FP8, the fastest way that a trainer's device has."""

from functools import cache
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rollout_engine.kernels import fp8
from rollout_engine.kernels.cpu import fp8 as native
from rollout_engine.kernels.cpu.kernels import native_device
from rollout_engine.kernels.quantised import Quantised, Tiling
from rollout_engine.worker.backends import has_gpu, needing_the_cuda_extra

if TYPE_CHECKING:
    from rollout_engine.kernels.cuda.target import Target


class Arithmetic:
    """In plain torch, on any device: FP8's numbers, without its speed."""

    def quantise(self, x: Tensor, tiling: Tiling) -> Quantised:
        return fp8.quantise(x, tiling)

    def dequantise(self, x: Quantised) -> Tensor:
        return x.dequantise()

    def product(self, a: Quantised, b: Quantised) -> Tensor:
        """a @ b.T, in fp32."""
        with torch.autocast(a.codes.device.type, enabled=False):
            return self.dequantise(a) @ self.dequantise(b).T


class HostArithmetic(Arithmetic):
    def __init__(self, threads: int) -> None:
        self._device = native_device(threads)

    def quantise(self, x: Tensor, tiling: Tiling) -> Quantised:
        return native.quantise(self._device, x, tiling)

    def dequantise(self, x: Quantised) -> Tensor:
        return native.dequantise(self._device, x)


class TritonArithmetic(Arithmetic):
    """The engine's kernels."""

    def __init__(self, target: "Target") -> None:
        from rollout_engine.kernels.cuda import fp8, matmul

        self._target, self._quantise, self._product = target, fp8.quantise, matmul.fp8_product

    def quantise(self, x: Tensor, tiling: Tiling) -> Quantised:
        return self._quantise(self._target, x, tiling)

    def product(self, a: Quantised, b: Quantised) -> Tensor:
        return self._product(self._target, a, b)


@cache
def arithmetic_on(device: torch.device) -> Arithmetic:
    if device.type == "cpu":
        return HostArithmetic(torch.get_num_threads())
    if device.type == "cuda" and has_gpu() and torch.cuda.get_device_capability(device) >= (8, 9):
        with needing_the_cuda_extra():
            from rollout_engine.worker.cuda_backend import open_target

            return TritonArithmetic(open_target(device))
    return Arithmetic()
