"""A trainer's weights during one pass. Those that must be gathered or merged exist whole for only
one layer at a time: the backward pass reads each layer again, as FSDP does."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from rollout_engine.layers.parameters import Parameters
from rollout_engine.weights.checkpoint import Weights
from rollout_engine.weights.tensors import StoredTensor


@dataclass(frozen=True)
class LiveWeight:
    """One linear module's."""

    value: Tensor
    read_again: Callable[[], Tensor]
    factors: tuple[Tensor, ...] = ()
    """LoRA's A and scaled B, if only they learn. Their gradients never need the whole weight's."""

    @property
    def learners(self) -> tuple[Tensor, ...]:
        return self.factors or (self.value,)


class LiveWeights:
    def __init__(self, weights: Weights, model: nn.Module) -> None:
        self.dtype = weights.dtype
        self._tensors, self._rounds_vectors = weights.tensors, not weights.auto_dtype
        self._parameters = list(model.parameters())
        self._current: dict[str, Tensor] = {}  # the matrices of the layer that was read last

    def load_whole(self, parameters: Parameters) -> None:
        """For the embedding and the head, which the pass keeps from start to end."""
        for name in self._load_vectors(parameters):
            value = self._tensors[name].read()
            parameters.hand_over(name, LiveWeight(value, value.detach))

    def load_layer(self, parameters: Parameters) -> None:
        self._current = {}
        names = self._load_vectors(parameters)
        for name in names:
            stored = self._tensors[name]
            factors = _factors(stored)
            with torch.set_grad_enabled(torch.is_grad_enabled() and not factors):
                value = stored.read()
            self._current[name] = value.detach()
            again = partial(self._read_again, name, names)
            parameters.hand_over(name, LiveWeight(value, again, factors))

    def guard(self, hidden: Tensor) -> None:
        """Makes the backward pass from `hidden` fail if the weights have changed by then."""
        if hidden.requires_grad:
            hidden.register_hook(partial(self._check_versions, self._versions()))

    def _load_vectors(self, parameters: Parameters) -> list[str]:
        """Returns the names of the other tensors."""
        for name, declared in parameters.declared.items():
            if len(declared.shape) == 1:
                parameters.write(name, self._tensors[name], self._rounds_vectors)
        return [name for name, declared in parameters.declared.items() if len(declared.shape) > 1]

    def _read_again(self, name: str, layer: list[str]) -> Tensor:
        """Gathering is collective, so a rank reads even the experts that it has not used."""
        if name not in self._current:
            self._current = {}
            self._current = {other: self._tensors[other].read() for other in layer}
        return self._current[name]

    def _versions(self) -> list[int]:
        return [parameter._version for parameter in self._parameters]

    def _check_versions(self, before: list[int], _: Tensor) -> None:
        if self._versions() != before:
            raise RuntimeError(
                "a weight was modified by an inplace operation between the forward and the "
                "backward pass"
            )


def _factors(stored: StoredTensor) -> tuple[Tensor, ...]:
    """Several adapters act as one, whose rank is the sum of theirs."""
    if stored.learns or not (stored.merged and stored.products and torch.is_grad_enabled()):
        return ()
    a = torch.cat([product.a.read() for product in stored.products])
    b = torch.cat([product.b.read() * product.scale for product in stored.products], dim=1)
    return a, b
