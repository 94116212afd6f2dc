"""What tensor-parallel ranks send each other in a step."""

from typing import Protocol

import torch
from torch import Tensor

from rollout_engine.kernels.sum_tree import add_in_tree


class Peers(Protocol):
    """The ranks of a model. All of them make each call, in the same order."""

    ranks: int

    def all_gather(self, gathered: Tensor, x: Tensor) -> None:
        """`gathered` gets every rank's `x`, end to end in the order of the ranks."""

    def all_to_all(self, received: Tensor, sent: Tensor) -> None:
        """Both are cut into equal parts, and each rank's i-th part goes to rank i."""


def add_across_ranks(peers: Peers, fanouts: tuple[int, ...], total: Tensor, x: Tensor) -> None:
    """`x` has this rank's nodes of a tree side by side. An all-reduce has no fixed order."""
    nodes = [node for part in _gathered(peers, x) for node in part.split(total.shape[1], dim=1)]
    total.copy_(add_in_tree(nodes, fanouts))


def join_columns(peers: Peers, joined: Tensor, x: Tensor) -> None:
    """Lays every rank's `x` side by side, as far as `joined` has room."""
    width, columns = x.shape[1], joined.shape[1]
    parts = enumerate(_gathered(peers, x))
    torch.cat([part[:, : max(columns - i * width, 0)] for i, part in parts], dim=1, out=joined)


def _gathered(peers: Peers, x: Tensor) -> Tensor:
    gathered = x.new_empty((peers.ranks, *x.shape))
    peers.all_gather(gathered, x)
    return gathered
