"""Ranks on gloo, against one rank and transformers."""

import os
import signal
import threading

import psutil
import pytest
from tiny import TOLERANCE, largest_error, make_model, random_ids, without_versions

from rollout_engine import ArgumentError, EngineStateError, RolloutEngine

PROMPTS = [random_ids(length, length) for length in (3, 37, 20)]
SAMPLING = {"n": 3, "max_new_tokens": 24, "seed": 5, "ignore_eos": True}


def followers():
    children = psutil.Process().children()
    return [child for child in children if "rollout_engine.distributed.rank" in child.cmdline()]


@pytest.fixture(scope="module")
def biased():
    return make_model(attention_bias=True, mlp_bias=True)


@pytest.fixture(scope="module")
def two_ranks(biased):
    options = {
        "speculation": "always",
        "kv_cache_tokens": 160,
        "swap_tokens": 64,
        "chunk_tokens": 2,
    }
    with RolloutEngine.from_model(biased, tensor_parallel_size=2, **options) as engine:
        yield engine


def test_two_ranks_match_one_and_transformers(biased, two_ranks):
    groups = two_ranks.generate_groups(PROMPTS, **SAMPLING)
    assert max(largest_error(biased, group) for group in groups) < TOLERANCE
    with RolloutEngine.from_model(biased) as one:
        assert one.generate_groups(PROMPTS, **SAMPLING) == groups


def test_the_one_rule_holds_among_the_ranks(two_ranks):
    before = two_ranks.stats()
    crowded = two_ranks.generate_groups(PROMPTS, **SAMPLING | {"n": 6})
    again = two_ranks.generate_groups(PROMPTS[:1], **SAMPLING | {"n": 6})
    after = two_ranks.stats()
    assert after.preemptions > before.preemptions and after.accepted_tokens > before.accepted_tokens
    assert again == crowded[:1]
    for prompt, group in zip(PROMPTS, crowded, strict=True):
        two_ranks.clear_cache()
        alone = two_ranks.generate_group(prompt, **SAMPLING | {"n": 1, "first_index": 4})
        assert alone[0] == group[4]
        assert two_ranks.score(prompt, group[4].token_ids) == group[4].tempered_logprobs


@pytest.mark.parametrize("staged", [True, False])
def test_each_rank_takes_its_part_of_an_update(biased, two_ranks, staged):
    before = two_ranks.generate_group(PROMPTS[1], **SAMPLING)
    trained = make_model(seed=1, attention_bias=True, mlp_bias=True)
    two_ranks.sleep(level=2)
    two_ranks.update_weights(iter(trained.state_dict().items()), staged=staged)
    two_ranks.wake()
    assert largest_error(trained, two_ranks.generate_group(PROMPTS[1], **SAMPLING)) < TOLERANCE
    two_ranks.update_weights(biased)
    after = two_ranks.generate_group(PROMPTS[1], **SAMPLING)
    assert without_versions(after) == without_versions(before)


def test_ctrl_c_leaves_the_ranks_in_step(two_ranks):
    expected = two_ranks.generate_group(PROMPTS[0], **SAMPLING)
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        while True:
            two_ranks.generate_groups(PROMPTS, n=4, max_new_tokens=60)
    assert two_ranks.generate_group(PROMPTS[0], **SAMPLING) == expected


def test_more_ranks_than_key_value_heads_and_a_rank_that_dies():
    model = make_model("qwen3", num_key_value_heads=1, tie_word_embeddings=True)
    others = followers()
    with RolloutEngine.from_model(model, tensor_parallel_size=3) as engine:
        groups = engine.generate_groups(PROMPTS, **SAMPLING)
        assert groups == RolloutEngine.from_model(model).generate_groups(PROMPTS, **SAMPLING)
        assert engine.generate_group(PROMPTS[2], **SAMPLING | {"n": 1})[0] == groups[2][0]
        next(child for child in followers() if child not in others).kill()
        for _ in range(2):
            with pytest.raises(EngineStateError, match="rank failed"):
                engine.generate_group(PROMPTS[0], **SAMPLING)
    assert followers() == others


@pytest.mark.parametrize("dtype", ["fp8", "int8"])
def test_quantised_shards_have_the_whole_models_bits(dtype):
    sizes = {"hidden_size": 128, "intermediate_size": 416, "head_dim": 128, "num_hidden_layers": 1}
    model = make_model("qwen3", num_attention_heads=2, tie_word_embeddings=True, **sizes)
    with (
        RolloutEngine.from_model(model, dtype=dtype, tensor_parallel_size=2) as two,
        RolloutEngine.from_model(model, dtype=dtype) as one,
    ):
        assert two.generate_groups(PROMPTS, **SAMPLING) == one.generate_groups(PROMPTS, **SAMPLING)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_ranks_hold_whole_experts(backend):
    model = make_model("qwen3_moe", mlp_only_layers=[0])
    with RolloutEngine.from_model(model, backend=backend, tensor_parallel_size=2) as engine:
        group = engine.generate_group(PROMPTS[2], n=2, max_new_tokens=5, seed=0)
    assert largest_error(model, group) < TOLERANCE
    if backend == "cpu":
        one = RolloutEngine.from_model(model)
        assert one.generate_group(PROMPTS[2], n=2, max_new_tokens=5, seed=0) == group


@pytest.mark.parametrize(
    ("overrides", "ranks", "message"),
    [
        ({"num_attention_heads": 14, "head_dim": 4}, 14, "is over 12.*allows 1, 2$"),
        ({"kind": "qwen3_moe", "num_experts": 5}, 6, "more than the model's 5 experts.*1, 2$"),
        ({"intermediate_size": 5}, 6, "too many to share the MLP's 5 features"),
    ],
)
def test_a_size_that_the_trees_lack_is_refused_with_those_that_work(overrides, ranks, message):
    with pytest.raises(ArgumentError, match=message):
        RolloutEngine.from_model(
            make_model(**{"hidden_size": 84} | overrides), tensor_parallel_size=ranks
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_size": 4}, "must divide the model's 6 heads"),
        ({"tensor_parallel_size": 3}, "its 2 key-value heads"),
        ({"tensor_parallel_size": 2, "dtype": "fp8"}, "share a scale"),
    ],
)
def test_a_split_that_does_not_fit_is_refused(model, options, message):
    with pytest.raises(ArgumentError, match=message):
        RolloutEngine.from_model(model, **options)
