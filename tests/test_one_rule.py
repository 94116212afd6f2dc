"""No way of scheduling changes a token or a bit of a log-probability, or leaks a page."""

import random
from dataclasses import replace
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import core_of, make_model, make_tokenizer, random_ids

from rollout_engine import RolloutEngine

MODELS = {
    "llama": {"dtype": torch.bfloat16, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 19, "num_key_value_heads": 1, "dtype": torch.float16},
    "qwen3": {"vocab_size": 300},
    "qwen2": {"intermediate_size": 140},
    "qwen3_moe": {"num_hidden_layers": 3, "mlp_only_layers": [0]},
    "qwen3_5_text": {},
    "qwen3_next": {"dtype": torch.bfloat16},
    "glm4_moe": {},
    "deepseek_v3": {},
    "gemma3_text": {},
}
TYPES = {"qwen2": {"dtype": "fp8", "kv_dtype": "fp8"}, "mistral": {"kv_dtype": "bfloat16"}}
PER_TOKEN = ("token_ids", "logprobs", "raw_logprobs", "tempered_logprobs", "versions")
COMMON_START = random_ids(70)


@cache
def parts(kind):
    return make_model(kind, eos_token_id=[3, 256], **MODELS[kind]), make_tokenizer()


def plain_run(kind, prompts, sizes, budgets, **keywords):
    """Each rollout alone, on one thread, with nothing cached."""
    engine = RolloutEngine.from_model(
        *parts(kind), threads=1, speculation="off", **TYPES.get(kind, {})
    )
    groups = []
    for prompt, n, budget in zip(prompts, sizes, budgets, strict=True):
        groups.append([])
        for index in range(n):
            engine.clear_cache()
            groups[-1] += engine.generate_group(
                prompt, first_index=index, max_new_tokens=budget, **keywords
            )
    return groups


def audited(engine, prompts, **keywords):
    scheduler = core_of(engine).scheduler
    groups = engine.generate_groups(prompts, progress=lambda _: scheduler.audit(), **keywords)
    assert engine.stats().kv_tokens_in_use == 0
    return [group.rollouts for group in groups]


# Prompts overlap by any number of tokens, and their last tokens keep them distinct.
requests = st.lists(
    st.tuples(st.integers(0, 70), st.integers(0, 20), st.integers(1, 5), st.integers(6, 45)),
    min_size=1,
    max_size=4,
)
sampling = st.fixed_dictionaries(
    {"seed": st.integers(0, 2**64 - 1)},
    optional={
        "temperature": st.sampled_from([0, 0.6, 1.5]),
        "top_p": st.just(0.8),
        "top_k": st.just(30),
        "min_p": st.just(0.02),
        "repetition_penalty": st.just(1.4),
        "presence_penalty": st.just(0.7),
        "frequency_penalty": st.just(-0.3),
        "min_new_tokens": st.integers(1, 6),
        "stop": st.just(["a", "Z", "7"]),
        "stop_token_ids": st.just([10, 11, 12]),
        "ignore_eos": st.booleans(),
        "top_logprobs": st.just(2),
        "entropy": st.just(True),
        "logit_bias": st.just({3: 2.0, 70: 4.0}),
        "allowed_token_ids": st.just([*range(100), 256]) | st.none(),
        "regex": st.just(r"(yes[a-z]{1,5}|no\d?)+") | st.none(),
    },
)
scheduling = st.fixed_dictionaries(
    {
        "threads": st.integers(1, 3),
        "speculation": st.sampled_from(["always", "auto", "off"]),
        "async_scheduling": st.sampled_from([True, False]),
        "chunk_tokens": st.sampled_from([1, 5, 128]),
        "swap_tokens": st.sampled_from([1000, 64, 0]),
    },
    optional={
        "max_running": st.integers(1, 9),
        "max_step_tokens": st.integers(1, 60),
        "order": st.just("arrival"),
        "prefix_cache_tokens": st.sampled_from([0, 32]),
    },
)


