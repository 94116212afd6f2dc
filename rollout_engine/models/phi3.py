"""Phi-3 and Phi-4: Llama's layer. Their fused projections are cut apart as they are loaded."""

from dataclasses import replace
from typing import Any

from rollout_engine.models.family import ModelFamily
from rollout_engine.models.llama import make_layer
from rollout_engine.models.spec import ModelSpec


def read_spec(config: Any) -> ModelSpec:
    common = ModelSpec.from_common_fields(config, partial_rope=True)
    return replace(common, windows=(config.sliding_window,) * common.layers)


FAMILY = ModelFamily(read_spec, make_layer)
