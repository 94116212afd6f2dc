"""Partial rollouts (APRIL): groups that are carried from one `collect` to the next."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from typing import Any

from rollout_engine.config import CollectOptions
from rollout_engine.core.jobs import Job
from rollout_engine.core.loop import Loop
from rollout_engine.errors import NumericalError
from rollout_engine.outputs import Collected, Group
from rollout_engine.requests.call import Call
from rollout_engine.requests.request import Request

GroupFilter = Callable[[Group], object]


@dataclass(eq=False)
class Entry:
    request: Request
    data: Any = None
    max_staleness: int | None = None
    end_order: int | None = None
    group: Group | None = None

    def staleness(self, version: int) -> int:
        seen = set[int]().union(*(s.earlier_versions for s in self.request.sequences))
        return max((abs(version - v) for v in seen), default=0)

    def is_due(self, version: int) -> bool:
        """Whether one more update would make it too stale."""
        return self.max_staleness is not None and self.staleness(version) == self.max_staleness


@dataclass(frozen=True)
class Selection:
    """Still pending, until it is taken."""

    returned: list[Entry]
    set_aside: list[Entry]


class Collector:
    """Its groups are in the loop only during `select`, so they never delay another call."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._running: dict[Entry, Job[Any]] = {}
        self._arrived: deque[tuple[Entry, BaseException | None]] = deque()
        self._may_run: deque[Entry] = deque()
        self.replace([])

    def replace(self, entries: list[Entry]) -> None:
        self._endings = count(1 + max((entry.end_order or 0 for entry in entries), default=0))
        self.entries = entries  # in order of arrival

    def prepare_lanes(self, lenient: bool) -> None:
        """Pending groups are outside the loop, but lenience must not give their lanes away."""
        history = self._loop.history
        if self._loop.idle:
            history.free_lanes()
        for request in (entry.request for entry in self.entries) if lenient else ():
            history.hold_lane(request.prompt, request.indices.start, request.lane)

    def select(
        self,
        new: list[Entry],
        options: CollectOptions,
        accepts: GroupFilter | None = None,
        cut_short: Callable[[], object] = lambda: False,
    ) -> Selection:
        """Runs until enough groups have ended. After any exception, all are still pending."""
        self.pause()
        carried, self.entries = len(self.entries), self.entries + new
        for entry in self.entries if options.max_staleness is not None else ():
            entry.max_staleness = options.max_staleness
        try:
            return self._select(carried, options, accepts, cut_short)
        finally:
            self.pause()

    def take(self, selection: Selection) -> Collected:
        collected = Collected(map(_group_of, selection.returned))
        collected.set_aside = list(map(_group_of, selection.set_aside))
        gone = {*selection.returned, *selection.set_aside}
        self.entries = [entry for entry in self.entries if entry not in gone]
        return collected

    def pause(self) -> None:
        for job in list(self._running.values()):
            self._loop.withdraw(job)
        self._running.clear()
        self._arrived.clear()
        self._may_run.clear()

    def abort_all(self) -> None:
        self.pause()
        for entry in self.entries:
            entry.request.abort()

    def stamp_versions(self) -> None:
        """To be called before the loop's version changes."""
        for entry in self.entries:
            for sequence in entry.request.sequences:
                sequence.stamp_versions(self._loop.version)

    def _select(
        self,
        carried: int,
        options: CollectOptions,
        accepts: GroupFilter | None,
        cut_short: Callable[[], object],
    ) -> Selection:
        wanted, room = options.groups or len(self.entries), options.room(len(self.entries))
        self._restart_stale()
        due = {entry for entry in self.entries[:room] if entry.is_due(self._loop.version)}
        later = iter(self.entries[room:])
        self._start(self.entries[: min(carried, room)], options)
        self._start(self.entries[carried:room], options)

        accepted: list[Entry] = []
        set_aside: list[Entry] = []
        accepted_due = 0
        while True:
            while self._arrived:
                entry = self._next_arrival()
                if passed := accepts is None or accepts(_group_of(entry)):
                    accepted.append(entry)
                    accepted_due += entry in due
                else:
                    set_aside.append(entry)
                    due.discard(entry)
                if not passed or not options.groups:
                    self._start(list(islice(later, 1)), options)
            enough = len(accepted) >= wanted and accepted_due >= min(wanted, len(due))
            if enough or not self._can_step() or cut_short():
                break
            self._loop.step()
        accepted.sort(key=lambda entry: (entry not in due, entry.end_order))
        return Selection(accepted[:wanted], set_aside)

    def _restart_stale(self) -> None:
        for entry in self.entries:
            bound = entry.max_staleness
            if bound is None or entry.staleness(self._loop.version) <= bound:
                continue
            request = entry.request.afresh()
            request.offer_earlier_rollouts(self._loop.history)
            if any(sequence.finish_reason == "aborted" for sequence in entry.request.sequences):
                request.abort()
            entry.group, entry.end_order, entry.request = None, None, request
            self._loop.scheduler.totals.restarted_groups += 1

    def _start(self, entries: list[Entry], options: CollectOptions) -> None:
        """They go before any that are started later."""
        for entry in entries:
            if entry.group is not None:
                self._arrived.append((entry, None))
                continue
            # If a group that is due halted, it would be started again for ever.
            due = entry.is_due(self._loop.version)
            entry.request.allow(None if due else options.segment_tokens)
            job = self._running[entry] = Job(
                Call([entry.request]), on_end=partial(self._end, entry)
            )
            self._may_run.append(entry)
            self._loop.open(job)
        self._loop.scheduler.close_waves()

    def _next_arrival(self) -> Entry:
        entry, error = self._arrived.popleft()
        if isinstance(error, NumericalError):  # or it would fail every later call too
            entry.request.abort()
            error.data = entry.data
        if error:
            raise error
        return entry

    def _end(self, entry: Entry, job: Job[Any]) -> None:
        if job.error is None and entry.group is None:
            entry.end_order = entry.end_order or next(self._endings)
            job.value[0].data = entry.data
            [entry.group] = job.value
        if self._running.pop(entry, None):
            self._arrived.append((entry, job.error))

    def _can_step(self) -> bool:
        """A group whose rollouts have all halted or ended stays so for the rest of the call."""
        while self._may_run:
            if any(not (s.finish_reason or s.halted) for s in self._may_run[0].request.sequences):
                return True
            self._may_run.popleft()
        return False


def _group_of(entry: Entry) -> Group:
    assert entry.group is not None
    return entry.group
