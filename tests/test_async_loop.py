"""What `submit` and `collect` share: updates in mid-generation, staleness, data and early ends."""

import asyncio
import threading
from collections import Counter

import pytest
from test_async import in_event_loop
from test_collect import CALL, PROMPTS, TAGGED, in_order, tags
from tiny import core_of, drain, without_versions

from rollout_engine import AsyncRolloutEngine, EngineStateError, RolloutEngine

pytestmark = pytest.mark.usefixtures("one_token_a_step")
LONG = {"n": 2, "max_new_tokens": 20, "ignore_eos": True, "seed": 0}


def steps(engine, count):
    return [group for _ in range(count) for group in engine.step()]


class Hold:
    """A filter that holds a `collect` at its first group until `release` is set."""

    def __init__(self):
        self.reached, self.release = threading.Event(), threading.Event()

    def __call__(self, group):
        self.reached.set()
        return self.release.wait(60)


def test_a_submitted_group_that_gets_too_stale_starts_again(engine, model, trained, tmp_path):
    bounded = engine.submit([1], data={"a": 1}, max_staleness=1, **LONG)
    free = engine.submit([2], data="free", **LONG)
    ended = engine.submit([3], max_staleness=1, **LONG | {"max_new_tokens": 2})
    engine.generate_group([4], max_new_tokens=3, ignore_eos=True)
    engine.update_weights(model)
    engine.save_state(tmp_path / "state")
    resumed = RolloutEngine.from_model(model, engine.tokenizer)
    resumed.load_state(tmp_path / "state")
    fresh = RolloutEngine.from_model(trained, engine.tokenizer).generate_group([1], **LONG)
    for each in (engine, resumed):
        each.update_weights(trained)
        groups = drain(each)
        assert [groups[t].data for t in (bounded, free, ended)] == [{"a": 1}, "free", None]
        assert [set(groups[t][0].versions) for t in (bounded, free, ended)] == [{2}, {0, 2}, {2}]
        assert without_versions(groups[bounded]) == without_versions(fresh)
        assert each.stats().restarted_groups == 2


def test_groups_are_cancelled_or_ended_early_by_ticket_or_by_data(engine):
    engine.collect(PROMPTS, 1, max_in_flight=3, **TAGGED)
    tickets = [engine.submit([1], data=data, **LONG) for data in (0, 4, 10, 11)]
    steps(engine, 3)
    assert engine.cancel(where=lambda data: data == 4) == 2
    assert engine.abort(where=lambda data: data == 0) == 2
    assert (engine.cancel(tickets[2]), engine.cancel(tickets[2])) == (1, 0)
    core_of(engine).scheduler.audit()
    groups = {g.data: (g[0].finish_reason, len(g[0].token_ids)) for g in drain(engine).values()}
    assert groups == {0: ("aborted", 3), 11: ("length", 20)}
    rest = {group.data: group[0].finish_reason for group in engine.drain()}
    assert rest == {0: "aborted", 2: "length", 3: "length", 5: "length"}
    for call in (engine.abort, lambda: engine.cancel(1, where=bool)):
        with pytest.raises(ValueError, match="either"):
            call()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_running": 4},
        {"kv_cache_tokens": 128},
        {"max_step_tokens": 20},
        {"max_running": 4, "async_scheduling": True},
    ],
)
@in_event_loop
async def test_a_short_request_never_waits_for_a_collect(model, options):
    engine = RolloutEngine.from_model(model, threads=1, **options)
    server, hold = AsyncRolloutEngine(engine), Hold()
    call = {"n": 4, "max_new_tokens": [2] + [60] * 5, "ignore_eos": True, "seed": 0}
    collecting = asyncio.ensure_future(server.collect(PROMPTS, filter=hold, **call))
    assert await asyncio.to_thread(hold.reached.wait, 60)
    await server.generate_group([9], max_new_tokens=8, ignore_eos=True)  # the batch fills again
    before = engine.stats().forward_steps
    await server.generate_group([9] * 20, max_new_tokens=1)
    assert engine.stats().forward_steps - before <= 3 and not collecting.done()
    hold.release.set()
    done = {
        tuple(group.prompt_ids): group for group in await collecting if len(group[0].token_ids) > 2
    }
    assert (
        list(map(done.get, map(tuple, PROMPTS[1:]))) == engine.generate_groups(PROMPTS, **call)[1:]
    )


