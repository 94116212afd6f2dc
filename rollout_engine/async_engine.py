"""AsyncRolloutEngine: the engine's calls as coroutines."""

import asyncio
import os
import threading
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, ParamSpec, TypeVar

from torch import Tensor
from torch.nn import Module

from rollout_engine.config import EngineConfig
from rollout_engine.core.collection import GroupFilter
from rollout_engine.core.driver import Driver
from rollout_engine.core.handover import Handover
from rollout_engine.core.jobs import Job, ProgressCallback
from rollout_engine.core.timeline import Timeline
from rollout_engine.core.update import WeightSource, WeightUpdate, split_pair
from rollout_engine.engine import RolloutEngine
from rollout_engine.errors import EngineStateError
from rollout_engine.outputs import Collected, Episode, Group, Stats
from rollout_engine.requests.episode_call import in_groups
from rollout_engine.requests.prompts import Prompt, TokenIds
from rollout_engine.validation import integer, wrong_type

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Item = TypeVar("_Item")

_BLOCK_ENDED = "the `async with` block ended while this call was in flight"


async def _to_the_end(work: Awaitable[_T]) -> _T:
    """Delays a cancellation, as a thread is reading tensors that the caller would then change."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        while not task.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([task])
        raise


class AsyncWeightUpdate:
    """`WeightUpdate`, with coroutines. Generation goes on while tensors are staged."""

    def __init__(self, update: WeightUpdate) -> None:
        self._update = update

    async def add(self, name: str, tensor: Tensor) -> None:
        await _to_the_end(asyncio.to_thread(self._update.add, name, tensor))

    async def commit(self) -> int:
        return await _to_the_end(asyncio.to_thread(self._update.commit))

    async def abort(self) -> None:
        self._update.abort()

    async def __aenter__(self) -> "AsyncWeightUpdate":
        return self

    async def __aexit__(self, error_type: object, *_: object) -> None:
        if error_type:
            self._update.abort()
        else:
            await _to_the_end(asyncio.to_thread(self._update.__exit__, None))


class AsyncRolloutEngine:
    """Runs an engine on a thread of its own. Concurrent calls share steps; others go between steps.

    Cancelling a call of `generate_group(s)` or `score(_batch)` aborts it and frees its pages.
    """

    def __init__(self, engine: RolloutEngine) -> None:
        if not isinstance(engine, RolloutEngine):
            raise wrong_type("engine", "a RolloutEngine", engine)
        self.engine = engine
        self._driver = Driver(engine._state)
        self._queued_aborts: set[object] = set()  # of abort_all, which may be behind a sleep
        self._taking_groups = asyncio.Lock()  # so that none is saved or missed on its way out
        self._block_ended = threading.Event()  # a new one for each `async with`

    @property
    def config(self) -> EngineConfig:
        return self.engine.config

    @property
    def tokenizer(self) -> Any:
        return self.engine.tokenizer

    @property
    def version(self) -> int:
        return self.engine.version

    @property
    def busy(self) -> bool:
        return self.engine.busy

    @property
    def pending(self) -> int:
        return self.engine.pending

    @property
    def asleep(self) -> bool:
        return self.engine.asleep

    async def generate_group(
        self, prompt: Prompt, *, progress: ProgressCallback | None = None, **sampling: Any
    ) -> Group:
        return (await self.generate_groups([prompt], progress=progress, **sampling))[0]

    async def generate_groups(
        self,
        prompts: Iterable[Prompt],
        *,
        progress: ProgressCallback | None = None,
        **sampling: Any,
    ) -> list[Group]:
        """`progress` is called on the engine's thread."""
        return await self._run(partial(self.engine._calls.generation, prompts, progress, sampling))

    async def generate_hogwild(
        self,
        prompt: Prompt,
        workers: int | None = None,
        *,
        watch: Callable[[list[str]], object] | None = None,
        **keywords: Any,
    ) -> Episode:
        job = partial(self.engine._calls.one_episode, prompt, workers, watch, keywords)
        return (await self._run(job))[0]

    async def generate_episodes(
        self,
        prompts: Iterable[Prompt],
        *,
        progress: ProgressCallback | None = None,
        **keywords: Any,
    ) -> list[list[Episode]]:
        episodes = await self._run(
            partial(self.engine._calls.episodes, prompts, progress, keywords)
        )
        return in_groups(episodes, keywords.get("n"))

    async def score(
        self, prompt: Prompt, completion_ids: TokenIds, temperature: float = 1.0, **chat: Any
    ) -> list[float]:
        return (await self.score_batch([prompt], [completion_ids], temperature, **chat))[0]

    async def score_batch(
        self,
        prompts: Iterable[Prompt],
        completions: Iterable[TokenIds],
        temperature: float = 1.0,
        **chat: Any,
    ) -> list[list[float]]:
        return await self._run(
            partial(self.engine._calls.scoring, prompts, completions, temperature, chat)
        )

    async def submit(self, prompt: Prompt, **sampling: Any) -> int:
        return await self._submit(partial(self.engine.submit, prompt, **sampling))

    async def submit_hogwild(
        self, prompt: Prompt, workers: int | None = None, **keywords: Any
    ) -> int:
        return await self._submit(partial(self.engine.submit_hogwild, prompt, workers, **keywords))

    async def _submit(self, command: Callable[[], int]) -> int:
        future = self._driver.call(command)

        def take_back() -> None:
            if not future.cancelled() and not future.exception():
                with self.engine._state.turns.take():
                    self.engine._state.tickets.discard(future.result())

        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            await _to_the_end(asyncio.wrap_future(self._driver.call(take_back)))
            raise

    async def step(self) -> list[Group]:
        handover = self.engine._state.tickets.handover
        return await self._receive(handover, self.engine._calls.step, threading.Event())

    async def abort(self, ticket: int) -> None:
        await self._call(self.engine.abort, ticket)

    async def abort_all(self) -> None:
        """Awaited groups come back too, with what they have."""
        self._queued_aborts.add(request := object())
        try:
            await self._call(self.engine.abort_all)
        finally:
            self._queued_aborts.remove(request)

    async def collect(
        self, prompts: Iterable[Prompt] = (), groups: int | None = None, **keywords: Any
    ) -> Collected:
        """One command: other calls in flight share its steps, and new ones wait for it."""
        cancelled, ended = threading.Event(), self._block_ended
        take = partial(
            self.engine._calls.collect,
            *(prompts, groups, keywords),
            cut_short=lambda: self._queued_aborts or cancelled.is_set() or ended.is_set(),
        )
        return await self._receive(self.engine._state.collector.pending.handover, take, cancelled)

    async def drain(
        self, *, filter: GroupFilter | None = None, max_staleness: int | None = None
    ) -> Collected:
        return await self.collect(filter=filter, max_staleness=max_staleness)

    async def save_state(self, path: str | os.PathLike[str]) -> None:
        async with self._taking_groups:
            await self._call(self.engine.save_state, path)

    async def load_state(self, path: str | os.PathLike[str]) -> None:
        async with self._taking_groups:
            await self._call(self.engine.load_state, path)

    async def update_weights(
        self,
        source: WeightSource | AsyncIterable[tuple[str, Tensor]],
        version: int | None = None,
        **options: Any,
    ) -> int:
        """Also takes an asynchronous stream."""
        if not isinstance(source, AsyncIterable):
            whole = partial(self.engine.update_weights, source, version, **options)
            if isinstance(source, Module | Mapping) or not options.get("staged", True):
                return await _to_the_end(asyncio.wrap_future(self._driver.call(whole)))
            return await _to_the_end(asyncio.to_thread(whole))  # steps go on while it is staged
        async with await self.begin_update(version, **options) as update:
            async for pair in source:
                await update.add(*split_pair(pair))
            return await update.commit()

    async def begin_update(self, version: int | None = None, **options: Any) -> AsyncWeightUpdate:
        return AsyncWeightUpdate(await self._call(self.engine.begin_update, version, **options))

    async def sleep(self, level: int = 1) -> None:
        """Awaited calls finish first; `abort_all` cuts them short."""
        integer("level", level, 1, 2)
        cancelled = threading.Event()

        def drain_and_sleep() -> None:
            self._driver.drain(until=lambda: self._queued_aborts or cancelled.is_set())
            if self._queued_aborts:
                self.engine.abort_all()
            self._driver.drain(until=cancelled.is_set)
            if not cancelled.is_set():
                self.engine.sleep(level)

        await self._call_until(cancelled, drain_and_sleep)

    async def wake(self) -> None:
        await self._call(self.engine.wake)

    async def pause(self) -> None:
        """Freezes the awaited generations and scores, and those that come later, until `resume`."""
        await self._call(self._driver.set_paused, True)

    async def resume(self) -> None:
        await self._call(self._driver.set_paused, False)

    async def stats(self) -> Stats:
        return self.engine.stats()

    def record_timeline(self) -> AbstractContextManager[Timeline]:
        return self.engine.record_timeline()

    async def clear_cache(self) -> None:
        await self._call(self.engine.clear_cache)

    async def close(self) -> None:
        """Closes the engine. Awaited calls raise `EngineStateError`."""
        if self._driver.inherited:  # it is the parent's to close
            return
        self.engine._state.expect_close()
        await self._call(self.engine.close)

    async def __aenter__(self) -> "AsyncRolloutEngine":
        return self

    async def __aexit__(self, *exception: object) -> None:
        """Ends the calls that are still awaited. The engine is the caller's, and stays open."""
        if not self._driver.inherited:
            self._block_ended.set()
            self._block_ended = threading.Event()
            await self._call(self._driver.end_awaited, EngineStateError(_BLOCK_ENDED))

    async def _receive(
        self,
        handover: Handover[_Item],
        take: Callable[[list[_Item]], _T],
        cancelled: threading.Event,
    ) -> _T:
        """Takes groups out of the engine, and puts them back if the call is cancelled."""
        taken: list[_Item] = []
        command = partial(handover.run, self.engine._state.turns, take, taken)
        ended = self._block_ended
        async with self._taking_groups:
            try:
                result = await self._call_until(cancelled, command)
            except asyncio.CancelledError:
                handover.give_back(taken)
                raise
            if ended.is_set():
                handover.give_back(taken)
                raise EngineStateError(_BLOCK_ENDED)
            return result

    async def _call_until(self, cancelled: threading.Event, command: Callable[[], _T]) -> _T:
        """A cancellation sets the event, and is raised once the command has stopped."""
        try:
            return await self._call(command)
        except asyncio.CancelledError:
            cancelled.set()
            await _to_the_end(self._call(lambda: None))
            raise

    async def _run(self, make_job: Callable[[], Job[_T]]) -> _T:
        future = self._driver.run(make_job)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            future.cancel()
            await self._call(self._driver.drop_cancelled)
            raise

    async def _call(self, command: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
        return await asyncio.wrap_future(self._driver.call(partial(command, *args, **kwargs)))
