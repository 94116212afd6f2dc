"""No way of scheduling changes an episode, or a rollout beside it."""

import asyncio
from functools import cache

import pytest
import torch
from hogwild_oracle import oracle_logprobs
from hypothesis import given, settings
from hypothesis import strategies as st
from test_hogwild import BARE, LAYOUTS, PROMPT, WORDED, of_tokens
from tiny import TOLERANCE, core_of, drain, interrupted, make_model, random_ids

from rollout_engine import AsyncRolloutEngine, NumericalError, RolloutEngine
from rollout_engine.training import episode_logprobs

KEYWORDS = {"max_new_tokens": 14, "answer_tokens": 3, "seed": 0, **WORDED}
COMMON_START = random_ids(50)


@cache
def tiny():
    return make_model("qwen3", eos_token_id=[3, 250, 251, 252])


def plain(**options):
    return RolloutEngine.from_model(tiny(), threads=1, speculation="off", **options)


episodes = st.fixed_dictionaries(
    {"workers": st.integers(1, 3), "layout": st.sampled_from(LAYOUTS)},
    optional={
        "presence_penalty": st.just(0.7),
        "min_new_tokens": st.just(5),
        "top_logprobs": st.just(2),
        "first_index": st.just(2),
    },
)
calls = st.tuples(st.integers(1, 50), st.none() | episodes, st.sampled_from([BARE, WORDED]))
scheduling = st.fixed_dictionaries(
    {
        "kv_cache_tokens": st.sampled_from([448, 448, 4096]),
        "max_step_tokens": st.sampled_from([48, 64, 1024]),
        "max_running": st.sampled_from([1, 3, 256]),
        "chunk_tokens": st.sampled_from([1, 1, 128]),
        "swap_tokens": st.sampled_from([0, 1000]),
        "speculation": st.sampled_from(["always", "off"]),
    }
)


@settings(max_examples=60)
@given(
    calls=st.lists(calls, min_size=3, max_size=9),
    options=scheduling,
    kv_dtype=st.sampled_from(["float32", "fp8"]),
    sleep_at=st.integers(1, 60),
)
def test_the_one_rule(calls, options, kv_dtype, sleep_at):
    def submit(engine, seed, length, episode, texts):
        prompt, keywords = COMMON_START[:length], {"seed": seed, "max_new_tokens": 18}
        if episode is None:
            return engine.submit(prompt, n=4, **keywords)
        return engine.submit_hogwild(prompt, answer_tokens=3, **keywords, **episode, **texts)

    expected, alone = [], plain(kv_dtype=kv_dtype)
    for seed, call in enumerate(calls):
        alone.clear_cache()
        submit(alone, seed, *call)
        expected += drain(alone).values()

    engine, got = RolloutEngine.from_model(tiny(), kv_dtype=kv_dtype, **options), {}
    tickets = [submit(engine, seed, *call) for seed, call in enumerate(calls)]
    while engine.busy:
        got |= {group.ticket: group for group in engine.step()}
        core_of(engine).scheduler.audit()
        if engine.stats().forward_steps == sleep_at:
            engine.sleep()
            engine.wake()
    assert [got[ticket] for ticket in tickets] == expected
    assert engine.stats().kv_tokens_in_use == 0


def test_a_small_pool_preempts_and_a_replay_takes_few_steps():
    keywords = KEYWORDS | {"n": 8, "max_new_tokens": 30, "ignore_eos": True}
    engine = plain(kv_cache_tokens=432, chunk_tokens=1)
    assert engine.generate_episodes([PROMPT], **keywords) == plain().generate_episodes(
        [PROMPT], **keywords
    )
    assert engine.stats().preemptions > 0

    engine = plain()
    engine.submit_hogwild(PROMPT, layout="contiguous", max_new_tokens=50, ignore_eos=True)
    for _ in range(49):
        engine.step()
    engine.update_weights(tiny())
    drain(engine)
    assert engine.stats().forward_steps == 50


def test_many_episodes_do_not_hold_a_score_up():
    engine = plain(max_step_tokens=64)
    for index in range(20):
        engine.submit_hogwild(PROMPT, 4, first_index=index, max_new_tokens=40, ignore_eos=True)
    for _ in range(9):
        engine.step()
    engine.score(PROMPT, [1, 2, 3])
    assert engine.stats().forward_steps == 10


