"""Qwen3-MoE: Qwen3, with a mixture of experts in place of the MLP in some or all layers."""

from dataclasses import replace
from typing import Any

from rollout_engine.models.experts import qwen_experts
from rollout_engine.models.family import ModelFamily
from rollout_engine.models.llama import make_layer
from rollout_engine.models.spec import ModelSpec


def read_spec(config: Any) -> ModelSpec:
    window = config.sliding_window if config.use_sliding_window else None
    return replace(
        ModelSpec.from_common_fields(config),
        windows=(window,) * config.num_hidden_layers,
        head_norm=True,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        experts=qwen_experts(config),
    )


FAMILY = ModelFamily(read_spec, make_layer)
