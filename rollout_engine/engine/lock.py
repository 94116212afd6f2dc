"""Lets one thread at a time use an engine, and delays Ctrl-C meanwhile."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rollout_engine.errors import EngineStateError
from rollout_engine.forks import leave_inherited_threads
from rollout_engine.interrupts import interruptible, uninterrupted

_POLL_SECONDS = 0.05  # between two looks for a Ctrl-C, while another thread holds the lock
_CONDITION_SECONDS = 0.002


class EngineLock:
    """An engine `survives_fork` if all of it is in the memory of this process."""

    def __init__(self, survives_fork: bool) -> None:
        self._survives_fork = survives_fork
        self._owner: int | None = None
        self.calls_in_flight = 0  # of those that let go of the lock between two steps
        self._make_locks()

    @property
    def lost_in_fork(self) -> str | None:
        """Why this process cannot use the engine, if it is a child that inherited it."""
        if self._process == os.getpid():
            return None
        if not self._survives_fork:
            return "only an engine on the CPU, with one rank and no replicas, survives that"
        return "a call was using it at that moment" if self._owner or self.calls_in_flight else None

    @contextmanager
    def hold(self, patient: bool = False) -> Iterator[None]:
        """The holder gets Ctrl-C only inside `interruptible()`, or at the end of the block.

        Ctrl-C also ends the wait for the lock, unless it is `patient`, as a clean-up must be.
        """
        self._check_caller()
        with uninterrupted():
            # The next in line holds the door, or a thread that steps in a loop would always win.
            _acquire(self._door, patient)
            try:
                _acquire(self._lock, patient)
            finally:
                self._door.release()
            self._owner = threading.get_ident()
            try:
                yield
            finally:
                self._owner = None
                self._lock.release()

    @contextmanager
    def hold_when(self, condition: Callable[[], bool]) -> Iterator[None]:
        """`hold`, at a moment when the condition is true. No later caller of this overtakes it."""
        self._check_caller()
        with uninterrupted():
            _acquire(self._turnstile, patient=False)
            try:
                while True:
                    with self.hold():
                        if condition():
                            yield
                            return
                    while not condition():
                        with interruptible():
                            time.sleep(_CONDITION_SECONDS)
            finally:
                self._turnstile.release()

    def run_if_free(self, action: Callable[[], object]) -> None:
        """For a finalizer, which may run on any thread at any time, and so must never wait."""
        with uninterrupted():
            if self._process == os.getpid() and self._lock.acquire(blocking=False):
                try:
                    action()
                finally:
                    self._lock.release()

    def check_process(self) -> None:
        """In a forked child, takes the engine over or says why it cannot."""
        if self._process == os.getpid():
            return
        if reason := self.lost_in_fork:
            raise EngineStateError(
                f"this process inherited the engine through fork(), and cannot use it: {reason}. "
                "Use it in the process that made it, or start this one with 'spawn' and load again"
            )
        leave_inherited_threads()
        self._make_locks()  # threads that the child lacks may have been waiting on the old ones

    def _check_caller(self) -> None:
        self.check_process()
        if self._owner == threading.get_ident():
            raise EngineStateError("a callback cannot use the engine that is calling it")

    def _make_locks(self) -> None:
        self._lock, self._door, self._turnstile = (threading.Lock() for _ in range(3))
        self._process = os.getpid()


def _acquire(lock: threading.Lock, patient: bool) -> None:
    while not lock.acquire(False) and not lock.acquire(timeout=-1 if patient else _POLL_SECONDS):
        with interruptible():
            pass
