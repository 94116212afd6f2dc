"""Recurrent states fork, roll back, swap and resume without changing a bit, and spare the work."""

import random
from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lockstep import PROMPTS, SAMPLING, as_lockstep, least_prefill, lockstep, respond
from tiny import EOS, core_of, drain, make_model, make_tokenizer, random_ids

from rollout_engine import ArgumentError, EngineConfig, RolloutEngine
from rollout_engine.cache.layout import PAGE_SIZE
from rollout_engine.worker import memory

CALL = {"ignore_eos": True, "seed": 0}
START = random_ids(100)


@cache
def model_of(seed=0):
    return make_model("qwen3_5_text", seed, eos_token_id=EOS, max_position_embeddings=2048)


def engine_of(**options):
    """Its pages and slots are audited after every step."""
    options = {"speculation": "off", "threads": 1} | options
    engine = RolloutEngine.from_model(model_of(), make_tokenizer(), **options)
    scheduler = core_of(engine).scheduler
    update = scheduler.update

    def update_and_audit(*arguments):
        output = update(*arguments)
        scheduler.audit()
        return output

    scheduler.update = update_and_audit
    return engine


@cache
def plain_engine():
    return engine_of(max_running=1)


def alone(prompt, n=1, **call):
    """Each rollout by itself, with nothing cached."""
    rollouts = []
    for index in range(n):
        plain_engine().clear_cache()
        rollouts += plain_engine().generate_group(prompt, first_index=index, **CALL | call)
    return rollouts


def slots_touched(engine):
    return core_of(engine).scheduler._states.pool.touched


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("length", [1, 15, 16, 17, 48])
def test_a_group_forks_from_one_prefill(length, overlap):
    engine = engine_of(async_scheduling=overlap, max_running=2)
    group = engine.generate_group(START[:length], n=5, max_new_tokens=20, **CALL)
    assert group.rollouts == alone(START[:length], 5, max_new_tokens=20)
    assert engine.stats().prefill_tokens == length


def test_separate_requests_share_a_prefill_and_a_later_call_finds_it():
    engine = engine_of()
    for index in range(3):
        engine.submit(START[:70], first_index=index, max_new_tokens=9, **CALL)
    got = [group[0] for _, group in sorted(drain(engine).items())]
    assert got == alone(START[:70], 3, max_new_tokens=9)
    assert engine.stats().prefill_tokens == 70 + 2
    engine.generate_group(START[:70] + [5] * 9, max_new_tokens=1)
    assert engine.stats().prefill_tokens == 72 + 79 - 64


def test_prompts_with_a_common_start_compute_it_only_twice():
    prompts, engine = [START[:85] + random_ids(30, i + 1) for i in range(6)], engine_of()
    groups = engine.generate_groups(prompts, max_new_tokens=3, **CALL)
    assert [g.rollouts for g in groups] == [alone(p, max_new_tokens=3) for p in prompts]
    assert engine.stats().prefill_tokens == 2 * 80 + 6 * 35


def test_prompts_that_differ_only_in_their_last_page_share_the_rest():
    prompts, engine = [START[:96] + random_ids(10, i + 1) for i in range(5)], engine_of()
    groups = engine.generate_groups(prompts, max_new_tokens=3, **CALL)
    assert [g.rollouts for g in groups] == [alone(p, max_new_tokens=3) for p in prompts]
    assert engine.stats().prefill_tokens == 96 + 5 * 10


def test_finished_rollouts_do_not_evict_the_state_of_a_common_start():
    engine = engine_of(state_slots=8, max_running=3)
    for i in range(5):
        engine.generate_group(START[:85] + random_ids(30, i + 1), n=9, max_new_tokens=3, **CALL)
    assert engine.stats().prefill_tokens == 2 * 80 + 5 * 35


def test_siblings_that_resume_after_an_update_share_their_prompt():
    engine = engine_of()
    engine.submit(START[:70], n=4, max_new_tokens=30, **CALL)
    for _ in range(10):
        engine.step()
    engine.update_weights(model_of())
    [group] = drain(engine).values()
    expected = alone(START[:70], 4, max_new_tokens=30)
    assert [r.logprobs for r in group] == [r.logprobs for r in expected]
    assert engine.stats().prefill_tokens <= 70 + 70 + 3 * 6 + 4 * 10


def test_an_update_hides_the_states_of_the_old_weights():
    engine = engine_of()
    engine.generate_group(START, n=2, max_new_tokens=5, **CALL)
    engine.update_weights(model_of(seed=1))
    fresh = RolloutEngine.from_model(model_of(seed=1))
    ours, theirs = (e.generate_group(START, max_new_tokens=5, **CALL)[0] for e in (engine, fresh))
    assert ours.logprobs == theirs.logprobs


@pytest.mark.parametrize("slots", [2, 3, None])
def test_drafts_are_accepted_and_rejected_across_pages(slots):
    engine, call = engine_of(speculation="always", state_slots=slots), {"max_new_tokens": 90}
    for temperature in (1.0, 1.0, 0.9):  # the last departs from the history now and then
        group = engine.generate_group(START[:21], n=2, temperature=temperature, **CALL | call)
        assert group.rollouts == alone(START[:21], 2, temperature=temperature, **call)
    stats = engine.stats()
    assert 100 < stats.accepted_tokens < stats.drafted_tokens
    assert stats.prefill_tokens <= 3 * 2 * 21  # so no rejection had anything computed again


