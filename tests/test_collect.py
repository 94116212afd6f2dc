"""Partial rollouts: every prompt comes back once, and as one call would have given it."""

import asyncio
import threading
import weakref
from itertools import groupby

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from test_one_rule import parts, sampling, scheduling
from tiny import (
    TOLERANCE,
    core_of,
    drain,
    interrupted,
    make_model,
    oracle_logits,
    picked,
    random_ids,
)

from rollout_engine import AsyncRolloutEngine, NumericalError, Pruner, RolloutEngine

PROMPTS = [random_ids(5 + 3 * i, seed=i) for i in range(6)]
LENGTHS = [40, 5, 30, 10, 50, 20]
CALL = {"n": 3, "max_new_tokens": LENGTHS, "ignore_eos": True, "seed": 0}
TAGGED = CALL | {"data": list(range(6))}


@pytest.fixture
def engine(model, tokenizer):
    return RolloutEngine.from_model(model, tokenizer, speculation="off")


def tags(groups):
    return [group.data for group in groups]


def in_order(groups):
    return sorted(groups, key=lambda group: group.data)


def test_the_first_to_finish_come_back_and_the_rest_go_on(engine):
    first = engine.collect(PROMPTS, groups=2, **TAGGED)
    stats = engine.stats()
    assert (tags(first), engine.pending, stats.forward_steps) == ([1, 3], 4, 10)
    assert not engine.busy and stats.kv_tokens_in_use == stats.waiting_sequences == 0
    second, rest = engine.collect([], groups=1), engine.drain()
    assert (tags(second), tags(rest), engine.pending, engine.drain()) == ([5], [2, 0, 4], 0, [])
    assert engine.stats().generated_tokens == 3 * sum(LENGTHS)
    assert in_order(first + second + rest) == engine.generate_groups(PROMPTS, **CALL)


@settings(max_examples=40)
@given(
    keywords=sampling,
    options=scheduling,
    pool=st.integers(70, 400),
    detect_at=st.none() | st.integers(1, 20),
    rounds=st.lists(
        st.fixed_dictionaries(
            {"groups": st.integers(1, 2)},
            optional={"max_in_flight": st.integers(2, 4), "segment_tokens": st.integers(1, 20)},
        ),
        min_size=1,
        max_size=4,
    ),
)
def test_bit_equal_to_one_call(tmp_path_factory, keywords, options, pool, detect_at, rounds):
    """In any schedule, with pruning, and through a file between any two calls."""
    prompts, path = [*PROMPTS[:4], PROMPTS[0]], tmp_path_factory.mktemp("state") / "state"
    call = keywords | {"n": 4, "max_new_tokens": [40, 8, 30, 10, 25]}
    if detect_at:
        call["pruner"] = Pruner(detect_at, warmup_steps=0)
    plain = RolloutEngine.from_model(*parts("qwen3"), speculation="off", threads=1)
    engine = RolloutEngine.from_model(*parts("qwen3"), kv_cache_tokens=pool, **options)
    done = engine.collect(prompts, data=range(5), **call, **rounds[0])
    for index, bounds in enumerate(rounds[1:]):
        if index % 2 == 0:
            engine.save_state(path)
            engine = RolloutEngine.from_model(*parts("qwen3"), kv_cache_tokens=pool, **options)
            engine.load_state(path)
        done += engine.collect(**bounds)
        core_of(engine).scheduler.audit()
        assert len(done) + engine.pending == 5 and engine.stats().kv_tokens_in_use == 0
    assert in_order(done + engine.drain()) == plain.generate_groups(prompts, **call)


@pytest.mark.parametrize("speculation", ["off", "always"])
def test_each_token_has_the_logprob_of_its_version(speculation):
    models = [make_model(seed=seed) for seed in range(5)]
    engine = RolloutEngine.from_model(models[0], speculation=speculation, kv_cache_tokens=600)
    done = engine.collect(PROMPTS, groups=1, **TAGGED)
    for model in models[1:]:
        engine.update_weights(model)
        done += engine.collect(groups=1)
    done += engine.drain()
    assert sorted(tags(done)) == list(range(6))
    assert max(len(set(rollout.versions)) for group in done for rollout in group) >= 3
    for group in done:
        for rollout in group:
            start = 0
            for version, run in groupby(rollout.versions):
                end = start + len(list(run))
                logits = oracle_logits(models[version], group.prompt_ids, rollout.token_ids)
                expected = picked(logits.log_softmax(-1), rollout.token_ids)[start:end]
                assert rollout.logprobs[start:end] == pytest.approx(expected, abs=TOLERANCE)
                start = end


def test_groups_that_end_with_the_last_are_kept_under_their_own_version(engine, trained):
    assert tags(engine.collect(PROMPTS, groups=4, **TAGGED | {"max_new_tokens": 5})) == [0, 1, 2, 3]
    engine.update_weights(trained)
    steps, rest = engine.stats().forward_steps, engine.collect(groups=2)
    assert [group[0].versions for group in rest] == [[0] * 5] * 2
    assert engine.stats().forward_steps == steps


