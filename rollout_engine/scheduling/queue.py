"""The sequences that wait, in the order in which they may start."""

import heapq
from collections import deque
from itertools import count

from rollout_engine.kernels.layout import ceil_div, pages_for
from rollout_engine.scheduling.ordering import Ordering
from rollout_engine.scheduling.sequence import Cohort, Sequence

Precedence = tuple[int, int, int]  # the wave, the ordering's priority, and the rank

_FULL_WAVE = 1 << 24
_SCORES_WAVE = -1  # before rollouts: scores are brief, and a weight update waits for them


class _Line:
    """A cohort's waiting sequences. They start by rank, so a new estimate moves them as one."""

    def __init__(self) -> None:
        self.by_rank: dict[int, Sequence] = {}
        self.ranks: list[int] = []  # a heap, with those of some that have left
        self.entry = -1  # its latest in the queue's heap

    def first(self) -> Sequence:
        while self.ranks[0] not in self.by_rank:
            heapq.heappop(self.ranks)
        return self.by_rank[self.ranks[0]]


class Queue:
    """The ordering applies within a wave, and no wave overtakes an earlier one, so none starves.

    When nobody waits, the next groups to have arrived become a wave, of up to `wave_sequences` and
    `wave_pages` of stems. So a long queue adds nothing to the cost of a step.
    """

    def __init__(self, ordering: Ordering, wave_sequences: int, wave_pages: int) -> None:
        self._ordering = ordering
        self._wave_sequences, self._wave_pages = wave_sequences, wave_pages
        self._waves, self._entries = count(), count()
        self.clear()

    def clear(self) -> None:
        self._backlog: deque[tuple[int, Cohort, list[Sequence]]] = deque()  # each with its share
        self._backlog_share = 0
        self._heap: list[tuple[Precedence, int, Cohort]] = []
        self._lines: dict[Cohort, _Line] = {}

    def precedence(self, sequence: Sequence) -> Precedence:
        """Of any sequence that has joined a wave, running or not. Lower goes first."""
        wave = sequence.cohort.wave
        assert wave is not None
        return wave, self._ordering.priority(sequence), sequence.rank

    def add(self, first: Sequence, ready: list[Sequence], group_size: int) -> None:
        """`ready` are those of the cohort of `first` that wait for nothing but their turn."""
        cohort = first.cohort
        if first.unscored:
            cohort.wave = _SCORES_WAVE
        if cohort.wave is None:
            share = max(
                _FULL_WAVE * group_size // self._wave_sequences,
                _FULL_WAVE * pages_for(first.stem_length) // self._wave_pages,
            )
            self._backlog.append((share, cohort, ready))
            self._backlog_share += share
        else:
            for sequence in ready:
                self.push(sequence)

    def push(self, sequence: Sequence) -> None:
        line = self._lines.get(sequence.cohort) or self._lines.setdefault(sequence.cohort, _Line())
        line.by_rank[sequence.rank] = sequence
        heapq.heappush(line.ranks, sequence.rank)
        if line.first() is sequence:
            self.reorder(sequence.cohort)

    def reorder(self, cohort: Cohort) -> None:
        """Gives it a new entry. Stale ones leave when they reach the top."""
        if line := self._lines.get(cohort):
            line.entry = next(self._entries)
            heapq.heappush(self._heap, (self.precedence(line.first()), line.entry, cohort))

    def remove(self, sequence: Sequence) -> None:
        if not (line := self._lines.get(sequence.cohort)):
            return
        was_first = line.first() is sequence
        line.by_rank.pop(sequence.rank, None)
        if not line.by_rank:
            del self._lines[sequence.cohort]
        elif was_first:
            self.reorder(sequence.cohort)

    def head(self) -> Sequence | None:
        while self._heap or self._backlog:
            if not self._heap:
                self._open_wave()
                continue
            _, entry, cohort = self._heap[0]
            if (line := self._lines.get(cohort)) and line.entry == entry:
                return line.first()
            heapq.heappop(self._heap)
        return None

    def close_waves(self) -> None:
        """No later arrival overtakes those so far."""
        while self._backlog:
            self._open_wave()

    def _open_wave(self) -> None:
        # In equal parts, or the last groups of a call might be too few to be put in any order.
        parts = max(1, ceil_div(self._backlog_share, _FULL_WAVE))
        wave, rest = next(self._waves), self._backlog_share - self._backlog_share // parts
        while self._backlog and (self._backlog_share > rest or not rest):
            share, cohort, ready = self._backlog.popleft()
            self._backlog_share -= share
            cohort.wave = wave
            for sequence in ready:
                if not sequence.finish_reason:
                    self.push(sequence)
