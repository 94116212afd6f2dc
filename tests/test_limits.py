"""Bad input is refused by name before any work, and the engine goes on."""

import math
import tracemalloc

import numpy as np
import pytest
import torch

from rollout_engine import PromptError, RolloutEngine


@pytest.mark.parametrize(
    ("keywords", "named"),
    [
        ({"n": 0}, "n must be from 1"),
        ({"n": 10**9}, "n must be from 1 to 1,048,576"),
        ({"n": 2.0}, "n must be an integer"),
        ({"n": True}, "n must be an integer"),
        ({"n": [1, 2]}, "n has 2 values for 1 prompts"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"min_new_tokens": 5, "max_new_tokens": 4}, "min_new_tokens.*exceeds"),
        ({"min_new_tokens": 1, "stop_token_ids": range(258)}, "every token"),
        ({"temperature": math.nan}, "temperature"),
        ({"temperature": math.inf}, "temperature"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "1"}, "temperature must be a number"),
        ({"top_p": 0}, "top_p must be above 0"),
        ({"top_p": 1.1}, "top_p"),
        ({"top_k": -2}, "top_k"),
        ({"min_p": 2}, "min_p"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"presence_penalty": math.nan}, "presence_penalty"),
        ({"frequency_penalty": math.inf}, "frequency_penalty"),
        ({"stop": [""]}, "stop"),
        ({"stop": [5]}, "stop"),
        ({"stop_token_ids": [258]}, "258 in stop_token_ids"),
        ({"stop_token_ids": "5"}, "stop_token_ids must be an integer"),
        ({"stop": "<|start|>user"}, "can never match"),
        ({"ignore_eos": "no"}, "ignore_eos"),
        ({"seed": -1}, "seed"),
        ({"seed": 2**64}, "seed"),
        ({"first_index": -1}, "first_index"),
        ({"prefix": [999]}, "999 in prefix"),
        ({"prefix": [1, 2], "max_new_tokens": 1}, "prefix.*exceeds"),
        ({"prefix": [1] * 256}, "prefix exceed the context"),
        ({"top_logprobs": 10**6}, "top_logprobs"),
        ({"progress": True}, "progress"),
        ({"max_tokens": 1}, "max_tokens.*did you mean .max_new_tokens"),
    ],
)
def test_bad_keywords(engine, keywords, named):
    with pytest.raises((ValueError, TypeError), match=named):
        engine.generate_group([1], **keywords)
    assert engine.stats().forward_steps == 0
    assert len(engine.generate_group([1], max_new_tokens=1)) == 1


@pytest.mark.parametrize(
    ("prompt", "named"),
    [
        ("", "empty"),
        ([], "empty"),
        (torch.zeros(1, 0, dtype=torch.long), "empty"),
        ([1] * 256, "256 tokens.*context of 256"),
        ("x" * 300, "300 tokens.*context of 256"),
        ([1, 258], "id 258.*258 ids"),
        ([-1], "id -1"),
        ([2**40], f"id {2**40}"),
        ([1.5], "integer"),
        ([True], "integer"),
        (["two", "prompts"], "integer"),
        ([[1], [2, 3]], "flat list"),
        (torch.ones(2, 2, dtype=torch.long), "flat list"),
        (None, "must be a string"),
        (b"bytes", "must be a string"),
        ({"role": "user", "content": "no list"}, "must be a string"),
        ("\ud800", "surrogate"),
        ([{"role": "user"}], "message 0 has no 'content'"),
        ([{"role": "user", "content": "a"}, {"content": "b"}], "message 1.*'role'"),
    ],
)
def test_a_bad_prompt_is_named_in_its_list(engine, prompt, named):
    with pytest.raises(PromptError, match=f"prompt 1: .*{named}") as raised:
        engine.generate_groups([[1], prompt])
    assert raised.value.index == 1
    assert engine.stats().forward_steps == 0


def test_one_prompt_is_no_list_of_prompts(engine):
    with pytest.raises(TypeError, match="generate_group takes one"):
        engine.generate_groups("hello")


def test_text_needs_a_tokenizer(model):
    engine = RolloutEngine.from_model(model)
    with pytest.raises(ValueError, match="tokenizer"):
        engine.generate_group("hello")
    with pytest.raises(ValueError, match="stop needs a tokenizer"):
        engine.generate_group([1], stop="x")


def test_a_pool_too_small_for_one_sequence_gives_both_sizes(model):
    engine = RolloutEngine.from_model(model, kv_cache_tokens=32)
    with pytest.raises(ValueError, match=r"needs 33 tokens.*holds 32"):
        engine.generate_group([1] * 20, max_new_tokens=13)
    group = engine.generate_group([1] * 20, n=3, max_new_tokens=12, ignore_eos=True)
    assert [len(rollout.token_ids) for rollout in group] == [12] * 3


def test_huge_requests_are_refused_before_memory_is_taken(engine):
    text = "x" * 2**30
    tracemalloc.start()
    try:
        for prompts, keywords, named in (
            ([text], {}, "limit of 16,384"),
            ([[{"role": "user", "content": text}]], {}, "limit of 16,384"),
            ([np.broadcast_to(1, 10**9)], {}, "context"),
            ([[1]] * 5, {"n": 10**6}, "limit for one call is 4,194,304"),
        ):
            with pytest.raises(ValueError, match=named):
                engine.generate_groups(prompts, **keywords)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("device", "tpu"),
        ("device", "cuda:1"),
        ("backend", "fast"),
        ("dtype", "int8"),
        ("kv_dtype", "int8"),
        ("memory_fraction", 0),
        ("kv_cache_tokens", 0),
        ("kv_cache_tokens", 10**12),
        ("max_model_len", 257),
        ("tensor_parallel_size", 4),
        ("max_running", 0),
        ("max_step_tokens", 0),
        ("threads", 0),
        ("speculation", "on"),
        ("seed", 0.5),
        ("max_runing", 1),
    ],
)
def test_bad_options(model, name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        RolloutEngine.from_model(model, **{name: value})
