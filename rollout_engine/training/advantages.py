"""Advantages and loss weights of a group that may have been pruned."""

from typing import Any

import torch
from torch import Tensor

from rollout_engine.errors import ArgumentError
from rollout_engine.methods.pruning.rewards import rewards_of
from rollout_engine.outputs import Group


def survival_weights(group: Group) -> Tensor:
    """[n]: 1 / survival probability, and 0 for a pruned rollout.

    With them, a sum over the survivors is an unbiased estimate of the sum over the whole group.
    """
    weights = [(r.finish_reason != "pruned") / r.survival_probability for r in group]
    return torch.tensor(weights, dtype=torch.float32, device="cpu")


def group_advantages(group: Group, rewards: Any, *, normalize: bool = True) -> Tensor:
    """[n]: rewards less the group's mean, over its deviation; 0 for a pruned rollout.

    Both are estimated with `survival_weights`. Without pruning, these are GRPO's advantages.
    """
    checked, weights = rewards_of(group, rewards), survival_weights(group).double()
    for i, (reward, weight) in enumerate(zip(checked, weights, strict=True)):
        if reward is None and weight:
            raise ArgumentError(f"rewards[{i}] is None, but that rollout was not pruned")
    survived = weights > 0
    values = weights.new_tensor([reward or 0 for reward in checked])
    if len(values[survived].unique()) < 2:
        return torch.zeros_like(weights, dtype=torch.float32)
    shares = weights / weights.sum()
    centred = (values - shares @ values).where(survived, 0.0)
    if normalize:
        centred /= (shares @ centred.square() / (1 - shares @ shares)).sqrt() + 1e-6
    return centred.float()
