"""The groups of `submit`, from then until `step` hands them out."""

import threading
from collections.abc import Sequence
from typing import Any

from rollout_engine.core.jobs import Job, Work
from rollout_engine.core.loop import Loop
from rollout_engine.errors import ArgumentError, NumericalError
from rollout_engine.outputs import Group
from rollout_engine.validation import integer

_GroupJob = Job[Sequence[Group]]


class Tickets:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._last = 0
        self._open: dict[int, _GroupJob] = {}
        self._ended: dict[int, _GroupJob] = {}  # in the order in which they did
        self._lock = threading.Lock()  # for `collect`, which does not wait for the turn

    def __bool__(self) -> bool:
        return bool(self._open or self._ended)

    @property
    def need_a_step(self) -> bool:
        return bool(self._open) and not self._ended

    def submit(self, work: Work[Sequence[Group]]) -> int:
        ticket = self._last = self._last + 1

        def on_end(job: Job[Any]) -> None:
            with self._lock:
                if ticket in self._open:
                    self._ended[ticket] = job
                    del self._open[ticket]

        job = Job(work, on_end=on_end)
        try:
            self._open[ticket] = job
            self._loop.open(job)
        except BaseException:  # the caller never gets the ticket
            self.discard(ticket)
            raise
        return ticket

    def discard(self, ticket: int) -> None:
        """Its group never comes out."""
        with self._lock:
            job = self._open.pop(ticket, None)
            self._ended.pop(ticket, None)
        if job:
            self._loop.abort(job)

    def abort(self, ticket: Any) -> None:
        number = integer("ticket", ticket, -(2**63), 2**63)
        if not 0 < number <= self._last:
            raise ArgumentError(f"ticket {number} is not one that submit has returned")
        if job := self._open.get(number):
            self._loop.abort(job)

    def collect(self) -> list[Group]:
        """The groups that have ended. A failed one raises, and leaves the rest for next time."""
        groups = []
        with self._lock:
            for ticket, job in self._ended.items():
                if job.error is not None:
                    del self._ended[ticket]
                    if isinstance(job.error, NumericalError):
                        job.error.ticket = ticket
                    raise job.error
                [group] = job.result()
                group.ticket = ticket
                groups.append(group)
            self._ended.clear()
            return groups

    def clear(self) -> None:
        with self._lock:
            self._open.clear()
            self._ended.clear()
