"""What the log says of a batch of groups."""

import torch
from torch import Tensor

from rollout_engine import Group
from rollout_engine.training import survival_weights


def summarise(groups: list[Group], rewards: Tensor, version: int) -> dict[str, float]:
    rollouts = [rollout for group in groups for rollout in group.survivors()]
    lengths = [len(rollout.token_ids) for rollout in rollouts]
    weights = torch.stack([survival_weights(group) for group in groups])
    right = (rewards * (weights > 0)).sum(1) / (weights > 0).sum(1)
    return {
        "reward": ((weights * rewards).sum() / weights.sum()).item(),
        "mean_length": sum(lengths) / len(rollouts),
        "max_length": max(lengths),
        "cut_off": sum(rollout.finish_reason == "length" for rollout in rollouts) / len(rollouts),
        "reused": sum(rollout.reused_tokens for rollout in rollouts) / sum(lengths),
        "stale": sum(v != version for rollout in rollouts for v in rollout.versions) / sum(lengths),
        "imbalance": (right - 0.5).abs().mean().item(),
    }


def head_figures(groups: list[Group], rewards: Tensor) -> dict[str, float]:
    """How often a right rollout has more `quality` than a wrong one: any, and of its own group."""
    known = [
        (number, rollout.quality, reward)
        for number, (group, row) in enumerate(zip(groups, rewards.tolist(), strict=True))
        for rollout, reward in zip(group, row, strict=True)
        if rollout.quality is not None
    ]
    number, quality, reward = torch.tensor(known, dtype=torch.float64).reshape(-1, 3).T
    wins, pairs = ((quality[:, None] - quality).sign() + 1) / 2, reward[:, None] > reward
    masks = {"auc": pairs, "auc_in_group": pairs & (number[:, None] == number)}
    return {name: wins[mask].mean().item() for name, mask in masks.items() if mask.any()}
