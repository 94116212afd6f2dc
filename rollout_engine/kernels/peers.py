"""What tensor-parallel ranks send each other in a step."""

from typing import Protocol

import torch
from torch import Tensor


class Peers(Protocol):
    """The ranks of a model. All of them make each call, in the same order."""

    ranks: int

    def all_gather(self, gathered: Tensor, x: Tensor) -> None:
        """`gathered` gets every rank's `x`, end to end in the order of the ranks."""

    def all_to_all(self, received: Tensor, sent: Tensor) -> None:
        """Both are cut into equal parts, and each rank's i-th part goes to rank i."""


def add_in_order_of_ranks(peers: Peers, total: Tensor, x: Tensor) -> None:
    """An all-reduce would pick its order by the size of `x`."""
    first, second, *others = _gathered(peers, x)
    torch.add(first, second, out=total)
    for part in others:
        total += part


def join_columns(peers: Peers, joined: Tensor, x: Tensor) -> None:
    """Lays every rank's `x` side by side, as far as `joined` has room."""
    width, columns = x.shape[1], joined.shape[1]
    parts = enumerate(_gathered(peers, x))
    torch.cat([part[:, : max(columns - i * width, 0)] for i, part in parts], dim=1, out=joined)


def _gathered(peers: Peers, x: Tensor) -> Tensor:
    gathered = x.new_empty((peers.ranks, *x.shape))
    peers.all_gather(gathered, x)
    return gathered
