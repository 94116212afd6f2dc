"""Times a token with a queue of prompts, and with one ten times as long.

The model is tiny, so that the queue's handling is as large a share of the time as it can be.
"""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoConfig, AutoModelForCausalLM

from bench import in_turns
from rollout_engine import RolloutEngine

PROMPTS, FACTOR, ROUNDS = 128, 10, 30
STUDENT_T = 2.045  # at 95%, for that many rounds
PROMPT_TOKENS, VOCABULARY = 40, 256
# Equal lengths keep every step full. A tail would slow the short queue, and flatter the ratio.
KEYWORDS: dict[str, Any] = {"n": 8, "max_new_tokens": 24}

Prompts = NDArray[np.int64]


def one_call(engine: RolloutEngine, prompts: Prompts) -> None:
    engine.generate_groups(prompts, progress=None, **KEYWORDS)


def submit_and_step(engine: RolloutEngine, prompts: Prompts) -> None:
    for prompt in prompts:
        engine.submit(prompt, **KEYWORDS)
    while engine.busy:
        engine.step()


def main() -> None:
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        "llama",
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        eos_token_id=None,
    )
    engine = RolloutEngine.from_model(AutoModelForCausalLM.from_config(config), seed=0)
    rng = np.random.default_rng(0)

    def microseconds(run: Callable[[RolloutEngine, Prompts], None], queued: int) -> float:
        """Both sides serve the same number of prompts, `queued` at a time."""
        batches = rng.integers(VOCABULARY, size=(PROMPTS * FACTOR // queued, queued, PROMPT_TOKENS))
        tokens, start = engine.stats().generated_tokens, time.perf_counter()
        for prompts in batches:
            run(engine, prompts)
        return 1e6 * (time.perf_counter() - start) / (engine.stats().generated_tokens - tokens)

    short, long = PROMPTS, PROMPTS * FACTOR
    print(f"Microseconds a token by queued prompts: geometric means of {ROUNDS} paired rounds")
    print(f"{'':<18}{short:>7}{long:>7}  ratio  95% interval")
    for run in (one_call, submit_and_step):
        logs: dict[int, list[float]] = {short: [], long: []}
        for index in range(ROUNDS):
            for size in in_turns((long, short), index):
                logs[size].append(math.log(microseconds(run, size)))
        differences = np.subtract(logs[long], logs[short])
        margin = STUDENT_T * differences.std(ddof=1) / math.sqrt(ROUNDS)
        low, ratio, high = np.exp(differences.mean() + np.array([-margin, 0, margin]))
        times = "".join(f"{np.exp(np.mean(values)):7.2f}" for values in logs.values())
        print(f"{run.__name__:<18}{times}{ratio:7.2f}  {low:.2f}-{high:.2f}")


if __name__ == "__main__":
    main()
