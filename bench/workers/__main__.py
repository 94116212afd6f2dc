"""Serves jobs until standard input closes: `python -m bench.workers MODULE MODEL THREADS ...`."""

import importlib
import json
import os
import re
import resource
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from bench.workers.protocol import Job, Worker


def peak_rss_mib() -> float:
    process = Path("/proc/self")
    if not process.exists():  # macOS, which counts bytes
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return _peak_kib(process) / 2**10


def _peak_kib(process: Path) -> int:
    """With its descendants', since vLLM and SGLang run the model in one of those."""
    total = 0
    with suppress(OSError):  # it, or one of its threads, has just ended
        # ru_maxrss survives exec, so it would report the harness's size; VmHWM starts afresh.
        total = sum(map(int, re.findall(r"VmHWM:\s*(\d+)", (process / "status").read_text())))
        for children in process.glob("task/*/children"):
            total += sum(_peak_kib(Path("/proc", pid)) for pid in children.read_text().split())
    return total


def main(module: str, model: str, threads: str, *more: str) -> None:
    # Native libraries print to descriptor 1, so replies get a private copy of it.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    engine = importlib.import_module(f"bench.workers.{module}").Engine
    worker: Worker = engine(model, int(threads), *more)
    print(json.dumps(worker.versions), file=replies, flush=True)
    for line in sys.stdin:
        job = Job(**json.loads(line))
        worker.prepare(job)
        start = time.perf_counter()
        output = worker.generate(job)
        seconds = time.perf_counter() - start
        reply = asdict(output) | {
            "finish_times": sorted(moment - start for moment in output.finish_times),
            "seconds": seconds,
            "peak_mib": peak_rss_mib(),
        }
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
