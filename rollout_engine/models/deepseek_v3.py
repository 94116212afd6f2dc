"""DeepSeek-V3, Kimi K2, Moonlight and GLM-4.7-Flash: latent attention, and grouped routing."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from rollout_engine.errors import CheckpointError
from rollout_engine.kernels.protocol import CacheShape
from rollout_engine.layers.latent_attention import LatentAttention, LatentHeads
from rollout_engine.layers.parameters import Parameters
from rollout_engine.models import llama
from rollout_engine.models.experts import deepseek_experts
from rollout_engine.models.family import SIGMOID_ROUTING, DecoderLayer, ModelFamily
from rollout_engine.models.spec import ModelSpec
from rollout_engine.models.sum_trees import SumTrees


def read_spec(config: Any) -> ModelSpec:
    return _spec(config, range(config.first_k_dense_replace, config.num_hidden_layers))


def read_glm_spec(config: Any) -> ModelSpec:
    kinds = config.mlp_layer_types[: config.num_hidden_layers]
    return _spec(config, (layer for layer, kind in enumerate(kinds) if kind == "sparse"))


def _spec(config: Any, sparse_layers: Iterable[int]) -> ModelSpec:
    heads, latent = config.num_attention_heads, config.kv_lora_rank
    if config.attention_bias:
        raise CheckpointError("attention_bias=True is not supported with latent attention")
    if config.num_key_value_heads != heads:
        raise CheckpointError(
            f"num_key_value_heads ({config.num_key_value_heads}) must equal num_attention_heads "
            f"({heads}) with latent attention"
        )
    common = ModelSpec.from_common_fields(config)  # whose head_dim is that of the rotary part
    return replace(
        common,
        cache_shape=CacheShape(
            config.num_hidden_layers,
            heads,
            kv_heads=1,
            head_dim=config.qk_rope_head_dim + latent,
            unrotated=latent,
            scale=_softmax_scale(config),
            latent=True,
            quantises_result=False,
        ),
        latent_heads=LatentHeads(
            config.q_lora_rank,
            config.qk_nope_head_dim,
            config.v_head_dim,
            bool(config.rope_interleave),
        ),
        experts=deepseek_experts(config, sparse_layers),
    )


def _softmax_scale(config: Any) -> float:
    """YaRN's correction applies to the whole score here, and not only to its rotary part."""
    scaling = config.rope_scaling or {}
    scale: float = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    if scaling.get("rope_type", "default") == "default" or scaling["factor"] <= 1:
        return scale
    correction: float = 1 + 0.1 * (scaling.get("mscale_all_dim") or 0) * math.log(scaling["factor"])
    return scale * correction**2


def make_layer(
    spec: ModelSpec, trees: SumTrees, parameters: Parameters, index: int
) -> DecoderLayer:
    assert spec.latent_heads
    name = f"model.layers.{index}.self_attn"
    attention = LatentAttention(
        parameters, name, index, spec.cache_shape, spec.latent_heads, trees.qkv, trees.output
    )
    return llama.make_layer(spec, trees, parameters, index, attention)


FAMILY = ModelFamily(read_spec, make_layer, assumes=SIGMOID_ROUTING)
GLM_FAMILY = ModelFamily(read_glm_spec, make_layer, since="5.0", assumes=SIGMOID_ROUTING)
