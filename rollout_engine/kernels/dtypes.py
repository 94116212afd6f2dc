"""Types by the names that options give them."""

from functools import cache

import torch

from rollout_engine.kernels.fp8 import FP8


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return "fp8" if dtype == FP8 else str(dtype).removeprefix("torch.")


def named_dtype(name: str) -> torch.dtype:
    return FP8 if name == "fp8" else getattr(torch, name)