def test_carried_groups_go_before_new_ones_even_if_shorter(model):
    engine = RolloutEngine.from_model(model, max_running=3, speculation="off")
    call = CALL | {"max_new_tokens": [9, 8, 7], "data": [0, 1, 2]}
    assert tags(engine.collect(PROMPTS[:3], groups=1, max_in_flight=1, **call)) == [0]
    new = CALL | {"max_new_tokens": [20, 50], "data": [3, 4]}
    assert tags(engine.collect(PROMPTS[3:5], groups=4, **new)) == [1, 2, 4, 3]


def test_max_in_flight_bounds_what_is_started(engine):
    assert tags(engine.collect(PROMPTS, groups=2, max_in_flight=3, **TAGGED)) == [1, 2]
    assert engine.stats().generated_tokens == 3 * (5 + 30 + 30) and engine.pending == 4


def test_other_calls_leave_pending_groups_alone(engine, trained):
    engine.collect(PROMPTS, groups=1, **TAGGED)
    before = engine.stats().generated_tokens
    engine.generate_group([1], max_new_tokens=9, ignore_eos=True)
    engine.sleep(2)
    engine.update_weights(trained)
    engine.wake()
    assert engine.stats().generated_tokens == before + 9
    ticket = engine.submit([1], max_new_tokens=2)
    assert [g[0].versions.count(0) for g in engine.drain()] == [5] * 5
    assert list(drain(engine)) == [ticket]


@pytest.mark.parametrize("bound", [0, 1, 2])
def test_no_token_is_too_stale_and_long_groups_still_come(engine, model, bound):
    done, count = [], 0
    for _ in range(12):
        lengths = [60 if (count + i) % 5 == 0 else 3 + (count + i) % 4 for i in range(2)]
        extra = 0 if count else 4
        call = CALL | {"max_new_tokens": lengths + [45] * extra}
        data, count = range(count, count + 2 + extra), count + 2 + extra
        groups = engine.collect(PROMPTS[: 2 + extra], 2, max_staleness=bound, data=data, **call)
        assert len(groups) == 2
        assert all(engine.version - min(r.versions) <= bound for g in groups for r in g)
        done += groups
        engine.update_weights(model)
    assert set(range(6)) <= set(tags(done))
    engine.update_weights(model, version=100)
    rest = engine.drain()
    assert {version for group in rest for r in group for version in r.versions} == {100}
    assert sorted(tags(done + rest)) == list(range(count))
    assert (engine.stats().restarted_groups > 0) == (bound > 0)


def test_a_group_at_the_bound_is_finished_first(engine, model):
    engine.collect(PROMPTS[:2], 1, max_staleness=1, **CALL | {"max_new_tokens": [40, 5]})
    engine.update_weights(model)
    [group] = engine.collect([PROMPTS[2]], 1, max_new_tokens=2)
    assert group[0].versions == [0] * 5 + [1] * 35 and engine.pending == 1


def test_a_filter_sets_groups_aside_and_others_take_their_place(engine):
    done = engine.collect(PROMPTS, 2, max_in_flight=2, filter=lambda g: g.data % 2 == 0, **TAGGED)
    assert (tags(done), tags(done.set_aside), engine.pending) == ([2, 0], [1], 3)
    rest = engine.collect(groups=2, filter=lambda group: group.data == 4)
    assert (tags(rest), tags(rest.set_aside), engine.pending) == ([4], [3, 5], 0)


def test_a_filter_that_raises_loses_nothing(engine):
    with pytest.raises(ZeroDivisionError):
        engine.collect(
            PROMPTS, 3, filter=lambda group: (group.data - 1) / (group.data - 5), **TAGGED
        )
    assert engine.pending == 6 and engine.stats().kv_tokens_in_use == 0
    assert in_order(engine.drain()) == engine.generate_groups(PROMPTS, **CALL)


@pytest.mark.parametrize("speculation", ["off", "always"])
def test_a_segment_bounds_each_rollouts_tokens_in_a_call(model, speculation):
    engine = RolloutEngine.from_model(model, speculation=speculation)
    engine.generate_groups(PROMPTS, **CALL)  # so that drafts would run past its end
    before = engine.stats().generated_tokens
    assert sorted(tags(engine.collect(PROMPTS, 6, segment_tokens=12, **TAGGED))) == [1, 3]
    assert engine.stats().generated_tokens - before == 3 * (5 + 10 + 4 * 12)
    assert tags(engine.collect(groups=6, segment_tokens=12)) == [5]
    assert len(engine.drain()) == 3


