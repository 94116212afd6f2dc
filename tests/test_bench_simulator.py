"""The simulator's clock against sums that can be done on paper."""

import math

import numpy as np
import pytest

from bench.simulator import PROMPT_TOKENS, CostModel, least_seconds, simulate
from rollout_engine.cache.limits import Limits
from rollout_engine.scheduler.scheduler import Scheduler

# A step reads 1,000 bytes of weights and 4 for each key, at a byte a second.
COST = CostModel(500, 1, 1, 1, kv_heads=1, head_dim=1, flops_per_second=math.inf)


def test_a_group_reads_the_weights_and_its_prompt_once_a_step():
    outcome = simulate(Scheduler(Limits(99, 0, 9, 999)), np.array([[3, 2]]), COST)
    steps = [1000 + 4 * (PROMPT_TOKENS + own) for own in (0, 1 + 1, 2)]
    assert outcome.finish_times == pytest.approx([sum(steps[:2]), sum(steps)])


def test_no_run_beats_the_bound():
    lengths = np.random.default_rng(0).integers(1, 300, (3, 4))
    outcome = simulate(Scheduler(Limits(60, 0, 9, 999, swap_pages=99)), lengths, COST)
    assert outcome.stats.generated_tokens == lengths.sum() and outcome.stats.swapped_tokens
    assert least_seconds(lengths, 60 * 16, COST) < outcome.finish_times[-1]
