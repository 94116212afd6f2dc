"""Qwen3: Llama's layer, with a norm on each query head and each key head."""

from dataclasses import replace
from typing import Any

from rollout_engine.models.family import ModelFamily
from rollout_engine.models.llama import make_layer
from rollout_engine.models.qwen2 import layer_windows
from rollout_engine.models.spec import ModelSpec


def read_spec(config: Any) -> ModelSpec:
    common, bias = ModelSpec.from_common_fields(config), config.attention_bias
    return replace(
        common, windows=layer_windows(config), head_norm=True, qkv_bias=bias, output_bias=bias
    )


FAMILY = ModelFamily(read_spec, make_layer)
