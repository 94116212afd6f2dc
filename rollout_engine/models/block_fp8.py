"""Reads weights that were published in FP8: codes, and a second tensor of their blocks' scales."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from rollout_engine.errors import CheckpointError, WeightError
from rollout_engine.kernels.fp8 import BLOCKS, Quantised, scales_shape
from rollout_engine.models.tensors import StoredTensor

# transformers' name and compressed-tensors'. Either multiplies the codes.
_SCALE_SUFFIXES = (".weight_scale_inv", ".weight_scale")
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "weight_block_size": (BLOCKS, list(BLOCKS)),
    "activation_scheme": ("dynamic",),
    "block_structure": (BLOCKS, list(BLOCKS), "128x128"),
    "dynamic": (True,),
    "kv_cache_scheme": (None,),
}


def check_quantization(config: Any) -> None:
    """Refuses any `quantization_config` but the engine's own format."""
    if not (given := getattr(config, "quantization_config", None)):
        return
    settings = given if isinstance(given, Mapping) else given.to_dict()
    method = settings.get("quant_method")
    method = getattr(method, "value", method)
    found = {"quant_method": method}
    if method == "fp8":
        found = {
            "weight_block_size": settings.get("weight_block_size"),
            "activation_scheme": settings.get("activation_scheme", "dynamic"),
        }
    elif method == "compressed-tensors":
        found = {"kv_cache_scheme": settings.get("kv_cache_scheme")}
        for name, group in (settings.get("config_groups") or {}).items():
            weights, inputs = group.get("weights") or {}, group.get("input_activations") or {}
            found[f"{name}.weights.block_structure"] = weights.get("block_structure")
            found[f"{name}.input_activations.dynamic"] = inputs.get("dynamic")
    for name, value in found.items():
        if value not in _SUPPORTED.get(name.rpartition(".")[2], ()):
            raise CheckpointError(
                f"quantization_config has {name}={value!r}; the only quantised checkpoints that "
                "are supported have FP8 weights in blocks of 128x128, and dynamic activations"
            )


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
