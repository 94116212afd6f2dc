"""The host's work for a decode step of the CUDA back end, and how much of it a GPU would wait for.

The whole engine runs, from `step` to the sampler's launches, but no kernel does. In their place a
simulated device takes no time, or sleeps for 5 ms a step. So the times leave out Triton's launcher
and CUDA's own calls. It needs no GPU. To compare two checkouts, run `work` with each on PYTHONPATH.
"""

import os
import time
from collections.abc import Callable
from statistics import fmean, median
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from bench.paired import run_cases
from rollout_engine import RolloutEngine

ROWS = (1, 32, 256, 1024)
GROUP_SIZE, PROMPT_TOKENS, STEPS, VOCABULARY = 8, 500, 1000, 128
STEP_SECONDS = 0.005


class Deadline:
    """Stands for a CUDA event."""

    def __init__(self, at: float) -> None:
        self._at = at

    def synchronize(self) -> None:
        if (remaining := self._at - time.perf_counter()) > 0:
            time.sleep(remaining)

    def wait(self, stream: Any = None) -> None:
        """There is only one stream."""


class SimulatedDevice:
    """Replaces the methods of the interpreter's target. Each forward pass keeps it busy."""

    def __init__(self, step_seconds: float) -> None:
        self._step_seconds = step_seconds
        self.busy_until = self.busy_seconds = 0.0

    def patches(self, target: Any) -> dict[str, Any]:
        return {
            "multiprocessors": 132,
            "empty": target.Target.empty,
            "launch": self._launch,
            "submit": staticmethod(lambda work: work()),
            "capture": self._capture,
            "wait": lambda _: Deadline(self.busy_until).synchronize(),
            "mark": lambda _: Deadline(self.busy_until),
        }

    def _launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **meta: Any) -> None:
        if "CHUNK_BLOCK" in meta:  # the sampler's last kernel, which writes its results
            arguments[-2].numpy().fill(0)

    def _capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        result = step()
        seconds = self._step_seconds * result.is_floating_point()  # sampling takes no time

        def replay() -> Tensor:
            self.busy_until = max(self.busy_until, time.perf_counter()) + seconds
            self.busy_seconds += seconds
            return result

        return replay


def decode(rows: int, device: SimulatedDevice, **options: Any) -> tuple[list[float], float]:
    """The seconds of each step once all rows decode, and those for which the device was busy."""
    from rollout_engine.kernels.cuda import target  # once the interpreter is switched on

    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 16}
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 16}
    config = AutoConfig.for_model("llama", num_hidden_layers=1, **heads, **sizes)
    n, tokens = min(rows, GROUP_SIZE), STEPS + 300
    options |= {"backend": "cuda", "device": "cpu", "speculation": "off", "max_running": rows}
    options |= {"kv_cache_tokens": 2048 * rows, "max_step_tokens": 4096}
    with patch.multiple(target.Interpreter, create=True, **device.patches(target)):
        engine = RolloutEngine.from_model(AutoModelForCausalLM.from_config(config), **options)
        for prompt in np.random.default_rng(0).integers(
            VOCABULARY, size=(rows // n, PROMPT_TOKENS + 16)
        ):
            # Lengths differ, so in every step some rows need a new page.
            engine.submit(prompt[prompt[0] % 16 :], n=n, max_new_tokens=tokens, ignore_eos=True)
        for _ in range(100):
            engine.step()
        times, busy_before = [], device.busy_seconds
        for _ in range(STEPS):
            start = time.perf_counter()
            engine.step()
            times.append(time.perf_counter() - start)
        assert engine.stats().running_sequences == rows
        engine.close()
    return times, device.busy_seconds - busy_before


def work() -> None:
    for rows in ROWS:
        times, _ = decode(rows, SimulatedDevice(0))
        print(
            f"  {rows:>5} rows: mean {1e6 * fmean(times):.0f} us, median {1e6 * median(times):.0f}"
        )


def overlap() -> None:
    for rows in ROWS:
        idle = []
        for overlapped in (False, True):
            times, busy = decode(rows, SimulatedDevice(STEP_SECONDS), async_scheduling=overlapped)
            idle.append(max(1 - busy / sum(times), 0))
        print(f"  {rows:>5} rows: idle {idle[0]:.1%} without overlap, {idle[1]:.1%} with it")


if __name__ == "__main__":
    os.environ["TRITON_INTERPRET"] = "1"
    torch.set_num_threads(1)
    run_cases("bench.overhead", __doc__, {"work": work, "overlap": overlap})
