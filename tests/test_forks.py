"""A forked child, such as a DataLoader's worker, can use an engine or is told why it cannot."""

import asyncio
import multiprocessing
import threading

import pytest

from rollout_engine import AsyncRolloutEngine, EngineStateError, RolloutEngine

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

CALL = {"n": 2, "max_new_tokens": 5, "ignore_eos": True, "seed": 0}


def in_child(function):
    """What it returns there, or the message of its EngineStateError."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def run():
        try:
            sender.send(function())
        except EngineStateError as error:
            sender.send(str(error))

    child = context.Process(target=run)
    child.start()
    sender.close()
    try:
        assert receiver.poll(30), "the child hangs"
        return receiver.recv()
    finally:
        child.kill()
        child.join()


def test_a_child_of_an_idle_engine_generates_updates_and_loads(engine, trained):
    before = engine.generate_group([1], **CALL)
    after = RolloutEngine.from_model(trained).generate_group([1], **CALL)[0].logprobs

    def work():
        first = engine.generate_group([1], **CALL)
        engine.update_weights(trained)
        engines = engine, RolloutEngine.from_model(trained)
        return first, [one.generate_group([1], **CALL)[0].logprobs for one in engines]

    assert in_child(work) == (before, [after, after])
    assert engine.generate_group([1], **CALL) == before


def test_a_fork_while_a_thread_generates(engine):
    inside, release, results = threading.Event(), threading.Event(), []

    def hold(progress):
        inside.set()
        release.wait(120)

    def close_and_generate():
        engine.close()  # as the end of a `with` block does
        return engine.generate_group([1], **CALL)

    thread = threading.Thread(
        target=lambda: results.append(engine.generate_group([1], progress=hold, **CALL))
    )
    thread.start()
    inside.wait(60)
    try:
        assert "a call was using it" in in_child(close_and_generate)
    finally:
        release.set()
        thread.join()
    assert results == [engine.generate_group([1], **CALL)]


def test_a_child_with_its_parents_async_engine(engine):
    server = AsyncRolloutEngine(engine)
    expected = asyncio.run(server.generate_group([1], **CALL))
    asyncio.run(server.resume())  # waits for its thread, which gives a result before its step ends
    assert "Make a new one" in in_child(lambda: asyncio.run(server.generate_group([1], **CALL)))
    renewed = in_child(lambda: asyncio.run(AsyncRolloutEngine(engine).generate_group([1], **CALL)))
    assert renewed == expected == asyncio.run(server.generate_group([1], **CALL))


def test_children_of_a_seeded_engine_draw_seeds_of_their_own(model):
    engine = RolloutEngine.from_model(model, seed=1)

    def seed():
        return engine.generate_group([1], max_new_tokens=1).seed

    assert len({in_child(seed), in_child(seed), seed()}) == 3
