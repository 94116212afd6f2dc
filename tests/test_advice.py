"""Calls that cannot do what their user expects say so, with the remedy."""

import asyncio
import warnings

import pytest
from tiny import drain
from transformers import GenerationConfig

from rollout_engine import (
    AsyncRolloutEngine,
    Pruner,
    RolloutEngine,
    SamplingParams,
    SeedReuseWarning,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CALL = {"max_new_tokens": 20, "ignore_eos": True, "seed": 0}


def gather(engine, keywords):
    async def run():
        server = AsyncRolloutEngine(engine)
        calls = (server.generate_group([1], **CALL | one) for one in keywords)
        return [group[0].token_ids for group in await asyncio.gather(*calls)]

    return asyncio.run(run())


def test_concurrent_calls_with_one_seed_are_one_sample_and_say_so(engine):
    with pytest.warns(SeedReuseWarning, match="same sample.*first_index") as caught:
        samples = gather(engine, [{}] * 8)
    assert len(caught) == 1
    assert samples == [engine.generate_group([1], **CALL)[0].token_ids] * 8


def test_submitted_groups_with_one_seed_say_so_too(engine):
    engine.submit([1], **CALL)
    with pytest.warns(SeedReuseWarning, match="same sample"):
        engine.submit([1], **CALL)


def test_the_remedies_and_repeats_in_turn_give_no_warning(engine):
    samples = gather(engine, [{"first_index": index} for index in range(8)])
    assert samples == [rollout.token_ids for rollout in engine.generate_group([1], n=8, **CALL)]
    for keywords in ({"seed": None}, {"refresh": 0}, {"temperature": 0}):
        gather(engine, [keywords] * 2)
    engine.abort(engine.submit([1], **CALL))
    engine.submit([1], **CALL)
    drain(engine)


@pytest.mark.parametrize(
    "theirs, ours",
    [
        ("min_tokens", "min_new_tokens"),
        ("num_return_sequences", "n"),
        ("do_sample", "temperature"),
        ("stop_strings", "stop"),
        ("eos_token_id", "stop_token_ids"),
        ("enable_thinking", "chat_template_kwargs"),
        ("temprature", "temperature"),
    ],
)
@pytest.mark.parametrize("call", ["generate_groups", "collect", "generate_episodes"])
def test_a_keyword_that_we_spell_otherwise_gets_our_name(engine, call, theirs, ours):
    with pytest.raises(TypeError, match=f"{theirs}.*did you mean '{ours}'"):
        getattr(engine, call)([[1]], **{theirs: 1})


@pytest.mark.parametrize(
    "theirs, ours",
    [("gpu_memory_utilization", "device_fraction"), ("max_num_seqs", "max_running")],
)
def test_an_option_that_we_spell_otherwise_gets_our_name(model, theirs, ours):
    with pytest.raises(TypeError, match=f"did you mean '{ours}'"):
        RolloutEngine.from_model(model, **{theirs: 1})


def test_a_keyword_that_we_lack_gets_no_guess(engine):
    of_vllm = {"logprob_token_ids", "prompt_logprobs", "best_of", "bad_words"}
    renamed = {"max_length", "min_length", "do_sample", "num_return_sequences"}
    renamed |= {"stop_strings", "eos_token_id", "sequence_bias"}
    lacking = {*of_vllm, *GenerationConfig().to_dict()} - {*SamplingParams.field_names(), *renamed}
    for name in lacking:
        with pytest.raises(TypeError, match=f"'{name}': it is not supported"):
            engine.generate_group([1], **{name: 1})


@pytest.mark.parametrize(
    "keywords, cause",
    [
        ({"n": 1}, "n is 1"),
        ({"n": 2}, "n is 2"),
        ({"max_new_tokens": 4}, "ends every rollout by detect_at=4"),
        ({"prefix": [1] * 4}, "prefix reaches"),
    ],
)
@pytest.mark.parametrize("warmup_steps", [0, 20])
def test_a_pruner_that_can_never_act_says_why(engine, keywords, cause, warmup_steps):
    pruner, call = Pruner(detect_at=4, warmup_steps=warmup_steps), CALL | {"n": 4} | keywords
    with pytest.warns(UserWarning, match=f"prune nothing.*{cause}.*scoring_only"):
        group = engine.generate_group([1], pruner=pruner, **call)
    assert len(group.survivors()) == len(group)
    engine.generate_group([1], pruner=pruner.scoring_only(), **call)


def test_a_pruner_that_can_act_on_some_group_is_quiet(engine):
    pruner = Pruner(detect_at=4, warmup_steps=0)
    with warnings.catch_warnings(record=True) as caught:
        call = CALL | {"max_new_tokens": 5}
        groups = engine.generate_groups([[1], [2]], n=[1, 3], pruner=pruner, **call)
    assert not caught and len(groups[1].survivors()) == 2
