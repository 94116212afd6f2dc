"""A trainer's weights during one pass.

Those that must be gathered or merged exist whole for only one layer at a time. So the backward
pass reads each layer again, as FSDP does.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from rollout_engine.layers.parameters import Parameters
from rollout_engine.weights.checkpoint import Weights
from rollout_engine.weights.names import EMBEDDING, HEAD, layer_index
from rollout_engine.weights.tensors import StoredTensor


@dataclass(frozen=True)
class LiveWeight:
    """One linear module's."""

    value: Tensor
    for_backward: Callable[[], Tensor]
    lora_a: Tensor | None = None
    lora_b: Tensor | None = None
    """Times its scale. If the two are given, they learn and `value` does not."""


class LiveWeights:
    """Layer None is the embedding, the last norm and the head, whose weights the graph keeps."""

    def __init__(self, weights: Weights) -> None:
        self.dtype, self._rounds_vectors = weights.dtype, not weights.auto_dtype
        self._layers: defaultdict[int | None, dict[str, StoredTensor]] = defaultdict(dict)
        for name in weights.model_config.parameters:
            self._layers[layer_index(name)][name] = weights.tensors[name]
        self._declared = weights.model_config.parameters
        self._current: dict[str, LiveWeight] = {}

    def read(self, layer: int | None) -> None:
        """In place of the last layer. Gathering is collective, so idle experts are read too."""
        self._free()
        for name, stored in self._layers[layer].items():
            # Only `Linear` has a short way to LoRA's factors. Elsewhere the merged weight learns.
            is_linear = layer is not None and not self._declared[name].absorbed
            factors = _learning_factors(stored) if is_linear else ()
            with torch.set_grad_enabled(torch.is_grad_enabled() and not factors):
                value = self._current[EMBEDDING].value if self._is_tied(name) else stored.read()
            self._current[name] = LiveWeight(value, partial(self._value, name), *factors)

    def load(self, parameters: Parameters) -> None:
        """Those of the layer that was read last."""
        for name, declared in parameters.declared.items():
            weight = self._current[name]
            if declared.in_fp32:
                parameters.write(
                    name, StoredTensor.of(name, weight.value, live=True), self._rounds_vectors
                )
            else:
                parameters.hand_over(name, weight)

    def backward_hook(self, layer: int) -> Callable[[Tensor], None]:
        """For a layer's results, where every rank passes, whichever experts it has used."""
        tensors = self._layers[layer]
        versions = [(t, t._version) for stored in tensors.values() for t in _sources(stored)]

        def enter_layer(_: Tensor) -> None:
            if any(tensor._version != version for tensor, version in versions):
                raise RuntimeError(
                    "a weight was modified by an inplace operation between the forward and the "
                    "backward pass"
                )
            # The graph's nodes live as long as the loss does, and must not keep a layer alive.
            torch.autograd.Variable._execution_engine.queue_callback(self._free)
            if self._current.keys() != tensors.keys():
                with torch.enable_grad():  # a layer that runs again must save the same tensors
                    self.read(layer)

        return enter_layer

    def _is_tied(self, name: str) -> bool:
        if name != HEAD:
            return False
        embedding, head = self._layers[None][EMBEDDING], self._layers[None][HEAD]
        return head.source is embedding.source and not (head.merged or embedding.merged)

    def _value(self, name: str) -> Tensor:
        return self._current[name].value

    def _free(self) -> None:
        self._current = {}


def _sources(stored: StoredTensor) -> list[Tensor]:
    parts = [stored, *(factor for product in stored.products for factor in (product.a, product.b))]
    return [part.source for part in parts if part.source is not None]


def _learning_factors(stored: StoredTensor) -> tuple[Tensor, ...]:
    """LoRA's, on a frozen weight. Several adapters act as one, whose rank is the sum of theirs."""
    base_learns = stored.source is not None and stored.source.requires_grad
    if base_learns or not (stored.merged and stored.products and torch.is_grad_enabled()):
        return ()
    a = torch.cat([product.a.read() for product in stored.products])
    b = torch.cat([product.b.read() * product.scale for product in stored.products], dim=1)
    return a, b
