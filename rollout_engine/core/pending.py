"""The groups that `collect` has taken and not yet returned."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from rollout_engine.core.handover import Handover
from rollout_engine.kernels.layout import Ints
from rollout_engine.outputs import Group
from rollout_engine.requests.request import Request
from rollout_engine.speculation.history import HeldLanes


@dataclass(eq=False)
class Entry:
    request: Request
    data: object = None
    number: int = 0  # in order of arrival
    wave: int | None = None  # once it has been started. Lower waves go first
    end_order: int | None = None
    group: Group | None = None

    def versions(self) -> set[int]:
        """Of its tokens from before the last weight update."""
        return set[int]().union(*(s.earlier_versions for s in self.request.sequences))


class PendingGroups:
    """A whole epoch may be queued, so a call or an update looks only at the started groups."""

    def __init__(self) -> None:
        self.handover = Handover[Entry]()
        self.clear()

    def clear(self) -> None:
        self.handover.take_back()
        self._started: list[Entry] = []
        self.queued: deque[Entry] = deque()
        self.lanes = HeldLanes()
        self._arrivals = 0
        self._max_staleness: int | None = None
        self._bounded = 0  # the bound holds for the entries with lower numbers

    def __len__(self) -> int:
        return len(self._started) + len(self.queued) + len(self.handover.undelivered)

    def __iter__(self) -> Iterator[Entry]:
        return chain(self.started, self.queued)

    @property
    def started(self) -> list[Entry]:
        """In order of arrival. They all came before those that are queued."""
        if undelivered := self.handover.take_back():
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
        """For started ones."""
        leaving = set(entries)
        self._started = [entry for entry in self._started if entry not in leaving]
        for entry in entries:
            self.lanes.release(*_lane_of(entry))

    def bound_staleness(self, max_staleness: int) -> None:
        """For all that are pending now."""
        self._max_staleness, self._bounded = max_staleness, self._arrivals

    def max_staleness(self, entry: Entry) -> int | None:
        return self._max_staleness if entry.number < self._bounded else None


def _lane_of(entry: Entry) -> tuple[Ints, int, int]:
    return entry.request.prompt, entry.request.indices.start, entry.request.lane
