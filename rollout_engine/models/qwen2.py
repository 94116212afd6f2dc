"""Qwen2: Llama's layer, with biases on the queries, keys and values."""

from dataclasses import replace
from typing import Any

from rollout_engine.errors import CheckpointError
from rollout_engine.models.family import ModelFamily
from rollout_engine.models.llama import LlamaLayer
from rollout_engine.models.spec import ModelSpec


def read_spec(config: Any) -> ModelSpec:
    common = ModelSpec.from_common_fields(config)
    return replace(common, windows=layer_windows(config), qkv_bias=True)


def layer_windows(config: Any) -> tuple[int | None, ...]:
    window = config.sliding_window if config.use_sliding_window else None
    window_of = {"full_attention": None, "sliding_attention": window}
    kinds = getattr(config, "layer_types", None) or ()
    if unknown := set(kinds) - set(window_of):
        raise CheckpointError(f"layer_types {sorted(unknown)} are not supported")
    return tuple(window_of[kind] for kind in kinds)


FAMILY = ModelFamily(read_spec, LlamaLayer)
