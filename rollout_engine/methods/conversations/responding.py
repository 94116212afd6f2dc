"""Calls the user's `respond` away from the thread that steps, within a bound on the time."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import partial
from inspect import isawaitable, iscoroutinefunction
from typing import Any, NamedTuple

from rollout_engine.methods.conversations.options import ConversationOptions, Respond
from rollout_engine.methods.conversations.state import ConversationState, Response, checked_response
from rollout_engine.outputs import Chat

responding_to: ContextVar[object] = ContextVar("responding_to", default=None)
"""Within `respond`, the `owner` of its Responder."""


class Outcome(NamedTuple):
    response: Response = Response([], [])
    error: BaseException | None = None
    timed_out: bool = False


class _Asked(NamedTuple):
    future: Future[Outcome]
    deadline: float


class Responder:
    """For one call, and made on the caller's thread, whose context variables `respond` sees.

    A coroutine runs on `event_loop()`. A function gets a daemon thread of its own, since one that
    hangs cannot be stopped, and would fill a pool's place for ever. `wake` is called from any
    thread when there is an outcome.
    """

    def __init__(
        self,
        owner: object,
        event_loop: Callable[[], asyncio.AbstractEventLoop],
        wake: Callable[[], object],
    ) -> None:
        self._event_loop, self._wake = event_loop, wake
        self._context = copy_context()
        self._context.run(responding_to.set, owner)
        self._queued: deque[ConversationState] = deque()
        self._asked: dict[ConversationState, _Asked] = {}  # by deadline
        self._answered: deque[ConversationState] = deque()

    @property
    def next_deadline(self) -> float | None:
        """By `time.monotonic`."""
        return next((asked.deadline for asked in self._asked.values()), None)

    def ask(self, state: ConversationState) -> None:
        self._queued.append(state)

    def start_queued(self, options: ConversationOptions) -> None:
        while self._queued and len(self._asked) < options.max_responding:
            self._start(self._queued.popleft(), options.respond_timeout)

    def outcomes(self, options: ConversationOptions) -> Iterator[tuple[ConversationState, Outcome]]:
        """Those that have come since the last call, and those whose time is up."""
        now = time.monotonic()
        for asked in self._asked.values():
            if asked.deadline > now:
                break
            late = f"respond took over {options.respond_timeout:g} s (respond_timeout)"
            _resolve(asked.future, Outcome(error=TimeoutError(late), timed_out=True))
        while self._answered:
            if answered := self._asked.pop(state := self._answered.popleft(), None):
                yield state, answered.future.result()

    def cancel_all(self) -> None:
        """Coroutines are cancelled. Functions run on, and what they return is dropped."""
        for asked in self._asked.values():
            asked.future.cancel()
        self._queued.clear()
        self._asked.clear()

    def _start(self, state: ConversationState, timeout: float) -> None:
        future: Future[Outcome] = Future()
        self._asked[state] = _Asked(future, time.monotonic() + timeout)
        answered, wake = self._answered, self._wake

        def on_done(future: Future[Outcome]) -> None:
            if not future.cancelled():
                answered.append(state)
                wake()

        future.add_done_callback(on_done)
        respond, context = state.opening.respond, self._context.copy()
        work = partial(_call, respond, state.chat(), future, self._event_loop)
        if iscoroutinefunction(respond):
            context.run(work)
        else:
            name = "rollout_engine_respond"
            threading.Thread(target=context.run, args=[work], name=name, daemon=True).start()


def _call(
    respond: Respond,
    chat: Chat,
    future: Future[Outcome],
    event_loop: Callable[[], asyncio.AbstractEventLoop],
) -> None:
    try:
        response = respond(chat)
        if isawaitable(response):
            task = asyncio.run_coroutine_threadsafe(_await(response, future), event_loop())
            future.add_done_callback(lambda _: task.cancel())
        else:
            _resolve(future, Outcome(checked_response(response)))
    except BaseException as error:  # even SystemExit, which a tool's code may well raise
        _resolve(future, Outcome(error=error))


async def _await(response: Awaitable[Any], future: Future[Outcome]) -> None:
    try:
        _resolve(future, Outcome(checked_response(await response)))
    except KeyboardInterrupt:  # it is the program's, and only struck here
        raise
    except BaseException as error:
        _resolve(future, Outcome(error=error))


def _resolve(future: Future[Outcome], outcome: Outcome) -> None:
    with suppress(InvalidStateError):  # its time was up, or its call has ended
        future.set_result(outcome)
