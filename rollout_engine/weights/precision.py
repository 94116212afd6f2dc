"""Whether a narrow type holds a trainer's weights exactly, as `dtype="auto"` asks on a CPU."""

from collections.abc import Collection, Mapping

import torch

from rollout_engine.kernels.formats import dtype_name
from rollout_engine.kernels.quantised import FP8
from rollout_engine.models.config import ModelConfig
from rollout_engine.weights.tensors import StoredTensor, lossless_dtype, same_values

_CAST_ROWS = 4096


def needs_float32(
    tensors: Mapping[str, StoredTensor], model: ModelConfig, written: Collection[str] = ()
) -> bool:
    """Whether the model's type would change any of its tensors, apart from those `written`."""
    # Beside matrices of the engine's own type, norms and biases are stored as they come.
    keeps_vectors = lossless_dtype(tensors.values()) == dtype_name(model.dtype)
    return any(
        cast_changes(name, stored, model)
        for name, stored in tensors.items()
        if name not in written and not (keeps_vectors and len(stored.shape) == 1)
    )


def cast_changes(name: str, stored: StoredTensor, model: ModelConfig) -> bool:
    """It reads the tensor only if the types leave the answer open."""
    dtype = model.dtype
    if dtype == FP8:  # which rounds a projection's inputs too, so only FP8 codes stay as they are
        return model.is_quantisable(name) and not stored.read_quantised
    if dtype == torch.float32 or (stored.dtype == dtype_name(dtype) and not stored.merged):
        return False
    parts = stored.read().detach().split(_CAST_ROWS)
    return not all(same_values(part, part.to(dtype)) for part in parts)
