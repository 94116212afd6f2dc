"""What a trainer does to an engine that serves requests: pause, abort, sleep and update."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from rollout_engine.engine.async_engine import AsyncRolloutEngine, AsyncWeightUpdate
from rollout_engine.engine.sync_engine import RolloutEngine


class EngineControl:
    """New requests wait while it is paused or asleep, or weights are written in place."""

    def __init__(self, engine: RolloutEngine) -> None:
        self.engine = AsyncRolloutEngine(engine)
        self.unfinished = self._waiting = 0
        self._holds: set[str] = set()
        self._changed, self._fewer_running = asyncio.Event(), asyncio.Event()
        self._rejecting = False
        self.abort_callbacks: set[Callable[[], Awaitable[None]]] = set()  # for what has no tokens
        self._sleeping_or_waking, self._pending_sleeps = asyncio.Lock(), 0
        self._update: AsyncWeightUpdate | None = None

    @property
    def paused(self) -> bool:
        return "paused" in self._holds

    @contextmanager
    def in_flight(self) -> Iterator[None]:
        """Around a whole request, with its wait for `admitted`."""
        self.unfinished += 1
        try:
            yield
        finally:
            self.unfinished -= 1
            self._fewer_running.set()

    async def admitted(self) -> bool:
        """Waits until a request may start. False means that it is aborted instead."""
        self._waiting += 1
        self._fewer_running.set()
        try:
            await _until(self._changed, lambda: not self._holds or self._rejecting)
        finally:
            self._waiting -= 1
        return not self._rejecting

    async def pause(self) -> None:
        """Running requests freeze too, and keep their tokens."""
        self._holds.add("paused")
        await self.engine.pause()

    async def pause_when_idle(self) -> None:
        """Running requests finish first, unless they are frozen already."""
        if not self.paused:
            self._holds.add("paused")
            await _until(
                self._fewer_running, lambda: self.unfinished <= self._waiting or not self.paused
            )
        if self.paused:
            await self.engine.pause()

    async def resume(self) -> None:
        """As in `pause`, no await comes between the hold's change and the engine's command."""
        self._rejecting = False
        self._release("paused")
        await self.engine.resume()

    async def abort(self, reject: bool = False) -> None:
        """Pauses, and returns what each request has. Sent again with that, it goes on as it was.

        With `reject`, those that wait or come later return at once, to be sent elsewhere.
        """
        self._rejecting = reject
        self._changed.set()
        await self.pause()
        await self._abort_running()

    async def sleep(self, level: int, abort: bool = False) -> None:
        """Running requests finish first, or with `abort` return what they have."""
        self._holds.add("asleep")
        self._pending_sleeps += 1
        try:
            if abort:
                await self._abort_running()
            async with self._sleeping_or_waking:
                # `engine.sleep` would wait for them on the thread that aborts and pauses need.
                await self.engine._wait_even_if_paused(lambda: self.engine._thread._awaited)
                await self.engine.sleep(level)
        finally:
            self._pending_sleeps -= 1

    async def wake(self) -> None:
        async with self._sleeping_or_waking:
            await self.engine.wake()
            if not self._pending_sleeps:
                self._release("asleep")

    async def wait_for_earlier_sleep(self) -> None:
        """Before an update, whose weights a sleep at level 2 would otherwise drop."""
        async with self._sleeping_or_waking:
            pass

    async def add_weights(
        self,
        tensors: Iterable[tuple[str, Tensor]],
        last: bool,
        version: int | None = None,
        **options: Any,
    ) -> None:
        """A part of an update. The first part's `options` go to `begin_update`."""
        update, self._update = self._update, None  # an error ends it
        try:
            update = update or await self._begin_update(version, **options)
            for name, tensor in tensors:
                await update.add(name, tensor)
            if last:
                await update.commit()
                self._weights_changed()
            else:
                self._update = update
        finally:
            if self._update is None:
                if update:
                    await update.abort()  # harmless after a commit
                self._release("updating")

    def _weights_changed(self) -> None:
        """For a subclass that keeps something of the old weights."""

    async def _begin_update(self, version: int | None, **options: Any) -> AsyncWeightUpdate:
        """In place, so that it stays on the device, unless requests are to go on meanwhile."""
        staged = self.unfinished > 0 and not self._holds
        if not staged:
            self._holds.add("updating")
        await self.wait_for_earlier_sleep()
        return await self.engine.begin_update(version, staged=staged, **options)

    async def _abort_running(self) -> None:
        for abort in list(self.abort_callbacks):
            await abort()
        await self.engine.abort_all()

    def _release(self, reason: str) -> None:
        self._holds.discard(reason)
        self._changed.set()
        self._fewer_running.set()


async def _until(event: asyncio.Event, condition: Callable[[], bool]) -> None:
    while not condition():
        event.clear()
        await event.wait()
