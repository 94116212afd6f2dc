"""Times kernels as a decode step runs them: back to back in a graph, with no host in between."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from tqdm import tqdm

from rollout_engine.arrays import ceil_div
from rollout_engine.config import EngineConfig
from rollout_engine.selftest import probes
from rollout_engine.selftest.sizes import sizes_for
from rollout_engine.selftest.subject import Subject

Call = Callable[[], object]
CHOSEN = "chosen"  # the configuration that an engine would run


@dataclass(frozen=True)
class Launch:
    kernel: Any
    arguments: tuple[Any, ...]  # which keep its buffers alive
    meta: dict[str, Any]


class KernelTimer:
    """Each method takes several calls that do the same work on other bytes, and times one."""

    def __init__(self, subject: Subject) -> None:
        from rollout_engine.worker.cuda_backend import open_target  # needs Triton
        from rollout_engine.worker.cuda_kernels import cuda_kernels

        self._device, self._sizes = subject.device, sizes_for(subject)
        self.target = open_target(torch.device(subject.device))
        rows = max(self._sizes.prefill_tokens)
        self.kernels = cuda_kernels(self.target, EngineConfig(), torch.bfloat16, rows)

    def copies(self, nbytes: int) -> int:
        """Of data of this size, so that none is still in the L2 cache when its turn comes again."""
        return max(1, ceil_div(self._sizes.uncached_bytes, nbytes))

    def library(self, calls: Sequence[Call]) -> float:
        """The microseconds of a call of torch's."""
        return self._microseconds([partial(self.target.submit, call) for call in calls], len(calls))

    def ours(self, calls: Sequence[Call], without: str | None = None) -> float:
        """The microseconds of a call's launches, but for the kernels of the module `without`."""
        launches = [launch for call in calls for launch in self._launches(call)]
        every = [partial(self.target.launch, x.kernel, *x.arguments, **x.meta) for x in launches]
        for launch in every:  # what is left out has then written its results
            launch()
        timed = [
            run for run, x in zip(every, launches, strict=True) if x.kernel.fn.__module__ != without
        ]
        return self._microseconds(timed, len(calls))

    def candidates(self, calls: Sequence[Call], without: str | None = None) -> dict[str, Any]:
        """`ours` for each configuration, or the error of one that does not compile or fit."""
        times: dict[str, Any] = {}
        for name, choices in self._configurations(calls[0]).items():
            try:
                with mock.patch.object(self.target, "choices", choices):
                    times[name] = self.ours(calls, without)
            except Exception as error:
                if name == CHOSEN:
                    raise
                times[name] = f"{type(error).__name__}: {error}"[:200]
        return times

    def compile(self, calls: Iterable[Call]) -> None:
        """Every configuration of each, on all cores."""
        from rollout_engine.worker.tuning.compilation import compile_in_parallel  # needs Triton

        def ask_for_kernels() -> None:
            for call in calls:
                for choices in self._configurations(call).values():
                    with mock.patch.object(self.target, "choices", choices):
                        for x in self._launches(call):
                            self.target.precompile(x.kernel, *x.arguments, **x.meta)

        with tqdm(desc="Compiling", total=0) as bar:
            compile_in_parallel(ask_for_kernels, bar)

    def _configurations(self, call: Call) -> dict[str, Mapping[str, str]]:
        """The target's own choices, then those that differ from them in one candidate."""
        target = self.target
        with mock.patch.object(target, "choose", wraps=target.choose) as choose:
            self._launches(call)
        found = {CHOSEN: target.choices}
        for case, candidates in (asked.args for asked in choose.call_args_list):
            for rival in (c for c in candidates if c != target.choose(case, candidates)):
                found[f"{case.partition(' ')[0]} {rival!r}"] = {**target.choices, case: repr(rival)}
        return found

    def _launches(self, call: Call) -> list[Launch]:
        """Those that it asks for. None is run."""
        launches: list[Launch] = []

        def note(kernel: Any, *arguments: Any, **meta: Any) -> None:
            launches.append(Launch(kernel, arguments, meta))

        with mock.patch.object(self.target, "launch", note):
            call()
        return launches

    def _microseconds(self, work: Sequence[Call], calls: int) -> float:
        def step() -> Tensor:
            for part in work:
                part()
            return torch.empty(0)

        step()  # a capture may not compile, or set a library up
        replay = self.target.capture(step)
        once = probes.seconds(replay, self._device)
        replays = int(self._sizes.timing_seconds / once)

        def sample() -> float:
            return probes.seconds(lambda: [replay() for _ in range(replays + 1)], self._device)

        samples = (sample() for _ in range(min(3, self._sizes.repeats)))
        return round(1e6 * median(samples) / (replays + 1) / calls, 2)
