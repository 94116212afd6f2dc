"""Drafts save steps, and change nothing else. test_one_rule.py has them under random schedules."""

import itertools
import random
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from test_one_rule import parts, sampling
from tiny import core_of, drain, make_model, random_ids, without_versions

from rollout_engine import NumericalError, RolloutEngine, SeedReuseWarning, _native
from rollout_engine.scheduler.drafts import Draft
from rollout_engine.scheduler.sequence import history_key
from rollout_engine.speculation.budget import Acceptance, StepCost
from rollout_engine.speculation.corpus import DraftCorpus

PROMPT = random_ids(21)
CALL = {"n": 3, "max_new_tokens": 100, "ignore_eos": True, "seed": 0}


def steps_of(engine, **keywords):
    before = engine.stats().forward_steps
    return engine.generate_group(PROMPT, **CALL | keywords), engine.stats().forward_steps - before


def guessing(engine, guess):
    """Replaces the engine's drafts by `guess(sequence)`."""

    def propose(sequences, rows, room):
        drafts = []
        for sequence in sequences:
            limit = min(room, sequence.max_new_tokens - len(sequence.completion) - 1)
            drafts.append(Draft(sequence, guess(sequence)[:limit]))
            room -= len(drafts[-1].tokens)
        return drafts

    drafter = core_of(engine).scheduler.drafter
    drafter.propose, drafter.wants_to_draft = propose, lambda batch: True
    return engine


