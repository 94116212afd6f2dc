"""How far the trainer's policy is from the one that sampled its tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from rollout_engine.training.importance import log_ratios


@dataclass(frozen=True)
class Mismatch:
    """Over the unmasked tokens, with r the trainer's probability over the rollout's."""

    tokens: int
    mean_abs_difference: float = 0.0
    """Of the log-probabilities, like the next."""
    max_abs_difference: float = 0.0
    kl: float = 0.0
    """The mean of r - 1 - log r: estimates KL(rollout, trainer) a token, and is never negative."""
    min_ratio: float = 1.0
    max_ratio: float = 1.0
    effective_share: float = 1.0
    """The effective sample size under the weights r, as a share of the tokens."""

    def __str__(self) -> str:
        return (
            f"{self.tokens:,} tokens: log-probabilities differ by {self.mean_abs_difference:.2e} "
            f"on average and {self.max_abs_difference:.2e} at most; KL {self.kl:.2e}, ratios from "
            f"{self.min_ratio:.4g} to {self.max_ratio:.4g}, {self.effective_share:.1%} effective"
        )


def mismatch_report(
    trainer_logprobs: Tensor | Sequence[float],
    rollout_logprobs: Tensor | Sequence[float],
    mask: Tensor | Sequence[int] | None = None,
) -> Mismatch:
    padded, real = log_ratios(trainer_logprobs, rollout_logprobs, mask)
    # In fp64: near agreement, the KL is the square of a difference of 1e-6.
    logs = padded[real].cpu().double()
    if not len(logs):
        return Mismatch(tokens=0)
    return Mismatch(
        tokens=len(logs),
        mean_abs_difference=logs.abs().mean().item(),
        max_abs_difference=logs.abs().max().item(),
        kl=(logs.expm1() - logs).mean().item(),
        min_ratio=logs.min().exp().item(),
        max_ratio=logs.max().exp().item(),
        effective_share=1 / (len(logs) * logs.softmax(0).square().sum()).item(),
    )
