"""The language models of Qwen2.5-VL and Qwen3-VL: those of Qwen2 and Qwen3, with M-RoPE."""

from dataclasses import replace
from typing import Any

from rollout_engine.layers.rotary import interleaved_axes, sectioned_axes
from rollout_engine.models import qwen2
from rollout_engine.models.experts import qwen_experts
from rollout_engine.models.family import ModelFamily
from rollout_engine.models.llama import make_layer
from rollout_engine.models.spec import ModelSpec


def read_qwen2_5_spec(config: Any) -> ModelSpec:
    spec = qwen2.read_spec(config)
    return spec.with_mrope(sectioned_axes(config, len(spec.rope.frequencies), (16, 24, 24)))


def read_qwen3_spec(config: Any) -> ModelSpec:
    common, bias = ModelSpec.from_common_fields(config), config.attention_bias
    spec = replace(
        common, head_norm=True, qkv_bias=bias, output_bias=bias, experts=qwen_experts(config)
    )
    return spec.with_mrope(interleaved_axes(config, len(spec.rope.frequencies), (24, 20, 20)))


QWEN2_5_FAMILY = ModelFamily(read_qwen2_5_spec, make_layer)
QWEN3_FAMILY = ModelFamily(read_qwen3_spec, make_layer, "5.0", {"norm_topk_prob": (True,)})
