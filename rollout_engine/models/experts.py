"""Reads a mixture of experts from a config, in the two spellings that the families use."""

from collections.abc import Iterable
from typing import Any

from rollout_engine.errors import CheckpointError
from rollout_engine.layers.feed_forward import Experts, SigmoidRouter

MAX_EXPERTS = 4096


def qwen_experts(config: Any) -> Experts | None:
    """A softmax router. Qwen3.5's configs lack some fields, since it has one setting for each."""
    if not (count := getattr(config, "num_experts", 0)):
        return None
    per_token, step = config.num_experts_per_tok, getattr(config, "decoder_sparse_step", 1)
    _check_counts("num_experts", count, per_token)
    if step < 1:
        raise CheckpointError(f"decoder_sparse_step ({step}) must be at least 1")
    sparse = range(step - 1, config.num_hidden_layers, step)
    layers = tuple(i for i in sparse if i not in getattr(config, "mlp_only_layers", ()))
    inner, normalise = config.moe_intermediate_size, bool(getattr(config, "norm_topk_prob", True))
    return Experts(layers, count, per_token, inner, normalise) if layers else None


def deepseek_experts(config: Any, sparse_layers: Iterable[int]) -> Experts | None:
    """A sigmoid router with a selection bias, and shared experts."""
    if not (layers := tuple(sparse_layers)):
        return None
    count, per_token = config.n_routed_experts, config.num_experts_per_tok
    groups, best = config.n_group, config.topk_group
    _check_counts("n_routed_experts", count, per_token)
    if not 1 <= best <= groups <= count // 2 or count % groups:
        raise CheckpointError(
            f"n_group ({groups}) must cut n_routed_experts ({count}) into equal groups of two or "
            f"more, and topk_group ({best}) must be from 1 to n_group"
        )
    if per_token > best * count // groups:
        raise CheckpointError(
            f"num_experts_per_tok ({per_token}) is more than topk_group ({best}) groups hold"
        )
    inner = config.moe_intermediate_size
    return Experts(
        layers,
        count,
        per_token,
        inner,
        bool(config.norm_topk_prob),
        SigmoidRouter(groups, best, float(config.routed_scaling_factor)),
        shared_size=inner * config.n_shared_experts,
    )


def _check_counts(name: str, count: int, per_token: int) -> None:
    if not 1 <= per_token <= count <= MAX_EXPERTS:
        raise CheckpointError(
            f"num_experts_per_tok ({per_token}) must be from 1 to {name} ({count}), which may be "
            f"up to {MAX_EXPERTS}"
        )
