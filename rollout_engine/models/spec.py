"""What the engine needs to know of an architecture, read from a transformers config."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from rollout_engine.arrays import ceil_div
from rollout_engine.errors import CheckpointError
from rollout_engine.kernels.protocol import CacheShape
from rollout_engine.layers.rotary import Rope


@dataclass(frozen=True)
class Experts:
    layers: tuple[int, ...]  # those that have a mixture in place of one MLP
    count: int
    per_token: int
    intermediate_size: int
    normalise: bool  # a token's weights add up to 1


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
        mixed = experts.per_token * experts.intermediate_size if experts else 0
        dense = self.route_shape[0] < self.cache_shape.layers
        return max(mixed, dense * self.intermediate_size)

    @property
    def longest_context(self) -> int:
        return max(self.context, self.rope.scaled_context)

    @classmethod
    def from_common_fields(cls, config: Any) -> "ModelSpec":
        """What all families' configs spell alike. Each family's `read_spec` adds the rest."""
        if config.hidden_act not in ("silu", "swish"):
            raise CheckpointError(f"hidden_act={config.hidden_act!r} is not supported; silu is")
        if getattr(config, "is_causal", True) is False:
            raise CheckpointError("is_causal=False is not supported")
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        if heads % kv_heads or head_dim % 2:
            raise CheckpointError(
                f"num_key_value_heads ({kv_heads}) must divide num_attention_heads ({heads}), "
                f"and head_dim ({head_dim}) must be even"
            )
        return cls(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            intermediate_size=config.intermediate_size,
            cache_shape=CacheShape(config.num_hidden_layers, heads, kv_heads, head_dim),
            windows=(None,) * config.num_hidden_layers,
            context=config.max_position_embeddings,
            rope=Rope.from_config(config, head_dim),
            norm_eps=config.rms_norm_eps,
            model_type=config.model_type,
        )
