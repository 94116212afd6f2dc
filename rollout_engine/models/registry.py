"""Finds the family of a transformers config."""

from collections.abc import Mapping
from typing import Any

import transformers
from transformers import CONFIG_MAPPING

from rollout_engine.errors import CheckpointError
from rollout_engine.kernels.quantised import BLOCKS
from rollout_engine.models import (
    deepseek_v3,
    gemma3,
    glm4_moe,
    llama,
    mistral,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen_vl,
    seed_oss,
    smollm3,
)
from rollout_engine.models.family import ModelFamily
from rollout_engine.models.spec import ModelSpec
from rollout_engine.models.unread_fields import WatchedConfig, refuse_unread

FAMILIES = {
    "llama": llama.FAMILY,
    "mistral": mistral.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen3": qwen3.FAMILY,
    "qwen3_moe": qwen3_moe.FAMILY,
    "qwen3_5_text": qwen3_5.FAMILY,
    "qwen3_5_moe_text": qwen3_5.FAMILY,
    "qwen3_next": qwen3_5.NEXT_FAMILY,
    "qwen2_5_vl_text": qwen_vl.QWEN2_5_FAMILY,
    "qwen3_vl_text": qwen_vl.QWEN3_FAMILY,
    "qwen3_vl_moe_text": qwen_vl.QWEN3_FAMILY,
    "glm4_moe": glm4_moe.FAMILY,
    "glm4_moe_lite": deepseek_v3.GLM_FAMILY,
    "deepseek_v3": deepseek_v3.FAMILY,
    "gemma3_text": gemma3.FAMILY,
    "smollm3": smollm3.FAMILY,
    "phi3": phi3.FAMILY,
    "seed_oss": seed_oss.FAMILY,
}
# Types that only a checkpoint's own code defines, though it computes what one of ours does.
SAME_AS = {"kimi_k2": "deepseek_v3", "mimo": "qwen2"}
# Vision models, with the type of their `text_config`.
TEXT_MODEL_OF = {
    "idefics3": "llama",
    "smolvlm": "llama",
    "qwen2_5_vl": "qwen2_5_vl_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "gemma3": "gemma3_text",
    "kimi_k25": "kimi_k2",
}
_SUPPORTED_QUANTIZATION: dict[str, tuple[Any, ...]] = {
    "weight_block_size": (BLOCKS, list(BLOCKS)),
    "activation_scheme": ("dynamic",),
    "block_structure": (BLOCKS, list(BLOCKS), "128x128"),
    "dynamic": (True,),
    "kv_cache_scheme": (None,),
}


def family_of(model_type: object) -> ModelFamily:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        supported = ", ".join(sorted([*FAMILIES, *SAME_AS, *TEXT_MODEL_OF]))
        raise CheckpointError(
            f"the architecture {model_type!r} is not supported; supported: {supported}"
        )
    family = FAMILIES[model_type]
    if model_type not in CONFIG_MAPPING:
        raise CheckpointError(
            f"the architecture {model_type!r} needs transformers {family.since} or later, but "
            f"{transformers.__version__} is installed"
        )
    return family


def model_spec(config: Any) -> ModelSpec:
    family = family_of(config.model_type)
    _check_quantization(config)
    if getattr(config, "is_heterogeneous", False) or vars(config).get("per_layer_config"):
        raise CheckpointError("per_layer_config is not supported")
    watched = WatchedConfig(config)
    spec = family.read_spec(watched)
    refuse_unread(watched, family, spec)
    return spec


def _check_quantization(config: Any) -> None:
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
        if value not in _SUPPORTED_QUANTIZATION.get(name.rpartition(".")[2], ()):
            raise CheckpointError(
                f"quantization_config has {name}={value!r}; the only quantised checkpoints that "
                "are supported have FP8 weights in blocks of 128x128, and dynamic activations"
            )
