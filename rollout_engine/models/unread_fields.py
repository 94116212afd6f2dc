"""Refuses a config whose arithmetic depends on a field that its family does not read.

A field that transformers' class declares must have its default, which is how transformers adds a
feature. Any other may be a note from a training run, or a setting for a checkpoint's own code.
Only its name can tell which.
"""

import inspect
import reprlib
from collections.abc import Mapping
from functools import cache
from typing import Any

from transformers import PretrainedConfig

from rollout_engine.errors import CheckpointError
from rollout_engine.models.family import ModelFamily
from rollout_engine.models.spec import ModelSpec

_ABOUT_EXPERTS = {"expert", "experts", "moe", "router", "routed", "routing", "scoring", "topk"}
_ABOUT_ARITHMETIC = _ABOUT_EXPERTS | {
    *("attention", "attn", "qk", "qkv", "mla", "sink", "sinks", "window", "types", "bidirectional"),
    *("rope", "rotary", "alibi", "norm", "layernorm", "rmsnorm", "act", "activation", "swiglu"),
    *("gate", "gated", "gating", "residual", "logit", "logits", "mup", "multiplier"),
    *("scale", "scaling", "scalar", "softcap", "softcapping", "cap", "clip", "clamp"),
}
_ABOUT_SOMETHING_ELSE = {
    *("dropout", "pdrop", "initializer", "init", "loss", "aux", "lr", "grad", "gradient", "lora"),
    *("train", "training", "optimizer", "reward", "checkpointing", "recompute", "offload"),
    *("implementation", "impl", "backend", "flash", "fused", "fuse", "fusion", "kernel", "dtype"),
    *("token", "cache", "tp", "ep", "mtp", "nextn", "vision", "image", "video", "mm", "projection"),
}
_ACCOUNTED_FOR = {
    # Read beside the spec.
    *("tie_word_embeddings", "quantization_config"),
    # The config's class makes other fields of these, or these of others.
    *("rope_theta", "rope_local_base_freq", "qk_head_dim", "use_sliding_window"),
    *("max_window_layers", "sliding_window_pattern", "full_attention_interval"),
    *("no_rope_layer_interval", "original_max_position_embeddings"),
    "ignore_keys_at_rope_validation",
    # The tensors' shapes show these.
    *("num_experts", "num_local_experts", "attention_bias", "qkv_bias", "use_qk_norm"),
}
_OF_TRAINING = ("output_router_logits", "moe_config")


class WatchedConfig:
    """Stands in for a transformers config, and notes which fields are read."""

    def __init__(self, config: Any) -> None:
        self.wrapped = config
        self.fields_read: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        self.fields_read.add(self.wrapped.attribute_map.get(name, name))
        return getattr(self.wrapped, name)


def refuse_unread(watched: WatchedConfig, family: ModelFamily, spec: ModelSpec) -> None:
    config, fields = watched.wrapped, vars(watched.wrapped)
    for name, values in family.assumes.items():
        if (value := fields.get(name)) is not None and value not in values:
            raise CheckpointError(f"{name}={value!r} is not supported; {values[0]!r} is")
    known = {*_ACCOUNTED_FOR, *watched.fields_read, *family.assumes, *family.ignores}
    if fields.get("rope_parameters") is getattr(config, "rope_scaling", None):
        known.add("rope_parameters")  # as transformers 5 stores it
    if fields.get("use_sliding_window") is False:
        known.add("sliding_window")
    defaults = _declared_defaults(config.__class__)
    for name, value in fields.items():
        # Without experts, as when all of a model's layers are dense, their settings mean nothing.
        if name in known or (not spec.experts and _is_about_experts(name)):
            continue
        if name in defaults:
            if value != defaults[name] and not _is_about_something_else(name):
                raise CheckpointError(f"{name}={value!r} is not supported; {defaults[name]!r} is")
        elif may_change_arithmetic(name, value):
            raise CheckpointError(
                f"the config has {name}={reprlib.repr(value)}, which may change the arithmetic, "
                f"and the engine does not apply it to a {config.model_type} model. If it changes "
                f"nothing, pass hf_overrides={{{name!r}: None}}, or set it to None in the config "
                "of a model that you have loaded"
            )


def may_change_arithmetic(name: str, value: object) -> bool:
    """Of a field that transformers does not declare."""
    if _is_about_something_else(name) or not _words(name) & _ABOUT_ARITHMETIC:
        return False
    if isinstance(value, list | tuple):
        return any(item != "full_attention" for item in value)
    return bool(value) and (value is True or value != 1)  # neither off nor a factor of one


def _words(name: str) -> set[str]:
    return set(name.lower().split("_"))


def _is_about_something_else(name: str) -> bool:
    private = name.startswith("_")
    return private or name in _OF_TRAINING or bool(_words(name) & _ABOUT_SOMETHING_ELSE)


def _is_about_experts(name: str) -> bool:
    others = ("n_group", "decoder_sparse_step", "mlp_only_layers")
    return name in others or bool(_words(name) & _ABOUT_EXPERTS)


@cache
def _declared_defaults(config_class: Any) -> Mapping[str, object]:
    """Without the fields that every config has."""
    common = inspect.signature(PretrainedConfig.__init__).parameters
    own = inspect.signature(config_class.__init__).parameters
    return {name: parameter.default for name, parameter in own.items() if name not in common}
