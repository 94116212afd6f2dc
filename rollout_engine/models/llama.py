"""Llama, whose layer most other families use too, or build on."""

from dataclasses import replace
from typing import Any

from rollout_engine.layers.attention import SelfAttention
from rollout_engine.layers.block import PreNormBlock, Sublayer, TokenMixer
from rollout_engine.layers.feed_forward import MixtureOfExperts, Mlp
from rollout_engine.layers.parameters import Parameters
from rollout_engine.models.family import ModelFamily
from rollout_engine.models.spec import ModelSpec
from rollout_engine.models.sum_trees import SumTrees


def read_spec(config: Any) -> ModelSpec:
    bias = config.attention_bias
    common = ModelSpec.from_common_fields(config)
    mlp_bias = getattr(config, "mlp_bias", False)  # SmolLM3 lacks it in transformers 4.53
    return replace(common, qkv_bias=bias, output_bias=bias, mlp_bias=mlp_bias)


def self_attention(
    spec: ModelSpec, trees: SumTrees, parameters: Parameters, index: int
) -> SelfAttention:
    return SelfAttention(
        parameters,
        f"model.layers.{index}.self_attn",
        spec.index_in_cache(index),
        head_dim=spec.cache_shape.head_dim,
        keys=spec.key_features,
        qkv_tree=trees.qkv,
        output_tree=trees.output,
        window=spec.windows[index],
        qkv_bias=spec.qkv_bias,
        output_bias=spec.output_bias,
        head_norm_eps=spec.norm_eps if spec.head_norm else None,
        gated=spec.gated_attention,
    )


def feed_forward(spec: ModelSpec, trees: SumTrees, parameters: Parameters, index: int) -> Sublayer:
    name = f"model.layers.{index}.mlp"
    if spec.experts and index in spec.experts.layers:
        return MixtureOfExperts(parameters, name, spec.experts, trees.router, trees.experts)
    return Mlp(parameters, name, spec.hidden_size, trees.down, spec.mlp_bias, spec.epilogue)


def make_layer(
    spec: ModelSpec,
    trees: SumTrees,
    parameters: Parameters,
    index: int,
    attention: TokenMixer | None = None,
) -> PreNormBlock:
    """A family with another kind of `attention` brings its own."""
    return PreNormBlock(
        parameters,
        f"model.layers.{index}",
        spec.hidden_size,
        spec.norm_eps,
        attention or self_attention(spec, trees, parameters, index),
        feed_forward(spec, trees, parameters, index),
    )


# Models that were converted from Mistral keep its window, which transformers' Llama never applies.
FAMILY = ModelFamily(read_spec, make_layer, ignores=("sliding_window",))
