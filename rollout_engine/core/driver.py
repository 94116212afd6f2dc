"""A thread that steps an engine for as long as somebody waits for a result."""

import os
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from rollout_engine.core.jobs import Job
from rollout_engine.core.state import State
from rollout_engine.errors import EngineStateError

_T = TypeVar("_T")

_POLL_SECONDS = 0.005  # while an update is written in place


class Driver:
    """Commands run in the order in which they come. A step is a command that queues the next."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="rollout_engine")
        self._awaited: dict[Job[Any], None] = {}  # changed only with the turn
        self._cancelled: list[Job[Any]] = []  # by any thread
        self._stepping = self._paused = False
        self._process = os.getpid()

    @property
    def inherited(self) -> bool:
        """Whether this process is a forked child, which lacks the thread."""
        return self._process != os.getpid()

    def call(self, command: Callable[[], _T]) -> Future[_T]:
        if self.inherited:
            self._state.turns.check_process()
            raise EngineStateError(
                "this process inherited the AsyncRolloutEngine through fork(), but not its thread. "
                "Make a new one here around its `engine`, or use that directly"
            )
        return self._thread.submit(command)

    def run(self, make_job: Callable[[], Job[_T]]) -> Future[_T]:
        """The job's result. Cancelling the future aborts the job."""
        future: Future[_T] = Future()
        self.call(lambda: self._open(make_job, future))
        return future

    def drain(self, until: Callable[[], object]) -> None:
        """Ends the awaited jobs, unless `until` comes true first. For a command to call."""
        while self._awaited and not until():
            self._step(patient=False)

    def set_paused(self, paused: bool) -> None:
        """For a command to call. The awaited jobs keep their tokens and pages meanwhile."""
        self._paused = paused
        self._queue_a_step()

    def drop_cancelled(self) -> None:
        """For a command to call."""
        with self._state.turns.take():
            while self._cancelled:
                self._fail([self._cancelled.pop()], EngineStateError("the call was cancelled"))

    def end_awaited(self, error: BaseException) -> None:
        """For a command to call."""
        self._paused = False
        with self._state.turns.take():
            self._fail(list(self._awaited), error)

    def _open(self, make_job: Callable[[], Job[_T]], future: Future[_T]) -> None:
        def on_end(job: Job[Any]) -> None:
            if job in self._awaited:
                del self._awaited[job]
                self._state.turns.awaited_calls -= 1
            _resolve(future, job.value, job.error)

        def on_done(future: Future[_T]) -> None:
            if future.cancelled():
                self._cancelled.append(job)

        try:
            with self._state.turns.take():
                job = make_job()
                job.on_end = on_end
                self._state.loop.open(job)
                if job.ended:
                    return
                self._awaited[job] = None
                self._state.turns.awaited_calls += 1
        except BaseException as error:
            _resolve(future, None, error)
            return
        future.add_done_callback(on_done)
        self._queue_a_step()

    def _queue_a_step(self) -> None:
        if self._awaited and not self._stepping and not self._paused:
            self._stepping = True
            self.call(self._keep_stepping)

    def _keep_stepping(self) -> None:
        if not self._paused:
            self._step(patient=True)
        self._stepping = False
        self._queue_a_step()

    def _step(self, patient: bool) -> None:
        state = self._state
        if self._cancelled:
            self.drop_cancelled()
        with state.turns.take():
            waiting = patient and state.writer is not None
            if self._awaited and not waiting:
                try:
                    state.check_ready()
                    state.loop.step()
                except BaseException as error:  # nobody else would ever see it
                    self._fail(list(self._awaited), error)
        if waiting:
            time.sleep(_POLL_SECONDS)

    def _fail(self, jobs: list[Job[Any]], error: BaseException) -> None:
        for job in jobs:
            self._state.loop.abort(job, error)


def _resolve(future: Future[_T], value: Any, error: BaseException | None) -> None:
    with suppress(InvalidStateError):  # cancelled
        if error is None:
            future.set_result(value)
        elif isinstance(error, StopIteration):
            # asyncio would drop it, and its caller wait for ever.
            future.set_exception(RuntimeError(f"a callback raised {error!r}"))
        else:
            future.set_exception(error)