@pytest.mark.slow
@settings(max_examples=120)
@given(
    kind=st.sampled_from(sorted(MODELS)),
    requests=requests,
    keywords=sampling,
    options=scheduling,
    spare_tokens=st.integers(0, 40) | st.integers(0, 400),
    seed=st.integers(0, 2**32),
)
def test_the_one_rule(instruction_set, kind, requests, keywords, options, spare_tokens, seed):
    shared, own, sizes, budgets = map(list, zip(*requests, strict=True))
    prompts = [
        COMMON_START[:a] + random_ids(b, seed=i + 1) + [i]
        for i, (a, b) in enumerate(zip(shared, own, strict=True))
    ]
    expected = plain_run(kind, prompts, sizes, budgets, **keywords)
    longest = max(len(prompt) + budget for prompt, budget in zip(prompts, budgets, strict=True))
    rng = random.Random(seed)
    if hasattr(parts(kind)[0].config, "linear_key_head_dim"):
        options = options | {"state_slots": rng.choice([2, 3, 5, 12, None])}
    engine = RolloutEngine.from_model(
        *parts(kind), kv_cache_tokens=longest + spare_tokens, **options, **TYPES.get(kind, {})
    )

    for _ in range(2):  # the second time in another order, on what the first left in the cache
        order = rng.sample(range(len(prompts)), len(prompts))
        got = audited(
            engine,
            [prompts[i] for i in order],
            n=[sizes[i] for i in order],
            max_new_tokens=[budgets[i] for i in order],
            **keywords,
        )
        assert got == [expected[i] for i in order]

    which = rng.randrange(len(prompts))
    whole = rng.choice(expected[which])
    cut = rng.randint(0, len(whole.token_ids))
    [[rest, _]] = audited(
        engine,
        [prompts[which]],
        n=2,
        first_index=whole.index,
        prefix=whole.token_ids[:cut],
        max_new_tokens=budgets[which],
        **keywords,
    )
    tail = {name: getattr(whole, name)[cut:] for name in PER_TOKEN}
    for name in ("top_logprobs", "entropies"):
        tail[name] = getattr(whole, name) and getattr(whole, name)[cut:]
    assert rest == replace(whole, **tail, text=rest.text)
    assert whole.text.endswith(rest.text)


@pytest.mark.parametrize("swap", [0, 512])
@pytest.mark.parametrize("pool", [96, 112, 160, 256])
def test_a_pool_that_fits_one_sequence_gives_the_same_results_later(pool, swap):
    prompts, keywords = [random_ids(35, seed) for seed in range(3)], {"seed": 0, "ignore_eos": True}
    engine = RolloutEngine.from_model(
        *parts("llama"), kv_cache_tokens=pool, chunk_tokens=1, swap_tokens=swap
    )
    got = audited(engine, prompts, n=4, max_new_tokens=61, **keywords)
    assert got == plain_run("llama", prompts, [4] * 3, [61] * 3, **keywords)
    assert engine.stats().preemptions > 0
    assert (engine.stats().swapped_tokens > 0) == (swap > 0)


def test_a_large_batch_equals_the_plain_run():
    prompts = [COMMON_START[:37], COMMON_START[:48]]
    engine = RolloutEngine.from_model(*parts("qwen3"))
    got = audited(engine, prompts, n=150, max_new_tokens=14, seed=0)
    assert got == plain_run("qwen3", prompts, [150] * 2, [14] * 2, seed=0)


def test_torch_settings_change_nothing(engine, model, tokenizer):
    expected = engine.generate_group(COMMON_START, n=2, max_new_tokens=9, seed=0)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast("cpu"), torch.inference_mode():
            other = RolloutEngine.from_model(model, tokenizer)
            assert other.generate_group(COMMON_START, n=2, max_new_tokens=9, seed=0) == expected
    finally:
        torch.set_default_dtype(torch.float32)
    assert other.generate_group(COMMON_START, n=2, max_new_tokens=9, seed=0) == expected
