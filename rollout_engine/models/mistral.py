"""Mistral: Llama's layer, with the same sliding window in every layer."""

from dataclasses import replace
from typing import Any

from rollout_engine.errors import CheckpointError
from rollout_engine.models.family import ModelFamily
from rollout_engine.models.llama import make_layer
from rollout_engine.models.spec import ModelSpec


def read_spec(config: Any) -> ModelSpec:
    kinds = getattr(config, "layer_types", None) or ()
    if config.sliding_window and set(kinds) - {"sliding_attention"}:
        raise CheckpointError("mistral with mixed layer_types (Ministral) is not supported")
    windows = (config.sliding_window,) * config.num_hidden_layers
    return replace(ModelSpec.from_common_fields(config), windows=windows)


FAMILY = ModelFamily(read_spec, make_layer)
