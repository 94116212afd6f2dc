"""What a trainer asks of a mixture's routers: to repeat a rollout's choices, and to balance."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollout_engine.arrays import Ints
from rollout_engine.errors import ArgumentError
from rollout_engine.models.spec import ModelSpec
from rollout_engine.validation import one_for_each, wrong_type

OWN_CHOICE = -1  # of a token for which the router chooses


@dataclass(frozen=True)
class Routing:
    replayed: Tensor | None = None  # [rows, layers with experts, choices], or OWN_CHOICE
    counts: Tensor | None = None  # [rows]: the tokens that each stands for, in the router's loss

    def to(self, device: torch.device) -> "Routing":
        return Routing(*(None if t is None else t.to(device) for t in (self.replayed, self.counts)))

    def of_layer(self, layer: int) -> "LayerRouting":
        """`layer` counts those that have experts."""
        return LayerRouting(None if self.replayed is None else self.replayed[:, layer], self.counts)


@dataclass
class LayerRouting:
    replayed: Tensor | None = None
    counts: Tensor | None = None
    load: Tensor | None = None
    """[2, experts]: how many tokens chose each expert, and the sum of its probabilities."""

    def measure_load(self, scores: Tensor, chosen: Tensor) -> None:
        if self.counts is not None:
            taken = torch.zeros_like(scores).scatter_(1, chosen.long(), 1.0)
            self.load = (torch.stack([taken, scores.softmax(1)]) * self.counts[:, None]).sum(1)


def router_loss(loads: list[Tensor]) -> Tensor | None:
    """The Switch Transformer's balancing loss, over the tokens of all layers together."""
    if not loads:
        return None
    taken, probabilities = torch.stack(loads).sum(0)
    tokens = probabilities.detach().sum().clamp(min=1)
    return torch.dot(taken / tokens, probabilities / tokens) * len(taken)


def replayed_routes(routed_experts: Any, lengths: list[int], spec: ModelSpec) -> Ints:
    """[tokens, layers with experts, choices], from each sequence's `Rollout.routed_experts`."""
    if not spec.experts:
        raise ArgumentError("routed_experts was given, but the model has no experts")
    if not isinstance(routed_experts, list | tuple):
        raise wrong_type("routed_experts", "a list with an array for each sequence", routed_experts)
    records = one_for_each("routed_experts", routed_experts, len(lengths), "sequences")
    routes, start = np.full((sum(lengths), *spec.route_shape), OWN_CHOICE, np.int32), 0
    for index, (record, length) in enumerate(zip(records, lengths, strict=True)):
        checked = _checked(f"routed_experts[{index}]", record, length, spec)
        routes[start : start + len(checked)] = checked
        start += length
    return routes


def _checked(name: str, record: Any, length: int, spec: ModelSpec) -> Ints:
    assert spec.experts
    array = record.cpu().numpy() if isinstance(record, Tensor) else record
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "iu":
        raise wrong_type(
            name, "an array of integers, as an engine with routed_experts=True records", record
        )
    if array.shape[1:] != spec.route_shape or len(array) > length:
        raise ArgumentError(
            f"{name} has shape {array.shape}, but its sequence has {length} tokens, and the "
            f"model's (layers with experts, choices) are {spec.route_shape}"
        )
    ordered = np.sort(array, axis=2)
    repeats = ordered[..., 1:] == ordered[..., :-1]
    if (array < 0).any() or (array >= spec.experts.count).any() or repeats.any():
        raise ArgumentError(
            f"{name} must name different experts for each token, from 0 to {spec.experts.count - 1}"
        )
    return array
