"""Lets threads use one engine in turn."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rollout_engine.errors import EngineStateError
from rollout_engine.interrupts import interruptible, uninterrupted

_POLL_SECONDS = 0.05  # between two looks for a Ctrl-C, while another thread has the turn


class Turns:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._door = threading.Lock()
        self._owner: int | None = None

    @contextmanager
    def take(self) -> Iterator[None]:
        """Whoever has the turn gets Ctrl-C only inside `interruptible()`, or at its end."""
        me = threading.get_ident()
        if self._owner == me:
            raise EngineStateError("a callback cannot use the engine that is calling it")
        with uninterrupted():
            # The next in line holds the door, or a thread that steps in a loop would always win.
            _acquire(self._door)
            try:
                _acquire(self._lock)
            finally:
                self._door.release()
            self._owner = me
            try:
                yield
            finally:
                self._owner = None
                self._lock.release()


def _acquire(lock: threading.Lock) -> None:
    while not lock.acquire(timeout=_POLL_SECONDS):
        with interruptible():
            pass
