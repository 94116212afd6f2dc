"""The real scheduler, with a cost model in place of a GPU and drawn lengths in place of a model."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rollout_engine.kernels.layout import PAGE_SIZE
from rollout_engine.kernels.sampling import DRAW, Samples
from rollout_engine.outputs import Stats
from rollout_engine.scheduling.plan import StepPlan
from rollout_engine.scheduling.scheduler import Scheduler
from rollout_engine.scheduling.sequence import Rules, Sequence

Lengths = NDArray[np.int64]  # [groups, n]

PROMPT_TOKENS, MAX_NEW_TOKENS = 256, 32768
_STOP = 0


@dataclass(frozen=True)
class CostModel:
    """A model in bf16 at a GPU's roofline. The products and attention each have their own."""

    parameters: float  # without the embeddings, which are looked up
    layers: int
    heads: int
    bytes_per_second: float
    kv_heads: int = 8
    head_dim: int = 128
    flops_per_second: float = 800e12
    swap_bytes_per_second: float = 25e9  # not overlapped with the step

    def seconds(self, plan: StepPlan) -> float:
        layout, width = plan.layout, self.layers * self.head_dim
        token_bytes, flops_per_key = 4 * width * self.kv_heads, 4 * width * self.heads
        keys_read = int(layout.segments["length"].sum(dtype=np.int64))
        keys_scored = int(layout.positions.sum(dtype=np.int64))
        swapped = (len(plan.swap_outs) + len(plan.swap_ins)) * PAGE_SIZE * token_bytes
        return (
            self._roofline(2 * self.parameters, 2 * self.parameters * len(plan.tokens))
            + self._roofline(keys_read * token_bytes, keys_scored * flops_per_key)
            + swapped / self.swap_bytes_per_second
        )

    def _roofline(self, size: float, flops: float) -> float:
        return max(size / self.bytes_per_second, flops / self.flops_per_second)


@dataclass(frozen=True)
class Outcome:
    finish_times: list[float]
    stats: Stats


@dataclass(frozen=True)
class Tail:
    """Log-normal lengths. Prompts differ by `sigma`, and the rollouts of one by `sibling_sigma`."""

    median: int
    sigma: float
    sibling_sigma: float = 0.35

    def draw_epochs(self, groups: int, n: int, seed: int) -> tuple[Lengths, Lengths]:
        rng = np.random.default_rng(seed)
        medians = rng.lognormal(np.log(self.median), self.sigma, (groups, 1))
        lengths = medians * rng.lognormal(0, self.sibling_sigma, (2, groups, n))
        first, second = np.clip(lengths, 1, MAX_NEW_TOKENS).astype(np.int64)
        return first, second


def simulate(scheduler: Scheduler, lengths: Lengths, cost: CostModel) -> Outcome:
    """A prompt's ids are its group's number, and a sequence's key is its place in `lengths`."""
    rules, n = Rules(np.zeros((), DRAW), frozenset([_STOP])), lengths.shape[1]
    for group in range(len(lengths)):
        prompt = np.full(PROMPT_TOKENS, group, np.int32)
        keys = range(group * n, (group + 1) * n)
        scheduler.add([Sequence(prompt, rules, key, MAX_NEW_TOKENS, []) for key in keys])
    now, finish_times, last_positions = 0.0, [], lengths.ravel() - 1
    while scheduler.busy:
        plan = scheduler.schedule()
        samples, draws = Samples.empty(plan.draws), plan.draws.rows
        # Each has tokens of its own, so siblings share no more than their prompt.
        ends = draws["position"] == last_positions[draws["key"]]
        samples.tokens[:] = np.where(ends, _STOP, draws["key"] + 1)
        now += cost.seconds(plan)
        finish_times += [now] * len(scheduler.commit(plan, samples))
    return Outcome(finish_times, scheduler.stats())
