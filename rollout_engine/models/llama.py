"""Llama, whose layer the other dense families use too."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from rollout_engine.kernels.sum_tree import Sums
from rollout_engine.layers.attention import SelfAttention
from rollout_engine.layers.feed_forward import Mlp
from rollout_engine.layers.parameters import Parameters
from rollout_engine.models.family import ForwardContext, ModelFamily
from rollout_engine.models.spec import ModelSpec
from rollout_engine.models.sum_trees import SumTrees


def read_spec(config: Any) -> ModelSpec:
    bias = config.attention_bias
    common = ModelSpec.from_common_fields(config)
    return replace(common, qkv_bias=bias, output_bias=bias, mlp_bias=config.mlp_bias)


def self_attention(
    spec: ModelSpec, trees: SumTrees, parameters: Parameters, index: int
) -> SelfAttention:
    return SelfAttention(
        parameters,
        f"model.layers.{index}.self_attn",
        index,
        head_dim=spec.cache_shape.head_dim,
        keys=spec.key_features,
        qkv_tree=trees.qkv,
        output_tree=trees.output,
        window=spec.windows[index],
        qkv_bias=spec.qkv_bias,
        output_bias=spec.output_bias,
        head_norm_eps=spec.norm_eps if spec.head_norm else None,
    )


class LlamaLayer:
    """h += attention(norm(h)), and then h += mlp(norm(h))."""

    may_drop_rows = True

    def __init__(
        self, spec: ModelSpec, trees: SumTrees, parameters: Parameters, index: int
    ) -> None:
        name, hidden, self._eps = f"model.layers.{index}", spec.hidden_size, spec.norm_eps
        self._attention_norm = parameters.vector(f"{name}.input_layernorm", hidden)
        self.attention = self_attention(spec, trees, parameters, index)
        self._mlp_norm = parameters.vector(f"{name}.post_attention_layernorm", hidden)
        self.mlp = Mlp(parameters, f"{name}.mlp", hidden, trees.down, spec.mlp_bias)
        self.cache_kind = self.attention.cache_kind

    def forward(self, step: ForwardContext, residual: Tensor, change: Sums | None) -> Sums:
        kernels = step.kernels
        x = kernels.norm_operand(change, residual, self._attention_norm, self._eps)
        change = step.all_reduce(self.attention.forward(kernels, step.cache, x))
        x = kernels.norm_operand(change, residual, self._mlp_norm, self._eps)
        return step.all_reduce(self.mlp.forward(kernels, x))


FAMILY = ModelFamily(read_spec, LlamaLayer)