@pytest.mark.parametrize(("bound", "versions"), [(None, {0, 1}), (1, {0, 1}), (0, {1})])
def test_an_update_lands_in_the_middle_of_a_collect(engine, trained, bound, versions):
    hold, done = Hold(), []
    call = TAGGED | {"filter": hold, "max_staleness": bound}
    thread = threading.Thread(target=lambda: done.extend(engine.collect(PROMPTS, **call)))
    thread.start()
    assert hold.reached.wait(60)
    engine.update_weights(trained)
    engine.cancel(where=lambda data: data == 2)
    engine.abort(where=lambda data: data == 4)
    hold.release.set()
    thread.join()
    assert sorted(tags(done)) == [0, 1, 3, 4, 5] and not engine.pending
    assert {version for group in done for r in group for version in r.versions} == versions
    longest = in_order(done)[0][0]
    new = longest.versions.index(1)
    assert new == (0 if bound == 0 else 5)
    assert longest.tempered_logprobs[new:] == engine.score(PROMPTS[0], longest.token_ids)[new:]


def test_updates_within_every_call_are_planned_for(engine, model):
    def update_once(group):
        if engine.version == step:
            engine.update_weights(model)
        return True

    for step in range(8):
        call = CALL | {"max_new_tokens": [4, 30], "max_staleness": 1}
        [group] = engine.collect(PROMPTS[:2], 1, filter=update_once, **call)
        assert engine.version - min(group[0].versions) <= 1
        if step == 2:
            early = engine.stats().restarted_groups
    assert engine.version == 8 and engine.stats().restarted_groups == early


def test_each_group_is_judged_once_even_through_a_file(engine, model, tmp_path):
    asked = Counter()

    def passes(group):
        asked[group.data] += 1
        return group.data != 2

    done = engine.collect(PROMPTS, 1, filter=passes, **TAGGED | {"max_new_tokens": 5})
    engine.save_state(tmp_path / "state")
    resumed = RolloutEngine.from_model(model)
    resumed.load_state(tmp_path / "state")
    assert tags(done + resumed.drain(filter=passes)) == [0, 1, 3, 4, 5]
    assert asked == Counter(range(6))


def test_generation_goes_on_while_a_coroutine_judges(engine, model, tokenizer):
    async def passes(group):
        while group.data == 1 and engine.stats().forward_steps < 50:
            await asyncio.sleep(0.001)
        return group.data % 2

    async def awaited():
        return await AsyncRolloutEngine(engine).collect(PROMPTS, filter=passes, **TAGGED)

    expected = engine.generate_groups(PROMPTS, **CALL)[1::2]
    for collect in (
        lambda engine: engine.collect(PROMPTS, filter=passes, **TAGGED),
        lambda engine: engine.collect(PROMPTS, filter=lambda group: passes(group), **TAGGED),
        lambda _: asyncio.run(awaited()),
    ):
        engine = RolloutEngine.from_model(model, tokenizer)
        done = collect(engine)
        assert in_order(done) == expected and sorted(tags(done.set_aside)) == [0, 2, 4]


@in_event_loop
async def test_a_coroutine_may_use_the_engine_but_not_wait_for_its_own_collect(engine):
    server = AsyncRolloutEngine(engine)

    async def scores(group):
        return await server.score(group.prompt_ids, group[0].token_ids) == group[0].logprobs

    with pytest.raises(EngineStateError, match="a filter cannot"):
        await server.collect(PROMPTS, filter=lambda group: server.sleep(), **TAGGED)
    assert server.pending == 6 and len(await server.drain(filter=scores)) == 6