def test_a_swapped_state_comes_back():
    engine = engine_of(kv_cache_tokens=112, swap_tokens=512, chunk_tokens=1, state_slots=5)
    group = engine.generate_group(START[:20], n=4, max_new_tokens=60, **CALL)
    assert group.rollouts == alone(START[:20], 4, max_new_tokens=60)
    stats = engine.stats()
    assert stats.swapped_tokens > 0 and stats.prefill_tokens <= 2 * 20


def test_a_rollout_that_pauses_between_segments_computes_at_most_a_page_again(monkeypatch):
    monkeypatch.setattr(memory, "_idle_states", lambda *_: 0)
    engine = engine_of(max_running=2)
    assert not engine.collect([START[:40]], n=4, max_new_tokens=100, segment_tokens=25, **CALL)
    [group] = [group for _ in range(3) for group in engine.collect([], segment_tokens=25)]
    assert group.rollouts == alone(START[:40], 4, max_new_tokens=100)
    assert engine.stats().prefill_tokens <= 40 + 4 * 3 * PAGE_SIZE


@pytest.mark.parametrize("options", [{}, {"async_scheduling": True}, {"state_slots": 2}])
def test_a_conversation_goes_on_from_its_last_turn(options):
    engine = engine_of(**options)
    groups = engine.generate_conversations(PROMPTS, respond, **SAMPLING)
    assert as_lockstep(groups) == lockstep(plain_engine(), **SAMPLING)
    if "state_slots" not in options:
        assert engine.stats().prefill_tokens == least_prefill(groups)


def test_a_score_that_goes_back_by_more_than_a_page_starts_again():
    engine = engine_of(async_scheduling=True, max_step_tokens=40)
    stepper = core_of(engine)._stepper
    step = stepper.step

    def step_and_discard_the_next():
        stepper.step = step
        output = step()
        stepper.drain()
        return output

    stepper.step = step_and_discard_the_next
    assert engine.score(START[:5], START[5:]) == plain_engine().score(START[:5], START[5:])
    assert engine.stats().prefill_tokens > len(START) + 40


def test_the_states_take_no_more_memory_as_sequences_grow():
    short, long = engine_of(), engine_of()
    short.generate_group(START[:20], n=4, max_new_tokens=2, **CALL)
    long.generate_group(START[:20], n=4, max_new_tokens=600, **CALL)
    assert slots_touched(long) <= 5 >= slots_touched(short)


def test_bad_settings_are_refused(model):
    with pytest.raises(ArgumentError, match="no recurrent layers"):
        RolloutEngine.from_model(model, state_slots=4)
    with pytest.raises(ArgumentError, match="state_slots=1000000000 takes"):
        engine_of(state_slots=10**9)
    assert engine_of(state_slots=4, max_running=100).config.max_running == 3


def test_defaults_at_the_sizes_of_a_real_model():
    gpu = replace(memory.MemoryBudget.of_gpu(80 << 30, 12288), state_bytes=31 << 20)
    gpu = replace(gpu, free_bytes=70 << 30, swap_bytes=4 << 30)
    model_config = core_of(plain_engine()).model.config

    def limits(**options):
        return memory.scheduler_limits(EngineConfig(**options), gpu, model_config, 2**18)

    default = limits()
    assert default.state_slots * gpu.state_bytes + default.pool_tokens * 12288 <= 40 << 30
    assert 1 << 30 < default.swap_states * gpu.state_bytes <= 2 << 30
    assert 1 << 30 < default.swap_pages * PAGE_SIZE * 12288 <= 2 << 30
    assert limits(kv_cache_tokens=(41 << 30) // 12288).max_running > 400


@settings(max_examples=25)
@given(
    options=st.fixed_dictionaries(
        {
            "state_slots": st.integers(2, 9),
            "speculation": st.sampled_from(["always", "off"]),
            "async_scheduling": st.booleans(),
            "kv_cache_tokens": st.sampled_from([160, 240, 2000]),
            "swap_tokens": st.sampled_from([0, 200]),
            "max_step_tokens": st.sampled_from([7, 33, 200]),
            "chunk_tokens": st.sampled_from([1, 128]),
        },
        optional={"prefix_cache_tokens": st.just(0)},
    ),
    seed=st.integers(0, 2**32),
)
def test_no_event_between_steps_changes_a_bit(options, seed):
    engine, rng, calls, groups = engine_of(**options), random.Random(seed), {}, {}

    def submit():
        prompt = START[: rng.choice([1, 16, 33, 80, 97])] + random_ids(rng.choice([0, 3, 20]), 1)
        call = {"n": rng.randint(1, 3), "max_new_tokens": rng.choice([1, 2, 18, 40])}
        calls[engine.submit(prompt, **CALL | call)] = prompt, call

    def abort():
        if waiting := sorted(calls.keys() - groups.keys()):
            engine.abort(ticket := rng.choice(waiting))
            del calls[ticket]

    def update():
        engine.update_weights(model_of(), keep_kv=rng.random() < 0.7)

    def score():
        prompt, completion = START[:33], START[33:90]
        assert engine.score(prompt, completion) == plain_engine().score(prompt, completion)

    events = [submit] * 5 + [abort, update, score, lambda: (engine.sleep(), engine.wake())]
    for _ in range(9):
        rng.choice(events)()
        for _ in range(rng.randrange(12)):
            groups |= {group.ticket: group for group in engine.step()}
    groups |= drain(engine)
    for ticket, (prompt, call) in calls.items():
        got, expected = groups[ticket], alone(prompt, **call)
        assert [(r.token_ids, r.logprobs) for r in got] == [
            (r.token_ids, r.logprobs) for r in expected
        ]
