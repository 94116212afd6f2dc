"""One call of `collect`: which pending groups run, and which of them it returns."""

import math
from collections import deque
from collections.abc import Iterable
from enum import Enum, auto
from functools import partial
from itertools import groupby
from typing import Any, Protocol

from rollout_engine.config import CollectOptions
from rollout_engine.errors import GroupError
from rollout_engine.methods.partial.deadlines import Deadlines, Pace
from rollout_engine.methods.partial.pending import Entry, PendingGroups
from rollout_engine.outputs import Group
from rollout_engine.requests.events import Event, Listener, RequestFinished
from rollout_engine.requests.generation import GenerationRequest
from rollout_engine.requests.request import Request
from rollout_engine.scheduler.interface import SchedulerInterface
from rollout_engine.speculation.history import History

_BATCHES_AHEAD = 8  # of rollouts that are started at once, which is what the scheduler sorts


class Core(Protocol):
    """What a collection needs of the engine."""

    version: int
    history: History
    scheduler: SchedulerInterface

    def add(self, request: Request[Any], listener: Listener) -> None: ...

    def withdraw(self, request: Request[Any]) -> None: ...


class Need(Enum):
    """What a collection needs before it can go on."""

    STEP = auto()
    VERDICT = auto()
    NOTHING = auto()


