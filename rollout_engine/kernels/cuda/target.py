"""Where the kernels run: a GPU, or Triton's interpreter on the CPU."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from rollout_engine.host import usable_memory
from rollout_engine.kernels.arena import Arena
from rollout_engine.kernels.protocol import Memory

Step = Callable[[], Tensor]
Candidate = TypeVar("Candidate")


class Target(ABC):
    """All of a forward pass goes through `submit`, so that any target can capture it."""

    device: torch.device
    shared_bytes: int  # that one program may use
    multiprocessors: int
    capability: tuple[int, int]

    @property
    def has_fp8(self) -> bool:
        return self.capability >= (8, 9)

    @property
    def has_tma(self) -> bool:
        return self.capability >= (9, 0)

    def choose(self, case: str, candidates: Sequence[Candidate]) -> Candidate:
        """One of a kernel's configurations, which must all give the same bits.

        `case` names the kernel and all that its speed depends on. The first candidate is the
        canonical one, and serves until another has been timed and found equal to it.
        """
        return candidates[0]

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **meta: Any) -> None:
        # Contraction would let the compiler round one kernel differently from another.
        self.submit(partial(kernel[grid], *arguments, enable_fp_fusion=False, **meta))

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def host_buffer(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=self.device.type == "cuda")

    @abstractmethod
    def submit(self, work: Callable[[], object]) -> None:
        """`work` queues operations on the calling thread's stream."""

    @abstractmethod
    def wait(self) -> None:
        """Until that stream is idle."""

    @abstractmethod
    def capture(self, step: Step) -> Step:
        """Records `step` without running it. A replay reads and writes the same addresses."""

    @abstractmethod
    def allocate(self, memory: Memory, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Uninitialised, at an address that outlasts `release`."""

    @abstractmethod
    def release(self, memory: Memory) -> None: ...

    @abstractmethod
    def reserve(self, memory: Memory) -> None: ...

    @abstractmethod
    def free_and_total_bytes(self) -> tuple[int, int]: ...


class Interpreter(Target):
    """Has an H100's shared memory, and so its tiles."""

    device = torch.device("cpu")
    shared_bytes = 227 << 10
    multiprocessors = 2
    capability = (9, 0)

    _lock = threading.Lock()  # the interpreter's state is global

    def __init__(self) -> None:
        self._arenas: dict[Memory, Arena] = {"weights": Arena(), "cache": Arena()}
        self._recording: list[Callable[[], object]] | None = None

    def submit(self, work: Callable[[], object]) -> None:
        if self._recording is not None:
            self._recording.append(work)
            return
        with self._lock, np.errstate(all="ignore"):  # infinities and NaN are meant
            work()

    def wait(self) -> None:
        """Work is done when it is submitted."""

    def capture(self, step: Step) -> Step:
        recording = self._recording = []
        try:
            result = step()
        finally:
            self._recording = None

        def replay() -> Tensor:
            for work in recording:
                self.submit(work)
            return result

        return replay

    def allocate(self, memory: Memory, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._arenas[memory].tensor(shape, dtype)

    def release(self, memory: Memory) -> None:
        self._arenas[memory].release()

    def reserve(self, memory: Memory) -> None:
        """Released pages come back when they are touched."""

    def free_and_total_bytes(self) -> tuple[int, int]:
        return usable_memory(), usable_memory()
