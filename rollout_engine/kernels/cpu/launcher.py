"""Runs native operations at once, or records them to replay as one program."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout_engine import _native
from rollout_engine.kernels.arena import Arena
from rollout_engine.kernels.protocol import ArrayFunction, RowFunction, TorchFunction


def view_of(tensor: Tensor) -> NDArray[Any]:
    """It shares the memory but does not keep the tensor, whose death frees a recorded buffer."""
    return tensor.detach().numpy()


class _Recording:
    """Programs and their buffers. A result that the model drops is reused, so it stays in cache."""

    def __init__(self, device: _native.Device, arena: Arena) -> None:
        self.program = _native.Program(device)
        # Each stage takes a number of rows, and returns how many go on to the next.
        self.stages: list[Callable[[int], int]] = [self.program.run]
        self._arena = arena
        self._dropped: defaultdict[tuple[int, int], list[NDArray[np.float32]]] = defaultdict(list)

    def buffer(self, shape: tuple[int, int]) -> Tensor:
        dropped = self._dropped[shape]
        array = dropped.pop() if dropped else self._arena.zeros(shape, np.float32)
        tensor = torch.from_numpy(array)
        weakref.finalize(tensor, dropped.append, array)
        return tensor


class Launcher:
    def __init__(self, device: _native.Device, arena: Arena) -> None:
        self._device = device
        self._arena = arena
        self._recording: _Recording | None = None

    def buffer(self, shape: tuple[int, int]) -> Tensor:
        if self._recording:
            return self._recording.buffer(shape)
        return torch.empty(shape, dtype=torch.float32, device="cpu")

    def launch(self, operation: Callable[..., None], shape: tuple[int, int], *args: Any) -> Tensor:
        """Calls a method of `Program` whose last argument is its result, of `shape`."""
        return self.launch_into(operation, self.buffer(shape), *args)

    def launch_into(self, operation: Callable[..., None], result: Tensor, *args: Any) -> Tensor:
        program = self._recording.program if self._recording else _native.Program(self._device)
        views = (view_of(a) if isinstance(a, Tensor) else a for a in (*args, result))
        operation(program, *views)
        if not self._recording:
            program.run(len(result))
        return result

    def call(self, function: TorchFunction, x: Tensor, columns: int) -> Tensor:
        """Ends the program that is being recorded, and begins another."""
        y = self.buffer((len(x), columns))
        if recording := self._recording:
            recording.program = _native.Program(self._device)
            recording.stages.append(partial(_call_on_rows, function, y.detach(), x.detach()))
            recording.stages.append(recording.program.run)
        else:
            function(y, x)
        return y

    def capture(self, function: RowFunction, example: Tensor) -> ArrayFunction:
        inputs = np.zeros_like(example.numpy())
        self._recording = _Recording(self._device, self._arena)
        try:
            stages = self._recording.stages
            outputs = function(torch.from_numpy(inputs)).numpy()
        finally:
            self._recording = None

        def replay(x: NDArray[Any]) -> NDArray[np.float32]:
            rows = len(x)
            inputs[:rows] = x
            for stage in stages:
                rows = stage(rows)
            return outputs[:rows]

        return replay


def _call_on_rows(function: TorchFunction, y: Tensor, x: Tensor, rows: int) -> int:
    function(y[:rows], x[:rows])
    return rows
