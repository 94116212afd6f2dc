"""A thread that watches the other ranks, and frees the first from a collective when one fails.

The first rank cannot do that itself while it waits for its GPU, and NCCL's watchdog does not
see the collectives of a replayed graph.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Pipe, wait

from rollout_engine.distributed.rank_process import RankFailure, RankHandle
from rollout_engine.errors import EngineStateError

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_SETTLE_SECONDS = 0.05  # for news of a death to arrive after the errors that it has caused
_COMMAND_SECONDS = 1800.0  # a rank may be compiling kernels
_GRACE_SECONDS = 5.0  # for a command, once a rank is stopped or the engine is about to close
_CLOSE_SECONDS = 10.0


class RankMonitor:
    """`abort` ends the first rank's collectives, and may block until its graphs are freed."""

    def __init__(
        self, ranks: int, start: Callable[[int], RankHandle], abort: Callable[[], None]
    ) -> None:
        self.processes: list[RankHandle] = []
        self.failure: RankFailure | None = None
        self.close_expected = False
        self._ranks, self._start, self._abort = ranks, start, abort
        self._command: object = None  # the one that the ranks are working on
        self._closing, self._announce_closing = Pipe(duplex=False)
        self._started, self._killed = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="rank monitor", daemon=True)

    def start(self) -> None:
        self._thread.start()
        self._started.wait()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around a command. After an exception, the caller must `close`."""
        self._command = object()
        self.check()
        yield
        self._command = None
        self.check()  # an aborted collective raises nothing, and leaves wrong values

    def check(self) -> None:
        if self.failure:
            raise EngineStateError(self.failure.cause)

    def close(self, free_graphs: Callable[[], None]) -> None:
        """Kills the ranks, begins the abort, frees the graphs, and waits a bounded time.

        Freeing memory waits for the GPU, which only the abort makes idle, and the abort waits
        for the graphs. So the two must overlap. No thread is started: Python may be exiting.
        """
        self._announce_closing.send_bytes(b"")
        if threading.current_thread() is self._thread or not self._thread.ident:
            return  # the garbage collector can call this on any thread
        deadline = time.monotonic() + _CLOSE_SECONDS
        self._killed.wait(_CLOSE_SECONDS)
        free_graphs()
        for process in self.processes:
            process.close(max(0, deadline - time.monotonic()))
        self._thread.join(max(0, deadline - time.monotonic()))
        if self._thread.is_alive():
            logger.warning("NCCL has not finished aborting after %g s", _CLOSE_SECONDS)

    def _run(self) -> None:
        try:
            for rank in range(1, self._ranks):
                self.processes.append(self._start(rank))  # here, as this thread lasts until close
            self._started.set()
            self.failure = self._watch()
        except Exception as error:
            self.failure = RankFailure.of(0, error)
        self._started.set()
        for process in self.processes:
            process.kill()
        if self._command is None:  # nothing waits in a collective, and an abort would spin
            wait([self._closing])
        self._killed.set()
        try:
            self._abort()
        except RuntimeError as error:  # as after a fault on this GPU, which the caller hears of
            logger.warning("NCCL could not abort: %s", error)

    def _watch(self) -> RankFailure | None:
        """Until a rank fails or `close` is called."""
        command, waited, overdue = None, 0.0, 0.0
        while not wait([self._closing, *(p.errors for p in self.processes)], _POLL_SECONDS):
            if self._command is None or self._command is not command:
                command, waited, overdue = self._command, 0.0, 0.0
                continue
            # Polls are counted, so that time does not count while this process is suspended.
            waited += _POLL_SECONDS
            stopped = [process.rank for process in self.processes if process.stopped]
            overdue = overdue + _POLL_SECONDS if stopped or self.close_expected else 0.0
            if stopped and overdue >= _GRACE_SECONDS:
                return RankFailure(f"rank {stopped[0]}: its process was stopped by a signal")
            if overdue >= _GRACE_SECONDS or waited >= _COMMAND_SECONDS:
                return RankFailure(f"the ranks did not finish a command in {waited:g} s")
        time.sleep(_SETTLE_SECONDS)
        failures = [process.failure() for process in self.processes if process.errors.poll()]
        # A death leaves no traceback, and is the cause of any errors in the others' collectives.
        return min(failures, key=lambda failure: bool(failure.traceback), default=None)
