"""One call of `collect`: which pending groups run, and which of them it returns."""

import math
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

from rollout_engine.config import CollectOptions
from rollout_engine.core.deadlines import Deadlines
from rollout_engine.core.jobs import Job
from rollout_engine.core.loop import Loop
from rollout_engine.core.pending import Entry, PendingGroups
from rollout_engine.errors import NumericalError
from rollout_engine.interrupts import interruptible
from rollout_engine.outputs import Group
from rollout_engine.requests.call import Call

GroupFilter = Callable[[Group], object]

_BATCHES_AHEAD = 8  # of rollouts that are started at once, which is what the scheduler sorts


class Collection:
    """Its groups are in the loop only during `run`, so they never delay another call.

    What it does follows from the pending groups alone, so a run that is resumed from a file goes on
    as the saved one does.
    """

    def __init__(
        self,
        loop: Loop,
        pending: PendingGroups,
        options: CollectOptions,
        versions_per_call: int,
        max_running: int,
    ) -> None:
        self._loop, self._pending, self._options = loop, pending, options
        self._versions_per_call, self._max_running = versions_per_call, max_running
        self._deadlines = Deadlines(options.groups, options.segment_tokens is not None)
        self._deadline: dict[Entry, float] = {}
        self._places = options.max_in_flight or math.inf  # for more groups in flight
        self._passed_over: list[Entry] = []  # started in an earlier call, but not in this one
        self._full = False  # no group can be admitted until another is set aside
        self._running: dict[Entry, Job[Any]] = {}
        self._may_run: deque[Entry] = deque()
        self._arrived: deque[tuple[Entry, BaseException | None]] = deque()
        self._last_wave = max((entry.wave or 0 for entry in pending.started), default=0)
        self._last_ending = max((entry.end_order or 0 for entry in pending.started), default=0)
        self._first_new = math.inf

    def run(
        self, new: list[Entry], accepts: GroupFilter | None, cut_short: Callable[[], object]
    ) -> tuple[list[Entry], list[Entry]]:
        """The entries to return, and those to set aside. All are still pending."""
        self._first_new = new[0].number if new else math.inf
        try:
            self._resume()
            return self._select(accepts, cut_short)
        finally:
            for job in list(self._running.values()):
                self._loop.withdraw(job)
            self._running.clear()

    def _select(
        self, accepts: GroupFilter | None, cut_short: Callable[[], object]
    ) -> tuple[list[Entry], list[Entry]]:
        wanted = self._options.groups or math.inf
        accepted: list[Entry] = []
        set_aside: list[Entry] = []
        while not (len(accepted) >= wanted and self._deadlines.met) or self._arrived:
            if self._arrived:
                entry = self._next_arrival()
                (accepted if self._judge(entry, accepts) else set_aside).append(entry)
            elif self._wants_more():
                self._start(self._admit())
            elif self._can_step() and not cut_short():
                self._loop.step()
            else:
                break
        accepted.sort(key=lambda entry: (self._deadline[entry], entry.end_order))
        return accepted[: self._options.groups], set_aside

    def _judge(self, entry: Entry, accepts: GroupFilter | None) -> bool:
        assert entry.group is not None
        with interruptible():
            passed = accepts is None or bool(accepts(entry.group))
        (self._deadlines.accept if passed else self._deadlines.set_aside)(self._deadline[entry])
        if not passed or not self._options.groups:  # another takes its place
            self._places += 1
            self._full = False
        return passed

    def _resume(self) -> None:
        for entry in self._pending.started:
            self._note_deadline(entry)
            if self._deadline[entry] < 0:
                start_over(entry, self._loop)
                entry.wave = self._last_wave + 1
                self._note_deadline(entry)
        self._last_wave += 1
        self._passed_over = sorted(
            self._pending.started, key=lambda entry: (self._deadline[entry], not _has_tokens(entry))
        )
        self._start(self._admit_started())

    def _note_deadline(self, entry: Entry) -> None:
        if (bound := self._pending.max_staleness(entry)) is None:
            self._deadline[entry] = math.inf
        else:
            staleness = max((abs(self._loop.version - v) for v in entry.versions()), default=0)
            self._deadline[entry] = (bound - staleness) // self._versions_per_call

    def _wants_more(self) -> bool:
        """Queued groups are started only as the scheduler runs short, so the rest cost nothing."""
        if self._full or not (self._passed_over or self._pending.queued):
            return False
        waiting = self._loop.scheduler.stats().waiting_sequences
        return waiting < self._max_running or not self._can_step()

    def _admit(self) -> list[Entry]:
        admitted, queued = self._admit_started(), self._pending.queued
        rollouts = _BATCHES_AHEAD * self._max_running
        while queued and rollouts > 0:
            self._note_deadline(entry := queued[0])
            if not self._has_place(entry):
                break
            entry.wave = self._last_wave + (2 if entry.number >= self._first_new else 1)
            rollouts -= len(entry.request.sequences)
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
                if entry.group is None:
                    self._open(entry)
                else:
                    self._arrived.append((entry, None))
            self._loop.scheduler.close_waves()

    def _open(self, entry: Entry) -> None:
        # If a group halted at its deadline, it would be started again for ever.
        entry.request.allow(self._options.segment_tokens if self._deadline[entry] else None)
        for sequence in entry.request.sequences:
            sequence.cohort.wave = None  # the scheduler's own numbers are not saved
        job = self._running[entry] = Job(Call([entry.request]), on_end=partial(self._end, entry))
        self._may_run.append(entry)
        self._loop.open(job)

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
            entry.end_order = self._last_ending = self._last_ending + 1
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


def start_over(entry: Entry, loop: Loop) -> None:
    """Drops its tokens. It is sampled again with the same seed, unless it was aborted."""
    aborted = any(sequence.finish_reason == "aborted" for sequence in entry.request.sequences)
    entry.request, entry.group, entry.end_order = entry.request.afresh(), None, None
    entry.request.offer_earlier_rollouts(loop.history)
    if aborted:
        entry.request.abort()
    loop.scheduler.totals.restarted_groups += 1


def _has_tokens(entry: Entry) -> bool:
    return any(sequence.recorded for sequence in entry.request.sequences)
