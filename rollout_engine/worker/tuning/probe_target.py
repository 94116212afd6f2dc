"""A target that stands in front of the real one, and watches what the kernels ask of it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rollout_engine.kernels.cuda.target import FLOAT_POISON, Candidate, Step, Target
from rollout_engine.kernels.protocol import Memory
from rollout_engine.worker.tuning.timers import Timer


class ProbeTarget(Target):
    def __init__(self, real: Target, timer: Timer) -> None:
        self._real, self._timer = real, timer
        self.device, self.capability = real.device, real.capability
        self.shared_bytes, self.multiprocessors = real.shared_bytes, real.multiprocessors
        self.only_compiles = False
        self.start()

    def start(self, case: str | None = None, candidate: str = "") -> None:
        """Forgets what it saw. From now on `case` gets `candidate`, and is timed."""
        self.choices = {} if case is None else {case: candidate}
        self._timed_case = case
        self.cases: dict[str, list[str]] = {}  # that were asked for, with their candidates
        self.kernels: list[str] = []  # that were launched

    def choose(self, case: str, candidates: Sequence[Candidate]) -> Candidate:
        self.cases[case] = [repr(candidate) for candidate in candidates]
        return super().choose(case, candidates)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **meta: Any) -> None:
        self.kernels.append(kernel.__name__)
        if self.only_compiles:
            self._real.precompile(kernel, grid, *arguments, **meta)
        else:
            super().launch(kernel, grid, *arguments, **meta)

    def submit(self, work: Callable[[], object]) -> None:
        if self._timed_case in self.cases:  # no earlier launch can depend on the choice
            work = partial(self._timer.run, work)
        if not self.only_compiles:
            self._real.submit(work)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Filled, or a kernel that wrote nothing would find the last one's right results in it.

        Integers are zero, which is a safe index while launches are only compiled.
        """
        buffer = super().empty(shape, dtype)
        buffer.flatten().view(torch.uint8).fill_(FLOAT_POISON if dtype.is_floating_point else 0)
        return buffer

    def allocate(self, memory: Memory, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """From torch's pool, so that it is freed with the probe that asked for it."""
        return self.empty(shape, dtype)

    def wait(self) -> None:
        self._real.wait()

    def capture(self, step: Step) -> Step:
        return self._real.capture(step)

    def release(self, memory: Memory) -> None:
        """It keeps no memory of its own."""

    def reserve(self, memory: Memory) -> None:
        """It keeps no memory of its own."""

    def free_and_total_bytes(self) -> tuple[int, int]:
        return self._real.free_and_total_bytes()
