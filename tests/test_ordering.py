"""Who runs when. test_one_rule.py shows that no order changes a result."""

import numpy as np
import pytest
import torch
from tiny import drain, make_model, random_ids

from rollout_engine import EngineConfig, RolloutEngine
from rollout_engine.cache.limits import Limits
from rollout_engine.models.config import ModelConfig
from rollout_engine.models.registry import model_spec
from rollout_engine.sampling.metadata import DRAW, Samples
from rollout_engine.sampling.rules import Rules
from rollout_engine.scheduler.ordering import Arrival, LongestFirst
from rollout_engine.scheduler.scheduler import Scheduler
from rollout_engine.scheduler.sequence import Sequence
from rollout_engine.selftest.models import shape_config
from rollout_engine.worker.memory import MemoryBudget, scheduler_limits

STOP = 0
RULES = Rules(np.zeros((), DRAW), frozenset([STOP]))


class Script:
    """A scheduler whose sequences end at given lengths."""

    def __init__(self, earlier=None, ordering=None, **limits):
        defaults = {"pages": 4096, "idle_pages": 0, "max_running": 4, "max_step_tokens": 4096}
        ordering = ordering or LongestFirst(lambda first: (earlier or {}).get(first.prompt[0]))
        self.scheduler = Scheduler(Limits(**defaults | limits), None, ordering)
        self.lengths, self.groups, self.batches = [], [], []

    def add(self, *groups, prompt_tokens=3, limit=500):
        for lengths in groups:
            prompt = np.full(prompt_tokens, len(self.groups), np.int32)
            keys = range(len(self.lengths), len(self.lengths) + len(lengths))
            self.lengths += lengths
            self.groups.append([Sequence(prompt, RULES, key, limit, []) for key in keys])
            self.scheduler.add(self.groups[-1])
        return self

    def step(self):
        plan = self.scheduler.schedule()
        metadata = self.scheduler.sampling_metadata(plan)
        samples, draws = Samples.empty(metadata), metadata.rows
        ends = draws["position"] + 1 == np.take(self.lengths, draws["key"].astype(int))
        samples.tokens[:] = np.where(ends, STOP, draws["key"] + 1)
        self.batches.append([s.key for s in self.scheduler._batch.sequences])
        self.scheduler.update(plan, samples)
        self.scheduler.audit()

    def run(self):
        while self.scheduler.busy:
            self.step()
        assert [len(s.completion) for group in self.groups for s in group] == self.lengths
        return self

    @property
    def starts(self):
        return list(dict.fromkeys(key for batch in self.batches for key in batch))


GROUPS = ([10, 10], [20, 20], [5, 5], [15, 15])


def test_probes_go_first_and_then_the_longest_groups():
    assert Script(max_running=1).add(*GROUPS).run().starts == [0, 2, 4, 6, 3, 7, 1, 5]


def test_a_group_whose_probe_still_runs_counts_as_long():
    assert Script(max_running=2).add([5, 5], [5, 5], [90, 90]).run().starts == [0, 2, 4, 5, 1, 3]


def test_earlier_lengths_take_the_place_of_probes():
    script = Script({0: 10, 1: 20, 3: 15}, max_running=1).add(*GROUPS).run()
    assert script.starts == [4, 2, 3, 6, 7, 0, 1, 5]


def test_by_arrival():
    assert Script(ordering=Arrival(), max_running=2).add(*GROUPS).run().starts == list(range(8))


def test_no_probe_where_the_prompt_is_longer_than_any_tail():
    script = Script(max_running=2).add(*GROUPS, prompt_tokens=40, limit=30).run()
    assert script.starts == list(range(8))


def test_no_slot_idles_for_a_probe():
    script = Script(max_running=6).add(*[[30] * 4] * 3).run()
    assert [len(batch) for batch in script.batches[:30]] == [3] + [6] * 29


def test_a_long_group_that_arrives_last_no_longer_makes_the_tail():
    groups = [*[[20] * 4] * 7, [200] * 4]
    ours, fifo = (Script(ordering=o, max_running=8).add(*groups).run() for o in (None, Arrival()))
    assert len(ours.batches) == 20 + 199 and len(fifo.batches) > 250


