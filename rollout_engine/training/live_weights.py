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

from rollout_engine.kernels.lora import Factors
from rollout_engine.layers.parameters import Parameters
from rollout_engine.weights.adapter import read_factors
from rollout_engine.weights.checkpoint import Weights
from rollout_engine.weights.names import EMBEDDING, HEAD, layer_index
from rollout_engine.weights.tensors import StoredTensor


@dataclass(frozen=True)
class LiveWeight:
    """One linear module's."""

    value: Tensor
    for_backward: Callable[[], Tensor]
    lora: Factors | None = None  # the adapter that `value` does not include


class LiveWeights:
    """Layer None is the embedding, the last norm and the head, whose weights the graph keeps."""

    def __init__(self, weights: Weights) -> None:
        self.dtype, self._rounds_vectors = weights.dtype, not weights.auto_dtype
        self._layers: defaultdict[int | None, dict[str, StoredTensor]] = defaultdict(dict)
        for name in weights.model_config.parameters:
            self._layers[layer_index(name)][name] = weights.tensors[name]
        self._current: dict[str, LiveWeight] = {}

    def read(self, layer: int | None) -> None:
        """In place of the last layer. Gathering is collective, so idle experts are read too."""
        self._free()
        for name, stored in self._layers[layer].items():
            value = self._current[EMBEDDING].value if self._is_tied(name) else stored.read()
            lora = read_factors(stored.unmerged) if stored.unmerged else None
            self._current[name] = LiveWeight(value, partial(self._value, name), lora)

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
        versions = [(t, t._version) for stored in tensors.values() for t in sources_of(stored)]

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


def sources_of(stored: StoredTensor) -> list[Tensor]:
    """The trainer's own tensors: the weight, and its adapters' factors."""
    products = stored.products + stored.unmerged
    parts = [stored, *(factor for product in products for factor in (product.a, product.b))]
    return [part.source for part in parts if part.source is not None]
