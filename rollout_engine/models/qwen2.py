"""Qwen2: Llama's layer, with biases on the queries, keys and values."""

from dataclasses import replace
from typing import Any

from rollout_engine.models.family import ModelFamily
from rollout_engine.models.llama import make_layer
from rollout_engine.models.spec import ModelSpec, layer_kinds


def read_spec(config: Any) -> ModelSpec:
    common = ModelSpec.from_common_fields(config)
    return replace(common, windows=layer_windows(config), qkv_bias=True)


def layer_windows(config: Any) -> tuple[int | None, ...]:
    window = config.sliding_window if config.use_sliding_window else None
    window_of = {"full_attention": None, "sliding_attention": window}
    return tuple(window_of[kind] for kind in layer_kinds(config, *window_of))


FAMILY = ModelFamily(read_spec, make_layer)
