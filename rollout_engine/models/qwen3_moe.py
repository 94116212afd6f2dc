"""Qwen3-MoE: Qwen3, with a mixture of experts in place of the MLP in some or all layers."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from rollout_engine.errors import CheckpointError
from rollout_engine.kernels.sum_tree import Sums
from rollout_engine.layers.feed_forward import MixtureOfExperts
from rollout_engine.layers.parameters import Parameters
from rollout_engine.models.family import DecoderLayer, ForwardContext, ModelFamily
from rollout_engine.models.llama import LlamaLayer, self_attention
from rollout_engine.models.spec import Experts, ModelSpec
from rollout_engine.models.sum_trees import SumTrees

MAX_EXPERTS = 4096


def read_spec(config: Any) -> ModelSpec:
    window = config.sliding_window if config.use_sliding_window else None
    return replace(
        ModelSpec.from_common_fields(config),
        windows=(window,) * config.num_hidden_layers,
        head_norm=True,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        experts=_read_experts(config),
    )


def _read_experts(config: Any) -> Experts | None:
    if not (count := config.num_experts):
        return None
    per_token, step = config.num_experts_per_tok, config.decoder_sparse_step
    if not (1 <= per_token <= count <= MAX_EXPERTS and step >= 1):
        raise CheckpointError(
            f"num_experts_per_tok ({per_token}) must be from 1 to num_experts ({count}), which "
            f"may be up to {MAX_EXPERTS}, and decoder_sparse_step ({step}) at least 1"
        )
    sparse = range(step - 1, config.num_hidden_layers, step)
    layers = tuple(layer for layer in sparse if layer not in config.mlp_only_layers)
    inner, normalise = config.moe_intermediate_size, bool(config.norm_topk_prob)
    return Experts(layers, count, per_token, inner, normalise) if layers else None


class SparseLayer:
    """h += attention(norm(h)), and then h += the weighted sum of the chosen experts(norm(h))."""

    may_drop_rows = True

    def __init__(
        self, spec: ModelSpec, trees: SumTrees, parameters: Parameters, index: int
    ) -> None:
        assert spec.experts
        name, hidden, self._eps = f"model.layers.{index}", spec.hidden_size, spec.norm_eps
        self._attention_norm = parameters.vector(f"{name}.input_layernorm", hidden)
        self.attention = self_attention(spec, trees, parameters, index)
        self._mlp_norm = parameters.vector(f"{name}.post_attention_layernorm", hidden)
        inner, normalise = spec.experts.intermediate_size, spec.experts.normalise
        self.mlp = MixtureOfExperts(
            parameters, f"{name}.mlp", inner, trees.router, trees.experts, normalise
        )
        self.cache_kind = self.attention.cache_kind

    def forward(self, step: ForwardContext, residual: Tensor, change: Sums | None) -> Sums:
        kernels = step.kernels
        x = kernels.norm_operand(change, residual, self._attention_norm, self._eps)
        change = step.all_reduce(self.attention.forward(kernels, step.cache, x))
        x = kernels.add_rms_norm(change, residual, self._mlp_norm, self._eps)
        return step.all_reduce(self.mlp.forward(kernels, x, next(step.routes)))


def make_layer(
    spec: ModelSpec, trees: SumTrees, parameters: Parameters, index: int
) -> DecoderLayer:
    sparse = spec.experts and index in spec.experts.layers
    return (SparseLayer if sparse else LlamaLayer)(spec, trees, parameters, index)


FAMILY = ModelFamily(read_spec, make_layer)
