"""The groups of `submit`, from then until `step` hands them out."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from rollout_engine.core.handover import Handover
from rollout_engine.core.jobs import Job, Work
from rollout_engine.core.loop import Loop
from rollout_engine.errors import ArgumentError, NumericalError
from rollout_engine.outputs import Group
from rollout_engine.validation import integer

GroupJob = Job[Sequence[Group]]
Ticket = tuple[int, GroupJob]


class Tickets:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self.last = 0
        self._open: dict[int, GroupJob] = {}
        self._ended: dict[int, GroupJob] = {}  # in the order in which they did
        self.handover = Handover[Ticket]()

    def __bool__(self) -> bool:
        return bool(self._open or self._ended or self.handover.undelivered)

    @property
    def need_a_step(self) -> bool:
        return bool(self._open) and not self._all_ended()

    def items(self) -> list[Ticket]:
        """Those that have ended come first."""
        return [*self._all_ended().items(), *self._open.items()]

    def submit(self, work: Work[Sequence[Group]]) -> int:
        self.last += 1
        self.open(self.last, work)
        return self.last

    def open(self, ticket: int, work: Work[Sequence[Group]]) -> None:
        job = self._open[ticket] = Job(work, on_end=partial(self._end, ticket))
        try:
            self._loop.open(job)
        except BaseException:
            self.discard(ticket)
            raise

    def add_ended(self, ticket: int, work: Work[Sequence[Group]]) -> None:
        self._ended[ticket] = Job(work, ended=True, value=work.result(self._loop.policy))

    def discard(self, ticket: int) -> None:
        """Its group never comes out."""
        self._all_ended().pop(ticket, None)
        if job := self._open.pop(ticket, None):
            self._loop.abort(job)

    def abort(self, ticket: Any) -> None:
        number = integer("ticket", ticket, -(2**63), 2**63)
        if not 0 < number <= self.last:
            raise ArgumentError(f"ticket {number} is not one that submit has returned")
        if job := self._open.get(number):
            self._loop.abort(job)

    def take_ended(self, taken: list[Ticket]) -> list[Group]:
        """Adds them to `taken`. A failed one raises, and leaves the rest for next time."""
        groups, ended = [], self._all_ended()
        for ticket, job in ended.items():
            if job.error is not None:
                taken.append((ticket, ended.pop(ticket)))
                if isinstance(job.error, NumericalError):
                    job.error.ticket = ticket
                raise job.error
            [group] = job.result()
            group.ticket = ticket
            groups.append(group)
        taken += ended.items()
        ended.clear()
        return groups

    def clear(self) -> None:
        self._open.clear()
        self._all_ended().clear()

    def _all_ended(self) -> dict[int, GroupJob]:
        if undelivered := self.handover.take_back():
            self._ended = dict(undelivered) | self._ended
        return self._ended

    def _end(self, ticket: int, job: Job[Any]) -> None:
        if ticket in self._open:
            for sequence in job.sequences():  # it may be saved after an update
                sequence.stamp_versions(self._loop.version)
            self._ended[ticket] = job
            del self._open[ticket]
