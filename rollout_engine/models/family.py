"""What a model family provides: how to read its config, and how to build a layer."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from rollout_engine.cache.kinds import CacheKind
from rollout_engine.kernels.peers import Peers
from rollout_engine.kernels.protocol import Attention, Operations
from rollout_engine.kernels.sum_tree import Sums
from rollout_engine.layers.parameters import Parameters
from rollout_engine.models.spec import ModelSpec
from rollout_engine.models.sum_trees import SumTrees


@dataclass(frozen=True)
class ForwardContext:
    """What the layers of one forward pass share."""

    kernels: Operations
    cache: Attention
    routes: Iterator[Tensor]
    """Each layer that has experts takes the next tensor, and writes its rows' choices to it."""
    peers: Peers | None

    def all_reduce(self, partial_sums: Sums) -> Sums:
        return self.kernels.all_reduce(partial_sums, self.peers) if self.peers else partial_sums


class DecoderLayer(Protocol):
    cache_kind: CacheKind
    may_drop_rows: bool
    """Whether it reads no earlier tensor but the residual once it has attended. If so, attention
    may move some rows to the front of the residual and of its own result, and drop the others."""

    def forward(self, step: ForwardContext, residual: Tensor, change: Sums | None) -> Sums:
        """Adds the last layer's `change` to `residual` in place, and returns its own change.

        The addition is left to the next norm, which does both in one kernel.
        """


MakeLayer = Callable[[ModelSpec, SumTrees, Parameters, int], DecoderLayer]


class ModelFamily(NamedTuple):
    read_spec: Callable[[Any], ModelSpec]
    """Takes a transformers config, and refuses the settings that the family does not handle."""
    make_layer: MakeLayer
