"""What the engine core tells its listeners. Every front end is built on these events.

A listener is called while the engine's lock is held, on whichever thread is stepping.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from rollout_engine.interrupts import interruptible
from rollout_engine.outputs import Progress
from rollout_engine.requests.request import ProgressCallback, Request
from rollout_engine.scheduler.sequence import Sequence


class RequestAdded(NamedTuple):
    request: Request[Any]


class TokensAdded(NamedTuple):
    """These sequences have got tokens in the last step, or have ended in it."""

    request: Request[Any]
    sequences: list[Sequence]


class RequestFinished(NamedTuple):
    """It has its result or its error. After an exception, a listener may be told twice."""

    request: Request[Any]


class WeightsUpdated(NamedTuple):
    previous_version: int
    version: int


Event = RequestAdded | TokensAdded | RequestFinished | WeightsUpdated
Listener = Callable[[Event], object]


class ProgressReporter:
    """Turns the tokens of each step into a call of a `progress` callback."""

    def __init__(self, request: Request[Any], callback: ProgressCallback) -> None:
        self._callback = callback
        self._total = sum(map(len, request.groups))
        self._counted: dict[Sequence, int] = {}
        self._tokens = 0

    def __call__(self, event: TokensAdded) -> None:
        for sequence in event.sequences:
            tokens = sum(each.recorded for each in sequence.with_writers)
            self._tokens += max(tokens - self._counted.get(sequence, 0), 0)
            self._counted[sequence] = tokens
        finished = self._total - event.request.unfinished
        with interruptible():
            self._callback(Progress(finished, self._total, self._tokens))