class Collection:
    """It never steps or waits itself, so other calls can come between any two of its turns.

    What it does follows from the pending groups alone. So it can plan again after an update, and a
    run that is resumed from a file goes on as the saved one does.
    """

    def __init__(
        self,
        core: Core,
        pending: PendingGroups,
        options: CollectOptions,
        pace: Pace,
        max_running: int,
        new: list[Entry],
        filtered: bool,
    ) -> None:
        self._core, self._pending, self._options = core, pending, options
        self._pace, self._max_running, self._filtered = pace, max_running, filtered
        self._first_new = new[0].number if new else math.inf
        self._running: dict[Entry, GenerationRequest] = {}
        self._segmented: set[Entry] = set()  # those that have got their `segment_tokens`
        self._arrived: deque[tuple[Entry, BaseException | None]] = deque()
        self.awaiting_verdict: dict[Entry, None] = {}
        self._last_wave = max((entry.wave or 0 for entry in pending.started), default=0)
        self._last_ending = max((entry.end_order or 0 for entry in pending.started), default=0)
        self.to_judge: deque[tuple[Entry, Group]] = deque()
        """The caller takes these, and sets each one's `verdict` before the next `advance`."""
        self.needs_plan = True
        self.stopped = False
        """If it is set, the call ends with the groups that it has."""

    def advance(self) -> Need:
        if self.needs_plan:
            self._plan()
        for entry in [e for e in self.awaiting_verdict if e.verdict and e.verdict.done()]:
            del self.awaiting_verdict[entry]
            self._arrived.append((entry, None))
        wanted = self._options.groups or math.inf
        while True:
            if self._arrived:
                self._take_arrival(*self._arrived.popleft())
            elif self.stopped:
                return Need.NOTHING
            elif self.to_judge:
                return Need.VERDICT
            elif len(self._accepted) >= wanted and self._deadlines.met:
                return Need.NOTHING  # verdicts that are still on their way serve the next call
            elif self._wants_more():
                self._start(self._admit())
            elif self._can_step():
                return Need.STEP
            else:
                return Need.VERDICT if self.awaiting_verdict else Need.NOTHING

    def outcome(self) -> tuple[list[Entry], list[Entry]]:
        """The entries to return, and those to set aside. All are still pending."""
        accepted = sorted(
            self._accepted, key=lambda entry: (self._deadline[entry], entry.end_order)
        )
        return accepted[: self._options.groups], self._set_aside

    def withdraw(self, entries: Iterable[Entry]) -> None:
        """Takes those that run out of the engine, with the tokens that they have."""
        for entry in entries:
            if request := self._running.pop(entry, None):
                self._core.withdraw(request)
        self.needs_plan = True

    def close(self) -> None:
        self.withdraw(list(self._running))

    def _plan(self) -> None:
        options, started = self._options, self._pending.started
        self._deadlines = Deadlines(options.groups, options.segment_tokens is not None)
        self._deadline: dict[Entry, float] = {}
        self._places = options.max_in_flight or math.inf  # for more groups in flight
        self._full = False  # no group can be admitted until another is set aside
        self._may_run: deque[Entry] = deque()
        self._accepted: list[Entry] = []
        self._set_aside: list[Entry] = []
        self.awaiting_verdict.clear()
        self._arrived = deque(pair for pair in self._arrived if pair[1])  # the rest arrive again
        for entry in started:
            refused = self._filtered and entry.passed is False
            if self._spare_versions(entry) < 0 and not refused:
                self.withdraw([entry])
                entry.start_over(self._core.history, self._core.scheduler.totals)
                entry.wave = self._last_wave + 1
            self._note_deadline(entry)
        self._last_wave += 1
        # These were started before, but have no place in this plan yet.
        self._passed_over = sorted(
            started, key=lambda entry: (self._deadline[entry], not _has_tokens(entry))
        )
        admitted = self._admit_started()
        self.withdraw(self._passed_over)
        self._start(admitted)
        self.needs_plan = False

    def _take_arrival(self, entry: Entry, error: BaseException | None) -> None:
        if isinstance(error, GroupError):  # or it would fail every later call too
            self.withdraw([entry])
            entry.state.abort()
            error.data = entry.data
        if error:
            raise error
        assert entry.group is not None
        if self._filtered and not (entry.verdict and entry.verdict.done()):
            self.awaiting_verdict[entry] = None
            if not entry.verdict:
                self.to_judge.append((entry, entry.group))
            return
        if passed := not self._filtered or entry.take_verdict():
            self._accepted.append(entry)
            self._deadlines.accept(self._deadline[entry])
        else:
            self._set_aside.append(entry)
            self._deadlines.set_aside(self._deadline[entry])
        if not passed or not self._options.groups:  # another takes its place
            self._places += 1
            self._full = False

    def _spare_versions(self, entry: Entry) -> float:
        if (bound := self._pending.max_staleness(entry)) is None:
            return math.inf
        return bound - max((abs(self._core.version - v) for v in entry.versions()), default=0)

    def _note_deadline(self, entry: Entry) -> None:
        spare = self._spare_versions(entry)
        self._deadline[entry] = (
            spare if spare == math.inf else self._pace.deadline(int(spare), self._core.version)
        )

    def _wants_more(self) -> bool:
        """Queued groups are started only as the scheduler runs short, so the rest cost nothing."""
        if self._full or not (self._passed_over or self._pending.queued):
            return False
        waiting = self._core.scheduler.stats().waiting_sequences
        return waiting < self._max_running or not self._can_step()

    def _admit(self) -> list[Entry]:
        admitted, queued = self._admit_started(), self._pending.queued
        rollouts = _BATCHES_AHEAD * self._max_running
        while queued and rollouts > 0:
            self._note_deadline(entry := queued[0])
            if not self._has_place(entry):
                break
            entry.wave = self._last_wave + (2 if entry.number >= self._first_new else 1)
            rollouts -= len(entry.state.sequences)
            admitted.append(self._pending.start_next())
        self._last_wave += 2
        self._full = rollouts > 0
        return admitted

    def _admit_started(self) -> list[Entry]:
        candidates, admitted, self._passed_over = self._passed_over, list[Entry](), []
        for entry in candidates:
            (admitted if self._has_place(entry) else self._passed_over).append(entry)
        return admitted

    def _has_place(self, entry: Entry) -> bool:
        if not self._places or not self._deadlines.admit(self._deadline[entry], _has_tokens(entry)):
            return False
        self._places -= 1
        return True

    def _start(self, entries: list[Entry]) -> None:
        """They go before any that are started later."""
        entries.sort(key=lambda entry: (entry.wave, entry.number))
        for _, wave in groupby(entries, key=lambda entry: entry.wave):
            for entry in wave:
                if entry.group is not None:
                    self._arrived.append((entry, None))
                elif not self.stopped:
                    self._open(entry)
            self._core.scheduler.close_waves()

    def _open(self, entry: Entry) -> None:
        self._may_run.append(entry)
        # If a group halted at its deadline, it would be started again for ever.
        segment = self._options.segment_tokens if self._deadline[entry] else None
        if entry in self._running:
            if segment or entry not in self._segmented:
                return
            self._core.withdraw(self._running.pop(entry))
        if not (segment and entry in self._segmented and _has_tokens(entry)):
            entry.state.allow(segment)
        (self._segmented.add if segment else self._segmented.discard)(entry)
        for sequence in entry.state.sequences:
            sequence.group.wave = None  # the scheduler's own numbers are not saved
            sequence.background = True
        request = self._running[entry] = GenerationRequest([entry.state])
        self._core.add(request, partial(self._on_event, entry))

    def _on_event(self, entry: Entry, event: Event) -> None:
        if not isinstance(event, RequestFinished):
            return
        request = event.request
        if request.error is None and entry.group is None:
            entry.end_order = self._last_ending = self._last_ending + 1
            request.value[0].data = entry.data
            [entry.group] = request.value
            for sequence in entry.state.sequences:  # an update may come while it is handed out
                sequence.stamp_versions(self._core.version)
        if self._running.pop(entry, None):
            self._arrived.append((entry, request.error))

    def _can_step(self) -> bool:
        """A group whose rollouts have all halted or ended stays so until the next plan."""
        while self._may_run:
            if any(not (s.finish_reason or s.halted) for s in self._may_run[0].state.sequences):
                return True
            self._may_run.popleft()
        return False


def _has_tokens(entry: Entry) -> bool:
    return any(sequence.recorded for sequence in entry.state.sequences)
