"""Makes the CUDA kernels that an engine's options ask for."""

import torch

from rollout_engine.cache.layout import MAX_SHIFTED_READS
from rollout_engine.config import EngineConfig
from rollout_engine.errors import ArgumentError
from rollout_engine.kernels.cuda.cache import CacheOptions
from rollout_engine.kernels.cuda.kernels import CudaKernels
from rollout_engine.kernels.cuda.target import Target
from rollout_engine.kernels.quantised import FP8, unquantised_dtype
from rollout_engine.worker.memory import cache_dtype

_SPARE_PARTIALS = MAX_SHIFTED_READS  # also enough to spread 256 rows of 16,384 keys


def cuda_kernels(
    target: Target,
    config: EngineConfig,
    dtype: torch.dtype,
    rows: int,
    spare_partials: int = _SPARE_PARTIALS,
) -> CudaKernels:
    """For weights of `dtype`, and steps of up to `rows`."""
    kv_dtype = kv_dtype_for(config, dtype)
    for option, chosen in (("dtype", dtype), ("kv_dtype", kv_dtype)):
        if chosen == FP8 and not target.has_fp8:
            raise ArgumentError(
                f"{option} is 'fp8', but {target.device} has no FP8 arithmetic, which needs "
                f"compute capability 8.9 (Ada, Hopper or later); pass {option}='bfloat16'"
            )
    options = CacheOptions(kv_dtype, rows + spare_partials, config.batch_invariant)
    return CudaKernels(target, dtype, options)


def kv_dtype_for(config: EngineConfig, weights: torch.dtype) -> torch.dtype:
    return cache_dtype(config, unquantised_dtype(weights))
