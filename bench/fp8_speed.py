"""FP8 weights and narrow caches beside bf16 weights with an fp32 cache, and llama.cpp's q8_0."""

import os
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from statistics import median

from bench import MODEL, in_turns, peers
from bench.checkpoint import Checkpoint
from bench.engines import OURS, Setup, WorkerProcess, set_up_on_cpu
from bench.harness import checked_run
from bench.paired import run_cases, spread
from bench.results import Run
from bench.workloads import WARM_UP, WORKLOADS
from rollout_engine.host import usable_cores

PEER = "llamacpp-q8_0"
PLAIN = "bfloat16/float32"  # the weights' type, and the cache's


def _set_up(name: str, checkpoint: Checkpoint) -> Setup:
    setup = set_up_on_cpu(name if name == PEER else OURS, peers.default_cache(), checkpoint.folder)
    return setup if name == PEER else replace(setup, arguments=("cpu", *name.split("/")))


def compare(workload: str, others: list[str], rounds: int) -> None:
    checkpoint = Checkpoint(MODEL)
    runs: dict[str, list[Run]] = {name: [] for name in [PLAIN, *others]}
    with ExitStack() as stack:
        workers = {}
        for name in runs:
            process = WorkerProcess(_set_up(name, checkpoint), usable_cores())
            workers[name] = stack.enter_context(closing(process))
            process.wait_until_loaded()
            process.run(WARM_UP.job(checkpoint, 0))
        for index in range(rounds):
            job = WORKLOADS[workload].job(checkpoint, index)
            for name in in_turns(runs, index):
                runs[name].append(checked_run(name, workload, index, job, workers[name].run(job)))
    for name, theirs in runs.items():
        ratios = [base.seconds / run.seconds for run, base in zip(theirs, runs[PLAIN], strict=True)]
        print(
            f"  {name}: {median(run.throughput for run in theirs):.0f} tok/s, "
            f"speed-up {spread(ratios)}, peak {theirs[-1].peak_mib:.0f} MiB",
            flush=True,
        )


CASES = {
    "tail": partial(compare, "tail", ["fp8/float32", "fp8/bfloat16", PEER], 15),
    "group": partial(compare, "group", ["fp8/float32", "bfloat16/bfloat16", "bfloat16/fp8"], 3),
}

if __name__ == "__main__":
    os.environ.update(peers.NO_TELEMETRY)
    run_cases("bench.fp8_speed", __doc__, CASES)
