"""The sequences that wait, in the order in which they may start."""

import heapq
from collections import deque
from itertools import count

from rollout_engine.kernels.layout import pages_for
from rollout_engine.scheduling.ordering import Ordering
from rollout_engine.scheduling.sequence import Cohort, Sequence

Precedence = tuple[int, int, int]  # the wave, the ordering's priority, and the rank

_FULL_WAVE = 1 << 24
_SCORES_WAVE = -1  # before rollouts: scores are brief, and a weight update waits for them


class Queue:
    """The ordering applies within a wave, and no wave overtakes an earlier one, so none starves.

    When nobody waits, the next groups to have arrived become a wave, of up to `wave_sequences` and
    `wave_pages` of stems. So a long queue adds nothing to the cost of a step.
    """

    def __init__(self, ordering: Ordering, wave_sequences: int, wave_pages: int) -> None:
        self._ordering = ordering
        self._wave_sequences, self._wave_pages = wave_sequences, wave_pages
        self._waves, self._pushes = count(), count()
        self.clear()

    def clear(self) -> None:
        self._backlog: deque[tuple[int, list[Sequence]]] = deque()  # with their shares of a wave
        self._backlog_share = 0
        self._heap: list[tuple[Precedence, int, Sequence]] = []
        self._latest: dict[Cohort, dict[Sequence, int]] = {}  # each one's push that still counts

    def precedence(self, sequence: Sequence) -> Precedence:
        """Of any sequence that has joined a wave, running or not. Lower goes first."""
        wave = sequence.cohort.wave
        assert wave is not None
        return wave, self._ordering.priority(sequence), sequence.rank

    def add(self, ready: list[Sequence], group_size: int) -> None:
        """`ready` are those of a cohort that follow no leader."""
        cohort = ready[0].cohort
        if ready[0].unscored:
            cohort.wave = _SCORES_WAVE
        if cohort.wave is None:
            share = max(
                _FULL_WAVE * group_size // self._wave_sequences,
                _FULL_WAVE * pages_for(ready[0].stem_length) // self._wave_pages,
            )
            self._backlog.append((share, ready))
            self._backlog_share += share
        else:
            for sequence in ready:
                self.push(sequence)

    def push(self, sequence: Sequence) -> None:
        number = self._latest.setdefault(sequence.cohort, {})[sequence] = next(self._pushes)
        heapq.heappush(self._heap, (self.precedence(sequence), number, sequence))

    def reorder(self, cohort: Cohort) -> None:
        for sequence in list(self._latest.get(cohort, ())):
            self.push(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Its entries leave when they reach the top, so it costs the same in any queue."""
        waiting = self._latest.get(sequence.cohort, {})
        if waiting.pop(sequence, None) is not None and not waiting:
            del self._latest[sequence.cohort]

    def head(self) -> Sequence | None:
        while self._heap or self._backlog:
            if not self._heap:
                self._open_wave()
                continue
            _, number, sequence = self._heap[0]
            if self._latest.get(sequence.cohort, {}).get(sequence) == number:
                return sequence
            heapq.heappop(self._heap)
        return None

    def _open_wave(self) -> None:
        # In equal parts, or the last groups of a call might be too few to be put in any order.
        parts = max(1, -(-self._backlog_share // _FULL_WAVE))
        wave, rest = next(self._waves), self._backlog_share - self._backlog_share // parts
        while self._backlog and (self._backlog_share > rest or not rest):
            share, ready = self._backlog.popleft()
            self._backlog_share -= share
            ready[0].cohort.wave = wave
            for sequence in ready:
                if not sequence.finish_reason:
                    self.push(sequence)
