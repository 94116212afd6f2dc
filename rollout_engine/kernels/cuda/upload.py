"""Brings a step's arrays to the device in one copy."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from rollout_engine.arrays import Ints
from rollout_engine.kernels.cuda.target import Target

_ALIGNMENT = 4  # words. Triton compiles another kernel for a pointer that is not 16-byte aligned
_COPY_UNIT = 512  # words. Steps then copy equal sizes, and need not slice the buffers again


class Upload:
    """It alternates between two pinned buffers, so the last step's copy may still be queued."""

    def __init__(self, target: Target, words: int = 0) -> None:
        self._target = target
        self._turn = 0
        self._views: tuple[int, Tensor, list[Tensor]]  # the last copy's size, target and sources
        self._allocate(words)

    def send(self, arrays: Sequence[Ints]) -> list[Tensor]:
        """Flat views, for the work that is queued before the next call."""
        starts = self.copy(arrays)
        return [self.buffer[at : at + array.size] for at, array in zip(starts, arrays, strict=True)]

    def copy(self, arrays: Sequence[Ints]) -> list[int]:
        """Returns where each array starts in `buffer`. The call before the last must have finished.

        An array's address follows from the sizes of those before it, until the buffer has to grow.
        """
        *starts, end = accumulate([a.size + -a.size % _ALIGNMENT for a in arrays], initial=0)
        if end > self._capacity:
            self._allocate(2 * end)
        self._turn = 1 - self._turn
        words = self._staging[self._turn]
        for start, array in zip(starts, arrays, strict=True):
            words[start : start + array.size] = array.ravel()
        if (size := min(end + -end % _COPY_UNIT, self._capacity)) != self._views[0]:
            self._views = size, self.buffer[:size], [host[:size] for host in self._hosts]
        self._views[1].copy_(self._views[2][self._turn], non_blocking=True)
        return starts

    @torch.inference_mode(False)  # or its buffers could not be written outside that mode
    def _allocate(self, words: int) -> None:
        self._hosts = [self._target.host_buffer((words,), torch.int32) for _ in range(2)]
        self.buffer = self._target.empty((words,), torch.int32)
        self._staging, self._capacity = [host.numpy() for host in self._hosts], words
        self._views = words, self.buffer, self._hosts
