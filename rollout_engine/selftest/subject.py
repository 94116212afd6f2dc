"""The back end under test."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rollout_engine.engine.sync_engine import RolloutEngine
from rollout_engine.host import usable_cores
from rollout_engine.kernels.cpu import CpuKernels
from rollout_engine.kernels.cpu.training import CpuTrainingKernels
from rollout_engine.kernels.protocol import Kernels
from rollout_engine.kernels.quantised import FP8, unquantised_dtype
from rollout_engine.kernels.training import TrainingKernels
from rollout_engine.training.fp8_arithmetic import Arithmetic, TritonArithmetic, arithmetic_on

if TYPE_CHECKING:
    from rollout_engine.kernels.cuda.kernels import CudaKernels

Figures = dict[str, Any]


@dataclass(frozen=True)
class Subject:
    backend: str
    device: str

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"

    @property
    def interpreted(self) -> bool:
        """Then every case must be small."""
        return self.backend == "cuda" and not self.on_gpu

    @property
    def gpu_bytes(self) -> int:
        return torch.cuda.get_device_properties(self.device).total_memory if self.on_gpu else 0

    def arithmetic(self, dtype: torch.dtype) -> torch.dtype:
        """What activations are rounded to, under weights of `dtype`."""
        return dtype if self.backend == "cuda" else torch.float32

    @property
    def has_fp8(self) -> bool:
        return not self.on_gpu or torch.cuda.get_device_capability(self.device) >= (8, 9)

    def kernels(self, dtype: torch.dtype, kv_dtype: torch.dtype | None = None) -> Kernels:
        if self.backend == "cuda":
            return self.cuda_kernels(dtype, kv_dtype=kv_dtype)
        return CpuKernels(usable_cores(), kv_dtype or torch.float32)

    def training_kernels(
        self, dtype: torch.dtype, kv_dtype: torch.dtype | None = None
    ) -> TrainingKernels:
        if self.backend != "cuda":
            return CpuTrainingKernels(CpuKernels(usable_cores(), kv_dtype or torch.float32))
        from rollout_engine.kernels.cuda.training import CudaTrainingKernels

        return CudaTrainingKernels(self.cuda_kernels(dtype, kv_dtype=kv_dtype))

    def fp8_arithmetic(self) -> Arithmetic:
        if self.interpreted:
            return TritonArithmetic(self.cuda_kernels(FP8).target)
        return arithmetic_on(torch.device(self.device))

    def cuda_kernels(
        self, dtype: torch.dtype, batch_invariant: bool = True, kv_dtype: torch.dtype | None = None
    ) -> "CudaKernels":
        from rollout_engine.kernels.cuda.cache import CacheOptions
        from rollout_engine.kernels.cuda.kernels import CudaKernels
        from rollout_engine.worker.cuda_backend import open_target

        target = open_target(torch.device(self.device))
        options = CacheOptions(kv_dtype or unquantised_dtype(dtype), 4096, batch_invariant)
        return CudaKernels(target, dtype, options)

    def engine(self, model: Any, **options: Any) -> RolloutEngine:
        options = {"kv_cache_tokens": 32768, "speculation": "off", "swap_tokens": 0} | options
        return RolloutEngine.from_model(model, backend=self.backend, device=self.device, **options)

    def put(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, copy=True)


Check = Callable[[Subject], Figures]


def require(condition: object, claim: str) -> None:
    """Unlike `assert`, it survives `python -O`."""
    if not condition:
        raise AssertionError(f"expected that {claim}")


def error_within(got: Tensor, expected: Tensor, tolerance: float) -> float:
    """The largest error, relative where the expected value exceeds 1."""
    got, expected = got.cpu().double(), expected.double()
    require(got.shape == expected.shape, f"the shape {got.shape} is {expected.shape}")
    error = float(((got - expected).abs() / expected.abs().clamp(min=1)).max())
    require(error <= tolerance, f"the error {error:.3g} is at most {tolerance:.3g}")
    return error


def randn(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))
