"""Measures how long a device works on some launches."""

import time
from collections.abc import Callable
from typing import Protocol

import torch

_FLUSH_BYTES = 256 << 20  # over twice the L2 cache of any GPU
_HEAD_START_CYCLES = 600_000  # about 0.3 ms, several times what Python takes to launch a kernel


class Timer(Protocol):
    repeats: int  # of a measurement, of which the least counts

    def run(self, work: Callable[[], object]) -> None:
        """Times what `work` queues on the current stream."""

    def take_seconds(self) -> float:
        """The total since the last call."""


class GpuTimer:
    """Times launches as a graph would run them: without the host's delays, on weights not in L2."""

    repeats = 3

    def __init__(self, device: torch.device) -> None:
        self._flush = torch.zeros(_FLUSH_BYTES // 4, dtype=torch.float32, device=device)
        self._events: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    def run(self, work: Callable[[], object]) -> None:
        if not self._events:
            self._flush.sum()  # a write would leave lines for the timed kernel to write back
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # The GPU spins until the host has queued the launch and both events behind it.
        torch.cuda._sleep(_HEAD_START_CYCLES)
        start.record()
        work()
        end.record()
        self._events.append((start, end))

    def take_seconds(self) -> float:
        events, self._events = self._events, []
        for _, end in events:
            end.synchronize()
        return float(sum(start.elapsed_time(end) for start, end in events)) / 1000


class HostTimer:
    """For the interpreter, whose times say nothing of a GPU's."""

    repeats = 1

    def __init__(self) -> None:
        self._seconds = 0.0

    def run(self, work: Callable[[], object]) -> None:
        start = time.perf_counter()
        work()
        self._seconds += time.perf_counter() - start

    def take_seconds(self) -> float:
        seconds, self._seconds = self._seconds, 0.0
        return seconds


def timer_for(device: torch.device) -> Timer:
    return GpuTimer(device) if device.type == "cuda" else HostTimer()
