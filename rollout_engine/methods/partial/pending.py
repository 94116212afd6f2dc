"""The groups that `collect` has taken and not yet returned."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import chain

from rollout_engine.errors import EngineStateError
from rollout_engine.interrupts import Delivery
from rollout_engine.methods.lenience import attach_reuse_candidates
from rollout_engine.outputs import Group, Stats
from rollout_engine.requests.generation import GroupState
from rollout_engine.speculation.history import HeldLanes, History


@dataclass(eq=False)
class Entry:
    state: GroupState
    data: object = None
    number: int = 0  # in order of arrival
    wave: int | None = None  # once it has been started. Lower waves go first
    end_order: int | None = None
    group: Group | None = None  # once it has ended
    verdict: Future[bool] | None = None  # a filter's, on that group. It may outlast a call

    @property
    def passed(self) -> bool | None:
        """None unless a filter has answered."""
        verdict = self.verdict
        answered = (
            verdict and verdict.done() and not verdict.cancelled() and not verdict.exception()
        )
        return verdict.result() if verdict and answered else None

    def take_verdict(self) -> bool:
        """If the filter failed, this raises its error, and the group can be judged again."""
        if (passed := self.passed) is not None:
            return passed
        verdict, self.verdict = self.verdict, None
        error = verdict and not verdict.cancelled() and verdict.exception()
        raise error or EngineStateError("the coroutine of a filter was cancelled")

    def versions(self) -> set[int]:
        """Of its tokens from before the last weight update."""
        return set[int]().union(*(s.earlier_versions for s in self.state.sequences))

    def start_over(self, history: History, totals: Stats) -> None:
        """Drops its tokens. It is sampled again with the same seed, unless it was aborted."""
        aborted = any(sequence.finish_reason == "aborted" for sequence in self.state.sequences)
        self.state.start_over()
        self.group = self.end_order = self.verdict = None
        attach_reuse_candidates(self.state, history)
        if aborted:
            self.state.abort()
        totals.restarted_groups += 1


def known_verdict(passed: bool) -> Future[bool]:
    verdict: Future[bool] = Future()
    verdict.set_result(passed)
    return verdict


class PendingGroups:
    """A whole epoch may be queued, so a call or an update looks only at the started groups."""

    def __init__(self, lanes: HeldLanes) -> None:
        self.lanes = lanes
        self.delivery = Delivery[Entry]()
        self.clear()

    def clear(self) -> None:
        self.delivery.take_back()
        self._started: list[Entry] = []
        self.queued: deque[Entry] = deque()
        self.lanes.clear()
        self._arrivals = 0
        self._max_staleness: int | None = None
        self._bounded = 0  # the bound holds for the entries with lower numbers

    def __len__(self) -> int:
        return len(self._started) + len(self.queued) + len(self.delivery.undelivered)

    def __iter__(self) -> Iterator[Entry]:
        return chain(self.started, self.queued)

    @property
    def started(self) -> list[Entry]:
        """In order of arrival. They all came before those that are queued."""
        if undelivered := self.delivery.take_back():
            for entry in undelivered:
                self.lanes.hold(*_lane_of(entry))
            self._started = sorted(self._started + undelivered, key=lambda entry: entry.number)
        return self._started

    def add(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            entry.number = self._arrivals
            self._arrivals += 1
            (self.queued if entry.wave is None else self._started).append(entry)
            self.lanes.hold(*_lane_of(entry))

    def start_next(self) -> Entry:
        self._started.append(entry := self.queued.popleft())
        return entry

    def remove(self, entries: list[Entry]) -> None:
        leaving = set(entries)
        self._started = [entry for entry in self._started if entry not in leaving]
        if any(entry.wave is None for entry in entries):
            self.queued = deque(entry for entry in self.queued if entry not in leaving)
        for entry in entries:
            self.lanes.release(*_lane_of(entry))

    def bound_staleness(self, max_staleness: int) -> None:
        """For all that are pending now."""
        self._max_staleness, self._bounded = max_staleness, self._arrivals

    def max_staleness(self, entry: Entry) -> int | None:
        return self._max_staleness if entry.number < self._bounded else None


def _lane_of(entry: Entry) -> tuple[bytes, int, int]:
    return entry.state.history_key(), entry.state.indices.start, entry.state.lane
