"""What the engine needs to know of an architecture, read from a transformers config."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from rollout_engine.errors import CheckpointError
from rollout_engine.kernels.layout import ceil_div
from rollout_engine.kernels.protocol import CacheShape
from rollout_engine.models.block_fp8 import check_quantization
from rollout_engine.models.rope import Rope

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")
MAX_EXPERTS = 4096


@dataclass(frozen=True)
class Experts:
    layers: tuple[int, ...]  # those that have a mixture in place of one MLP
    count: int
    per_token: int
    intermediate_size: int
    normalise: bool  # a token's weights add up to 1

    @classmethod
    def from_config(cls, config: Any) -> "Experts | None":
        if config.model_type != "qwen3_moe" or not (count := config.num_experts):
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
        return cls(layers, count, per_token, inner, normalise) if layers else None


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
    head_norm: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    experts: Experts | None = None
    part_of: PartOf | None = None  # for a tensor-parallel rank, whose own sizes these are

    @property
    def head_rows(self) -> int:
        """Ranks have equal parts of the head, in multiples of 16 so that their logits align."""
        if not self.part_of:
            return self.vocab_size
        return ceil_div(self.vocab_size, 16 * self.part_of.ranks) * 16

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
    def from_config(cls, config: Any) -> "ModelSpec":
        kind = config.model_type
        check_model_type(kind)
        check_quantization(config)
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
        attention_bias = kind in ("llama", "qwen3", "qwen3_moe") and config.attention_bias
        return cls(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            intermediate_size=config.intermediate_size,
            cache_shape=CacheShape(config.num_hidden_layers, heads, kv_heads, head_dim),
            windows=_windows(config),
            context=config.max_position_embeddings,
            rope=Rope.from_config(config, head_dim),
            norm_eps=config.rms_norm_eps,
            head_norm=kind in ("qwen3", "qwen3_moe"),
            qkv_bias=attention_bias or kind == "qwen2",
            output_bias=attention_bias,
            mlp_bias=kind == "llama" and config.mlp_bias,
            experts=Experts.from_config(config),
        )


def check_model_type(kind: object) -> None:
    if kind not in MODEL_TYPES:
        raise CheckpointError(
            f"the architecture {kind!r} is not supported; supported: {', '.join(MODEL_TYPES)}"
        )


def _windows(config: Any) -> tuple[int | None, ...]:
    layers = range(config.num_hidden_layers)
    if config.model_type == "llama":
        return tuple(None for _ in layers)
    kinds = getattr(config, "layer_types", None) or ()
    if config.model_type == "mistral":
        if config.sliding_window and set(kinds) - {"sliding_attention"}:
            raise CheckpointError("mistral with mixed layer_types (Ministral) is not supported")
        return tuple(config.sliding_window for _ in layers)
    window = config.sliding_window if config.use_sliding_window else None
    if config.model_type == "qwen3_moe":
        return tuple(window for _ in layers)
    window_of = {"full_attention": None, "sliding_attention": window}
    if unknown := set(kinds) - set(window_of):
        raise CheckpointError(f"layer_types {sorted(unknown)} are not supported")
    return tuple(window_of[kind] for kind in kinds)
