"""Pruning ends rollouts with the probabilities that it records, and changes no other token."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from test_one_rule import PER_TOKEN, audited, parts, sampling, scheduling
from tiny import TOLERANCE, drain, make_model, random_ids

from rollout_engine import Group, Pruner, Rollout, RolloutAllocator, RolloutEngine, weighted_vote
from rollout_engine.methods.pruning.survival import survival_probabilities, systematic_sample
from rollout_engine.training import group_advantages, survival_weights

PROMPT = random_ids(21)
CALL = {"n": 8, "max_new_tokens": 30, "ignore_eos": True, "seed": 0}


def reward(rollout):
    """Known one token before `detect_at=4`, so the head can learn it."""
    return None if rollout.finish_reason == "pruned" else float(rollout.token_ids[2] == 0)


def train(engine, pruner, steps, prompts=([1], [2], [3])):
    for _ in range(steps):
        groups = engine.generate_groups(
            prompts, n=16, max_new_tokens=6, seed=pruner.steps, temperature=3, pruner=pruner
        )
        pruner.observe(groups, [list(map(reward, group)) for group in groups])
    return groups


def made_up(*rollouts):
    lists = {name: [] for name in PER_TOKEN}
    usual = lists | {"text": None, "finish_reason": "stop", "index": 0}
    return Group(prompt_ids=[1], seed=0, rollouts=[Rollout(**usual | r) for r in rollouts])


def test_the_test_vector():
    chances = np.array([0.2, 0.2, 0.6, 0.8])
    survival = survival_probabilities(chances, keep=0.5, balance=0.5, steering=0.5, floor=0.1)
    assert survival.tolist() == pytest.approx([0.407, 0.407, 0.556, 0.630], abs=5e-4)
    assert survival @ chances / survival.sum() == pytest.approx(0.5)


@given(
    chances=st.lists(st.floats(0, 1), min_size=1, max_size=12),
    keep=st.floats(0.1, 1),
    steering=st.sampled_from([0, 0.5, 50]),
)
def test_probabilities_keep_their_share_and_are_exact(chances, keep, steering):
    survival = survival_probabilities(np.array(chances), keep, 0.5, steering, floor=0.1)
    assert survival.mean() == pytest.approx(keep) and 0.1 <= survival.min() <= survival.max() <= 1
    draws = np.array([systematic_sample(survival, u) for u in (np.arange(200) + 0.4) / 200])
    assert np.abs(draws.mean(0) - survival).max() <= 1 / 200 + 1e-9
    assert np.abs(draws.sum(1) - survival.sum()).max() < 1 + 1e-9


@pytest.fixture(scope="module")
def taught():
    pruner = Pruner(detect_at=9, warmup_steps=0, steering=20)
    engine = RolloutEngine.from_model(*parts("qwen3"))
    for step in range(4):
        group = engine.generate_group(PROMPT, n=64, max_new_tokens=9, seed=step, pruner=pruner)
        pruner.observe([group], [[r.token_ids[-1] < 60 for r in group]])
    return pruner


@pytest.mark.slow
@settings(max_examples=40)
@given(keywords=sampling, options=scheduling, pool=st.integers(60, 300))
def test_no_schedule_changes_who_survives_and_survivors_are_bit_equal(
    taught, keywords, options, pool
):
    prompts, call = [PROMPT, PROMPT[:7], PROMPT], keywords | {"n": 6, "max_new_tokens": 30}
    plain = RolloutEngine.from_model(*parts("qwen3"), speculation="off", threads=1)
    expected = audited(plain, prompts, pruner=taught, **call)
    engine = RolloutEngine.from_model(*parts("qwen3"), kv_cache_tokens=pool, **options)
    whole = audited(engine, prompts, **call)  # which leaves drafts that run past `detect_at`
    got = audited(engine, prompts, pruner=taught, **call)
    assert got == expected
    assert [r.quality for g in got for r in g] == [r.quality for g in expected for r in g]
    for group, unpruned in zip(got, whole, strict=True):
        assert sum(rollout.finish_reason != "pruned" for rollout in group) >= 2
        for rollout, full in zip(group, unpruned, strict=True):
            if rollout.finish_reason == "pruned":
                assert (rollout.token_ids, rollout.logprobs) == (
                    full.token_ids[:9],
                    full.logprobs[:9],
                )
            else:
                assert replace(rollout, survival_probability=1.0) == full
            assert len(full.token_ids) > 9 or rollout.survival_probability == 1


def test_survival_matches_the_recorded_probabilities(taught):
    engine = RolloutEngine.from_model(*parts("qwen3"))
    groups = engine.generate_groups([PROMPT] * 400, **CALL | {"max_new_tokens": 10}, pruner=taught)
    rows = [(r.survival_probability, r.finish_reason != "pruned") for g in groups for r in g]
    survival, survived = np.array(rows).T
    for part in (survival < 0.35, survival > 0.65):
        assert part.sum() > 300
        assert survived[part].mean() == pytest.approx(
            survival[part].mean(), abs=1.5 / part.sum() ** 0.5
        )


@torch.no_grad()
def test_the_hidden_state_is_transformers(model, backend):
    engine = RolloutEngine.from_model(model, backend=backend)
    for detect_at in (1, 5):
        for rollout in engine.generate_group(PROMPT, **CALL | {"n": 2}, pruner=Pruner(detect_at)):
            ids = torch.tensor([PROMPT + rollout.token_ids[: detect_at - 1]])
            expected = model.model(ids).last_hidden_state[0, -1].numpy()
            assert np.abs(rollout.hidden_state - expected).max() < TOLERANCE


def test_pages_come_free_in_that_step(model):
    engine, held = RolloutEngine.from_model(model, speculation="off"), []
    pruner = Pruner(detect_at=5, warmup_steps=0)
    engine.generate_group(
        PROMPT,
        pruner=pruner,
        progress=lambda _: held.append(engine.stats().kv_tokens_in_use),
        **CALL,
    )
    assert held[3:5] == [16 + 8 * 16, 16 + 4 * 16]
    assert (engine.stats().pruned_rollouts, engine.stats().generated_tokens) == (4, 4 * 5 + 4 * 30)


def test_a_cold_start_and_then_the_pruner_as_it_was_at_submission(engine):
    pruner = Pruner(detect_at=4, warmup_steps=2)
    assert all(len(group.survivors()) == 16 for group in train(engine, pruner, 1))
    early = engine.submit(PROMPT, pruner=pruner, **CALL)
    train(engine, pruner, 1)
    late = engine.submit(PROMPT, pruner=pruner, **CALL)
    groups = drain(engine)
    assert (len(groups[early].survivors()), len(groups[late].survivors())) == (8, 4)


def test_the_head_learns_is_calibrated_and_balances_its_groups():
    engine = RolloutEngine.from_model(make_model(vocab_size=5))
    pruner = Pruner(detect_at=4, warmup_steps=5, steering=5)
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        train(engine, pruner, 25)
    assert torch.equal(state, torch.get_rng_state())
    call = {"n": 16, "max_new_tokens": 6, "seed": 99, "temperature": 3}
    whole = engine.generate_groups([[1], [2], [3]] * 20, pruner=pruner.scoring_only(), **call)
    quality, labels = np.array([(r.quality, reward(r)) for group in whole for r in group]).T
    assert (quality[labels == 1, None] > quality[labels == 0]).mean() > 0.9
    assert quality.mean() == pytest.approx(labels.mean(), abs=0.05)
    pruned = engine.generate_groups([[1], [2], [3]] * 20, pruner=pruner, **call)
    balance = np.mean([reward(r) for group in pruned for r in group.survivors()])
    assert labels.mean() + 0.08 < balance < 0.55


def test_a_loaded_pruner_goes_on_as_the_saved_one(tmp_path):
    engine, pruner = RolloutEngine.from_model(make_model(vocab_size=5)), Pruner(4, warmup_steps=1)
    train(engine, pruner, 2)
    pruner.save(tmp_path / "pruner")
    ours, theirs = (train(engine, p, 2) for p in (Pruner.load(tmp_path / "pruner"), pruner))
    assert ours == theirs and len({r.survival_probability for r in ours[0]}) > 1


def test_a_prefix_past_the_detection_is_not_pruned(engine):
    pruner = Pruner(detect_at=3, warmup_steps=0)
    group = engine.generate_group(PROMPT, prefix=[1, 2, 3], pruner=pruner, **CALL)
    assert len(group.survivors()) == 8
    pruner.observe([group], torch.ones(1, 8))


def test_refusals(engine, taught):
    for name, value in (
        ("detect_at", 0),
        ("keep", 0),
        ("keep", 2),
        ("min_survival", 0),
        ("kep", 1),
    ):
        with pytest.raises((ValueError, TypeError), match=name):
            Pruner(**{name: value})
    with pytest.raises(TypeError, match="pruner"):
        engine.generate_group(PROMPT, pruner=0.5)
    with pytest.raises(ValueError, match="hidden states of 60"):
        RolloutEngine.from_model(make_model(hidden_size=48)).generate_group(PROMPT, pruner=taught)
    pruner = Pruner(detect_at=3)
    group = engine.generate_group(PROMPT, pruner=pruner, **CALL)
    for groups, rewards, cause in (
        ([group], [], "0 values for 1 groups"),
        ([group], [[1] * 7], "7 values for 8 rollouts"),
        ([group], [[float("nan")] * 8], r"rewards\[0\]\[0\]"),
        ([engine.generate_group(PROMPT, **CALL)], [[1] * 8], "no hidden states"),
    ):
        with pytest.raises(ValueError, match=cause):
            pruner.observe(groups, rewards)
    assert pruner.steps == 0


def test_advantages_and_weights():
    rewards = torch.tensor([1.0, 0, 0, 0.5])
    expected = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
    assert torch.allclose(group_advantages(made_up({}, {}, {}, {}), rewards), expected)
    group = made_up(
        {"survival_probability": 0.25},
        {"survival_probability": 0.5, "finish_reason": "pruned"},
        {"survival_probability": 1.0},
    )
    assert survival_weights(group).tolist() == [4, 0, 1]
    advantages = group_advantages(group, [0, None, 1], normalize=False)
    assert advantages.tolist() == pytest.approx([-0.2, 0, 0.8])
    assert not group_advantages(group, [0.1, 7, 0.1]).any()
    with pytest.raises(ValueError, match="not pruned"):
        group_advantages(group, [None, None, 1])


def test_votes():
    group = made_up({"quality": 0.1}, {"quality": 0.2}, {"quality": 0.9}, {})
    assert weighted_vote(group, ["a", "a", "b", "a"]) == "b"
    assert weighted_vote(group, ["a", "a", None, "c"]) == "c"
    assert weighted_vote(made_up({}, {}, {}), [1, 2, 2]) == 2
    assert weighted_vote(group, [None] * 4) is None


def test_the_allocator_favours_hard_prompts_and_skips_flat_ones(tmp_path):
    allocator, keys = RolloutAllocator(min_n=2, max_n=16), ["even", "hard", "flat"]
    assert allocator.allocate(keys, 12) == [4, 4, 4]
    for _ in range(2):
        allocator.observe(keys, [[0, 1] * 4, [1] + [0] * 6 + [None], [1] * 8])
    allocator.save(tmp_path / "allocator")
    sizes = np.array([allocator.allocate(keys, 20) for _ in range(400)])
    assert (sizes.sum(1) == 20).all() and (sizes[:, 1] > sizes[:, 0]).all() and sizes.max() <= 16
    assert (sizes[:, 2] == 0).mean() == pytest.approx(1 - 0.5**2, abs=0.07)
    loaded = RolloutAllocator.load(tmp_path / "allocator")
    assert [loaded.allocate(keys, 20) for _ in range(20)] == sizes[:20].tolist()
    allocator.observe(["flat"], [[0, 1]])
    assert allocator.allocate(keys, 100) == [16] * 3
    for _ in range(20):
        allocator.observe([torch.tensor(7)], [[1, 1]])
    assert allocator.allocate([7, "even"], 9) == [0, 9] and allocator.allocate([7], 9) == [9]
    with pytest.raises(ValueError, match="budget is 5"):
        allocator.allocate(keys, 5)
