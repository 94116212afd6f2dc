"""SmolLM3: Llama, with no positions at all in every fourth layer (NoPE)."""

from dataclasses import replace
from typing import Any

import torch

from rollout_engine.layers.rotary import Rope
from rollout_engine.models import llama
from rollout_engine.models.family import ModelFamily
from rollout_engine.models.qwen2 import layer_windows
from rollout_engine.models.spec import ModelSpec


def read_spec(config: Any) -> ModelSpec:
    common = llama.read_spec(config)
    # In spite of its name, no_rope_layers has a 1 for each layer that does rotate.
    ropes = tuple(int(not rotates) for rotates in config.no_rope_layers[: common.layers])
    no_rotation = Rope(torch.zeros_like(common.rope.frequencies), 1.0, 0)
    return replace(
        common,
        cache_shape=replace(common.cache_shape, ropes=ropes),
        other_ropes=(no_rotation,) if any(ropes) else (),
        windows=layer_windows(config),
    )


FAMILY = ModelFamily(read_spec, llama.make_layer)
