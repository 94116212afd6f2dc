"""The time of a decode step when its threads must share their cores, over its time when alone.

`busy` runs one other process that never rests, and `crowded` runs four threads for each core.
"""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from statistics import median

from bench import MODEL, in_turns
from bench.checkpoint import Checkpoint
from bench.paired import keywords_of, run_cases, spread
from bench.workloads import WORKLOADS
from rollout_engine import RolloutEngine
from rollout_engine.host import usable_cores

ROUNDS = 8
STEPS_IN_A_ROUND = {"tail": 40, "group": 4}

Neighbours = Callable[[], AbstractContextManager[None]]


@contextmanager
def busy_process() -> Iterator[None]:
    command = [sys.executable, "-c", "print(flush=True)\nwhile True: pass"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout
            process.stdout.readline()
            yield
        finally:
            process.kill()


def decoding_engine(workload: str, threads: int) -> RolloutEngine:
    """All of the workload's rollouts are running, and will be until the last round has ended."""
    engine = RolloutEngine.from_pretrained(MODEL, threads=threads, speculation="off")
    job = WORKLOADS[workload].job(Checkpoint(MODEL), 0)
    keywords = keywords_of(replace(job, max_new_tokens=1024))
    for prompt in job.prompts:
        engine.submit(prompt, **keywords)
    while engine.stats().running_sequences < job.n * len(job.prompts):
        engine.step()
    return engine


def step_seconds(engine: RolloutEngine, neighbours: Neighbours, steps: int) -> float:
    with neighbours():
        engine.step()  # OpenMP starts or ends threads if the other engine has another number
        start = time.perf_counter()
        for _ in range(steps):
            engine.step()
        return (time.perf_counter() - start) / steps


def compare(threads_per_core: int, neighbours: Neighbours) -> None:
    for workload, steps in STEPS_IN_A_ROUND.items():
        alone: list[float] = []
        shared: list[float] = []
        with (
            decoding_engine(workload, usable_cores()) as first,
            decoding_engine(workload, threads_per_core * usable_cores()) as second,
        ):
            sides: list[tuple[list[float], RolloutEngine, Neighbours]]
            sides = [(alone, first, nullcontext), (shared, second, neighbours)]
            for index in range(ROUNDS):
                for times, engine, beside in in_turns(sides, index):
                    times.append(step_seconds(engine, beside, steps))
        ratio = spread([a / b for a, b in zip(shared, alone, strict=True)])
        print(f"  {workload}: {ratio} times {1e3 * median(alone):.1f} ms", flush=True)


if __name__ == "__main__":
    cases = {"busy": partial(compare, 1, busy_process), "crowded": partial(compare, 4, nullcontext)}
    run_cases("bench.contention", __doc__, cases)
