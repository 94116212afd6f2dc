"""Lenient reuse follows SPEC-RL's rule, whatever the schedule."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from test_one_rule import audited, parts, sampling, scheduling
from tiny import drain, make_model, random_ids

from rollout_engine import RolloutEngine
from rollout_engine.sampling.noise import philox, rollout_keys

PROMPT = random_ids(21)
CALL = {"n": 4, "max_new_tokens": 60, "ignore_eos": True}


@torch.no_grad()
def constant(probabilities):
    """A model that gives this distribution after any context."""
    model = make_model(vocab_size=len(probabilities))
    for name, parameter in model.named_parameters():
        parameter.fill_("norm" in name or "embed" in name)
    model.lm_head.weight[:, 0] = torch.tensor(probabilities).log()
    return model


def nudged(model, size=0.01):
    generator = torch.Generator().manual_seed(0)
    return {
        name: tensor * (1 + size * torch.randn(tensor.shape, generator=generator)).to(tensor.dtype)
        for name, tensor in model.named_parameters()
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("p", "q", "lenience", "keywords", "expected", "kept"),
    [
        ((0.8, 0.2), (0.5, 0.5), 1, {}, (0.74, 0.26), 0.7),
        ((0.5, 0.5), (0.8, 0.2), 1, {}, (0.65, 0.35), 0.7),
        ((0.8, 0.2), (0.5, 0.5), 2, {}, (0.58, 0.42), 0.9),
        # Truncated, these are (.8, .2, 0) and (.5, 0, .5).
        ((0.72, 0.18, 0.1), (0.4, 0.2, 0.4), 1, {"top_k": 2}, (0.9, 0.1, 0), 0.5),
    ],
)
def test_one_position_has_the_biased_distribution(p, q, lenience, keywords, expected, kept):
    engine, call = RolloutEngine.from_model(constant(q)), {"n": 20_000, "max_new_tokens": 1}
    engine.generate_group([0], seed=0, **call, **keywords)
    engine.update_weights(constant(p))
    group = engine.generate_group([0], seed=1, lenience=lenience, **call, **keywords)
    shares = np.bincount([r.token_ids[0] for r in group], minlength=len(p)) / len(group)
    four_errors = 4 * 0.5 / math.sqrt(len(group))
    assert shares.tolist() == pytest.approx(expected, abs=four_errors)
    assert np.mean([r.reused_tokens for r in group]) == pytest.approx(kept, abs=four_errors)


@pytest.mark.slow
@pytest.mark.parametrize("speculation", ["off", "always"])
def test_the_documented_rule_and_then_the_plain_continuation(backend, speculation):
    """With so few tokens, a refused one is often drawn again."""
    model, prompt = make_model(vocab_size=4), random_ids(21, vocab_size=4)
    call = CALL | {"n": 12, "temperature": 1.5}
    engine = RolloutEngine.from_model(model, backend=backend, speculation=speculation)
    before = engine.generate_group(prompt, seed=0, **call)
    engine.update_weights(nudged(model, 0.04))
    after = engine.generate_group(prompt, seed=1, lenience=1.1, **call)
    keys = rollout_keys(1, np.array(prompt, np.int32), range(12))
    for old, new, key in zip(before, after, keys, strict=True):
        now = engine.score(prompt, old.token_ids, temperature=1.5)
        words = philox(key, np.array([[1, t, 0, 0] for t in range(60)], np.uint64))[:, 0]
        passes = (words + 0.5) / 2**32 <= 1.1 * np.exp(np.subtract(now, old.logprobs))
        kept = [*passes, False].index(False)
        assert new.reused_tokens == kept and new.token_ids[:kept] == old.token_ids[:kept]
        assert new.logprobs[:kept] == pytest.approx(now[:kept], abs=1e-4 * (backend != "cpu"))
        assert new.versions == [1] * 60
        rest = {"n": 1, "first_index": new.index, "prefix": old.token_ids[:kept], "seed": 1}
        assert new.token_ids[kept:] == engine.generate_group(prompt, **call | rest)[0].token_ids
    redrawn = [
        old.token_ids[new.reused_tokens] == new.token_ids[new.reused_tokens]
        for old, new in zip(before, after, strict=True)
        if new.reused_tokens < 60
    ]
    assert len({rollout.reused_tokens for rollout in after}) > 5 and any(redrawn)


@pytest.mark.slow
@settings(max_examples=25)
@given(
    keywords=sampling,
    options=scheduling,
    pool=st.integers(80, 300),
    lenience=st.sampled_from([0.9, 1, 1.65]),
    seeds=st.sampled_from([(0, 0, 0), (0, 1, 2)]),
)
def test_no_schedule_changes_three_lenient_epochs(keywords, options, pool, lenience, seeds):
    prompts, runs = [PROMPT, PROMPT[:9], PROMPT], []
    one_row_a_step = {"max_step_tokens": 1, "speculation": "off"}
    for limits in (one_row_a_step, options | {"kv_cache_tokens": pool}):
        engine = RolloutEngine.from_model(*parts("qwen3"), **limits)
        runs.append([])
        for epoch, seed in enumerate(seeds):
            call = keywords | {"seed": seed, "n": 2, "max_new_tokens": 30 - 7 * (epoch % 2)}
            runs[-1].append(audited(engine, prompts, lenience=lenience, **call))
            engine.update_weights(nudged(parts("qwen3")[0], 0.02 * (epoch + 1)))
    assert runs[0] == runs[1]
    if lenience > 1 and keywords.get("temperature") != 0:
        assert any(rollout.reused_tokens for group in runs[0][1] for rollout in group)


@pytest.mark.parametrize("speculation", ["off", "auto"])
def test_unchanged_weights_give_the_same_group_in_few_steps(model, speculation):
    engine = RolloutEngine.from_model(model, speculation=speculation)
    first = engine.generate_group(PROMPT, lenience=1, **CALL)
    steps = engine.stats().forward_steps
    again = engine.generate_group(PROMPT, lenience=1, **CALL)
    assert [r.reused_tokens for r in (*first, *again)] == [0] * 4 + [60] * 4
    assert [(r.token_ids, r.logprobs) for r in again] == [(r.token_ids, r.logprobs) for r in first]
    assert engine.stats().forward_steps - steps < 20


def test_the_next_epoch_compares_with_the_latest_probabilities():
    engine, call = RolloutEngine.from_model(constant((0.99, 0.01))), {"max_new_tokens": 50}
    engine.generate_group([0], **call)
    engine.update_weights(constant((0.5, 0.5)))
    assert engine.generate_group([0], lenience=math.inf, **call)[0].reused_tokens == 50
    assert engine.generate_group([0], lenience=1, **call)[0].reused_tokens == 50


def test_what_is_not_reused(engine):
    def reused(**keywords):
        engine.clear_cache()
        first = engine.generate_group(PROMPT, seed=0, **CALL)
        keywords = {k: v(first) if callable(v) else v for k, v in keywords.items()}
        group = engine.generate_group(PROMPT, **CALL | {"seed": 1, "lenience": math.inf} | keywords)
        return [rollout.reused_tokens for rollout in group]

    assert reused(n=6, top_logprobs=1) == [60, 60, 60, 60, 0, 0]
    assert reused(max_new_tokens=70) == [60] * 4 and reused(max_new_tokens=5) == [5] * 4
    assert reused(lenience=None) == reused(temperature=0.9) == reused(top_p=0.9) == [0] * 4
    assert reused(seed=0, epoch=1, refresh=0.25) == [60, 60, 60, 0]
    assert reused(refresh=0.25) == [60] * 4 and reused(epoch=4, refresh=0.25) == [0] * 4
    assert reused(prefix=lambda first: first[1].token_ids[:7]) == [0, 53, 0, 0]
    banned = {"min_new_tokens": 60, "stop_token_ids": lambda first: first[0].token_ids[:1]}
    assert reused(**banned)[0] == 0


@pytest.mark.parametrize("max_running", [1, 8])
def test_groups_that_differ_only_by_seed_each_get_their_own_past(model, max_running):
    engine, epochs = RolloutEngine.from_model(model, max_running=max_running), []
    for _ in range(2):
        tickets = [engine.submit(PROMPT, max_new_tokens=size, lenience=1) for size in (40, 9, 20)]
        groups = drain(engine)
        epochs.append([groups[ticket][0].token_ids for ticket in tickets])
    assert epochs[0] == epochs[1]
    assert [groups[ticket][0].reused_tokens for ticket in tickets] == [len(t) for t in epochs[0]]


def test_a_history_that_cannot_hold_an_epoch_warns(model):
    engine = RolloutEngine.from_model(model, history_tokens=600)
    engine.generate_groups([[1], [2]], lenience=1, **CALL)
    with pytest.warns(RuntimeWarning, match="history_tokens=600"):
        engine.generate_group([1], lenience=1, **CALL)


def test_an_aborted_rollout_counts_what_it_kept_and_replaces_nothing(model):
    engine = RolloutEngine.from_model(model, max_step_tokens=30)
    engine.generate_group(PROMPT, **CALL)
    ticket = engine.submit(PROMPT, lenience=1, **CALL)
    for _ in range(3):
        engine.step()
    engine.abort(ticket)
    assert all(0 < r.reused_tokens == len(r.token_ids) < 60 for r in drain(engine)[ticket])
    assert engine.generate_group(PROMPT, lenience=1, **CALL)[0].reused_tokens == 60


def test_refusals(model, engine):
    for lenience in (0, -0.5, math.nan, "1", True):
        with pytest.raises((ValueError, TypeError), match="lenience"):
            engine.generate_group(PROMPT, lenience=lenience)
    with pytest.raises(ValueError, match="history_tokens is 0"):
        RolloutEngine.from_model(model, history_tokens=0).generate_group(PROMPT, lenience=1)
