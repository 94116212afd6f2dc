"""A real model, from the hub."""

import pytest
from tiny import SMOLLM2, TOLERANCE, largest_error
from transformers import AutoModelForCausalLM

from rollout_engine import RolloutEngine

pytestmark = pytest.mark.slow

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def oracle():
    return AutoModelForCausalLM.from_pretrained(SMOLLM2).float()


@pytest.fixture(scope="module")
def smollm2():
    with RolloutEngine.from_pretrained(SMOLLM2) as engine:
        yield engine


def test_it_answers_and_stops(smollm2):
    [answer] = smollm2.generate_group(QUESTION, temperature=0, max_new_tokens=100)
    assert "Paris" in answer.text
    assert (answer.finish_reason, answer.token_ids[-1]) == ("stop", smollm2.tokenizer.eos_token_id)


def test_logprobs_match_transformers(oracle, backend):
    engine = RolloutEngine.from_pretrained(SMOLLM2, backend=backend)
    group = engine.generate_group(QUESTION, n=3, max_new_tokens=24, ignore_eos=True, seed=0)
    assert largest_error(oracle, group) < TOLERANCE


def test_logprobs_match_transformers_after_a_long_prompt(oracle, smollm2):
    text = " ".join(f"Crate {i} holds {i * 37 % 101} apples." for i in range(190))
    group = smollm2.generate_group(text, max_new_tokens=40, ignore_eos=True, seed=0)
    assert len(group.prompt_ids) > 2000
    assert largest_error(oracle, group) < TOLERANCE


def test_the_one_rule(smollm2):
    keywords = {"n": 5, "max_new_tokens": 40, "top_p": 0.95, "seed": 1}
    prompts = [QUESTION, "Once upon a time"]
    expected = smollm2.generate_groups(prompts, **keywords)
    options = {"threads": 1, "max_running": 3, "max_step_tokens": 11, "kv_cache_tokens": 128}
    cramped = RolloutEngine.from_pretrained(
        SMOLLM2, chunk_tokens=1, speculation="always", **options
    )
    assert cramped.generate_groups(prompts[::-1], **keywords)[::-1] == expected
    assert cramped.stats().preemptions > 0
