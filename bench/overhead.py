"""Times the host's share of a step of 1,024 running sequences: planning and post-processing.

The real scheduler runs on SmolLM2's vocabulary with random tokens in place of a model. On a GPU
this time is what limits a step.
"""

import time
from typing import Any

import numpy as np

from bench import MODEL
from rollout_engine.kernels.sampling import Samples
from rollout_engine.models.pretrained import open_pretrained
from rollout_engine.requests.call import Call
from rollout_engine.requests.reception import Capacity, Reception
from rollout_engine.requests.vocabulary import Vocabulary
from rollout_engine.scheduling.limits import Limits
from rollout_engine.scheduling.scheduler import Scheduler
from rollout_engine.speculation.history import History

RUNNING, GROUP_SIZE, PROMPT_TOKENS, STEPS = 1024, 8, 500, 1500
LIMITS = Limits(pages=2**18, idle_pages=2**12, max_running=RUNNING, max_step_tokens=8192)
MEAN_LENGTH = 500
# With natural ends, about two sequences finish and two start in every step.
SCENARIOS: dict[str, dict[str, Any]] = {
    "no ends": {"ignore_eos": True},
    "natural ends": {},
    "with min_new_tokens and penalties": {"min_new_tokens": 100, "repetition_penalty": 1.1},
    "with a stop string": {"stop": "</answer>"},
}


def step_milliseconds(vocabulary: Vocabulary, keywords: dict[str, Any]) -> list[float]:
    rng = np.random.default_rng(0)
    prompts = rng.integers(vocabulary.size, size=(6 * RUNNING // GROUP_SIZE, PROMPT_TOKENS))
    keywords = {"n": GROUP_SIZE, "max_new_tokens": 4096, **keywords}
    scheduler = Scheduler(LIMITS)
    reception = Reception(vocabulary, Capacity(8192, 8192, 0, 0), History(0), seed=0)
    call = Call(reception.receive(prompts, keywords))
    for siblings in call.unfinished_siblings():
        scheduler.add(siblings)

    times: list[float] = []
    while len(times) < STEPS:
        start = time.perf_counter()
        plan = scheduler.schedule()
        planning = time.perf_counter() - start

        samples = Samples.empty(plan.draws)
        count = len(samples.tokens)
        samples.tokens[:] = rng.zipf(1.2, count) % (vocabulary.size - 100) + 100
        samples.tokens[rng.random(count) < 1 / MEAN_LENGTH] = min(vocabulary.eos_ids)
        samples.logprobs[:] = -rng.random((count, 3))

        start = time.perf_counter()
        scheduler.commit(plan, samples)
        if times or len(plan.drawing_slots) == RUNNING:  # once the batch has filled
            times.append(1e3 * (planning + time.perf_counter() - start))
    return times


def main() -> None:
    vocabulary = Vocabulary.of(open_pretrained(MODEL, None))
    print(f"{RUNNING} running sequences, {STEPS} steps, in ms\n")
    print(f"{'':<36}{'mean':>6}{'p50':>6}{'p90':>6}{'p99':>6}")
    for name, keywords in SCENARIOS.items():
        times = step_milliseconds(vocabulary, keywords)
        figures = [np.mean(times), *np.percentile(times, [50, 90, 99])]
        print(f"{name:<36}" + "".join(f"{figure:6.2f}" for figure in figures))


if __name__ == "__main__":
    main()
