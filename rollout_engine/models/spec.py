"""What the engine needs to know of an architecture, read from a transformers config."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rollout_engine.arrays import ceil_div
from rollout_engine.errors import CheckpointError
from rollout_engine.kernels.delta_rule import RecurrentShape
from rollout_engine.kernels.formats import Epilogue
from rollout_engine.kernels.protocol import CacheShape
from rollout_engine.layers.feed_forward import Experts
from rollout_engine.layers.latent_attention import LatentHeads
from rollout_engine.layers.rotary import Rope

_ACTIVATIONS = {
    Epilogue.SWIGLU: ("hidden_act", ("silu", "swish")),
    Epilogue.GEGLU: ("hidden_activation", ("gelu_pytorch_tanh",)),
}


class PartOf(NamedTuple):
    whole: "ModelSpec"
    rank: int
    ranks: int


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    cache_shape: CacheShape
    windows: tuple[int | None, ...]  # the sliding window of each layer
    context: int
    rope: Rope
    norm_eps: float
    head_norm: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    model_type: str = "llama"  # the key of its family in the registry
    experts: Experts | None = None
    part_of: PartOf | None = None  # for a tensor-parallel rank, whose own sizes these are
    other_ropes: tuple[Rope, ...] = ()  # `cache_shape.ropes` says which layers use them
    norm_offset: float = 0.0  # added to a norm's weight
    embedding_scale: float = 1.0
    epilogue: Epilogue = Epilogue.SWIGLU  # of the MLPs
    gated_attention: bool = False
    latent_heads: LatentHeads | None = None
    recurrent_layers: tuple[int, ...] = ()  # those that have a recurrence in place of attention
    recurrent_shape: RecurrentShape | None = None

    @property
    def layers(self) -> int:
        return self.cache_shape.layers + len(self.recurrent_layers)

    def index_in_cache(self, layer: int) -> int:
        """Its place among the layers that have attention."""
        return layer - sum(earlier < layer for earlier in self.recurrent_layers)

    @property
    def state_bytes(self) -> int:
        """Of one sequence in the recurrent layers."""
        return self.recurrent_shape.state_bytes if self.recurrent_shape else 0

    @property
    def attended_dim(self) -> int:
        """What each head of attention gives the output projection."""
        return self.latent_heads.value_dim if self.latent_heads else self.cache_shape.head_dim

    def with_mrope(self, axes: tuple[int, ...]) -> "ModelSpec":
        return replace(self, cache_shape=replace(self.cache_shape, mrope_axes=axes))

    def rotary_tables(self, positions: int) -> Tensor:
        """As `Kernels.new_cache` takes them."""
        return torch.cat([rope.table(positions) for rope in (self.rope, *self.other_ropes)], dim=1)

    @property
    def head_rows(self) -> range:
        """This rank's. Ranks have equal parts, in multiples of 16 so that their logits align."""
        if not self.part_of:
            return range(self.vocab_size)
        rows = ceil_div(self.vocab_size, 16 * self.part_of.ranks) * 16
        return range(self.part_of.rank * rows, (self.part_of.rank + 1) * rows)

    @property
    def key_features(self) -> range:
        """This rank's. Ranks that outnumber the key-value heads each hold a copy of one."""
        whole, rank, ranks = self.part_of or (self, 0, 1)
        first, shape = whole.cache_shape.kv_heads * rank // ranks, self.cache_shape
        return range(first * shape.head_dim, (first + shape.kv_heads) * shape.head_dim)

    @property
    def route_shape(self) -> tuple[int, int]:
        """Of a token's choices: the layers that have experts, and how many it takes in each."""
        return (len(self.experts.layers), self.experts.per_token) if self.experts else (0, 0)

    @property
    def active_features(self) -> int:
        """The widest that a layer's MLPs are for one token."""
        experts = self.experts
        mixed = (
            experts.per_token * experts.intermediate_size + experts.shared_size if experts else 0
        )
        dense = self.route_shape[0] < self.layers
        return max(mixed, dense * self.intermediate_size)

    @property
    def longest_context(self) -> int:
        return max(self.context, self.rope.scaled_context)

    @classmethod
    def from_common_fields(
        cls,
        config: Any,
        epilogue: Epilogue = Epilogue.SWIGLU,
        partial_rope: bool = False,
        layer_type: str | None = None,
    ) -> "ModelSpec":
        """What all families' configs spell alike. Each family's `read_spec` adds the rest."""
        field, names = _ACTIVATIONS[epilogue]
        if (activation := getattr(config, field)) not in names:
            raise CheckpointError(f"{field}={activation!r} is not supported; {names[0]} is")
        if getattr(config, "is_causal", True) is False:
            raise CheckpointError("is_causal=False is not supported")
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        if heads % kv_heads or head_dim % 2:
            raise CheckpointError(
                f"num_key_value_heads ({kv_heads}) must divide num_attention_heads ({heads}), "
                f"and head_dim ({head_dim}) must be even"
            )
        rope = Rope.from_config(config, head_dim, partial_rope, layer_type)
        unrotated = head_dim - 2 * len(rope.frequencies)
        return cls(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            intermediate_size=getattr(config, "intermediate_size", 0),
            cache_shape=CacheShape(config.num_hidden_layers, heads, kv_heads, head_dim, unrotated),
            windows=(None,) * config.num_hidden_layers,
            context=config.max_position_embeddings,
            rope=rope,
            norm_eps=config.rms_norm_eps,
            model_type=config.model_type,
            epilogue=epilogue,
        )


def layer_kinds(config: Any, *supported: str) -> list[str]:
    kinds: list[str] = getattr(config, "layer_types", None) or []
    if unknown := set(kinds) - set(supported):
        raise CheckpointError(f"layer_types {sorted(unknown)} are not supported")
    return kinds
