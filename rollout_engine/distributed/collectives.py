"""The ranks' own process group, apart from any that the trainer has."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed

from rollout_engine.distributed.rendezvous import TIMEOUT, Rendezvous
from rollout_engine.errors import EngineStateError
from rollout_engine.weights.tensors import wait_for

_CALL_SECONDS = 1.0  # a call that takes longer to queue a collective is blocked

# By default torch ends the process after an error in NCCL, and the first rank is the trainer's
# process. A group reads these variables when it is made, so the trainer's groups keep their own.
_NCCL_SETTINGS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_DESYNC_DEBUG": "0",  # it would turn the one above back on
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_PROPAGATE_ERROR": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "10",  # after an error, collectives wait 4 times this
    "TORCH_NCCL_BLOCKING_WAIT": "0",  # a graph cannot capture a blocking wait
}
_settings_lock = threading.Lock()


class Collectives:
    def __init__(self, rank: int, ranks: int) -> None:
        self._rank, self.ranks = rank, ranks
        self._group: Any = None
        self._nccl = self._aborted = False
        self._calling = threading.Lock()

    def connect(self, rendezvous: Rendezvous, device: torch.device) -> None:
        """Waits for every rank. If one has died, not even `abort` makes this return."""
        store, address = rendezvous.open_store(self.ranks), rendezvous.address_of(self._rank)
        sent, received = torch.zeros(2, self.ranks, device=device)
        self._nccl = _uses_nccl(device)
        with torch.cuda.device_of(sent):
            if self._nccl:
                self._group = _nccl_group(store, self._rank, self.ranks, device)
            else:
                self._group = _gloo_group(store, self._rank, self.ranks, address)
            # NCCL connects two ranks when a collective first needs them, and blocks meanwhile.
            self.all_gather(received, sent[:1])
            self.all_to_all(received, sent)
            wait_for(device)

    def all_gather(self, gathered: Tensor, x: Tensor) -> None:
        """`gathered` gets every rank's `x`, end to end in the order of the ranks."""
        self._call("_allgather_base", gathered.view(-1), x.view(-1))

    def all_to_all(self, received: Tensor, sent: Tensor) -> None:
        """Both are cut into equal parts, and each rank's i-th part goes to rank i."""
        self._call("alltoall_base", received.view(-1), sent.view(-1), [], [])

    def scatter(self, sent: Tensor, sizes: Sequence[int]) -> None:
        """On the first rank: sends the next `sizes[i]` elements of `sent` to rank i + 1."""
        self._call("alltoall_base", sent.new_empty(0), sent, [0] * self.ranks, [0, *sizes])

    def receive(self, received: Tensor) -> None:
        """On the other ranks: their side of `scatter`."""
        nothing = [0] * self.ranks
        sizes = [len(received), *nothing[1:]]
        self._call("alltoall_base", received, received.new_empty(0), sizes, nothing)

    def abort(self) -> None:
        """From another thread: ends this rank's NCCL kernels, those of a replayed graph too.

        It then blocks until every graph that holds a collective has been freed. Gloo needs no
        abort, since its collectives fail when the other ranks' processes end.
        """
        self._aborted = True
        # torch holds a lock while it aborts. A call that waited for that lock would keep the
        # graphs alive, so later calls are refused, and one that has begun may finish first.
        if self._calling.acquire(timeout=_CALL_SECONDS):
            self._calling.release()
        group, self._group = self._group, None
        if group is not None and self._nccl:
            group.abort()

    def _call(self, collective: str, *arguments: Any) -> None:
        with self._calling:
            if self._aborted:
                raise EngineStateError("the ranks' process group was aborted")
            getattr(self._group, collective)(*arguments).wait()


def _uses_nccl(device: torch.device) -> bool:
    return device.type == "cuda"


def _nccl_group(store: Any, rank: int, ranks: int, device: torch.device) -> Any:
    c10d: Any = distributed
    options = c10d.ProcessGroupNCCL.Options()
    options._timeout = TIMEOUT
    options.config.blocking = 1  # whatever the trainer has chosen for its own groups
    with nccl_settings():
        group = c10d.ProcessGroupNCCL(store, rank, ranks, options)
    group.eager_connect_single_device(device)
    return group


def _gloo_group(store: Any, rank: int, ranks: int, address: str) -> Any:
    c10d: Any = distributed
    options = c10d.ProcessGroupGloo._Options()
    options._devices = [c10d.ProcessGroupGloo.create_device(hostname=address)]
    options._timeout = TIMEOUT
    return c10d.ProcessGroupGloo(store, rank, ranks, options)


@contextmanager
def nccl_settings() -> Iterator[None]:
    c10d: Any = distributed
    with _settings_lock:
        before = {name: os.environ[name] for name in _NCCL_SETTINGS if name in os.environ}
        debug_level = c10d.get_debug_level()
        try:
            os.environ.update(_NCCL_SETTINGS)
            c10d.set_debug_level(c10d.DebugLevel.OFF)  # DETAIL implies TORCH_NCCL_DESYNC_DEBUG
            yield
        finally:
            c10d.set_debug_level(debug_level)
            for name in _NCCL_SETTINGS.keys() - before.keys():
                os.environ.pop(name, None)
            os.environ.update(before)
