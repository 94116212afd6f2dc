"""The ranks' own process group, apart from any that the trainer has."""

from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

_PATIENCE = timedelta(minutes=30)  # a rank may be compiling kernels. One that dies is noticed


class Collectives:
    """The ranks are on one host, and meet through the file `rendezvous`."""

    def __init__(self, rendezvous: str, rank: int, ranks: int, device: torch.device) -> None:
        self._ranks = ranks
        c10d: Any = distributed
        store = c10d.FileStore(rendezvous, ranks)
        if device.type == "cuda":
            options = c10d.ProcessGroupNCCL.Options()
            options._timeout = _PATIENCE
            with torch.cuda.device(device):
                self._group = c10d.ProcessGroupNCCL(store, rank, ranks, options)
        else:
            options = c10d.ProcessGroupGloo._Options()
            options._devices = [c10d.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
            options._timeout = _PATIENCE
            self._group = c10d.ProcessGroupGloo(store, rank, ranks, options)

    def broadcast(self, tensor: Tensor) -> None:
        """From the first rank."""
        self._group.broadcast([tensor]).wait()

    def add_up(self, x: Tensor) -> None:
        """In place, and in the order of the ranks. An all-reduce picks its order by size."""
        parts = x.new_empty((self._ranks, *x.shape))
        self._group._allgather_base(parts.view(-1), x.view(-1)).wait()
        torch.add(parts[0], parts[1], out=x)
        for part in parts[2:]:
            x += part
