"""How much of a decode step 64 threads could share, measured on one.

The step is cut into tasks for 64 threads, but one thread runs and times every loop. The estimate
gives each loop the time of its rounds of 64 tasks, as if its tasks were equal, and adds whatever
runs outside the loops. It leaves out memory bandwidth and the cost of waking threads.
"""

import os
import sys
import time
from statistics import median
from unittest.mock import patch

from bench import MODEL, RANDOM, random_weights
from rollout_engine import RolloutEngine, _native
from rollout_engine.arrays import ceil_div
from rollout_engine.kernels.cpu import kernels

THREADS, STEPS = 64, 7
MODELS = (MODEL, f"{RANDOM}qwen3-1.7b")
CASES = ((1, 2048), (64, 64))  # rollouts of one prompt, and its tokens


def measure(engine: RolloutEngine, device: _native.Device) -> tuple[float, ...]:
    """Of one step: its loops, its tasks, its serial share, and the estimated speed-up."""
    device.start_trace()
    start = time.perf_counter()
    engine.step()
    whole, loops = time.perf_counter() - start, device.end_trace()
    shared = [(tasks, seconds) for tasks, seconds in loops if tasks > 1]
    serial = whole - sum(seconds for _, seconds in shared)
    parallel = sum(seconds * ceil_div(tasks, THREADS) / tasks for tasks, seconds in shared)
    return len(loops), sum(tasks for tasks, _ in loops), serial / whole, whole / (serial + parallel)


def main() -> None:
    device = kernels.native_device(THREADS)
    for name in MODELS:
        with patch.object(kernels, "native_device", return_value=device):
            if name.startswith(RANDOM):
                model = random_weights.make(name, "cpu")
                engine = RolloutEngine.from_model(model, speculation="off")
            else:
                engine = RolloutEngine.from_pretrained(name, speculation="off")
        for rollouts, tokens in CASES:
            engine.submit(list(range(tokens)), n=rollouts, max_new_tokens=99, ignore_eos=True)
            before = engine.stats().generated_tokens
            while engine.stats().generated_tokens == before:
                engine.step()
            steps = [measure(engine, device) for _ in range(STEPS)]
            loops, tasks, serial, speed_up = map(median, zip(*steps, strict=True))
            print(
                f"{name}, {rollouts} rollouts on {tokens} tokens: {loops} loops, {tasks} tasks, "
                f"{serial:.1%} serial, at most {speed_up:.0f}x on {THREADS} threads",
                flush=True,
            )
            engine.abort_all()
            engine.step()
        engine.close()


if __name__ == "__main__":
    if os.environ.get("OMP_THREAD_LIMIT") != "1":  # OpenMP read it when torch was imported
        command = [sys.executable, "-m", "bench.parallelism"]
        os.execve(sys.executable, command, os.environ | {"OMP_THREAD_LIMIT": "1"})
    main()
