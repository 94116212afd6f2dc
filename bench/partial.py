"""`collect` beside whole batches: the same prompts in all, with an update after every call."""

import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
from transformers import AutoModelForCausalLM

from bench import MODEL, in_turns
from bench.checkpoint import Checkpoint
from bench.fake_engine import engine_around, tiny_model
from bench.paired import keywords_of, run_cases, spread
from bench.simulation import GROUP_SIZE, SCENARIOS, Scenario, gpu_limits
from bench.simulator import MAX_NEW_TOKENS, PROMPT_TOKENS, STOP, SimulatedRunner
from bench.workloads import WORKLOADS
from rollout_engine import Group, RolloutEngine
from rollout_engine.sampling.noise import rollout_keys

ROUNDS = 3
SIMULATED_GROUPS, SIMULATED_CALLS = 32, 5


@dataclass(frozen=True)
class Outcome:
    seconds: float
    stale_share: float


def stale_share(calls: list[list[Group]]) -> float:
    """Of the tokens. The weights' version is the number of the call."""
    stale = [np.not_equal(r.versions, v) for v, call in enumerate(calls) for g in call for r in g]
    return float(np.concatenate(stale).mean())


def report(name: str, partial: list[Outcome], whole: list[Outcome]) -> None:
    ratios = [b.seconds / a.seconds for a, b in zip(partial, whole, strict=True)]
    stale = fmean(outcome.stale_share for outcome in partial)
    print(f"  {name}: throughput {spread(ratios)}, {stale:.0%} of the tokens stale", flush=True)


def measured() -> None:
    """`step` in four calls of four groups, with four or eight in flight."""
    checkpoint, model = Checkpoint(MODEL), AutoModelForCausalLM.from_pretrained(MODEL, dtype="auto")

    def run(index: int, in_flight: int) -> Outcome:
        job = WORKLOADS["step"].job(checkpoint, index)
        engine, seconds = RolloutEngine.from_model(model, None), 0.0
        engine.generate_group([1], max_new_tokens=4)  # a warm-up
        keywords: dict[str, Any] = keywords_of(job) | {"groups": 4, "max_in_flight": in_flight}
        calls: list[list[Group]] = []
        for prompts in (job.prompts, [], [], []):
            start = time.perf_counter()
            calls.append(engine.collect(prompts, **keywords))
            seconds += time.perf_counter() - start
            engine.update_weights(model)
        return Outcome(seconds, stale_share(calls))

    runs: dict[int, list[Outcome]] = {4: [], 8: []}
    for index in range(ROUNDS):
        for in_flight in in_turns(runs, index):
            runs[in_flight].append(run(index, in_flight))
    report("step", runs[8], runs[4])


def simulate(scenario: Scenario, seed: int, oversampling: int) -> Outcome:
    _, lengths = scenario.tail.draw_epochs(SIMULATED_GROUPS * SIMULATED_CALLS, GROUP_SIZE, seed)
    prompts = [[number] * PROMPT_TOKENS for number in range(len(lengths))]
    keys = [
        key
        for prompt in prompts
        for key in rollout_keys(seed, np.array(prompt, np.int32), range(GROUP_SIZE), 0, None)
    ]
    runner = SimulatedRunner(scenario.cost, dict(zip(keys, lengths.ravel().tolist(), strict=True)))
    model = tiny_model(eos_token_id=STOP)
    engine = engine_around(runner, gpu_limits(scenario), model)
    keywords: dict[str, Any] = {"n": GROUP_SIZE, "max_new_tokens": MAX_NEW_TOKENS, "seed": seed}
    keywords["max_in_flight"] = SIMULATED_GROUPS * oversampling
    calls: list[list[Group]] = []
    for call in range(SIMULATED_CALLS):
        calls.append(engine.collect([] if call else prompts, SIMULATED_GROUPS, **keywords))
        engine.update_weights(model)
    return Outcome(runner.now, stale_share(calls))


def simulated() -> None:
    with ProcessPoolExecutor() as pool:
        for name in ("8b-long", "8b-skewed"):
            partial, whole = (
                [pool.submit(simulate, SCENARIOS[name], seed, factor) for seed in range(ROUNDS)]
                for factor in (2, 1)
            )
            report(name, [f.result() for f in partial], [f.result() for f in whole])


CASES: dict[str, Callable[[], None]] = {"measured": measured, "simulated": simulated}

if __name__ == "__main__":
    run_cases("bench.partial", __doc__, CASES)
