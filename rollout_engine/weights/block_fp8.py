"""Reads weights that were published in FP8: codes, and a second tensor of their blocks' scales."""

from functools import partial

import torch

from rollout_engine.errors import WeightError
from rollout_engine.kernels.quantised import BLOCKS, Quantised, scales_shape
from rollout_engine.weights.tensors import StoredTensor

# transformers' name and compressed-tensors'. Either multiplies the codes.
_SCALE_SUFFIXES = (".weight_scale_inv", ".weight_scale")


def is_scale(name: str) -> bool:
    return name.endswith(_SCALE_SUFFIXES)


def merge_scales(tensors: dict[str, StoredTensor]) -> None:
    """Joins each FP8 weight to its scales."""
    for name in [name for name in tensors if is_scale(name)]:
        weight, scales = f"{name.rpartition('.')[0]}.weight", tensors.pop(name)
        codes = tensors.get(weight)
        if not codes or codes.dtype != "fp8" or len(codes.shape) != 2 or codes.read_quantised:
            raise WeightError(f"{name} has no matrix {weight} in FP8 to scale")
        if scales.shape != (expected := scales_shape(codes.shape, BLOCKS)):
            raise WeightError(
                f"{name} has shape {scales.shape}, but blocks of 128x128 need {expected}"
            )
        read = partial(_read, codes, scales)
        widened = partial(_widened, codes, scales)
        tensors[weight] = StoredTensor(codes.shape, "fp8", widened, read_quantised=read)
    for name, stored in tensors.items():
        if stored.dtype == "fp8" and not (stored.read_quantised or stored.merged):
            raise WeightError(f"{name} is in FP8 (float8_e4m3fn), but comes without its scales")


def _read(stored_codes: StoredTensor, stored_scales: StoredTensor) -> Quantised:
    codes = stored_codes.read()
    scales = stored_scales.read().to(codes.device, torch.float32)
    # Kernels look for NaN in the scales alone.
    has_nan = (codes.view(torch.uint8) & 0x7F).max() == 0x7F
    return Quantised(codes, torch.where(has_nan, torch.nan, scales), BLOCKS)


def _widened(codes: StoredTensor, scales: StoredTensor) -> torch.Tensor:
    return _read(codes, scales).dequantise()
