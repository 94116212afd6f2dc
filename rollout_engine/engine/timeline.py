"""When each rollout waited, ran and ended: the picture of a step's long tail."""

import os
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollout_engine.outputs import FinishReason
from rollout_engine.requests.events import Event, RequestAdded, RequestFinished, TokensAdded
from rollout_engine.scheduler.sequence import Sequence

_WAITING = "queued or prefilling"
_COLOURS = {
    _WAITING: "#d5d8dc",
    "stop": "#2471a3",
    "length": "#e67e22",
    "pruned": "#7d3c98",
    "aborted": "#c0392b",
    "unfinished": "#707b7c",
}
_TAIL_SHARE = 0.9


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
        _draw(self.bars, self.updates, self.seconds).savefig(path, dpi=120)

    def on_event(self, event: Event) -> None:
        now = self._tick()
        if isinstance(event, RequestAdded):
            for group in event.request.rollout_groups():
                self._add_bars(group, now)
        elif isinstance(event, TokensAdded):
            self._update_bars(event.sequences, now)
        elif isinstance(event, RequestFinished):
            self._update_bars(event.request.sequences(), now)
        else:
            self.updates.append((now, event.version))

    def _add_bars(self, group: list[Sequence], now: float) -> None:
        if any(sequence in self._live for sequence in group):  # it is carried over
            return
        for sequence in group:
            self.bars.append(self._live.setdefault(sequence, Bar(self._groups, now)))
        self._groups += 1
        self._update_bars([sequence for sequence in group if sequence.finish_reason], now)

    def _update_bars(self, sequences: Iterable[Sequence], now: float) -> None:
        for sequence in sequences:
            if bar := self._live.get(sequence):
                bar.tokens = sequence.recorded
                if bar.first_token is None and bar.tokens:
                    bar.first_token = now
                if sequence.finish_reason:
                    bar.finished, bar.finish_reason = now, sequence.finish_reason
                    del self._live[sequence]

    def _tick(self) -> float:
        self.seconds = time.perf_counter() - self._start
        return self.seconds


def _draw(bars: list[Bar], updates: list[tuple[float, int]], seconds: float) -> Any:
    """Without pyplot, so the caller's figures and back end are left alone."""
    try:
        from matplotlib.collections import PolyCollection
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("drawing a timeline needs matplotlib: pip install matplotlib") from error

    figure = Figure(figsize=(9, min(3 + len(bars) / 40, 9)), layout="constrained")
    axes = figure.subplots()
    boxes = defaultdict(list)
    for row, bar in enumerate(bars):
        end = seconds if bar.finished is None else bar.finished
        start = end if bar.first_token is None else bar.first_token
        boxes[_WAITING].append(_box(row, bar.queued, start))
        boxes[bar.finish_reason or "unfinished"].append(_box(row, start, end))
    for label, colour in _COLOURS.items():
        if boxes[label]:
            axes.add_collection(
                PolyCollection(boxes[label], facecolors=colour, linewidths=0, label=label)
            )
    for index, (moment, _) in enumerate(updates):
        axes.axvline(moment, color="#1e8449", linewidth=1, label=None if index else "weight update")

    title = f"{len(bars):,} rollouts, {sum(bar.tokens for bar in bars):,} tokens in {seconds:.3g} s"
    if ends := [bar.finished for bar in bars if bar.finished is not None]:
        tail = float(np.quantile(ends, _TAIL_SHARE, method="inverted_cdf"))
        axes.axvline(tail, color="black", linewidth=1, linestyle="--", label="90% finished")
        title += f"; the last tenth takes {max(ends) - tail:.3g} s more"
    axes.set(title=title, xlabel="seconds", ylabel="rollout, in order of arrival")
    axes.set(xlim=(0, seconds * 1.01 or 1), ylim=(max(len(bars), 1), 0))
    if bars:
        figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return figure


def _box(row: int, start: float, end: float) -> list[tuple[float, float]]:
    top, bottom = row + 0.1, row + 0.9
    return [(start, top), (end, top), (end, bottom), (start, bottom)]
