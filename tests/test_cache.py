"""What sharing saves, and what the pool costs."""

import pytest
from tiny import core_of, random_ids

from rollout_engine import RolloutEngine
from rollout_engine.cache.layout import PAGE_SIZE
from rollout_engine.worker.cpu_runner import CpuModelRunner

pytestmark = pytest.mark.usefixtures("one_token_a_step")

PROMPT = random_ids(70)


def prefilled(engine, prompts, **keywords):
    before = engine.stats().prefill_tokens
    engine.generate_groups(prompts, **{"max_new_tokens": 5, "seed": 0} | keywords)
    return engine.stats().prefill_tokens - before


def test_a_group_prefills_once(model):
    for options in ({}, {"max_running": 2}, {"max_step_tokens": 9}):
        for length in (70, 64, 3):
            engine = RolloutEngine.from_model(model, **options)
            assert prefilled(engine, [PROMPT[:length]], n=8) == length


def test_a_repeated_prompt_prefills_once(engine):
    assert prefilled(engine, [PROMPT, [1, 2], PROMPT, PROMPT]) == 72


def test_a_group_shares_its_full_pages(engine):
    used = []
    engine.generate_group(
        PROMPT,
        n=8,
        max_new_tokens=5,
        ignore_eos=True,
        progress=lambda _: used.append(engine.stats().kv_tokens_in_use),
    )
    assert max(used) == (4 + 8) * PAGE_SIZE
    assert used[-1] == 0


def test_attention_reads_each_groups_prompt_as_one_segment(engine, monkeypatch):
    batches, forward = [], CpuModelRunner.forward
    monkeypatch.setattr(
        CpuModelRunner, "forward", lambda self, batch: batches.append(batch) or forward(self, batch)
    )
    engine.generate_groups([PROMPT, random_ids(32, 1)], n=3, max_new_tokens=2, ignore_eos=True)
    segments = batches[-1].segments[["first_row", "rows", "length"]].tolist()
    own = [(row, 1, 7 if row < 3 else 1) for row in range(6)]
    assert segments == [(0, 3, 64), (3, 3, 32), *own]


def test_prompts_share_a_prefix_within_a_step_and_across_calls(engine):
    assert prefilled(engine, [[*PROMPT, 1], [*PROMPT, 2]]) == 71 + 7
    assert prefilled(engine, [[*PROMPT[:40], 3]]) == 9
    engine.clear_cache()
    assert prefilled(engine, [PROMPT]) == 70


def test_equal_pages_after_different_starts_are_not_shared(engine):
    prefilled(engine, [PROMPT])
    assert prefilled(engine, [PROMPT[PAGE_SIZE:]]) == 70 - PAGE_SIZE


def test_a_second_turn_reuses_the_first(engine):
    first = engine.generate_group(PROMPT, max_new_tokens=30, ignore_eos=True)[0]
    assert prefilled(engine, [PROMPT + first.token_ids + [5, 6]]) == 102 - 96


def test_second_turns_do_not_evict_each_other(model):
    engine = RolloutEngine.from_model(model, prefix_cache_tokens=20 * PAGE_SIZE)
    groups = engine.generate_groups(
        [random_ids(70, seed) for seed in range(20)], max_new_tokens=30, ignore_eos=True
    )
    turns = [group.prompt_ids + group[0].token_ids + [5] * 20 for group in groups]
    assert prefilled(engine, turns) == 20 * (120 - 96)


def test_the_oldest_prefix_is_evicted_from_its_end(model):
    engine = RolloutEngine.from_model(model, kv_cache_tokens=7 * PAGE_SIZE)
    prefilled(engine, [PROMPT])
    prefilled(engine, [random_ids(70, 1)])
    assert prefilled(engine, [PROMPT]) == 70 - 2 * PAGE_SIZE


def test_cached_prefixes_stop_growing_at_their_cap(model):
    engine = RolloutEngine.from_model(model, prefix_cache_tokens=10 * PAGE_SIZE)
    touched = []
    for seed in range(20):
        prefilled(engine, [random_ids(70, seed)], n=4, ignore_eos=True)
        touched.append(core_of(engine).scheduler.pool.touched)
    assert touched[0] == 8
    assert touched[5] == touched[-1] <= 8 + 10


def test_stats_count_steps_and_tokens(model):
    engine = RolloutEngine.from_model(model, max_step_tokens=32)
    engine.generate_group(PROMPT, n=4, max_new_tokens=10, ignore_eos=True)
    stats = engine.stats()
    assert (stats.forward_steps, stats.generated_tokens, stats.preemptions) == (3 + 9, 40, 0)
