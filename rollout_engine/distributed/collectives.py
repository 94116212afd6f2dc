"""The ranks' own process group, apart from any that the trainer has."""

from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

_PATIENCE = timedelta(minutes=30)  # a rank may be compiling kernels. One that dies is noticed


class Collectives:
    """The ranks are on one host, and meet through the file `rendezvous`."""

    def __init__(self, rank: int, ranks: int) -> None:
        self._rank, self.ranks = rank, ranks

    def connect(self, rendezvous: str, device: torch.device) -> None:
        rank, ranks = self._rank, self.ranks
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

    def all_gather(self, gathered: Tensor, x: Tensor) -> None:
        """`gathered` gets every rank's `x`, end to end in the order of the ranks."""
        self._group._allgather_base(gathered.view(-1), x.view(-1)).wait()

    def all_to_all(self, received: Tensor, sent: Tensor) -> None:
        """Both are cut into equal parts, and each rank's i-th part goes to rank i."""
        self._group.alltoall_base(received.view(-1), sent.view(-1), [], []).wait()