def test_seeds_and_indices():
    engine = plain()
    [first, second], [third, _] = engine.generate_episodes([PROMPT, PROMPT], n=2, **KEYWORDS)
    assert [worker.index for worker in third] == [4, 5]
    assert third == engine.generate_hogwild(PROMPT, first_index=2, **KEYWORDS)
    assert len({tuple(worker.token_ids) for e in (first, second, third) for worker in e}) == 6
    fresh = engine.generate_hogwild(PROMPT, **KEYWORDS | {"seed": None})
    assert fresh != first and fresh == engine.generate_hogwild(
        PROMPT, **KEYWORDS | {"seed": fresh.seed}
    )


def test_its_blocks_never_pass_for_a_prefix():
    engine = plain()
    episode = engine.generate_hogwild(PROMPT, max_new_tokens=40, ignore_eos=True, seed=0, **BARE)
    turn = PROMPT + episode[0].token_ids
    assert engine.score(turn, [1, 2]) == plain().score(turn, [1, 2])
    assert engine.stats().cached_tokens == 16


@pytest.mark.parametrize("keep_kv", [False, True])
def test_an_update_replays_the_views_under_the_new_weights(keep_kv):
    engine, trained = plain(), make_model("qwen3", seed=1)
    engine.submit_hogwild(PROMPT, ignore_eos=True, **KEYWORDS)
    for _ in range(9):
        engine.step()
    engine.update_weights(trained, keep_kv=keep_kv)
    [episode] = drain(engine).values()
    written = [worker.token_ids for worker in episode]
    batch = episode.to_tensors()
    for version, model in enumerate((tiny(), trained)):
        with torch.no_grad():
            rows = oracle_logprobs(model, PROMPT, written, "combined", WORDED)
        errors = (torch.stack(list(map(of_tokens, rows, written))) - batch.logprobs).abs()
        assert errors[batch.versions == version].max() < TOLERANCE


@pytest.mark.parametrize("steps", [0, 1, 7, 20])
def test_an_aborted_episode_has_what_it_had(steps):
    engine = plain()
    whole = engine.generate_hogwild(PROMPT, ignore_eos=True, **KEYWORDS | {"max_new_tokens": 30})
    ticket = engine.submit_hogwild(PROMPT, ignore_eos=True, **KEYWORDS | {"max_new_tokens": 30})
    for _ in range(steps):
        engine.step()
    engine.abort(ticket)
    [episode] = engine.step()
    assert engine.stats().kv_tokens_in_use == 0
    for worker, theirs in zip(episode, whole, strict=True):
        assert worker.finish_reason == "aborted"
        assert worker.logprobs == theirs.logprobs[: len(worker.logprobs)]
    torch.testing.assert_close(
        episode_logprobs(tiny(), episode), episode.to_tensors().logprobs, atol=TOLERANCE, rtol=0
    )


@pytest.mark.slow
def test_ctrl_c_at_any_line_loses_nothing():
    keywords = KEYWORDS | {"max_new_tokens": 5, "step_end_ids": range(128), "top_logprobs": 1}
    engine = plain()
    expected = engine.generate_hogwild(PROMPT, **keywords)

    def step_to_the_end():
        while not engine.step():
            pass

    engine.submit_hogwild(PROMPT, **keywords)
    lines = interrupted(step_to_the_end)
    for line in range(1, lines - 50, 37):
        engine.submit_hogwild(PROMPT, **keywords)
        with pytest.raises(KeyboardInterrupt):
            interrupted(step_to_the_end, line)
        assert list(drain(engine).values()) == [expected]
        assert engine.stats().kv_tokens_in_use == 0


def test_nan_fails_the_episode_and_not_the_engine():
    broken = make_model("qwen3")
    broken.model.norm.weight.data[0] = torch.nan
    engine = RolloutEngine.from_model(broken)
    with pytest.raises(NumericalError):
        engine.generate_hogwild(PROMPT, **KEYWORDS)
    assert engine.stats().kv_tokens_in_use == 0


def test_coroutines_share_steps():
    expected = plain().generate_episodes([PROMPT], n=3, **KEYWORDS)

    async def run():
        async with AsyncRolloutEngine(plain()) as engine:
            await engine.submit_hogwild(PROMPT, first_index=2, **KEYWORDS)
            first, [[second]] = await asyncio.gather(
                engine.generate_hogwild(PROMPT, **KEYWORDS),
                engine.generate_episodes([PROMPT], first_index=1, **KEYWORDS),
            )
            while not (third := await engine.step()):
                pass
            return [[first, second, *third]]

    assert asyncio.run(run()) == expected
