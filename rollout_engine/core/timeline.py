"""When each rollout waited, ran and ended: the picture of a step's long tail."""

import os
import time
from dataclasses import dataclass
from typing import Any

from rollout_engine.core.jobs import Job
from rollout_engine.outputs import FinishReason
from rollout_engine.scheduling.sequence import Sequence


@dataclass(slots=True)
class Bar:
    """One rollout. Times are seconds since the recording began."""

    group: int
    """Counted from 0, in order of arrival."""
    queued: float
    first_token: float | None = None
    finished: float | None = None
    tokens: int = 0
    finish_reason: FinishReason | None = None


class Timeline:
    """The rollouts that were queued during `with engine.record_timeline()`."""

    def __init__(self) -> None:
        self.bars: list[Bar] = []
        self.updates: list[tuple[float, int]] = []
        """The time and the version of each weight update."""
        self.seconds = 0.0
        """Until the last event."""
        self._start = time.perf_counter()
        self._groups = 0
        self._live: dict[Sequence, Bar] = {}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Draws it, in the format that the file's extension names. Needs matplotlib."""
        from rollout_engine.core.timeline_plot import draw

        draw(self.bars, self.updates, self.seconds).savefig(path, dpi=120)

    def opened(self, job: Job[Any]) -> None:
        now = self._tick()
        for group in job.rollout_groups():
            if any(sequence in self._live for sequence in group):  # carried over
                continue
            for sequence in group:
                self.bars.append(self._live.setdefault(sequence, Bar(self._groups, now)))
            self._groups += 1
            self.advanced([sequence for sequence in group if sequence.finish_reason])

    def advanced(self, sequences: list[Sequence]) -> None:
        now = self._tick()
        for sequence in sequences:
            if bar := self._live.get(sequence):
                bar.tokens = sequence.recorded
                if bar.first_token is None and bar.tokens:
                    bar.first_token = now
                if sequence.finish_reason:
                    bar.finished, bar.finish_reason = now, sequence.finish_reason
                    del self._live[sequence]

    def updated(self, version: int) -> None:
        self.updates.append((self._tick(), version))

    def _tick(self) -> float:
        self.seconds = time.perf_counter() - self._start
        return self.seconds
