"""A process group in which a trainer, as rank 0, broadcasts its weights to servers."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, distributed

from rollout_engine.distributed.collectives import nccl_settings
from rollout_engine.engine.thread import resolve
from rollout_engine.errors import EngineStateError
from rollout_engine.server.nccl import NcclCommunicator, read_unique_id
from rollout_engine.server.settings import is_loopback

_T = TypeVar("_T")
_THREAD_NAME = "rollout_engine_weights"


@dataclass(frozen=True)
class Rendezvous:
    address: str
    port: int
    rank: int
    world_size: int
    backend: str
    name: str | None
    """Of a group of torch's, as SGLang's trainers make it. vLLM's has none."""


class _Communicator(Protocol):
    def receive(self, tensor: Tensor) -> None: ...

    def abort(self) -> None: ...


class WeightGroup:
    """No call waits longer than `timeout` seconds. After a failure the group is closed."""

    def __init__(self, rendezvous: Rendezvous, device: torch.device, timeout: float) -> None:
        self._rendezvous, self._timeout = rendezvous, timeout
        self._device = device if rendezvous.backend == "nccl" else torch.device("cpu")
        # The engine's steps must not queue behind a broadcast that waits for the trainer.
        self._stream = torch.cuda.Stream(device) if rendezvous.backend == "nccl" else None
        self._communicator: _Communicator | None = None

    @property
    def closed(self) -> bool:
        return self._communicator is None

    async def join(self) -> None:
        self._communicator = await self._in_thread("joining the trainer's group", self._connect)

    async def receive(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """The next broadcast."""
        communicator = self._open_communicator()

        def receive() -> Tensor:
            tensor = torch.empty(shape, dtype=dtype, device=self._device)
            communicator.receive(tensor)
            return tensor

        tensor = await self._in_thread("receiving weights", receive)
        self._open_communicator()  # an abort ends NCCL's broadcast as if it were complete
        return tensor

    def close(self) -> None:
        communicator, self._communicator = self._communicator, None
        if communicator:
            self._start_thread(communicator.abort)

    def _open_communicator(self) -> _Communicator:
        if self._communicator is None:
            raise EngineStateError("the trainer's group has been closed; initialise a new one")
        return self._communicator

    def _connect(self) -> _Communicator:
        c10d: Any = distributed
        place, timeout = self._rendezvous, timedelta(seconds=self._timeout)
        store = c10d.TCPStore(place.address, place.port, place.world_size, False, timeout)
        if place.name is None and place.backend == "nccl":
            return NcclCommunicator(read_unique_id(store), place.rank, place.world_size)
        if place.name is not None:
            # The first prefix is the trainer's, and torch adds the others as it makes a group.
            for prefix in (place.name, f"{place.name}/", f"{self._device.type}/"):
                store = c10d.PrefixStore(prefix, store)
        return _TorchCommunicator(store, place, timeout)

    async def _in_thread(self, doing: str, call: Callable[[], _T]) -> _T:
        try:
            work = asyncio.wrap_future(self._start_thread(call))
            return await asyncio.wait_for(work, self._timeout)
        except asyncio.CancelledError:
            self.close()
            raise
        except Exception as error:
            self.close()
            cause = str(error).partition("\n")[0] or f"no answer in {self._timeout:g} seconds"
            raise EngineStateError(f"{doing} failed: {cause}") from error

    def _start_thread(self, call: Callable[[], _T]) -> Future[_T]:
        """A daemon, since a call that waits for a dead trainer may never return."""
        future: Future[_T] = Future()

        def run() -> None:
            try:
                if self._stream:
                    torch.cuda.set_stream(self._stream)
                resolve(future, call())
            except Exception as error:
                resolve(future, None, error)

        threading.Thread(target=run, name=_THREAD_NAME, daemon=True).start()
        return future


def any_group_waits() -> bool:
    """Whether a thread is still in a call that waits for a trainer."""
    return any(thread.name == _THREAD_NAME for thread in threading.enumerate())


class _TorchCommunicator:
    """Made without `init_process_group`, so it leaves torch's default group alone."""

    def __init__(self, store: Any, place: Rendezvous, timeout: timedelta) -> None:
        c10d: Any = distributed
        self._nccl = place.backend == "nccl"
        if self._nccl:
            with nccl_settings():
                self._group = c10d.ProcessGroupNCCL(store, place.rank, place.world_size)
        elif is_loopback(place.address):  # gloo would otherwise listen on the host's own address
            options = c10d.ProcessGroupGloo._Options()
            options._devices = [c10d.ProcessGroupGloo.create_device(hostname=place.address)]
            options._timeout = timeout
            self._group = c10d.ProcessGroupGloo(store, place.rank, place.world_size, options)
        else:
            self._group = c10d.ProcessGroupGloo(store, place.rank, place.world_size, timeout)

    def receive(self, tensor: Tensor) -> None:
        self._group.broadcast(tensor, 0).wait()
        if self._nccl:
            torch.cuda.current_stream().synchronize()

    def abort(self) -> None:
        """A broadcast of gloo's ends by itself, at its timeout or when the trainer does."""
        if self._nccl:
            self._group.abort()
