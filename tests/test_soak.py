"""Thousands of random operations leak nothing, and change no token."""

import gc
import random
import tracemalloc
from collections import Counter
from itertools import groupby

import pytest
from tiny import core_of, make_model, random_ids, resident_mib

from rollout_engine import EngineStateError, RolloutEngine

COMMON_START = random_ids(40)
WEIGHTS = {"submit": 18, "step": 50, "abort": 6, "update": 4, "sleep": 2, "wake": 8}
WEIGHTS |= {"bad": 6, "score": 3, "generate": 2, "clear": 1}


class Soak:
    """Drives an engine, and knows what state it must be in."""

    def __init__(self, keep_kv):
        self.models = [make_model(seed=seed, eos_token_id=[3, 256]) for seed in range(3)]
        self.plain = [
            RolloutEngine.from_model(model, threads=1, speculation="off") for model in self.models
        ]
        limits = {"kv_cache_tokens": 128, "max_running": 9, "max_step_tokens": 40}
        limits |= {"speculation": "always", "history_tokens": 2000}
        limits |= {"chunk_tokens": 2, "swap_tokens": 96, "async_scheduling": not keep_kv}
        self.engine = RolloutEngine.from_model(self.models[0], threads=1, **limits)
        self.rng, self.keep_kv = random.Random(0), keep_kv
        self.asleep, self.has_weights, self.last = False, True, None
        self.open, self.aborted, self.seen = {}, set(), Counter()

    def run(self, operations):
        for name in self.rng.choices(list(WEIGHTS), list(WEIGHTS.values()), k=operations):
            try:
                getattr(self, name)()
            except EngineStateError:
                assert self.asleep or not self.has_weights
            core_of(self.engine).scheduler.audit()
            assert (self.engine.busy, self.engine.asleep) == (bool(self.open), self.asleep)
        self.update(whole=True)
        self.wake()
        while self.open:
            self.step()
        stats = self.engine.stats()
        assert stats.kv_tokens_in_use == stats.running_sequences == stats.waiting_sequences == 0

    def request(self):
        rng = self.rng
        if self.last and rng.random() < 0.3:  # so that earlier rollouts serve as drafts
            return self.last
        prompt = COMMON_START[: rng.randint(0, 40)] + random_ids(
            rng.randint(1, 9), rng.randrange(4)
        )
        self.last = prompt, {"max_new_tokens": rng.randint(1, 30), "seed": rng.randrange(3)}
        return self.last

    def submit(self):
        prompt, keywords = self.request()
        self.open[self.engine.submit(prompt, n=self.rng.randint(1, 4), **keywords)] = keywords
        assert self.has_weights and not self.asleep

    def step(self):
        for group in self.engine.step():
            keywords = self.open.pop(group.ticket)
            for rollout in group:
                assert rollout.finish_reason != "aborted" or group.ticket in self.aborted
                self.seen[rollout.finish_reason] += 1
                self.seen["mixed"] += len(set(rollout.versions)) > 1
                self.check(group, rollout, keywords)
            self.aborted.discard(group.ticket)

    def check(self, group, rollout, keywords):
        """Each run of one version against a plain engine on those weights."""
        start = 0
        for version, run in groupby(rollout.versions):
            count = len(list(run))
            [rest] = self.plain[version % 3].generate_group(
                group.prompt_ids,
                first_index=rollout.index,
                prefix=rollout.token_ids[:start],
                **keywords | {"max_new_tokens": start + count},
            )
            assert rest.token_ids == rollout.token_ids[start : start + count]
            assert rest.logprobs == rollout.logprobs[start : start + count]
            start += count
            if self.keep_kv:  # which makes later versions inexact, by request
                break

    def abort(self):
        if self.open:
            ticket = self.rng.choice(list(self.open))
            self.engine.abort(ticket)
            self.aborted.add(ticket)

    def update(self, whole=False):
        rng, model = self.rng, self.models[(self.engine.version + 1) % 3]
        pairs, staged = list(model.named_parameters()), rng.random() < 0.7
        if whole or rng.random() < 0.8:
            source = rng.choice([model, dict(pairs), pairs])
            self.engine.update_weights(source, staged=staged, keep_kv=self.keep_kv)
            self.has_weights = True
            return
        with pytest.raises(ValueError, match="missing"):
            self.engine.update_weights(pairs[: rng.randint(1, len(pairs) - 1)], staged=staged)
        self.has_weights &= staged

    def sleep(self):
        level = self.rng.choice([1, 1, 2])
        self.engine.sleep(level)
        self.asleep, self.has_weights = True, self.has_weights and level == 1

    def wake(self):
        self.engine.wake()
        self.asleep = False

    def bad(self):
        engine = self.engine
        calls = [
            lambda: engine.submit([999]),
            lambda: engine.submit([1], top_p=2),
            lambda: engine.submit([1] * 100, max_new_tokens=50),
            lambda: engine.generate_groups([[1], []]),
            lambda: engine.score([1], [999]),
            lambda: engine.abort(-1),
            lambda: engine.sleep(3),
            lambda: engine.update_weights({"x": 1}),
        ]
        with pytest.raises((ValueError, TypeError)):
            self.rng.choice(calls)()

    def score(self):
        prompt, completion = self.request()[0], random_ids(self.rng.randint(0, 50))
        plain = self.plain[self.engine.version % 3]
        assert self.engine.score(prompt, completion) == plain.score(prompt, completion)

    def generate(self):
        prompt, keywords = self.request()
        group = self.engine.generate_group(prompt, n=2, **keywords)
        self.check(group, group[1], keywords)

    def clear(self):
        self.engine.clear_cache()


@pytest.mark.parametrize("keep_kv", [False, True])
def test_no_page_leaks_and_every_token_is_exact(keep_kv):
    soak = Soak(keep_kv)
    soak.run(2000)
    assert min(soak.seen[kind] for kind in ("stop", "length", "aborted", "mixed")) > 10
    assert soak.engine.stats().preemptions > 10
    assert soak.engine.stats().swapped_tokens > 10
    assert soak.engine.stats().accepted_tokens > 10


def test_no_memory_leaks():
    def held():
        soak.engine.clear_cache()
        gc.collect()
        traces = tracemalloc.take_snapshot().filter_traces(
            [tracemalloc.Filter(True, "*/rollout_engine/*")]
        )
        return sum(trace.size for trace in traces.traces), resident_mib()

    soak = Soak(keep_kv=False)
    soak.check = soak.score = lambda *_: None  # the plain engines' caches would grow
    tracemalloc.start()
    try:
        soak.run(500)
        python_before, resident_before = held()
        soak.run(2000)
        python_after, resident_after = held()
    finally:
        tracemalloc.stop()
    assert python_after - python_before < 20_000  # under 100 bytes a group
    assert resident_after - resident_before < 8
