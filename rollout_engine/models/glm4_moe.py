"""GLM-4.5 to 4.7: Llama's attention with rope on half of each head, and DeepSeek-V3's experts."""

from dataclasses import replace
from typing import Any

from rollout_engine.models.experts import deepseek_experts
from rollout_engine.models.family import SIGMOID_ROUTING, ModelFamily
from rollout_engine.models.llama import make_layer
from rollout_engine.models.spec import ModelSpec


def read_spec(config: Any) -> ModelSpec:
    sparse = range(config.first_k_dense_replace, config.num_hidden_layers)
    return replace(
        ModelSpec.from_common_fields(config, partial_rope=True),
        head_norm=bool(config.use_qk_norm),
        qkv_bias=config.attention_bias,
        experts=deepseek_experts(config, sparse),
    )


FAMILY = ModelFamily(read_spec, make_layer, since="4.54", assumes=SIGMOID_ROUTING)
