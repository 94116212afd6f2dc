"""A thread that steps an engine for as long as somebody awaits a request."""

import os
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from rollout_engine.engine.core import EngineCore
from rollout_engine.errors import EngineStateError
from rollout_engine.requests.events import Event, Listener, RequestFinished
from rollout_engine.requests.request import Request

_T = TypeVar("_T")
_POLL_SECONDS = 0.005  # while an update is written in place


class EngineThread:
    """Commands run in the order in which they come. A step is a command that queues the next.

    Only `call` and `run` are for other threads. The other methods are for commands to call.
    """

    def __init__(self, core: EngineCore) -> None:
        self._core = core
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="rollout_engine")
        self._awaited: dict[Request[Any], None] = {}  # changed only with the lock
        self._stepping = self._paused = self._ignores_pause = False
        self._process = os.getpid()

    @property
    def inherited(self) -> bool:
        """Whether this process is a forked child, which lacks the thread."""
        return self._process != os.getpid()

    def call(self, command: Callable[[], _T]) -> Future[_T]:
        if self.inherited:
            self._core.lock.check_process()
            raise EngineStateError(
                "this process inherited the AsyncRolloutEngine through fork(), but not its thread. "
                "Make a new one here around its `engine`, or use that directly"
            )
        return self._thread.submit(call_for_asyncio, command)

    def run(self, make_request: Callable[[], Request[_T]]) -> Future[_T]:
        """The request's result. Cancelling the future aborts the request."""
        future: Future[_T] = Future()
        self.call(lambda: self._open(make_request, future))
        return future

    def add_awaited(
        self, request: Request[Any], listener: Listener, streaming: bool = False
    ) -> None:
        """`EngineCore.add`, after which this thread steps until the request ends."""

        def on_event(event: Event) -> None:
            if isinstance(event, RequestFinished) and request in self._awaited:
                del self._awaited[request]
                self._core.lock.calls_in_flight -= 1
            listener(event)

        self._core.add(request, on_event, streaming)
        if not request.finished:
            self._awaited[request] = None
            self._core.lock.calls_in_flight += 1
            self._queue_a_step()

    def finish_awaited(self, until: Callable[[], object]) -> None:
        """Steps until they have all ended, unless `until` comes true first."""
        while self._awaited and not until():
            self._step(patient=False)

    def fail_awaited(self, error: BaseException) -> None:
        self._paused = False
        with self._core.lock.hold():
            self._fail_awaited(error)

    def set_paused(self, paused: bool) -> None:
        """The awaited requests keep their tokens and pages meanwhile."""
        self._paused = paused
        self._queue_a_step()

    def ignore_pause(self, ignores: bool) -> None:
        """For a sleep, which waits for the calls in flight."""
        self._ignores_pause = ignores
        self._queue_a_step()

    def drop_abandoned(self) -> None:
        with self._core.lock.hold():
            self._core.drop_abandoned()

    def _open(self, make_request: Callable[[], Request[_T]], future: Future[_T]) -> None:
        def on_event(event: Event) -> None:
            if isinstance(event, RequestFinished):
                resolve(future, event.request.value, event.request.error)

        def on_done(future: Future[_T]) -> None:
            if future.cancelled():
                self._core.abandoned.append(request)

        try:
            with self._core.lock.hold():
                request = make_request()
                self.add_awaited(request, on_event)
        except BaseException as error:
            resolve(future, None, error)
        else:
            future.add_done_callback(on_done)

    def _queue_a_step(self) -> None:
        if self._awaited and not self._stepping and (self._ignores_pause or not self._paused):
            self._stepping = True
            self.call(self._keep_stepping)

    def _keep_stepping(self) -> None:
        if self._ignores_pause or not self._paused:
            self._step(patient=True)
        self._stepping = False
        self._queue_a_step()

    def _step(self, patient: bool) -> None:
        core = self._core
        with core.lock.hold():
            waiting = patient and core.model.writer is not None
            try:
                core.drop_abandoned()
                if self._awaited and not waiting:
                    core.step()
            except BaseException as error:  # nobody else would ever see it
                self._fail_awaited(error)
        if waiting:
            time.sleep(_POLL_SECONDS)

    def _fail_awaited(self, error: BaseException) -> None:
        for request in list(self._awaited):
            self._core.abort(request, error)


def call_for_asyncio(command: Callable[[], _T]) -> _T:
    """asyncio cannot pass a StopIteration on, so whoever awaits it would wait for ever."""
    try:
        return command()
    except StopIteration as error:
        raise RuntimeError(f"a callback raised {error!r}") from error


def resolve(future: Future[_T], value: Any, error: BaseException | None = None) -> None:
    with suppress(InvalidStateError):  # it was cancelled, or has its result
        if error is None:
            future.set_result(value)
        elif isinstance(error, StopIteration):  # as in `call_for_asyncio`
            future.set_exception(RuntimeError(f"a callback raised {error!r}"))
        else:
            future.set_exception(error)