@settings(max_examples=60)
@given(
    keywords=sampling,
    pool=st.integers(80, 300),
    step_tokens=st.integers(2, 90),
    seed=st.integers(0, 2**32),
)
def test_drafts_that_go_wrong_anywhere_or_run_past_the_end(keywords, pool, step_tokens, seed):
    call, rng = {"n": 3, "max_new_tokens": 50, **keywords}, random.Random(seed)
    expected = RolloutEngine.from_model(*parts("qwen3"), speculation="off").generate_group(
        PROMPT, **call
    )

    def guess(sequence):
        rest = expected[sequence.index].token_ids[len(sequence.completion) :]
        return rest[: rng.randrange(30)] + [rng.randrange(300) for _ in range(rng.randrange(20))]

    engine = RolloutEngine.from_model(
        *parts("qwen3"), kv_cache_tokens=pool, max_step_tokens=step_tokens
    )
    scheduler, reports = core_of(engine).scheduler, []

    def audit(report):
        scheduler.audit()
        reports.append(report)
        batch = scheduler._batch
        assert all(len(batch.allocation_of(s).pages) <= -(-s.length // 16) for s in batch.sequences)

    assert guessing(engine, guess).generate_group(PROMPT, progress=audit, **call) == expected
    tokens = sum(len(rollout.token_ids) for rollout in expected)
    assert engine.stats().generated_tokens == reports[-1].generated_tokens == tokens


@pytest.mark.parametrize("speculation", ["auto", "always"])
def test_the_same_seed_is_checked_in_one_step(model, speculation):
    engine = RolloutEngine.from_model(model, speculation=speculation)
    first, _ = steps_of(engine)
    assert steps_of(engine) == (first, 2)
    engine.clear_cache()
    assert steps_of(engine)[1] > 50


def test_trajectories_wait_out_steps_that_prefills_fill(model):
    engine = RolloutEngine.from_model(model, max_step_tokens=200, prefix_cache_tokens=0)
    prompts = [random_ids(100, seed) for seed in range(8)]
    first = engine.generate_groups(prompts, **CALL)
    before = engine.stats().forward_steps
    assert engine.generate_groups(prompts, **CALL) == first
    assert engine.stats().forward_steps - before <= 8 * (100 + 3 * 100) // 200 + 2


def test_an_index_stays_bounded_and_keeps_the_latest_tokens():
    family, completion = DraftCorpus(np.arange(5, dtype=np.int32), []), []
    family.adopt(completion)
    for start in range(0, 200_000, 10_000):
        completion += range(start, start + 10_000)
        family.catch_up()
        assert family._size <= 5 << 14
    assert family.draft([199_000, 199_001], 2, 0)[0] == [199_002, 199_003]
    assert family.draft([50_000, 50_001], 2, 0)[0] == []


def test_a_trajectory_outlasts_an_update_and_is_left_where_it_differs(model):
    nudged = {name: tensor * 1.003 for name, tensor in model.state_dict().items()}
    engine, plain = (RolloutEngine.from_model(model, speculation=s) for s in ("always", "off"))
    before, _ = steps_of(engine, n=1, first_index=1)
    for each in (engine, plain):
        each.update_weights(nudged)
    after, steps = steps_of(engine, n=1, first_index=1)
    assert after == steps_of(plain, n=1, first_index=1)[0]
    kept = next(i for i in range(100) if before[0].token_ids[i] != after[0].token_ids[i])
    assert kept > 16 and steps <= 100 - kept + 5


def test_an_update_between_verifications(model, trained):
    engine = RolloutEngine.from_model(model, speculation="always", max_step_tokens=40)
    old, _ = steps_of(engine)
    ticket = engine.submit(PROMPT, **CALL)
    for _ in range(3):
        engine.step()
    engine.update_weights(trained)
    fresh = RolloutEngine.from_model(trained, speculation="off")
    group = drain(engine)[ticket]
    assert 3 < group[0].versions.count(0) < 100
    for rollout in group:
        cut = rollout.versions.count(0)
        assert rollout.logprobs[:cut] == old[rollout.index].logprobs[:cut]
        rest = {"n": 1, "first_index": rollout.index, "prefix": rollout.token_ids[:cut]}
        assert rollout.logprobs[cut:] == fresh.generate_group(PROMPT, **CALL | rest)[0].logprobs


def test_a_guess_with_nan_weights_fails_nothing_and_real_nan_still_does(model):
    expected, _ = steps_of(RolloutEngine.from_model(model, speculation="off"), max_new_tokens=9)
    unused = min(
        set(range(256)) - {*PROMPT, *(t for rollout in expected for t in rollout.token_ids)}
    )
    for broken in (unused, expected[0].token_ids[3]):
        faulty = make_model()
        faulty.model.embed_tokens.weight.data[broken] = torch.nan
        engine = guessing(RolloutEngine.from_model(faulty), lambda sequence: [unused])
        if broken == unused:
            assert steps_of(engine, max_new_tokens=9)[0].rollouts == expected.rollouts
        else:
            with pytest.raises(NumericalError):
                steps_of(engine, max_new_tokens=9)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_rollout_that_repeats_itself_is_drafted_from_the_index(model, backend):
    call = {"n": 1, "temperature": 0, "frequency_penalty": -5}
    engine, plain = (
        RolloutEngine.from_model(model, backend=backend, speculation=s) for s in ("always", "off")
    )
    group, steps = steps_of(engine, **call)
    assert group[0].token_ids == steps_of(plain, **call)[0][0].token_ids and steps < 25
    stats = engine.stats()
    assert stats.drafted_tokens >= stats.accepted_tokens == 100 - steps
    assert (stats.prefill_tokens, plain.stats().drafted_tokens) == (21, 0)


def test_the_index_prefers_the_longer_match_and_grows_surer_with_repeats():
    index = _native.SuffixIndex()
    assert index.draft([1, 2], 4, 0) == ([], [])
    index.add([9, 3, 7, 9, 3, 7], 0)
    index.add([0, 1, 2, 3, 4, 5], 0)
    assert index.draft([8, 3], 1, 0)[0] == [7]
    tokens, [once, _] = index.draft([0, 1, 2, 3], 9, 0)
    assert tokens == [4, 5]
    index.add([0, 1, 2, 3, 4], 4)
    assert once < index.draft([0, 1, 2, 3], 1, 0)[1][0] < 1
    assert index.draft([0, 1, 2, 3], 9, 0.99) == ([], [])


def test_the_history_is_bounded_and_forgets_the_oldest_prompt(model):
    engine = RolloutEngine.from_model(model, history_tokens=1000)
    history = core_of(engine).history
    for token in (0, 1, 0, 2, 3):
        engine.generate_group([token], max_new_tokens=200, ignore_eos=True)
    keys = [history_key(np.array([token], np.int32), None, "default") for token in range(4)]
    kept = [[len(tokens) for tokens in history.newest(key)] for key in keys]
    assert kept == [[200], [], [200], [200]] and history.tokens == 3 * (200 + 64)


@pytest.mark.parametrize("fixed_rows", [1.5, 6, 30])
def test_the_cost_of_a_step_is_learnt_through_noise(fixed_rows):
    cost, rng = StepCost(6), np.random.default_rng(0)
    for rows in rng.integers(1, 40, 400).tolist():
        cost.observe(rows, 1e-3 * np.hypot(fixed_rows, rows) * rng.lognormal(0, 0.1))
    assert cost.fixed_rows == pytest.approx(fixed_rows, rel=0.2)
    assert cost.break_even(1, 1) < 0.5 < 0.85 < cost.break_even(256, 256)


def test_drafting_that_saves_nothing_pauses():
    cost, attempts = StepCost(6), 0
    for _ in range(1000):
        attempts += (drafting := cost.affordable)
        cost.settle(1.0, rows=2, drafted=0, accepted=0, overhead=0.2 * drafting)
    assert attempts * 0.2 == pytest.approx(0.003 * 1000, rel=0.1)


def test_confidence_is_corrected_by_what_was_accepted():
    acceptance = Acceptance()
    for index in range(400):
        acceptance.observe(0.9, index % 4 == 0)
    assert acceptance.chance(0.9) == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize(("refresh", "renewed"), [(0, 0), (0.25, 3), (1 / 3, 4), (1, 12)])
def test_each_epoch_renews_a_rotating_share(engine, refresh, renewed):
    def run(**keywords):
        return without_versions(
            engine.generate_group(PROMPT, **{"n": 12, "max_new_tokens": 9, "seed": 0} | keywords)
        )

    epochs = [run(epoch=epoch, refresh=refresh) for epoch in range(5)]
    assert epochs[0] == run()
    for earlier, later in itertools.pairwise(epochs):
        assert sum(a != b for a, b in zip(earlier, later, strict=True)) == renewed
    assert not refresh or all(a != b for a, b in zip(epochs[0], epochs[4], strict=True))
    assert run(epoch=3, refresh=refresh, n=2, first_index=5) == epochs[3][5:7]


@pytest.mark.parametrize("speculation", ["auto", "off"])
def test_a_seed_that_recurs_after_an_update_warns_once(model, speculation):
    engine = RolloutEngine.from_model(model, speculation=speculation, seed=0)
    harmless = [{"refresh": 0}, {"temperature": 0}, {"prefix": [1]}, {"seed": None}]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for keywords in ({}, {}, *harmless):
            steps_of(engine, max_new_tokens=2, **keywords)
        engine.update_weights(model)
        for keywords in (*harmless, {"seed": 1}):
            steps_of(engine, max_new_tokens=2, **keywords)
        assert not caught
        for _ in range(2):
            steps_of(engine, max_new_tokens=2)
    assert [(w.category, w.filename) for w in caught] == [(SeedReuseWarning, __file__)]
