"""A real SIGINT at any line of a public call, and a second one after it, loses no group."""

import os
import signal
import threading

import pytest
from tiny import core_of, drain, interrupted, random_ids

from rollout_engine import RolloutEngine

PROMPTS = [random_ids(21), [7], [8, 9]]
CALL = {"n": 2, "max_new_tokens": 4, "ignore_eos": True, "seed": 0}
PLACES = 40  # at which each call is interrupted, beside its last lines


def tokens(group):
    return [(rollout.token_ids, rollout.logprobs) for rollout in group]


class Run:
    """An engine with two submitted groups and one pending, each with a token or two."""

    def __init__(self, model, path):
        self.engine = RolloutEngine.from_model(model, speculation="off", threads=1)
        self.model, self.path = model, path
        self.expected = [tokens(g) for g in self.engine.generate_groups(PROMPTS, **CALL)]

    def fill(self):
        engine = self.engine
        engine.clear_cache()
        for prompt in PROMPTS[:2]:
            engine.submit(prompt, **CALL)
        self.out = engine.collect(PROMPTS[2:], 1, segment_tokens=1, **CALL)

    def check(self):
        engine = self.engine
        if core_of(engine).model.obstacle:
            engine.update_weights(self.model)
            engine.wake()
        self.out += engine.drain()
        for _ in range(20):
            self.out += engine.step()
        assert not engine.busy and not engine.pending
        by_ticket = sorted(self.out, key=lambda group: group.ticket or 2**62)
        assert [tokens(group) for group in by_ticket] == self.expected
        assert engine.stats().kv_tokens_in_use == engine.stats().waiting_sequences == 0
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


CALLS = {
    "sleep": lambda run: run.engine.sleep(),
    "sleep_level_2": lambda run: run.engine.sleep(2),
    "collect": lambda run: run.out.extend(run.engine.collect(groups=1)),
    "step": lambda run: [run.out.extend(run.engine.step()) for _ in range(4)],
    "generate": lambda run: run.engine.generate_group([5], **CALL),
    "score": lambda run: run.engine.score([5], [6, 7]),
    "update": lambda run: run.engine.update_weights(run.model),
    "clear_cache": lambda run: run.engine.clear_cache(),
    "save_state": lambda run: run.engine.save_state(run.path),
}


@pytest.mark.parametrize("name", CALLS)
def test_every_group_still_comes_out_once(model, tmp_path, name):
    run = Run(model, tmp_path / "state")

    def attempt(*lines):
        run.fill()
        try:
            return interrupted(lambda: CALLS[name](run), *lines)
        finally:
            run.check()

    attempt()  # so that what is done only once is not counted
    count = attempt()
    for line in sorted({*range(1, count, count // PLACES + 1), *range(max(1, count - 12), count)}):
        for again in ([], [line + 1 + line % 50]):
            with pytest.raises(KeyboardInterrupt):
                attempt(line, *again)


def test_an_interrupted_submit_leaves_no_group_without_a_ticket(engine):
    for _ in range(2):  # the first has more to do
        count = interrupted(lambda: engine.submit([1], **CALL))
        drain(engine)
    for line in {*range(1, count, 9), *range(count - 20, count)}:
        with pytest.raises(KeyboardInterrupt):
            interrupted(lambda: engine.submit([1], **CALL), line)
        assert not engine.busy and engine.stats().waiting_sequences == 0, line


def test_ctrl_c_ends_the_wait_for_another_threads_call(engine):
    inside, release = threading.Event(), threading.Event()

    def hold(progress):
        inside.set()
        release.wait(60)

    other = threading.Thread(target=lambda: engine.generate_group([1], progress=hold, **CALL))
    other.start()
    inside.wait(60)
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        engine.sleep()
    assert other.is_alive() and not engine.asleep
    release.set()
    other.join()


def test_the_programs_own_handler_gets_the_signal_once(engine):
    calls = []
    previous = signal.signal(signal.SIGINT, lambda *_: calls.append(engine.asleep))
    try:
        interrupted(engine.sleep, 60)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert calls == [True]
