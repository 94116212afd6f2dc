"""Corrects a loss for tokens that another policy sampled, by the ratio of their probabilities."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, finfo, float32

from rollout_engine.errors import ArgumentError
from rollout_engine.validation import choice, real, wrong_type


def importance_weights(
    trainer_logprobs: Tensor | Sequence[float],
    rollout_logprobs: Tensor | Sequence[float],
    mask: Tensor | Sequence[int] | None = None,
    *,
    mode: Literal["truncate", "mask"] = "truncate",
    level: Literal["token", "sequence", "geometric"] = "token",
    lower: float = 0.0,
    upper: float = 2.0,
) -> Tensor:
    """Each token's probability under the trainer over that under the rollout, without gradient.

    With `level="sequence"`, each token gets the product of the ratios along the last axis, and with
    "geometric" their geometric mean. A ratio outside [lower, upper] is moved to the bound
    ("truncate") or becomes 0 ("mask"). Padding gets 0.
    """
    choice("mode", mode, ("truncate", "mask"))
    choice("level", level, ("token", "sequence", "geometric"))
    upper = min(real("upper", upper, 0, float("inf"), above=True), finfo(float32).max)
    lower = real("lower", lower, 0, upper)
    logs, kept = log_ratios(trainer_logprobs, rollout_logprobs, mask)
    if level != "token":
        logs = logs.sum(-1, keepdim=True)
        if count := int(logs.isnan().sum()):
            raise ArgumentError(f"{count} sequences have ratios of both 0 and infinity")
    if level == "geometric":
        logs = logs / kept.sum(-1, keepdim=True).clamp(min=1)
    ratios = logs.exp()
    if mode == "mask":
        kept = kept & (ratios >= lower) & (ratios <= upper)
    return ratios.clamp(lower, upper).where(kept, 0.0)


def log_ratios(trainer_logprobs: Any, rollout_logprobs: Any, mask: Any) -> tuple[Tensor, Tensor]:
    """log(trainer / rollout) in fp32 with 0 in the padding, and the mask as booleans."""
    trainer = _tensor("trainer_logprobs", trainer_logprobs)
    rollout = _tensor("rollout_logprobs", rollout_logprobs)
    real = torch.ones_like(trainer) if mask is None else _tensor("mask", mask)
    for name, tensor in (("rollout_logprobs", rollout), ("mask", real)):
        # Broadcasting would pair a token with another's log-probability.
        if tensor.shape != trainer.shape:
            raise ArgumentError(
                f"{name} has shape {tuple(tensor.shape)}, "
                f"but trainer_logprobs has {tuple(trainer.shape)}"
            )
    real = real.to(trainer.device) != 0
    ratios = (trainer - rollout.to(trainer.device)).where(real, 0.0)
    if count := int(ratios.isnan().sum()):
        raise ArgumentError(f"{count} unmasked tokens have log-probabilities whose ratio is NaN")
    return ratios, real


def _tensor(name: str, values: Any) -> Tensor:
    try:
        return torch.as_tensor(values, dtype=torch.float32).detach()
    except (TypeError, ValueError, RuntimeError):
        raise wrong_type(name, "a tensor, or a list of numbers", values) from None
