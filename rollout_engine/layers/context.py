"""What the layers of one forward pass share."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from rollout_engine.kernels.peers import Peers
from rollout_engine.kernels.protocol import Attention, Operations, Recurrence
from rollout_engine.kernels.sum_tree import Sums


@dataclass(frozen=True)
class ForwardContext:
    kernels: Operations
    cache: Attention
    routes: Iterator[Tensor]
    """Each layer that has experts takes the next tensor, and writes its rows' choices to it."""
    peers: Peers | None
    states: Recurrence | None = None

    def all_reduce(self, partial_sums: Sums) -> Sums:
        return self.kernels.all_reduce(partial_sums, self.peers) if self.peers else partial_sums
