"""score gives the bits that sampling gave, and transformers' values for any other tokens."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import TOLERANCE, core_of, drain, make_model, oracle_logits, picked, random_ids

from rollout_engine import ArgumentError, NumericalError, PromptError, RolloutEngine

pytestmark = pytest.mark.usefixtures("one_token_a_step")

PROMPT = random_ids(37)


@settings(max_examples=40)
@given(
    lengths=st.lists(st.integers(1, 50), min_size=1, max_size=3),
    temperature=st.sampled_from([0, 1e-6, 0.7, 1.0, 1.9]),
    options=st.fixed_dictionaries(
        {},
        optional={
            "max_running": st.integers(1, 5),
            "max_step_tokens": st.integers(1, 70),
            "kv_cache_tokens": st.integers(90, 200),
        },
    ),
    steps_before=st.integers(0, 12),
)
def test_bit_equal_to_sampling(instruction_set, model, lengths, temperature, options, steps_before):
    engine = RolloutEngine.from_model(model, **options)
    keywords = {"n": 3, "max_new_tokens": 40, "temperature": temperature, "seed": 0}
    keywords |= {"top_k": 50, "repetition_penalty": 1.3, "min_new_tokens": 13}
    groups = engine.generate_groups([random_ids(length) for length in lengths], **keywords)
    prompts = [group.prompt_ids for group in groups for _ in group]
    rollouts = [rollout for group in groups for rollout in group]

    ticket = engine.submit(prompts[0], **keywords)  # shares the steps and the pages
    for _ in range(steps_before):
        engine.step()
    for _ in range(2):
        scores = engine.score_batch(prompts, [r.token_ids for r in rollouts], temperature)
        assert scores == [rollout.tempered_logprobs for rollout in rollouts]
        core_of(engine).scheduler.audit()
        engine.clear_cache()
    assert drain(engine) == {ticket: groups[0]}
    assert engine.stats().kv_tokens_in_use == 0


@pytest.mark.parametrize("temperature", [1.0, 0.6])
def test_any_tokens_score_as_in_transformers(backend, tokenizer, temperature):
    model = make_model("qwen3", vocab_size=300)
    completion = random_ids(256 - len(PROMPT), seed=1, vocab_size=300)  # to the end of the context
    engine = RolloutEngine.from_model(model, tokenizer, backend=backend)
    logits = oracle_logits(model, PROMPT, completion) / temperature
    expected = picked(logits.log_softmax(-1), completion)
    assert engine.score(PROMPT, completion, temperature) == pytest.approx(expected, abs=TOLERANCE)


def test_every_form_of_input(engine, tokenizer):
    expected = engine.score(tokenizer("hi")["input_ids"], [4, 5])
    assert engine.score("hi", torch.tensor([4, 5])) == engine.score("hi", (4, 5)) == expected
    assert engine.score_batch(iter(["hi"]), np.array([[4, 5]])) == [expected]
    assert engine.score_batch(["hi", "hi"], [[], [4, 5]]) == [[], expected]
    assert (engine.score("hi", []), engine.score_batch([], [])) == ([], [])


def test_a_repeated_prompt_is_computed_once(engine):
    engine.score_batch([PROMPT] * 8, [[i, 1, 2] for i in range(8)])
    stats = engine.stats()
    assert (stats.forward_steps, stats.scored_tokens, stats.generated_tokens) == (1, 24, 0)
    assert stats.prefill_tokens == 32 + 8 * (5 + 3)


def test_scores_do_not_wait_for_the_queue(model):
    engine = RolloutEngine.from_model(model, max_running=2)
    for _ in range(20):
        engine.submit(PROMPT, max_new_tokens=9)
    engine.score(PROMPT, [1])
    assert engine.stats().forward_steps == 1


@pytest.mark.parametrize(
    ("completion", "named"),
    [([258], "258"), ([-1], "-1"), ([0.5], "integer"), ("text", "token ids"), ([1] * 220, "256")],
)
def test_a_bad_completion_is_named_before_any_work(engine, completion, named):
    with pytest.raises(PromptError, match=f"prompt 1.*{named}"):
        engine.score_batch([PROMPT, PROMPT], [[1], completion])
    assert engine.stats().forward_steps == 0


def test_other_refusals(engine, model):
    with pytest.raises(ValueError, match="1 completions for 2 prompts"):
        engine.score_batch([PROMPT, PROMPT], [[1]])
    with pytest.raises(ValueError, match="temperature"):
        engine.score(PROMPT, [1], temperature=float("nan"))
    with pytest.raises(ValueError, match=r"37.*12.*pool of 48"):
        RolloutEngine.from_model(model, kv_cache_tokens=48).score(PROMPT, [1] * 12)
    engine.update_weights({name: t * torch.nan for name, t in model.state_dict().items()})
    with pytest.raises(NumericalError):
        engine.score(PROMPT, [1])


@pytest.mark.parametrize("options", [{}, {"max_step_tokens": 7, "async_scheduling": True}])
def test_top_scores_are_a_rollouts_top_logprobs(model, options):
    engine, prompt = RolloutEngine.from_model(model, **options), random_ids(21)
    [rollout] = engine.generate_group(prompt, max_new_tokens=90, ignore_eos=True, top_logprobs=3)
    engine.clear_cache()
    before = engine.stats().prefill_tokens
    assert engine.score_top(prompt, rollout.token_ids, 3) == rollout.top_logprobs
    assert engine.stats().prefill_tokens - before <= len(prompt) + 90

    pairs = zip(rollout.top_logprobs, rollout.token_ids, rollout.raw_logprobs, strict=True)
    with_own = engine.score_top(prompt, rollout.token_ids, 3, include_scored=True)
    assert with_own == [top | {token: raw} for top, token, raw in pairs]
    assert engine.score_top(prompt, [], 3) == []
    with pytest.raises(ArgumentError, match="k must be from 1 to 1,024"):
        engine.score_top(prompt, [1], 0)
