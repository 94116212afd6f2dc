"""Decides where Ctrl-C may strike.

A call of the engine runs inside `uninterrupted()`, so its bookkeeping is never left half done. What
may take long, such as a forward pass or a user's callback, runs inside `interruptible()`. Python
handles signals in the main thread alone, so on other threads these do nothing.
"""

import _signal  # `signal` wraps it to make enums, which would cost a tenth of a step's host work
import os
import signal
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Generic, TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class _Interceptor:
    """Stands in for the program's handler of SIGINT during the outermost `uninterrupted()`."""

    def __init__(self) -> None:
        self.handler: Callable[[int, FrameType | None], object] | None = None
        self.deferring = False
        self.pending = False
        self.main_thread = threading.main_thread().ident

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.pending = True
        self.deliver(frame)

    def deliver(self, frame: FrameType | None = None) -> None:
        if self.pending and self.handler and not self.deferring:
            # If the handler raises, a second Ctrl-C waits until the engine has recovered.
            self.pending, self.deferring = False, True
            self.handler(signal.SIGINT, frame)
            self.deferring = False

    def install(self) -> bool:
        handler = _signal.getsignal(_signal.SIGINT)
        if not callable(handler):  # the signal is ignored, or it ends the process
            return False
        self.pending, self.deferring = False, True
        _signal.signal(_signal.SIGINT, self)
        self.handler = handler
        return True

    def remove(self) -> None:
        handler, self.handler = self.handler, None
        if handler is None:
            return
        if _signal.getsignal(_signal.SIGINT) is self:  # a callback may have set a new handler
            _signal.signal(_signal.SIGINT, handler)
        if self.pending:
            handler(signal.SIGINT, None)


class _Block:
    def __init__(self, deferring: bool) -> None:
        self._deferring = deferring
        self._outermost = False
        self._deferring_outside: bool | None = None

    def __enter__(self) -> None:
        if threading.get_ident() != _interceptor.main_thread:
            return
        if _interceptor.handler is None:
            self._outermost = self._deferring and _interceptor.install()
        else:
            self._deferring_outside = _interceptor.deferring
            _interceptor.deferring = self._deferring
            _interceptor.deliver()

    def __exit__(self, *exception: object) -> None:
        if self._outermost:
            _interceptor.remove()
        elif self._deferring_outside is not None:
            _interceptor.deferring = self._deferring_outside
            _interceptor.deliver()


def uninterrupted() -> AbstractContextManager[None]:
    """Delays Ctrl-C until the end of the block, or until an `interruptible()` block within it."""
    return _Block(deferring=True)


def interruptible() -> AbstractContextManager[None]:
    """Lets Ctrl-C through, first of all one that `uninterrupted()` has delayed."""
    return _Block(deferring=False)


class Delivery(Generic[_Item]):
    """Hands results to a caller so that Ctrl-C or a cancellation on the way loses none of them.

    A Ctrl-C that was delayed during a call is raised as the call ends, after its items have left.
    They then go to `undelivered`, and their owner takes them back in its next call.
    """

    def __init__(self) -> None:
        self.undelivered: list[_Item] = []
        self._last: list[_Item] = []

    def run(self, take: Callable[[list[_Item]], _Result], taken: list[_Item]) -> _Result:
        """`take` removes items from their owner, adds them to `taken`, and gives a result."""
        # Freeing the items takes time, so it is left to the next call, where Ctrl-C is harmless.
        self._last = taken
        own_error: BaseException | None = None
        try:
            with uninterrupted():
                try:
                    result = take(taken)
                except BaseException as error:
                    own_error = error
                    raise
            return result
        except BaseException as error:
            # There is no call in this block, so Python cannot deliver a second signal in it.
            if error is not own_error:  # or that error is what the caller gets for the items
                self.undelivered += taken
            own_error = None  # its traceback refers to this frame
            raise

    def give_back(self, taken: list[_Item]) -> None:
        """For a result that `run` gave, but that never reached the caller."""
        self.undelivered += taken

    def take_back(self) -> list[_Item]:
        items = self.undelivered[:]
        del self.undelivered[: len(items)]  # another thread may have added more
        return items


def _restore_in_child() -> None:
    """The thread that would have left the block may not exist in a forked child."""
    _interceptor.pending, _interceptor.main_thread = False, threading.get_ident()
    _interceptor.remove()


_interceptor = _Interceptor()
os.register_at_fork(after_in_child=_restore_in_child)