@in_event_loop
async def test_saving_and_sleep_wait_for_a_collect(engine, tmp_path):
    server = AsyncRolloutEngine(engine)
    calls = server.collect(PROMPTS, 2, **TAGGED), server.save_state(tmp_path / "s"), server.sleep()
    done, *_ = await asyncio.gather(*calls)
    assert tags(done) == [1, 3] and server.asleep
    await server.cancel(where=lambda _: True)
    await server.load_state(tmp_path / "s")
    assert server.pending == 4


@in_event_loop
async def test_abort_all_leaves_the_aborted_groups_to_the_next_call(engine):
    server, hold = AsyncRolloutEngine(engine), Hold()
    collecting = asyncio.ensure_future(server.collect(PROMPTS, 3, filter=hold, **TAGGED))
    assert await asyncio.to_thread(hold.reached.wait, 60)
    await server.abort_all()
    hold.release.set()
    assert tags(await collecting) == [1]
    assert [group[0].finish_reason for group in await server.drain()] == ["aborted"] * 5


def test_saving_is_not_starved_by_a_loop_of_collects(engine, tmp_path):
    hold, saved, calls = Hold(), threading.Event(), []

    def produce():
        while not saved.is_set() and len(calls) < 200:
            calls.append(engine.collect([[1]], filter=hold, **LONG))

    producer = threading.Thread(target=produce)
    producer.start()
    assert hold.reached.wait(60)
    threading.Timer(0.2, hold.release.set).start()
    engine.save_state(tmp_path / "state")
    waited_for = len(calls)
    saved.set()
    producer.join()
    assert waited_for <= 2


@in_event_loop
async def test_nothing_overtakes_a_sleep_that_waits_for_a_collect(engine, trained):
    server = AsyncRolloutEngine(engine)
    later = server.sleep(2), server.update_weights(trained), server.wake()
    await asyncio.gather(server.collect(PROMPTS, 2, **TAGGED), *later)
    assert not server.asleep and len(await server.drain()) == 4


def test_a_verdict_that_no_call_needs_yet_holds_none_up(engine):
    asked, release = Counter(), threading.Event()

    async def passes(group):
        asked[group.data] += 1
        return group.data != 1 or await asyncio.to_thread(release.wait, 60)

    assert tags(engine.collect(PROMPTS, 1, filter=passes, **TAGGED)) == [3]
    release.set()
    assert len(engine.drain(filter=passes)) == 5 and asked == Counter(range(6))


@pytest.mark.parametrize("error", [SystemExit, StopIteration])
@in_event_loop
async def test_errors_that_an_event_loop_cannot_carry(engine, error):
    def plain(group):
        raise error

    async def coroutine(group):
        plain(group)

    server = AsyncRolloutEngine(engine)
    with pytest.raises(RuntimeError, match=error.__name__):
        await server.collect(PROMPTS, filter=coroutine if error is SystemExit else plain, **CALL)
    assert len(await server.drain()) == 6


def test_a_filter_may_put_another_engine_to_sleep(engine, model):
    other = RolloutEngine.from_model(model)
    assert engine.collect([[1]], filter=lambda _: other.sleep() or True, **LONG) and other.asleep


def test_a_batch_of_scores_takes_all_the_places_that_it_needs(model):
    engine, steps_taken = RolloutEngine.from_model(model, max_running=16, threads=1), []

    def score(group):
        before = engine.stats().forward_steps
        engine.score_batch([[token] for token in range(32)], [[1]] * 32)
        steps_taken.append(engine.stats().forward_steps - before)
        core_of(engine).scheduler.audit()
        return True

    call = CALL | {"n": 4}
    done = engine.collect(PROMPTS, filter=score, data=range(6), **call)
    assert max(steps_taken) == 2 and in_order(done) == engine.generate_groups(PROMPTS, **call)
