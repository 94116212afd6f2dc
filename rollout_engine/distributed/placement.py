"""Where the tensor-parallel ranks run. The first is always the engine's own process."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

import torch

from rollout_engine.config import EngineConfig
from rollout_engine.distributed.rank_process import RankHandle, RankProcess
from rollout_engine.distributed.rendezvous import FileRendezvous, Rendezvous
from rollout_engine.errors import ArgumentError
from rollout_engine.worker.backends import choose_backend


class Placement(Protocol):
    spans_nodes: bool

    def devices(self, config: EngineConfig) -> list[str]:
        """Each rank's, as its own process names it."""

    def start(self, rank: int) -> RankHandle: ...

    def rendezvous(self) -> AbstractContextManager[Rendezvous]:
        """It must stay open as long as the ranks run."""


class OnThisHost:
    """Child processes, on the given GPU and those after it."""

    spans_nodes = False

    def devices(self, config: EngineConfig) -> list[str]:
        ranks, first = config.tensor_parallel_size, torch.device(choose_backend(config)[1])
        if first.type == "cpu":
            return ["cpu"] * ranks
        if first.index + ranks > (count := torch.cuda.device_count()):
            raise ArgumentError(
                f"tensor_parallel_size={ranks} needs the GPUs from {first} to "
                f"cuda:{first.index + ranks - 1}, but the last is cuda:{count - 1}"
            )
        return [f"cuda:{first.index + rank}" for rank in range(ranks)]

    def start(self, rank: int) -> RankHandle:
        return RankProcess(rank)

    @contextmanager
    def rendezvous(self) -> Iterator[Rendezvous]:
        folder = tempfile.mkdtemp(prefix="rollout_engine")
        yield FileRendezvous(os.path.join(folder, "rendezvous"))
        # Not in a `finally`, which would also run when a forked process drops its copy of this.
        shutil.rmtree(folder, ignore_errors=True)
