"""The groups of `submit`, from then until `step` hands them out."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from rollout_engine.engine.core import EngineCore
from rollout_engine.errors import ArgumentError, GroupError
from rollout_engine.interrupts import Delivery
from rollout_engine.methods.hogwild.request import EpisodeRequest
from rollout_engine.outputs import Group
from rollout_engine.requests.events import Event, RequestFinished
from rollout_engine.requests.generation import GenerationRequest
from rollout_engine.validation import integer


@dataclass(eq=False)
class Ticket:
    number: int
    request: GenerationRequest | EpisodeRequest  # for one group
    data: object = None
    max_staleness: int | None = None


class Tickets:
    """The caller holds the engine's lock, except for `step`."""

    def __init__(self, core: EngineCore) -> None:
        self._core = core
        self.last = 0
        self.delivery = Delivery[Ticket]()
        self._open: dict[int, Ticket] = {}
        self._ended: dict[int, Ticket] = {}  # in the order in which they did
        self._checked_version = core.version  # at which no open one was too stale

    def __bool__(self) -> bool:
        return bool(self._open or self._ended or self.delivery.undelivered)

    def __iter__(self) -> Iterator[Ticket]:
        """Those that have ended come first."""
        return iter([*self._all_ended().values(), *self._open.values()])

    def submit(
        self, request: GenerationRequest | EpisodeRequest, data: object, max_staleness: int | None
    ) -> int:
        self.last += 1
        self.open(Ticket(self.last, request, data, max_staleness))
        return self.last

    def open(self, ticket: Ticket) -> None:
        self._open[ticket.number] = ticket
        try:
            self._core.add(ticket.request, partial(self._on_event, ticket))
        except BaseException:
            self.cancel([ticket])
            raise

    def restore(self, ticket: Ticket, ended: bool) -> None:
        """For one that was saved, and may have become too stale since."""
        self._checked_version = -1
        if ended:
            ticket.request.value = ticket.request.build_result(self._core.policy)
            ticket.request.finished = True
            self._ended[ticket.number] = ticket
        else:
            self.open(ticket)

    def find(self, number: Any) -> list[Ticket]:
        """Empty if it has been handed out."""
        number = integer("ticket", number, -(2**63), 2**63)
        if not 0 < number <= self.last:
            raise ArgumentError(f"ticket {number} is not one that submit has returned")
        ticket = self._open.get(number) or self._all_ended().get(number)
        return [ticket] if ticket else []

    def abort(self, tickets: list[Ticket]) -> int:
        """Returns how many of them were unfinished."""
        unfinished = [ticket for ticket in tickets if ticket.number in self._open]
        for ticket in unfinished:
            self._core.abort(ticket.request)
        return len(unfinished)

    def cancel(self, tickets: list[Ticket]) -> int:
        """Their groups never come out."""
        for ticket in tickets:
            self._all_ended().pop(ticket.number, None)
            if self._open.pop(ticket.number, None):
                self._core.abort(ticket.request)
        return len(tickets)

    def step(self, taken: list[Ticket]) -> list[Group]:
        """Takes a step unless a group has ended, and adds the tickets that leave to `taken`."""
        with self._core.lock.hold():
            self._core.check_open()
            if self._checked_version != self._core.version or self._all_ended():
                self._restart_stale()
            if self._open and not self._all_ended():
                self._core.step()
            return self._take_ended(taken)

    def clear(self) -> None:
        self._open.clear()
        self._all_ended().clear()

    def _take_ended(self, taken: list[Ticket]) -> list[Group]:
        """A failed one raises, and leaves the rest for next time."""
        groups, ended = [], self._all_ended()
        for number, ticket in ended.items():
            if (error := ticket.request.error) is not None:
                taken.append(ended.pop(number))
                if isinstance(error, GroupError):
                    error.ticket, error.data = number, ticket.data
                raise error
            [group] = ticket.request.result()
            group.ticket, group.data = number, ticket.data
            groups.append(group)
        taken += ended.values()
        ended.clear()
        return groups

    def _restart_stale(self) -> None:
        """They are sampled again with the same seed. An aborted one only loses its tokens."""
        core = self._core
        candidates = list(
            self if self._checked_version != core.version else self._all_ended().values()
        )
        self._checked_version = core.version
        for ticket in filter(self._is_too_stale, candidates):
            request = ticket.request
            aborted = any(sequence.finish_reason == "aborted" for sequence in request.sequences())
            core.withdraw(request)
            request.start_over()
            core.scheduler.totals.restarted_groups += 1
            self._ended.pop(ticket.number, None)
            self.open(ticket)
            if aborted:
                core.abort(request)

    def _is_too_stale(self, ticket: Ticket) -> bool:
        bound, request = ticket.max_staleness, ticket.request
        if bound is None or request.error is not None:
            return False
        return any(abs(self._core.version - v) > bound for v in request.earlier_versions())

    def _all_ended(self) -> dict[int, Ticket]:
        if undelivered := self.delivery.take_back():
            self._ended = {ticket.number: ticket for ticket in undelivered} | self._ended
        return self._ended

    def _on_event(self, ticket: Ticket, event: Event) -> None:
        if isinstance(event, RequestFinished) and ticket.number in self._open:
            for sequence in ticket.request.sequences():  # an update may come before it leaves
                sequence.stamp_versions(self._core.version)
            self._ended[ticket.number] = self._open.pop(ticket.number)
