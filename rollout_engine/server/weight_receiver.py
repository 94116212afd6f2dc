"""A server's weight updates. Each is staged, so one that fails leaves the old weights whole."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from starlette.requests import Request
from torch import Tensor

from rollout_engine.engine.async_engine import AsyncWeightUpdate
from rollout_engine.errors import ArgumentError, EngineStateError, RolloutEngineError, WeightError
from rollout_engine.server.control import EngineControl
from rollout_engine.server.packing import Layout, TensorSpec
from rollout_engine.server.service import service_of
from rollout_engine.server.weight_group import Rendezvous, WeightGroup

MAX_GROUPS = 64  # a trainer has one for each of its pipeline stages
# Master weights in fp32, with both of a tied pair, are 8 times a model that is served in 8 bits.
_MOST_TIMES_THE_MODEL = 16
_Change = Callable[[], Awaitable[object]]


class WeightReceiver:
    """An update over a group takes several calls: `begin`, `receive` any number, and `commit`."""

    def __init__(self, control: EngineControl, timeout: float) -> None:
        self._control, self._engine, self._timeout = control, control.engine, timeout
        self._groups: dict[str | None, WeightGroup] = {}
        self._update: AsyncWeightUpdate | None = None
        self._failure: str | None = None  # of the update that has begun
        self._label: str | None = None  # for the update that has begun
        self._labels: dict[int, str] = {}
        self._lock = asyncio.Lock()

    @property
    def updating(self) -> bool:
        return self._update is not None

    def label(self, version: int) -> str:
        """What the trainer called these weights, or else the engine's number for them."""
        return self._labels.get(version, str(version))

    async def load_folder(self, path: str, label: str | None = None) -> None:
        check_folder(path)
        await self.in_turn(partial(self._engine.update_weights, path), label)

    async def in_turn(self, change: _Change, label: str | None = None) -> None:
        """For whatever may raise the version, so that it takes no other update's label."""
        async with self._lock:
            await self._control.wait_for_earlier_sleep()
            await self._labelled(label, change)

    async def join(self, rendezvous: Rendezvous) -> None:
        """Replaces a group of the same name, whose trainer may have died."""
        device = self._engine._core.model.executor.device_info.device
        has_gpu = device.type == "cuda" and torch.cuda.is_available()  # a pool's may be elsewhere
        if rendezvous.backend == "nccl" and not has_gpu:
            raise ArgumentError(
                "backend is 'nccl', but this server's process has no GPU; use 'gloo', or a folder"
            )
        self.leave(rendezvous.name)
        self._groups = {name: group for name, group in self._groups.items() if not group.closed}
        if len(self._groups) >= MAX_GROUPS:
            raise ArgumentError(f"group_name is new, and a server may be in {MAX_GROUPS} groups")
        group = self._groups[rendezvous.name] = WeightGroup(rendezvous, device, self._timeout)
        await group.join()

    def leave(self, name: str | None) -> None:
        if group := self._groups.pop(name, None):
            group.close()

    @contextmanager
    def leaving_on_refusal(self, name: str | None) -> Iterator[None]:
        """The broadcasts of a refused request would be taken for those of the next."""
        try:
            yield
        except Exception:
            self.leave(name)
            raise

    async def begin(self) -> None:
        """Drops an unfinished update, as a trainer that died leaves behind."""
        async with self._lock:
            await self._drop()
            await self._control.wait_for_earlier_sleep()
            self._update = await self._engine.begin_update(staged=True)

    async def discard(self) -> None:
        async with self._lock:
            await self._drop()

    async def receive(
        self,
        name: str | None,
        specs: Sequence[TensorSpec],
        layout: Layout,
        label: str | None = None,
    ) -> None:
        """Takes every broadcast even after a bad tensor, or the trainer would wait in the next."""
        async with self._lock:
            with self.leaving_on_refusal(name):
                update, group = self._begun(), self._group(name, specs)
            self._label = label or self._label
            try:
                async for pair in layout(specs, group.receive):
                    if self._failure is None:
                        await self._stage(update, *pair)
            except BaseException as error:
                self._failure = self._failure or str(error)
                await update.abort()
                raise
            self._check_no_failure()

    async def commit(self, label: str | None = None) -> None:
        async with self._lock:
            try:
                update = self._begun()
                self._check_no_failure()
                await self._labelled(label or self._label, update.commit)
            finally:
                await self._drop()

    async def _stage(self, update: AsyncWeightUpdate, name: str, tensor: Tensor) -> None:
        try:
            await update.add(name, tensor)
        except RolloutEngineError as error:
            self._failure = str(error)

    async def _labelled(self, label: str | None, change: _Change) -> None:
        """The label comes first, since a request may end before the change returns."""
        version = self._engine.version + 1
        self._labels[version] = label or str(version)
        await change()

    async def _drop(self) -> None:
        update, self._update, self._failure, self._label = self._update, None, None, None
        if update:
            await update.abort()  # harmless after a commit

    def _begun(self) -> AsyncWeightUpdate:
        if self._update is None:
            raise EngineStateError("no weight update has been started")
        return self._update

    def _check_no_failure(self) -> None:
        if self._failure is not None:
            raise WeightError(f"the update failed, and the old weights stay: {self._failure}")

    def _group(self, name: str | None, specs: Sequence[TensorSpec]) -> WeightGroup:
        if name not in self._groups:
            which = "" if name is None else f" named {name!r}"
            raise EngineStateError(f"the server is in no weight group{which}; initialise one")
        nbytes = sum(spec.nbytes for spec in specs)
        if nbytes > (most := _MOST_TIMES_THE_MODEL * self._engine._core.model.config.nbytes):
            raise ArgumentError(f"the shapes come to {nbytes:,} bytes, and the limit is {most:,}")
        return self._groups[name]


def check_folder(path: str) -> None:
    if not os.path.isdir(os.path.expanduser(path)):  # pathlib raises for some names
        raise ArgumentError(f"{path[:200]!r} is not a folder on the server's machine")


def receiver_of(request: Request) -> WeightReceiver:
    state = request.app.state
    if not hasattr(state, "weight_receiver"):
        service = service_of(request)
        state.weight_receiver = WeightReceiver(service.control, service.settings.weight_timeout)
    receiver: WeightReceiver = state.weight_receiver
    return receiver
