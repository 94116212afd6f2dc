"""Runs one call of `collect`. It holds the engine's lock for one step at a time."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import partial
from inspect import isawaitable
from itertools import repeat
from typing import Any

from rollout_engine.config import CollectOptions, SamplingParams
from rollout_engine.engine.background_loop import background_loop
from rollout_engine.engine.core import EngineCore
from rollout_engine.engine.input_processor import InputProcessor
from rollout_engine.errors import ArgumentError, EngineStateError
from rollout_engine.interrupts import interruptible
from rollout_engine.methods.partial.collection import Collection, Need
from rollout_engine.methods.partial.collector import Collector
from rollout_engine.methods.partial.pending import Entry, known_verdict
from rollout_engine.outputs import Collected, Group
from rollout_engine.requests.arguments import OTHER_KEYWORDS, as_list
from rollout_engine.tokenization.prompts import Prompt
from rollout_engine.validation import one_for_each, wrong_type

GroupFilter = Callable[[Group], object]
Turn = Callable[[], Need | None]

_OWN_KEYWORDS = (*CollectOptions.field_names(), "data", "filter", *OTHER_KEYWORDS)
_POLL_SECONDS = 0.005
_judging_for: ContextVar[Collection | None] = ContextVar("judging_for", default=None)


def in_filter_of(collector: Collector) -> bool:
    return collector.collection is not None and _judging_for.get() is collector.collection


def check_outside_filter(collector: Collector) -> None:
    if in_filter_of(collector):
        raise EngineStateError(
            "a filter cannot call collect, drain, sleep, save_state or load_state, which would "
            "wait for the collect that is calling it"
        )


def between_collects(core: EngineCore, collector: Collector) -> AbstractContextManager[None]:
    """Holds the engine's lock at a moment when no `collect` is running."""
    check_outside_filter(collector)
    return core.lock.hold_when(lambda: collector.collection is None)


class CollectCall:
    """Call `begin`, and then always `finish`. After any exception, all groups are still pending.

    The filter is called without the lock. What it returns to be awaited runs on `event_loop`.
    """

    def __init__(
        self,
        core: EngineCore,
        collector: Collector,
        inputs: InputProcessor,
        event_loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        self._core, self._collector, self._inputs = core, collector, inputs
        self._event_loop = event_loop
        self._new_verdicts: list[tuple[Entry, Group, Future[bool]]] = []
        self._awaited: list[Future[bool]] = []
        self._collected: Collected | None = None
        self.cut_short: Callable[[], bool] = lambda: False

    def begin(
        self, prompts: Iterable[Prompt], groups: int | None, keywords: dict[str, Any]
    ) -> None:
        if "workers" in keywords:
            raise ArgumentError("collect does not apply to Hogwild! episodes; use submit_hogwild")
        SamplingParams.check_names((k for k in keywords if k not in _OWN_KEYWORDS), _OWN_KEYWORDS)
        bounds = {name: keywords.pop(name, None) for name in CollectOptions.field_names()}
        options = CollectOptions.from_keywords(bounds | {"groups": groups})
        self._filter, data = keywords.pop("filter", None), keywords.pop("data", None)
        if self._filter is not None and not callable(self._filter):
            raise wrong_type("filter", "callable", self._filter)
        with interruptible():
            listed = as_list(prompts, "prompts", "generate_group")
        data = repeat(None) if data is None else one_for_each("data", data, len(listed), "prompts")
        with between_collects(self._core, self._collector):
            entries = list(map(Entry, self._inputs.groups(listed, keywords), data))
            if self._filter is not None:
                self._collector.judge_on(self._event_loop)
            self._collection = self._collector.begin(
                self._core, entries, options, self._filter is not None
            )
            self._core.lock.calls_in_flight += 1

    def finish(
        self, taken: list[Entry], run: Callable[[Turn], Need | None] = lambda turn: turn()
    ) -> Collected:
        """Adds the entries that leave to `taken`. `run` picks the thread for each turn."""
        try:
            while (need := run(partial(self._take_turn, taken))) is not Need.NOTHING:
                if self._collection.to_judge:
                    self._ask_filter()
                elif need is not Need.STEP:
                    self._wait()
        except BaseException:
            run(self._give_up)
            raise
        assert self._collected is not None
        return self._collected

    def _take_turn(self, taken: list[Entry]) -> Need | None:
        """None while an update is being written in place."""
        core, collection = self._core, self._collection
        with core.lock.hold():
            core.check_open()
            collection.stopped |= self.cut_short()
            if core.model.writer and not collection.stopped:
                return None
            self._record_verdicts()
            if (need := collection.advance()) is Need.STEP:
                core.step()
            elif need is Need.NOTHING:
                self._end()
                self._collected = self._collector.hand_out(collection, taken)
            else:
                self._awaited = [e.verdict for e in collection.awaiting_verdict if e.verdict]
            return need

    def _give_up(self) -> None:
        with self._core.lock.hold(patient=True):
            self._record_verdicts()
            self._end()

    def _end(self) -> None:
        if self._collector.collection is self._collection:
            self._core.lock.calls_in_flight -= 1
            self._collector.end(self._core.version)

    def _ask_filter(self) -> None:
        while self._collection.to_judge:
            entry, group = self._collection.to_judge.popleft()
            outside = _judging_for.set(self._collection)  # a coroutine's task inherits this
            try:
                with interruptible():
                    answer = self._filter(group)
                if isawaitable(answer):
                    event_loop = self._event_loop or background_loop()
                    verdict = asyncio.run_coroutine_threadsafe(_awaited(answer), event_loop)
                else:
                    verdict = known_verdict(bool(answer))
            finally:
                _judging_for.reset(outside)
            self._new_verdicts.append((entry, group, verdict))

    def _record_verdicts(self) -> None:
        for entry, group, verdict in self._new_verdicts:
            if entry.group is group:  # or it has started over meanwhile
                entry.verdict = verdict
        self._new_verdicts.clear()

    def _wait(self) -> None:
        with interruptible():
            if self._awaited and not self._core.model.writer:
                wait(self._awaited, _POLL_SECONDS, FIRST_COMPLETED)
            else:
                time.sleep(_POLL_SECONDS)


async def _awaited(answer: Awaitable[object]) -> bool:
    try:
        return bool(await answer)
    except SystemExit as error:  # it would end the event loop, and no verdict would ever come
        raise RuntimeError(f"a filter raised {error!r}") from error
