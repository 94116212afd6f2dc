"""Prompts with pictures have the bits of the plain run, however they are scheduled."""

import hashlib

import numpy as np
import pytest
from lora_models import with_adapter
from pictures import NO_PLACEHOLDERS, chat, clip, make_picture_model, open_engine, picture
from tiny import core_of, drain

from rollout_engine import Pruner, StateFileError
from rollout_engine.media import overhang

KINDS = ["smolvlm", "qwen2_5_vl", "qwen3_vl", "qwen3_5"]
SAMPLING = {"n": 3, "max_new_tokens": 20, "seed": 3, "logit_bias": NO_PLACEHOLDERS}
PLAIN = {"speculation": "off", "max_running": 1, "threads": 1}
SLOW_CLIP = {"type": "video", "video": clip(), "fps": 0.1}  # Qwen2.5-VL's time runs far ahead
PROMPTS = [
    chat("Look: ", picture(0), "What is it?"),
    chat("Look: ", picture(1), "What is it?"),  # the same ids
    chat("Look: ", picture(0), "And this?", picture(2, (20, 50))),
    chat("Text alone"),
    chat(SLOW_CLIP, "What moves?"),
]


def plain_run(kind, model=None, options=None, **keywords):
    """Each prompt alone, from empty caches."""
    with open_engine(kind, model, **PLAIN | (options or {}))[0] as engine:
        groups = []
        for prompt in PROMPTS:
            engine.clear_cache()
            groups.append(engine.generate_group(prompt, **SAMPLING | keywords))
        return groups


@pytest.fixture(scope="module", params=KINDS)
def case(request):
    return request.param, plain_run(request.param)


@pytest.mark.parametrize(
    "options",
    [
        {"speculation": "always"},
        {"max_step_tokens": 7, "max_running": 7, "feature_cache_bytes": 0},
        {"chunk_tokens": 1, "async_scheduling": True, "threads": 3},
        {"chunk_tokens": 1, "swap_tokens": 512, "speculation": "always"},
    ],
    ids=["drafts", "chunks", "preemption", "swapping"],
)
def test_the_one_rule(case, options):
    kind, expected = case
    if crowded := "chunk_tokens" in options:
        longest = max(len(group.prompt_ids) + overhang(group.media) for group in expected)
        options = options | {"kv_cache_tokens": longest + 48}
    with open_engine(kind, **options)[0] as engine:
        for _ in range(2):  # the second time, prefixes are cached and the history gives drafts
            assert engine.generate_groups(PROMPTS, **SAMPLING) == expected
            core_of(engine).scheduler.audit()
        stats = engine.stats()
    assert stats.accepted_tokens or options.get("speculation") != "always"
    assert stats.preemptions or not crowded
    assert stats.swapped_tokens or "swap_tokens" not in options


def test_scores_have_the_bits_of_sampling(case):
    kind, expected = case
    with open_engine(kind)[0] as engine:
        scores = engine.score_batch(PROMPTS, [group[1].token_ids for group in expected])
    assert scores == [group[1].tempered_logprobs for group in expected]


def test_partial_rollouts_go_on_in_another_engine(case, tmp_path):
    kind, expected = case
    with open_engine(kind)[0] as first, open_engine(kind)[0] as second:
        done = first.collect(PROMPTS, groups=1, data=range(5), segment_tokens=7, **SAMPLING)
        first.submit(PROMPTS[2], **SAMPLING)
        first.sleep()
        first.save_state(tmp_path / "state")
        second.load_state(tmp_path / "state")
        groups = sorted(done + second.drain(), key=lambda group: group.data)
        assert [group.rollouts for group in groups] == [group.rollouts for group in expected]
        assert [group.rollouts for group in drain(second).values()] == [expected[2].rollouts]
        assert groups[2].media.digest == expected[2].media.digest
    without_tower = open_engine(kind, language_model_only=True)[0]
    with pytest.raises(StateFileError, match="takes no image"):
        without_tower.load_state(tmp_path / "state")


def test_a_picture_is_part_of_the_noise_and_of_the_cache_key():
    engine = open_engine("smolvlm")[0]
    first, second = (  # so hot that the noise alone decides
        engine.generate_group(prompt, **SAMPLING | {"temperature": 1e6, "logit_bias": None})
        for prompt in PROMPTS[:2]
    )
    assert first.prompt_ids == second.prompt_ids
    assert {tuple(r.token_ids) for r in first}.isdisjoint(tuple(r.token_ids) for r in second)
    assert engine.stats().cached_tokens <= first.media.items[0].positions[0]
    engine.generate_group(PROMPTS[2], **SAMPLING)
    assert engine.stats().cached_tokens > first.media.items[0].positions[0] + 16


def test_the_digest_of_a_picture_never_changes():
    """It is part of the noise's address."""
    [item] = open_engine("smolvlm")[0].generate_group(PROMPTS[0], max_new_tokens=1).media.items
    header = b'["image","uint8",[24,40,3],{},{}]'
    assert item.digest == hashlib.sha256(header + np.array(picture(0)).tobytes()).digest()


def test_all_features_at_once_on_two_ranks():
    sizes = {"head_dim": 128, "num_attention_heads": 2, "moe_intermediate_size": 140}
    model = with_adapter(make_picture_model("qwen3_vl_moe", **sizes), size=0.02)
    shared = {"dtype": "fp8", "kv_dtype": "fp8", "routed_experts": True}
    keywords = {"regex": "[a-z ]+", "pruner": Pruner(detect_at=5, warmup_steps=0), "entropy": True}
    expected = plain_run("qwen3_vl_moe", model, shared, **keywords)
    options = {"tensor_parallel_size": 2, "speculation": "always", "max_step_tokens": 256}
    with open_engine("qwen3_vl_moe", model, threads=1, **shared, **options)[0] as engine:
        for _ in range(2):
            assert engine.generate_groups(PROMPTS, **SAMPLING | keywords) == expected
