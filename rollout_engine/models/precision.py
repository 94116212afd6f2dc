"""Whether a narrow type holds a trainer's weights exactly, as `dtype="auto"` asks on a CPU."""

from collections.abc import Collection, Mapping

import torch

from rollout_engine.kernels.dtypes import dtype_name
from rollout_engine.kernels.fp8 import FP8
from rollout_engine.models.names import is_projection
from rollout_engine.models.tensors import StoredTensor, lossless_dtype, same_values

_CAST_ROWS = 4096


def needs_float32(
    tensors: Mapping[str, StoredTensor], dtype: torch.dtype, written: Collection[str] = ()
) -> bool:
    """Whether `dtype` would change any of a model's tensors, apart from those already `written`."""
    # Beside matrices of the engine's own type, norms and biases are stored as they come.
    keeps_vectors = lossless_dtype(tensors.values()) == dtype_name(dtype)
    return any(
        cast_changes(name, stored, dtype)
        for name, stored in tensors.items()
        if name not in written and not (keeps_vectors and len(stored.shape) == 1)
    )


def cast_changes(name: str, stored: StoredTensor, dtype: torch.dtype) -> bool:
    """It reads the tensor only if the types leave the answer open."""
    if dtype == FP8:  # which rounds a projection's inputs too, so only FP8 codes stay as they are
        return is_projection(name) and not stored.read_quantised
    if dtype == torch.float32 or (stored.dtype == dtype_name(dtype) and not stored.merged):
        return False
    parts = stored.read().detach().split(_CAST_ROWS)
    return not all(same_values(part, part.to(dtype)) for part in parts)
