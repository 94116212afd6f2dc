"""Runs the stages in worker processes, each stage within its own share of the time.

A worker is replaced after a crash, a hang or a fault on the GPU. What a stage leaves unfinished is
tried again after the last stage, in whatever time is left.
"""

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from rollout_engine.selftest.entries import UNFINISHED, Entry, Outcome, Stage
from rollout_engine.selftest.subject import Subject

_WORKER = (sys.executable, "-m", "rollout_engine.selftest.worker")
_LONGEST_SHARE = 3 / 4  # of a stage's time, for one entry while others wait for it


class Supervisor:
    """`processes` run side by side where the entries allow it. They keep caches in `folder`."""

    def __init__(self, subject: Subject, processes: int, folder: str) -> None:
        self._arguments = subject.backend, subject.device, folder
        self._processes = processes
        self._spare: _Worker | None = None

    def run(
        self, entries: Sequence[Entry], seconds: float, spent: float = 0
    ) -> Generator[Outcome, None, None]:
        """Each outcome as it changes. `spent` of the `seconds` have passed, in the first stage."""
        deadline = time.monotonic() + seconds - spent
        left = {entry.name: entry for entry in entries}
        try:
            for _ in range(2):
                stages = [stage for stage in Stage if any(e.stage is stage for e in left.values())]
                for index, stage in enumerate(stages):
                    share = stage.seconds / sum(later.seconds for later in stages[index:])
                    remaining = deadline - time.monotonic()
                    # After a slow build, the first stage still gets some of what remains.
                    budget = max(share * (remaining + spent) - spent, share * remaining / 2)
                    spent = 0
                    own = [entry for entry in left.values() if entry.stage is stage]
                    for outcome in self._run_stage(own, budget):
                        entry = left.pop(outcome["name"])
                        if outcome["status"] in UNFINISHED:
                            left[entry.name] = entry  # now last, behind those that never started
                        yield outcome
        finally:
            if self._spare:
                self._spare.stop()

    def _run_stage(self, entries: Sequence[Entry], seconds: float) -> Iterator[Outcome]:
        deadline = time.monotonic() + seconds
        runs = [deque(run) for _, run in groupby(entries, lambda entry: entry.alone)]
        for queue in runs:
            yield from self._run_queue(queue, deadline, _LONGEST_SHARE * seconds, queue is runs[-1])

    def _run_queue(
        self, queue: deque[Entry], deadline: float, longest: float, is_last: bool
    ) -> Iterator[Outcome]:
        processes = 1 if queue[0].alone else self._processes
        workers: list[_Worker] = []
        try:
            while (queue and time.monotonic() < deadline) or any(w.entry for w in workers):
                while queue and time.monotonic() < deadline:
                    idle = next((worker for worker in workers if not worker.entry), None)
                    if not idle and len(workers) == processes:
                        break
                    if not idle:
                        workers.append(idle := self._new_worker())
                    idle.begin(queue.popleft(), processes)

                others_wait = not is_last or (queue and processes == 1)
                ends = {
                    worker: min(deadline, worker.began + longest) if others_wait else deadline
                    for worker in workers
                    if worker.entry
                }
                timeout = max(0, min(ends.values(), default=0) - time.monotonic())
                ready = select.select(list(ends), [], [], timeout)[0]
                for worker, end in ends.items():
                    if worker in ready:
                        yield worker.read()
                    elif time.monotonic() >= end:
                        yield worker.time_out()
                workers = [worker for worker in workers if not worker.stopped]
        finally:
            for worker in workers:
                worker.stop()

    def _new_worker(self) -> "_Worker":
        """Importing torch takes seconds, so where there are cores to spare, it is done ahead."""
        worker = self._spare or _Worker(self._arguments)
        self._spare = _Worker(self._arguments) if self._processes > 2 else None
        return worker


class _Worker:
    def __init__(self, arguments: Sequence[str]) -> None:
        self.entry: Entry | None = None  # the one that it is running
        self.began = 0.0
        self.stopped = False
        self._figures: dict[str, Any] = {}
        self._log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        self._process = subprocess.Popen(
            [*_WORKER, *arguments],
            env=os.environ | {"HF_HUB_OFFLINE": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            bufsize=0,  # or a line could wait in the buffer, unseen by select
            start_new_session=True,  # so that what it starts can be ended with it
        )
        assert self._process.stdin and self._process.stdout
        self._requests, self._results = self._process.stdin, self._process.stdout

    def fileno(self) -> int:
        return self._results.fileno()

    def begin(self, entry: Entry, processes: int) -> None:
        self.entry, self.began, self._figures = entry, time.monotonic(), {}
        with suppress(BrokenPipeError):  # `read` reports how it ended
            self._requests.write(f"{entry.name} {processes}\n".encode())

    def read(self) -> Outcome:
        line = self._results.readline()
        if not line.endswith(b"\n"):
            return self._abandon("failed", f"the process ended with status {self._process.wait()}")
        message = json.loads(line)
        if message.pop("last", False):
            self.stop()
        return self._outcome(message)

    def time_out(self) -> Outcome:
        self._process.terminate()  # on which it logs where each of its threads is
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0.5)
        return self._abandon("timed out", f"no result within {time.monotonic() - self.began:.0f} s")

    def stop(self) -> None:
        if self.stopped:
            return
        self.stopped = True
        with suppress(ProcessLookupError, PermissionError):  # macOS refuses once all have ended
            os.killpg(self._process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # a process that is stuck in the driver lingers
            self._process.wait(5)
        for file in (self._requests, self._results, self._log):
            file.close()

    def _abandon(self, status: str, cause: str) -> Outcome:
        self._log.seek(0)
        error = self._log.read()[-8000:] + cause
        self.stop()
        return self._outcome({"status": status, "error": error})

    def _outcome(self, message: Mapping[str, Any]) -> Outcome:
        """With all the figures that the entry has given so far."""
        assert self.entry
        self._figures |= message.get("figures", {})
        outcome = {"name": self.entry.name, "stage": self.entry.stage.label, **message}
        if self._figures:
            outcome["figures"] = dict(self._figures)
        if outcome["status"] != "running":
            self.entry = None
        return outcome | {"seconds": round(time.monotonic() - self.began, 1)}