@pytest.mark.parametrize("restarts", [False, True])
def test_a_short_group_does_not_starve_among_ever_more_long_ones(restarts):
    script = Script(max_running=2).add([3, 3], [20, 20], [20, 20])
    for step in range(100):
        script.step()
        script.add([20, 20])
        if restarts and step % 2:
            script.scheduler.reset()
            for group in script.groups:
                if unfinished := [s for s in group if not s.finish_reason]:
                    script.scheduler.add(unfinished)
    assert script.groups[0][1].finish_reason


def test_a_new_estimate_moves_a_large_group_as_one():
    script = Script(max_running=20).add(list(range(2, 22)) * 50)
    for _ in range(30):
        script.step()
    assert len(script.scheduler._queue._heap) < 100


def test_waiting_siblings_hold_a_bounded_share_of_the_pool():
    script = Script(pages=64, max_running=64).add(*[[9, 9]] * 60, prompt_tokens=64).run()
    assert script.scheduler.totals.prefill_tokens == 60 * 64


def test_a_chunk_of_room_prevents_preemption():
    def preemptions(chunk):
        script = Script(pages=30, max_running=64, chunk_tokens=chunk)
        return script.add(*[[100] * 4] * 4, limit=100).run().scheduler.totals.preemptions

    assert preemptions(100) == 0 < preemptions(48) < preemptions(1)


def test_swapping_takes_the_place_of_recomputing():
    def totals(**limits):
        script = Script(pages=30, max_running=64, **limits)
        return script.add(*[[100] * 4] * 4).run().scheduler.totals

    swapped, recomputed = totals(swap_pages=100), totals()
    assert swapped.prefill_tokens - swapped.preemptions <= 4 * 3 < recomputed.prefill_tokens - 200
    assert swapped.swapped_tokens > 200
    assert totals(swap_pages=100, swap_from=200) == recomputed


@pytest.mark.parametrize("swap_pages", [0, 100])
def test_after_a_chunk_a_rollout_gives_way_if_it_can_be_swapped(swap_pages):
    limits = {"max_running": 3, "chunk_tokens": 20, "swap_pages": swap_pages}
    script = Script(**limits).add([9, 100], [90, 90, 90, 90]).run()
    waited = next(step for step, batch in enumerate(script.batches) if 4 in batch)
    assert waited == (21 if swap_pages else 90)


def test_small_models_recompute_short_sequences_on_a_gpu():
    def swap_from(name):
        spec = model_spec(shape_config(name))
        room = MemoryBudget.of_gpu(80 << 30, spec.cache_shape.elements_per_token * 2)
        model_config = ModelConfig(spec, torch.bfloat16, tied=True)
        return scheduler_limits(EngineConfig(), room, model_config, 4096).swap_from

    assert swap_from("qwen3-8b") == 0 < swap_from("qwen3-1.7b") < swap_from("qwen3-0.6b")


def test_the_engine_orders_by_its_history(model):
    def first_out(**options):
        engine = RolloutEngine.from_model(model, max_running=1, speculation="off", **options)
        for prompt, length in (([1], 5), ([2], 40)):
            engine.generate_group(prompt, min_new_tokens=length, max_new_tokens=length)
        for prompt in ([1], [2]):
            engine.submit(prompt, max_new_tokens=50)
        return next(iter(drain(engine)))

    assert (first_out(), first_out(order="arrival"), first_out(history_tokens=0)) == (2, 1, 1)


def test_pages_swapped_before_an_update_never_serve_a_later_call(model, trained):
    prompt, call = random_ids(40), {"n": 4, "max_new_tokens": 60, "ignore_eos": True, "seed": 0}
    limits = {"kv_cache_tokens": 160, "chunk_tokens": 1, "swap_tokens": 512, "speculation": "off"}
    engine = RolloutEngine.from_model(model, **limits)
    ticket = engine.submit(prompt, **call)
    while engine.stats().preemptions < 2:
        engine.step()
    engine.update_weights(trained, keep_kv=True)
    longer = [prompt + rollout.token_ids for rollout in drain(engine)[ticket]][::-1]
    assert engine.stats().swapped_tokens > 0
    expected = RolloutEngine.from_model(trained).score_batch(longer, [[1]] * 4)
    assert engine.score_batch(longer, [[1]] * 4) == expected


def test_options_are_checked():
    for name, value in (("order", "fifo"), ("chunk_tokens", 0), ("swap_tokens", 2**31 - 1)):
        with pytest.raises(ValueError, match=name):
            RolloutEngine.from_model(make_model(), **{name: value})
