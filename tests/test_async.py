"""AsyncRolloutEngine: every call gets exactly one result or error."""

import asyncio
import functools
import inspect
import threading

import pytest
from tiny import core_of, random_ids, without_versions

from rollout_engine import AsyncRolloutEngine, EngineStateError, RolloutEngine

pytestmark = pytest.mark.usefixtures("one_token_a_step")

PROMPT = random_ids(21)
LONG = {"n": 2, "max_new_tokens": 60, "ignore_eos": True, "seed": 0}


def in_event_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), timeout=60))

    return run


class Gate:
    """A progress callback that holds the engine at its fifth step until commands have queued."""

    def __init__(self):
        self._reached, self._open, self._steps = threading.Event(), threading.Event(), 0

    def __call__(self, progress):
        self._steps += 1
        if self._steps == 5:
            self._reached.set()
            assert self._open.wait(30)

    async def then(self, *coroutines):
        assert await asyncio.to_thread(self._reached.wait, 30)
        tasks = [asyncio.ensure_future(coroutine) for coroutine in coroutines]
        await asyncio.sleep(0.05)
        self._open.set()
        return await asyncio.gather(*tasks, return_exceptions=True)


def held(shared):
    gate = Gate()
    return gate, asyncio.ensure_future(shared.generate_group(PROMPT, progress=gate, **LONG))


@pytest.fixture
def shared(engine):
    return AsyncRolloutEngine(engine)


def test_it_has_every_call_of_the_engine():
    for name, member in vars(RolloutEngine).items():
        if not name.startswith(("_", "from_")):
            waits = inspect.isfunction(member) and name not in ("record_timeline", "stream")
            assert inspect.iscoroutinefunction(getattr(AsyncRolloutEngine, name)) == waits


@in_event_loop
async def test_concurrent_calls_share_steps(engine, shared):
    gate, first = held(shared)
    calls = [LONG | {"seed": seed} for seed in range(1, 9)]
    *groups, scores, error = await gate.then(
        *(shared.generate_group(PROMPT, **keywords) for keywords in calls),
        shared.score(PROMPT, [1, 2]),
        shared.generate_group(PROMPT, n=0),
    )
    assert (await shared.stats()).forward_steps == 65
    assert await first == engine.generate_group(PROMPT, **LONG)
    assert groups == [engine.generate_group(PROMPT, **keywords) for keywords in calls]
    assert scores == engine.score(PROMPT, [1, 2])
    assert isinstance(error, ValueError)


@in_event_loop
async def test_cancelling_frees_the_pages(engine, shared):
    async def cancel():
        unstarted = asyncio.ensure_future(shared.generate_group(PROMPT, **LONG))
        await asyncio.sleep(0)
        running.cancel()
        unstarted.cancel()
        return await asyncio.gather(running, unstarted, return_exceptions=True)

    gate, running = held(shared)
    [outcomes] = await gate.then(cancel())
    assert [type(outcome) for outcome in outcomes] == [asyncio.CancelledError] * 2
    stats = engine.stats()
    assert (stats.kv_tokens_in_use, stats.waiting_sequences, stats.forward_steps) == (0, 0, 5)
    assert await shared.generate_group(PROMPT, **LONG) == engine.generate_group(PROMPT, **LONG)


@in_event_loop
async def test_an_update_lands_between_steps_and_after_earlier_scores(shared, model, trained):
    gate, call = held(shared)
    before, version, after = await gate.then(
        shared.score(PROMPT, [1, 2]), shared.update_weights(trained), shared.score(PROMPT, [1, 2])
    )
    old, new = RolloutEngine.from_model(model), RolloutEngine.from_model(trained)
    assert (before, version, after) == (old.score(PROMPT, [1, 2]), 1, new.score(PROMPT, [1, 2]))
    for rollout in await call:
        assert rollout.versions == [0] * 6 + [1] * 54
        assert rollout.tempered_logprobs[6:] == new.score(PROMPT, rollout.token_ids)[6:]


@pytest.mark.parametrize("staged", [True, False])
@pytest.mark.parametrize("breaks", [False, True])
@in_event_loop
async def test_an_asynchronous_stream(shared, trained, tokenizer, staged, breaks):
    async def stream():
        for pair in trained.named_parameters():
            yield pair
        if breaks:
            raise ConnectionError

    gate, call = held(shared)
    [outcome] = await gate.then(shared.update_weights(stream(), staged=staged))
    assert isinstance(outcome, ConnectionError) if breaks else outcome == 1
    [result] = await asyncio.gather(call, return_exceptions=True)
    if breaks and not staged:
        assert isinstance(result, EngineStateError)
        return
    assert [len(rollout.token_ids) for rollout in result] == [60, 60]
    if not breaks:
        expected = RolloutEngine.from_model(trained, tokenizer).generate_group(PROMPT, **LONG)
        got = await shared.generate_group(PROMPT, **LONG)
        assert without_versions(got) == without_versions(expected)


@in_event_loop
async def test_sleep_finishes_earlier_calls_and_refuses_later_ones(engine, shared):
    gate, call = held(shared)
    _, late = await gate.then(shared.sleep(), shared.generate_group(PROMPT, **LONG))
    assert shared.asleep and isinstance(late, EngineStateError)
    group = await call
    await shared.wake()
    assert await shared.generate_group(PROMPT, **LONG) == group


@in_event_loop
async def test_abort_all_returns_what_there_is_and_spares_later_calls(shared):
    gate, call = held(shared)
    _, late = await gate.then(shared.abort_all(), shared.generate_group(PROMPT, **LONG))
    for part, whole in zip(await call, late, strict=True):
        assert (part.finish_reason, part.token_ids) == ("aborted", whole.token_ids[:5])


