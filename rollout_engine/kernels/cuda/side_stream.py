"""A second stream, whose work overlaps that of the calling thread's stream."""

from collections.abc import Callable
from typing import Protocol

import torch

Work = Callable[[], object]


class SideStream(Protocol):
    def submit(self, work: Work) -> None:
        """Queues `work` behind everything that either stream has been given so far."""

    def submit_ahead(self, work: Work) -> None:
        """Queues `work` without waiting for what the calling thread's stream has been given."""

    def join(self) -> None:
        """Makes the calling thread's stream wait for this one. The host does not wait."""


def side_stream(device: torch.device) -> SideStream:
    return GpuStream(device) if device.type == "cuda" else DelayedStream()


class GpuStream:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)

    def submit(self, work: Work) -> None:
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        self.submit_ahead(work)

    def submit_ahead(self, work: Work) -> None:
        with torch.cuda.stream(self._stream):
            work()

    def join(self) -> None:
        torch.cuda.current_stream(self._device).wait_stream(self._stream)


class DelayedStream:
    """For the interpreter. Work runs as late as it may, so that a missing `join` shows."""

    def __init__(self) -> None:
        self._queued: list[Work] = []

    def submit(self, work: Work) -> None:
        self._queued.append(work)

    submit_ahead = submit

    def join(self) -> None:
        while self._queued:
            self._queued.pop(0)()
