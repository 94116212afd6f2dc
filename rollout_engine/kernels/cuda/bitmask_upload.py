"""Brings a step's bitmasks to the device while its forward pass runs.

They are by far the largest part of a step's input: 19 MB for 1,024 draws among 152,000 tokens.
"""

from functools import partial

import torch
from torch import Tensor

from rollout_engine.arrays import Ints
from rollout_engine.kernels.cuda.side_stream import side_stream
from rollout_engine.kernels.cuda.target import Target
from rollout_engine.sampling.bitmask import bitmask_words


class BitmaskUpload:
    """`buffer` holds `rows` bitmasks. It never moves, so graphs can read it."""

    def __init__(self, target: Target, vocabulary: int, rows: int) -> None:
        self._target, self._words = target, bitmask_words(vocabulary)
        self._host, self.buffer = self._allocate(rows)
        self._side = side_stream(target.device)

    def send(self, bitmasks: Ints) -> Tensor:
        """Returns `buffer` if they fit. The draws that read the last ones must have finished."""
        rows = len(bitmasks)
        if rows > len(self.buffer):
            # New memory may be what the queued forward pass still uses, so this copy follows it.
            host, device = self._allocate(rows)
            host.numpy()[:] = bitmasks
            return device.copy_(host, non_blocking=True)
        if rows:
            host, device = self._host[:rows], self.buffer[:rows]
            host.numpy()[:] = bitmasks
            self._side.submit_ahead(partial(device.copy_, host, non_blocking=True))
            self._side.join()
        return self.buffer

    @torch.inference_mode(False)  # or its buffers could not be written outside that mode
    def _allocate(self, rows: int) -> tuple[Tensor, Tensor]:
        shape = rows, self._words
        return self._target.host_buffer(shape, torch.int32), self._target.empty(shape, torch.int32)
