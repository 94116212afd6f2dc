"""Whether a narrow type holds a trainer's weights exactly, as `dtype="auto"` asks."""

from collections.abc import Collection, Mapping

import torch

from rollout_engine.kernels.formats import dtype_name, named_dtype
from rollout_engine.kernels.quantised import FP8
from rollout_engine.models.config import ModelConfig
from rollout_engine.weights.names import is_router
from rollout_engine.weights.tensors import StoredTensor, same_values

_CAST_ROWS = 4096


def lossless_dtype(tensors: Mapping[str, StoredTensor]) -> str:
    """What `dtype="auto"` stores their matrices as."""
    matrices = {name: stored for name, stored in tensors.items() if len(stored.shape) == 2}
    dtypes = {stored.dtype for name, stored in matrices.items() if not is_router(name)}
    if any(stored.dtype == "fp8" for stored in matrices.values()):
        return "fp8"
    if dtypes not in ({"bfloat16"}, {"float16"}):
        return "float32"
    # transformers widens some families' routers as it loads them, so there the values decide.
    narrow = dtypes.pop()
    routers = (stored for stored in matrices.values() if stored.dtype != narrow)
    return narrow if all(_fits(router, named_dtype(narrow)) for router in routers) else "float32"


def needs_float32(
    tensors: Mapping[str, StoredTensor], model: ModelConfig, written: Collection[str] = ()
) -> bool:
    """Whether the model's type would change any of its tensors, apart from those `written`."""
    # Beside matrices of the engine's own type, norms and biases are stored as they come.
    keeps_vectors = lossless_dtype(tensors) == dtype_name(model.dtype)
    declared = model.parameters
    return any(
        cast_changes(name, stored, model)
        for name, stored in tensors.items()
        if name not in written
        and not (declared[name].precise or (keeps_vectors and declared[name].in_fp32))
    )


def cast_changes(name: str, stored: StoredTensor, model: ModelConfig) -> bool:
    """It reads the tensor only if the types leave the answer open."""
    dtype = model.dtype
    if dtype == FP8:  # which rounds a projection's inputs too, so only FP8 codes stay as they are
        return model.is_quantisable(name) and not stored.read_quantised
    if dtype == torch.float32 or (stored.dtype == dtype_name(dtype) and not stored.merged):
        return False
    return not _fits(stored, dtype)


def _fits(stored: StoredTensor, dtype: torch.dtype) -> bool:
    parts = stored.read().detach().split(_CAST_ROWS)
    return all(same_values(part, part.to(dtype)) for part in parts)
