"""The share of a `tail` step that is spent outside the native forward pass and sampler."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from statistics import median
from typing import Any
from unittest.mock import patch

from bench import MODEL
from bench.checkpoint import Checkpoint
from bench.paired import keywords_of
from bench.workloads import WORKLOADS
from rollout_engine import RolloutEngine, _native

ROUNDS = 5


class Stopwatch:
    seconds = 0.0

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments)
            self.seconds += time.perf_counter() - start
            return result

        return timed


def main() -> None:
    checkpoint, native = Checkpoint(MODEL), Stopwatch()
    with ExitStack() as stack:
        for owner, name in ((_native.Program, "run"), (_native, "sample")):
            stack.enter_context(patch.object(owner, name, native.around(getattr(owner, name))))
        for speculation in ("off", "auto"):
            engine, steps = RolloutEngine.from_pretrained(MODEL, speculation=speculation), []
            for index in range(ROUNDS):
                job = WORKLOADS["tail"].job(checkpoint, index)
                engine.submit(job.prompts[0], **keywords_of(job))
                engine.step()  # the prefill
                while engine.busy:
                    start, native.seconds = time.perf_counter(), 0
                    engine.step()
                    whole = time.perf_counter() - start
                    steps.append((whole, whole - native.seconds))
            total, outside = map(sum, zip(*steps, strict=True))
            step_ms, outside_ms = (1e3 * median(times) for times in zip(*steps, strict=True))
            print(
                f"speculation {speculation}: {outside / total:.1%} in all; "
                f"{outside_ms:.2f} ms of the median step's {step_ms:.1f}"
            )


if __name__ == "__main__":
    main()
