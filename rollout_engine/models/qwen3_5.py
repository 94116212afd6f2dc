"""Qwen3.5, dense or with experts, and Qwen3-Next.

Most layers have a Gated DeltaNet in place of attention. The others rotate only a part of each head,
and gate attention's result. Norms multiply by 1 + w, and a gated expert is shared by all tokens.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from rollout_engine.errors import CheckpointError
from rollout_engine.kernels.delta_rule import RecurrentShape
from rollout_engine.layers.gated_delta_net import GatedDeltaNet
from rollout_engine.layers.parameters import Parameters
from rollout_engine.layers.rotary import interleaved_axes
from rollout_engine.models import llama
from rollout_engine.models.experts import qwen_experts
from rollout_engine.models.family import DecoderLayer, ModelFamily
from rollout_engine.models.spec import ModelSpec, layer_kinds
from rollout_engine.models.sum_trees import SumTrees


def read_spec(config: Any) -> ModelSpec:
    kinds = layer_kinds(config, "full_attention", "linear_attention")
    if "full_attention" not in kinds:
        raise CheckpointError("layer_types must have at least one full_attention layer")
    recurrent = tuple(i for i, kind in enumerate(kinds) if kind == "linear_attention")
    if experts := qwen_experts(config):
        shared = config.shared_expert_intermediate_size
        experts = replace(experts, shared_size=shared, gates_shared=True)
    common = ModelSpec.from_common_fields(config, partial_rope=True)
    return replace(
        common,
        cache_shape=replace(
            common.cache_shape, layers=len(kinds) - len(recurrent), quantises_result=False
        ),
        recurrent_layers=recurrent,
        recurrent_shape=_recurrent_shape(config, len(recurrent)) if recurrent else None,
        head_norm=True,
        norm_offset=1.0,
        gated_attention=True,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        experts=experts,
    )


def read_spec_with_mrope(config: Any) -> ModelSpec:
    spec = read_spec(config)
    return spec.with_mrope(interleaved_axes(config, len(spec.rope.frequencies), (11, 11, 10)))


def _recurrent_shape(config: Any, layers: int) -> RecurrentShape:
    key_heads, value_heads = config.linear_num_key_heads, config.linear_num_value_heads
    if value_heads % key_heads:
        raise CheckpointError(
            f"linear_num_key_heads ({key_heads}) must divide linear_num_value_heads ({value_heads})"
        )
    dims = config.linear_key_head_dim, config.linear_value_head_dim
    return RecurrentShape(layers, key_heads, value_heads, *dims, config.linear_conv_kernel_dim)


def make_layer(
    spec: ModelSpec, trees: SumTrees, parameters: Parameters, index: int, interleaved: bool = False
) -> DecoderLayer:
    if not spec.recurrent_shape or index not in spec.recurrent_layers:
        return llama.make_layer(spec, trees, parameters, index)
    recurrence = GatedDeltaNet(
        parameters,
        f"model.layers.{index}.linear_attn",
        spec.recurrent_layers.index(index),
        spec.recurrent_shape,
        input_tree=trees.recurrent_input,
        gate_tree=trees.router,
        output_tree=trees.recurrent_output,
        eps=spec.norm_eps,
        interleaved=interleaved,
    )
    return llama.make_layer(spec, trees, parameters, index, recurrence)


_ASSUMED: dict[str, tuple[object, ...]] = {
    "attn_output_gate": (True,),
    "output_gate_type": ("swish", "silu"),  # of the recurrence's norm
}
FAMILY = ModelFamily(
    read_spec_with_mrope, make_layer, "5.2", _ASSUMED | {"norm_topk_prob": (True,)}
)
NEXT_FAMILY = ModelFamily(read_spec, partial(make_layer, interleaved=True), "4.57", _ASSUMED)
