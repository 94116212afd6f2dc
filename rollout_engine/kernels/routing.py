"""How a router's scores become a token's experts and their weights, defined in torch."""

from typing import NamedTuple

import torch
from torch import Tensor

SUM_EPS = 1e-20  # added to the sum of a token's sigmoids before they are divided by it


class SigmoidRouting(NamedTuple):
    """DeepSeek-V3's. Experts are ranked by the sigmoid of their score plus a bias.

    They form equal groups, and only those of the best groups may be chosen. A group is as good as
    the sum of its two best experts, and ties go to the lowest. The bias has no part in a weight.
    """

    bias: Tensor  # [experts], in fp32
    groups: int
    best_groups: int
    scale: float  # of the weights


def best_experts(scores: Tensor, count: int, sigmoid: SigmoidRouting | None) -> Tensor:
    if sigmoid:
        scores = scores.sigmoid() + sigmoid.bias
    if sigmoid and sigmoid.best_groups < sigmoid.groups:
        grouped = scores.unflatten(1, (sigmoid.groups, -1))
        others = _ranking(grouped.topk(2).values.sum(2))[:, sigmoid.best_groups :]
        scores = grouped.scatter(1, others[..., None].expand(-1, -1, grouped.shape[2]), -torch.inf)
    return _ranking(scores.flatten(1))[:, :count]


def expert_weights(
    chosen: Tensor, normalise: bool, sigmoid: SigmoidRouting | None, scores: Tensor
) -> Tensor:
    weights = (scores.sigmoid() if sigmoid else scores.softmax(1)).gather(1, chosen.long())
    if normalise:
        weights = weights / (weights.sum(1, keepdim=True) + SUM_EPS)
    return weights * sigmoid.scale if sigmoid else weights


def _ranking(scores: Tensor) -> Tensor:
    return scores.argsort(dim=1, descending=True, stable=True)
