"""Where the kernels run: a GPU, or Triton's interpreter on the CPU."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor
from triton.runtime.interpreter import interpreter_builder

from rollout_engine.host import usable_memory
from rollout_engine.kernels.arena import Arena
from rollout_engine.kernels.protocol import Memory

Step = Callable[[], Tensor]
Candidate = TypeVar("Candidate")

# Contraction would let the compiler round one kernel differently from another.
_OPTIONS = {"enable_fp_fusion": False}

# Repeated, these bytes are a NaN of any floating type, and an integer that is far below zero.
FLOAT_POISON, _INTEGER_POISON = 0xFF, 0xA5


class Marker(Protocol):
    """A point in a stream, as `torch.cuda.Event` is."""

    def synchronize(self) -> None:
        """Makes the host wait for it."""

    def wait(self, stream: Any = None) -> None:
        """Makes a stream wait for it."""


class _Reached:
    def synchronize(self) -> None: ...

    def wait(self, stream: Any = None) -> None: ...


class Target(ABC):
    """All of a forward pass goes through `submit`, so that any target can capture it."""

    device: torch.device
    shared_bytes: int  # that one program may use
    multiprocessors: int
    capability: tuple[int, int]
    choices: Mapping[str, str] = MappingProxyType({})  # the repr of a candidate, for some cases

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
        if chosen := self.choices.get(case):
            return next((each for each in candidates if repr(each) == chosen), candidates[0])
        return candidates[0]

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **meta: Any) -> None:
        self.submit(partial(kernel[grid], *arguments, **_OPTIONS, **meta))

    def precompile(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **meta: Any) -> None:
        """Compiles what `launch` would run."""
        self.submit(partial(kernel.warmup, *arguments, grid=grid, **_OPTIONS, **meta))

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def host_buffer(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=self.device.type == "cuda")

    def mark(self) -> Marker:
        """The end of the work that this thread has queued. Without a GPU, that work is done."""
        return _Reached()

    def follow(self, marker: Marker) -> None:
        """Queues this thread's later work behind the marker, which may be in another stream."""
        marker.wait()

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
    """Has an H100's shared memory, and so its tiles.

    A GPU promises neither an order of programs nor the contents of fresh memory. So programs run
    in a shuffled order here, and `empty` is filled with poison.
    """

    device = torch.device("cpu")
    shared_bytes = 227 << 10
    multiprocessors = 2
    capability = (9, 0)

    _lock = threading.RLock()  # the interpreter's state is global

    def __init__(self) -> None:
        self._arenas: dict[Memory, Arena] = {"weights": Arena(), "cache": Arena()}
        self._recording: list[Callable[[], object]] | None = None
        self._order = np.random.default_rng(0)
        # Triton would spend a third of its time on tests for overflow whose results it discards.
        options = interpreter_builder.options
        interpreter_builder.options = replace(options, sanitize_overflow=options.debug)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        buffer = super().empty(shape, dtype)
        poison = FLOAT_POISON if dtype.is_floating_point else _INTEGER_POISON
        # It is submitted so that each replay of a captured step starts from poison too.
        self.submit(partial(buffer.flatten().view(torch.uint8).numpy().fill, poison))
        return buffer

    def submit(self, work: Callable[[], object]) -> None:
        if self._recording is not None:
            self._recording.append(work)
            return
        # Infinities and NaN are meant.
        with self._lock, np.errstate(all="ignore"), _shuffled_programs(self._order):
            work()

    def precompile(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **meta: Any) -> None:
        """Nothing is compiled here."""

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


@contextmanager
def _shuffled_programs(generator: np.random.Generator) -> Iterator[None]:
    """Triton's interpreter counts through a grid in order. Each step gets another program's ids."""
    builder, previous = interpreter_builder, interpreter_builder.set_grid_idx
    remaining: list[int] = []

    def start_program(*ids: int) -> None:
        if not any(ids):
            remaining[:] = generator.permutation(math.prod(builder.grid_dim)).tolist()
        builder.grid_idx = tuple(map(int, np.unravel_index(remaining.pop(), builder.grid_dim)))

    builder.set_grid_idx = start_program
    try:
        yield
    finally:
        builder.set_grid_idx = previous