def test_ctrl_c_anywhere_loses_no_prompt(model):
    prompts, pruner = PROMPTS[:3], Pruner(detect_at=2, warmup_steps=0)
    call = {"n": 4, "max_new_tokens": [5, 3, 4], "seed": 0, "pruner": pruner}
    engine = RolloutEngine.from_model(model, speculation="off", threads=1, max_running=5)
    expected = engine.generate_groups(prompts, **call)

    def collect():
        engine.collect(prompts[2:], groups=2, data=[2], **call | {"max_new_tokens": 4})

    def fill():
        first = call | {"max_new_tokens": [5, 3], "data": [0, 1]}
        assert not engine.collect(prompts[:2], 1, segment_tokens=1, **first)

    fill()
    lines = interrupted(collect)
    engine.drain()
    for line in range(1, lines - 30, lines // 150):  # the last few hand the groups over
        fill()
        with pytest.raises(KeyboardInterrupt):
            interrupted(collect, line)
        taken = engine.pending
        assert taken >= 2 and in_order(engine.drain()) == expected[:taken], line
        assert engine.stats().kv_tokens_in_use == engine.stats().waiting_sequences == 0


def test_a_group_with_nan_logits_raises_once_and_comes_back_aborted():
    faulty = make_model()
    faulty.model.embed_tokens.weight.data[257] = torch.nan
    engine = RolloutEngine.from_model(faulty)
    with pytest.raises(NumericalError) as caught:
        engine.collect([[1], [257]], 2, data=["good", "bad"], max_new_tokens=1)
    assert caught.value.data == "bad"
    assert {g.data: g[0].finish_reason for g in engine.drain()} == {
        "good": "length",
        "bad": "aborted",
    }


@pytest.mark.parametrize(("version", "tokens"), [(1, 5), (2, 0)])
def test_aborted_groups_come_back_with_what_is_fresh_enough(engine, model, version, tokens):
    engine.collect(PROMPTS[:2], 1, max_staleness=1, **CALL | {"max_new_tokens": [40, 5]})
    engine.abort_all()
    engine.update_weights(model, version=version)
    [group] = engine.drain()
    assert (group[0].finish_reason, len(group[0].token_ids)) == ("aborted", tokens)


def test_segments_never_keep_a_group_from_finishing_in_time(engine, model):
    done = engine.collect(PROMPTS, 1, segment_tokens=4, max_staleness=1, **TAGGED)
    for _ in range(12):
        engine.update_weights(model)
        done += engine.collect(groups=1, segment_tokens=4)
    assert sorted(tags(done)) == list(range(6))


def test_without_groups_all_come_back_a_few_at_a_time(engine):
    assert tags(engine.collect(PROMPTS, max_in_flight=1, **TAGGED)) == list(range(6))


def test_lenience_does_not_merge_a_new_group_with_a_pending_one(engine):
    call = {"max_new_tokens": 9, "ignore_eos": True, "lenience": 2}
    engine.generate_group([1], **call)
    engine.collect([[1]], 1, segment_tokens=1, **call)
    assert sorted(group[0].reused_tokens for group in engine.collect([[1]], **call)) == [0, 9]


@pytest.mark.parametrize("cancel", [False, True])
def test_an_awaited_collect_can_be_cut_short(engine, cancel):
    async def main():
        server, refused, stopped = AsyncRolloutEngine(engine), asyncio.Event(), threading.Event()
        loop = asyncio.get_running_loop()

        def refuse(group):
            loop.call_soon_threadsafe(refused.set)
            return not stopped.wait(60)

        call = asyncio.ensure_future(server.collect(PROMPTS, filter=refuse, **TAGGED))
        await refused.wait()
        other = call.cancel() if cancel else asyncio.ensure_future(server.abort_all())
        for _ in range(3):
            await asyncio.sleep(0)
        stopped.set()
        await asyncio.wait([call] if cancel else [call, other])

    asyncio.run(main())
    assert (engine.stats().forward_steps, engine.pending) == (5, 5 + cancel)


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"groups": 0}, "groups"),
        ({"groups": 3, "max_in_flight": 2}, "max_in_flight"),
        ({"max_staleness": -1}, "max_staleness"),
        ({"segment_tokens": 0}, "segment_tokens"),
        ({"data": [1]}, "data has 1 values for 6"),
        ({"data": "abcdef"}, "data"),
        ({"filter": True}, "filter"),
        ({"top_p": 2}, "top_p"),
    ],
)
def test_a_bad_call_adds_nothing(engine, keywords, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        engine.collect(PROMPTS, **keywords)
    assert engine.pending == 0


def test_awaited(engine, tmp_path):
    async def main():
        server = AsyncRolloutEngine(engine)
        done = await server.collect(PROMPTS, 1, **TAGGED)
        await server.save_state(tmp_path / "state")
        assert server.pending == 5
        first, second = await asyncio.gather(server.collect(groups=2), server.drain())
        return done + first + second

    assert in_order(asyncio.run(main())) == engine.generate_groups(PROMPTS, **CALL)


def test_a_dropped_engine_is_freed_at_once(model):
    engine = RolloutEngine.from_model(model)
    engine.collect(PROMPTS, 1, **CALL)
    loop = weakref.ref(core_of(engine))
    del engine
    assert loop() is None


def test_a_timeline_has_one_bar_for_a_carried_rollout(engine):
    with engine.record_timeline() as timeline:
        engine.collect(PROMPTS, 1, **CALL)
        engine.drain()
    assert [bar.tokens for bar in timeline.bars[::3]] == LENGTHS
