"""Gemma 3: GELU, a norm on both sides of each sublayer, and a rope for each kind of layer."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from rollout_engine.errors import CheckpointError
from rollout_engine.kernels.formats import Epilogue
from rollout_engine.kernels.sum_tree import Sums
from rollout_engine.layers.context import ForwardContext
from rollout_engine.layers.parameters import Parameters
from rollout_engine.layers.rotary import Rope
from rollout_engine.models.family import ModelFamily
from rollout_engine.models.llama import feed_forward, self_attention
from rollout_engine.models.spec import ModelSpec, layer_kinds
from rollout_engine.models.sum_trees import SumTrees

_UNSUPPORTED = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")
_LAYER_TYPES = ("full_attention", "sliding_attention")
_NORMS = ("input", "post_attention", "pre_feedforward", "post_feedforward")


def read_spec(config: Any) -> ModelSpec:
    for name in _UNSUPPORTED:
        if value := getattr(config, name, None):
            raise CheckpointError(f"{name}={value} is not supported")
    local = [kind != "full_attention" for kind in layer_kinds(config, *_LAYER_TYPES)]
    common = ModelSpec.from_common_fields(config, Epilogue.GEGLU, layer_type="full_attention")
    return replace(
        common,
        cache_shape=replace(
            common.cache_shape,
            scale=config.query_pre_attn_scalar**-0.5,
            ropes=tuple(map(int, local)),
        ),
        other_ropes=(_local_rope(config),) if any(local) else (),
        windows=tuple(config.sliding_window if is_local else None for is_local in local),
        head_norm=True,
        norm_offset=1.0,
        embedding_scale=config.hidden_size**0.5,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
    )


def _local_rope(config: Any) -> Rope:
    if "sliding_attention" in (config.rope_scaling or {}):
        return Rope.from_config(config, config.head_dim, layer_type="sliding_attention")
    return Rope.unscaled(config.rope_local_base_freq, config.head_dim)  # transformers 4


class Gemma3Layer:
    """h += norm(attention(norm(h))), and then h += norm(mlp(norm(h)))."""

    may_drop_rows = True

    def __init__(
        self, spec: ModelSpec, trees: SumTrees, parameters: Parameters, index: int
    ) -> None:
        self._attention = self_attention(spec, trees, parameters, index)
        self._mlp = feed_forward(spec, trees, parameters, index)
        self._norms = [
            parameters.norm(f"model.layers.{index}.{name}_layernorm", spec.hidden_size)
            for name in _NORMS
        ]
        self._eps, self.cache_kind = spec.norm_eps, self._attention.cache_kind

    def forward(self, step: ForwardContext, residual: Tensor, change: Sums | None) -> Sums:
        kernels, eps = step.kernels, self._eps
        before_attention, after_attention, before_mlp, after_mlp = self._norms
        x = kernels.norm_operand(change, residual, before_attention, eps)
        change = kernels.rms_norm(self._attention.forward(step, x), after_attention, eps)
        x = kernels.norm_operand(change, residual, before_mlp, eps)
        return kernels.rms_norm(self._mlp.forward(step, x), after_mlp, eps)


FAMILY = ModelFamily(read_spec, Gemma3Layer, ignores=("sliding_window",))