@in_event_loop
async def test_closing_fails_the_calls_in_flight(shared):
    gate, call = held(shared)
    await gate.then(shared.close())
    with pytest.raises(EngineStateError, match="closed"):
        await call


@pytest.mark.parametrize(("raised", "seen"), [(KeyError, KeyError), (StopIteration, RuntimeError)])
@in_event_loop
async def test_a_callback_fails_its_own_call_alone(engine, shared, raised, seen):
    def fail(progress):
        raise raised

    gate, call = held(shared)
    [error] = await gate.then(shared.generate_group(PROMPT, progress=fail, **LONG))
    assert isinstance(error, seen)
    assert await call == engine.generate_group(PROMPT, **LONG)


@in_event_loop
async def test_a_step_that_fails_fails_every_waiting_call(engine, shared, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(
            core_of(engine).model.executor.runner, "forward", lambda batch: bytearray(2**62)
        )
        calls = [shared.generate_group(PROMPT, **LONG) for _ in range(3)]
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
    assert [type(outcome) for outcome in outcomes] == [MemoryError] * 3
    assert await shared.generate_group(PROMPT, **LONG) == engine.generate_group(PROMPT, **LONG)


@in_event_loop
async def test_tickets(engine, shared):
    kept, aborted = [await shared.submit(PROMPT, **LONG) for _ in range(2)]
    await shared.abort(aborted)
    groups = []
    while shared.busy:
        groups += await shared.step()
    assert [group.ticket for group in groups] == [aborted, kept]
    assert groups[1] == engine.generate_group(PROMPT, **LONG)


def test_one_engine_serves_one_event_loop_after_another(shared):
    first, second = (asyncio.run(shared.generate_group(PROMPT, **LONG)) for _ in range(2))
    assert first == second


@in_event_loop
async def test_a_stream_is_staged_beside_generation_and_outlasts_cancellations(shared, trained):
    halfway, go_on = threading.Event(), threading.Event()

    def stream():
        halfway.set()
        assert go_on.wait(30)
        yield from trained.named_parameters()

    update = asyncio.ensure_future(shared.update_weights(stream()))
    assert await asyncio.to_thread(halfway.wait, 30)
    for _ in range(2):
        update.cancel()
        assert set((await shared.generate_group(PROMPT, **LONG))[0].versions) == {0}
    assert not update.done()
    go_on.set()
    await asyncio.wait([update])
    assert update.cancelled() and shared.version == 1


@in_event_loop
async def test_a_cancelled_submit_leaves_nothing_queued(shared):
    reading, go_on = threading.Event(), threading.Event()

    class SlowPrompt(list):
        def __len__(self):
            reading.set()
            assert go_on.wait(30)
            return super().__len__()

    submit = asyncio.ensure_future(shared.submit(SlowPrompt(PROMPT), **LONG))
    assert await asyncio.to_thread(reading.wait, 30)
    submit.cancel()
    await asyncio.sleep(0.01)
    go_on.set()
    await asyncio.wait([submit])
    assert not shared.busy and (await shared.stats()).waiting_sequences == 0


@pytest.mark.parametrize("then", ["abort", "cancel"])
@in_event_loop
async def test_a_sleep_that_waits_can_be_hurried_or_cancelled(shared, then):
    first, later = Gate(), Gate()

    def progress(report):
        first(report)
        if report.generated_tokens > 20:
            later(report)

    call = asyncio.ensure_future(shared.generate_group(PROMPT, progress=progress, **LONG))
    await asyncio.sleep(0)
    sleep = asyncio.ensure_future(shared.sleep())
    await first.then()
    assert await asyncio.to_thread(later._reached.wait, 30)
    if then == "cancel":
        sleep.cancel()
    await later.then(*([shared.abort_all()] if then == "abort" else []))
    await asyncio.wait([sleep])
    assert shared.asleep == (then == "abort")
    assert (await call)[0].finish_reason == ("aborted" if then == "abort" else "length")


def test_a_coroutine_is_no_progress_callback(engine):
    async def progress(report): ...

    with pytest.raises(TypeError, match="async def"):
        engine.generate_group(PROMPT, progress=progress)


@in_event_loop
async def test_leaving_the_block_keeps_the_callers_engine_open(engine):
    async with AsyncRolloutEngine(engine) as server:
        group = await server.generate_group(PROMPT, **LONG)
        await server.pause()
        left = asyncio.ensure_future(server.generate_group(PROMPT, **LONG))
        await asyncio.sleep(0)
    with pytest.raises(EngineStateError, match="block ended"):
        await left
    assert engine.generate_group(PROMPT, **LONG) == group
    async with AsyncRolloutEngine(engine) as server:
        assert await server.generate_group(PROMPT, **LONG) == group
        await server.close()
    with pytest.raises(EngineStateError, match="closed"):
        engine.generate_group(PROMPT)


@in_event_loop
async def test_leaving_the_block_ends_a_collect_and_keeps_its_groups(engine):
    keywords = {"n": 2, "max_new_tokens": 200, "ignore_eos": True, "seed": 0}
    async with AsyncRolloutEngine(engine) as server:
        left = asyncio.ensure_future(server.collect([PROMPT], **keywords))
        await asyncio.sleep(0)
    with pytest.raises(EngineStateError, match="block ended"):
        await left
    assert engine.pending == 1
    assert [len(rollout.token_ids) for rollout in engine.drain()[0]] == [200, 200]
