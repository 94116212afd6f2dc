"""submit, step and abort, and weights that change under live rollouts."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from tiny import (
    TOLERANCE,
    core_of,
    drain,
    interrupted,
    largest_error,
    make_model,
    picked,
    random_ids,
    without_versions,
)

from rollout_engine import EngineStateError, NumericalError, RolloutEngine

pytestmark = pytest.mark.usefixtures("one_token_a_step")

PROMPT = random_ids(37)
LONG = {"n": 3, "max_new_tokens": 30, "ignore_eos": True, "seed": 0}
CROWDED = [{}, {"max_running": 2}, {"max_step_tokens": 11}, {"kv_cache_tokens": 96}]
CROWDED += [options | {"async_scheduling": True} for options in CROWDED]


def steps(engine, count):
    for _ in range(count):
        assert engine.step() == []


def test_submitted_groups_equal_generated_ones_and_come_as_they_end(engine):
    assert (engine.busy, engine.step()) == (False, [])
    calls = [LONG, {"max_new_tokens": 4, "temperature": 0.5, "top_logprobs": 2, "seed": 1}]
    tickets = [engine.submit(PROMPT, **keywords) for keywords in calls]
    groups = drain(engine)
    assert list(groups) == tickets[::-1]
    assert [groups[t] for t in tickets] == [engine.generate_group(PROMPT, **k) for k in calls]


def test_a_group_that_its_prefix_has_ended_still_comes_out(engine):
    ticket = engine.submit(PROMPT, prefix=[1, 2], max_new_tokens=2)
    assert engine.busy
    [group] = engine.step()
    assert (group.ticket, group[0].token_ids, engine.busy) == (ticket, [], False)


def test_blocking_calls_leave_submitted_groups_to_step(engine):
    expected = engine.generate_group(PROMPT, **LONG)
    short, long = engine.submit(PROMPT, max_new_tokens=2), engine.submit(PROMPT, **LONG)
    seen = []
    engine.generate_group([5], max_new_tokens=4, ignore_eos=True, progress=seen.append)
    assert [progress.generated_tokens for progress in seen] == [1, 2, 3, 4]
    with pytest.raises(ZeroDivisionError):
        engine.generate_group([5], progress=lambda _: 1 / 0)
    engine.score([5], [6])
    engine.clear_cache()
    groups = drain(engine)
    assert (list(groups), groups[long]) == ([short, long], expected)


@pytest.mark.parametrize("options", CROWDED)
@pytest.mark.parametrize("after", [0, 1, 2, 5, 21])
def test_an_aborted_group_has_what_it_had(model, tokenizer, options, after):
    engine = RolloutEngine.from_model(model, tokenizer, **options)
    whole = engine.generate_group(PROMPT, **LONG)
    engine.clear_cache()
    generated = engine.stats().generated_tokens
    aborted, kept, queued = (engine.submit(PROMPT, **LONG) for _ in range(3))
    steps(engine, after)
    for ticket in (queued, aborted, aborted):
        engine.abort(ticket)
    core_of(engine).scheduler.audit()
    groups = {group.ticket: group for group in engine.step()}
    assert set(groups) == {aborted, queued}
    for part, rollout in zip(groups[aborted], whole, strict=True):
        count = len(part.token_ids)
        assert (part.finish_reason, part.versions) == ("aborted", [0] * count)
        assert (part.token_ids, part.logprobs) == (
            rollout.token_ids[:count],
            rollout.logprobs[:count],
        )
    assert drain(engine) == {kept: whole}
    masks = sum(group.to_tensors().completion_mask.sum() for group in groups.values())
    assert masks == engine.stats().generated_tokens - generated - 90
    engine.abort(kept)
    assert (engine.step(), engine.stats().kv_tokens_in_use) == ([], 0)


def test_abort_leaves_finished_siblings_as_they_ended(engine):
    keywords = {"n": 8, "max_new_tokens": 99, "stop_token_ids": range(20), "seed": 0}
    whole = engine.generate_group(PROMPT, **keywords)
    engine.submit(PROMPT, **keywords)
    steps(engine, 8)
    engine.abort_all()
    [group] = engine.step()
    assert {rollout.finish_reason for rollout in group} == {"stop", "aborted"}
    assert [r for r in group if r.finish_reason == "stop"] == [
        r for r in whole if len(r.token_ids) <= 8
    ]


def test_bad_requests_leave_the_queue_alone(engine):
    ticket = engine.submit(PROMPT, **LONG)
    for call, named in (
        (lambda: engine.submit([]), "empty"),
        (lambda: engine.submit(PROMPT, n=0), "n must"),
        (lambda: engine.abort(ticket + 1), "ticket"),
        (lambda: engine.abort("first"), "ticket"),
    ):
        with pytest.raises((ValueError, TypeError), match=named):
            call()
    assert list(drain(engine)) == [ticket]


@pytest.mark.parametrize("options", CROWDED)
def test_each_token_is_exactly_that_of_its_version(model, trained, options):
    keywords = {"seed": 0, "max_new_tokens": 30, "ignore_eos": True, "frequency_penalty": 0.5}
    models = [model, trained, make_model(seed=2, eos_token_id=256)]
    engine = RolloutEngine.from_model(model, **options)
    ticket = engine.submit(PROMPT, n=3, **keywords)
    for new in models[1:]:
        steps(engine, 9)
        engine.update_weights(new)
    group = drain(engine)[ticket]
    assert set(group[0].versions) == {0, 1, 2}
    for version, weights in enumerate(models):
        fresh = RolloutEngine.from_model(weights)
        for rollout in group:
            assert rollout.versions == sorted(rollout.versions)
            own = [i for i, v in enumerate(rollout.versions) if v == version]
            if not own:
                continue
            start, end = own[0], own[-1] + 1
            [rest] = fresh.generate_group(
                PROMPT, first_index=rollout.index, prefix=rollout.token_ids[:start], **keywords
            )
            assert rest.token_ids[: len(own)] == rollout.token_ids[start:end]
            assert rest.logprobs[: len(own)] == rollout.logprobs[start:end]


def test_a_finished_sibling_keeps_its_version(engine, trained):
    ticket = engine.submit(PROMPT, n=8, max_new_tokens=99, stop_token_ids=range(20), seed=0)
    steps(engine, 8)
    engine.update_weights(trained, version=12)
    group = drain(engine)[ticket]
    lengths = [len(rollout.token_ids) for rollout in group]
    assert min(lengths) < 8 < max(lengths)
    assert [r.versions for r in group] == [([0] * 8 + [12] * 99)[:length] for length in lengths]


@torch.no_grad()
def test_keep_kv_is_the_new_weights_on_the_old_cache(model, trained):
    engine = RolloutEngine.from_model(model)
    ticket = engine.submit(PROMPT, **LONG)
    steps(engine, 6)
    computed = engine.stats().prefill_tokens
    engine.update_weights(trained, keep_kv=True)
    group = drain(engine)[ticket]
    assert engine.stats().prefill_tokens == computed
    for rollout in group:
        tokens = rollout.token_ids
        assert rollout.versions == [0] * 6 + [1] * 24
        cache = model(torch.tensor([PROMPT + tokens[:5]]), use_cache=True).past_key_values
        logits = trained(torch.tensor([tokens[5:-1]]), past_key_values=cache).logits[0]
        expected = picked(logits.log_softmax(-1), tokens[6:])
        assert rollout.raw_logprobs[6:] == pytest.approx(expected, abs=TOLERANCE)

    # The pages of that mixture serve no later request.
    turn = PROMPT + group[0].token_ids
    expected = RolloutEngine.from_model(trained).generate_group(turn, **LONG)
    assert without_versions(engine.generate_group(turn, **LONG)) == without_versions(expected)


def test_keep_kv_starts_an_unfinished_prefill_again(model, trained):
    engine = RolloutEngine.from_model(model, max_step_tokens=17)
    ticket = engine.submit(PROMPT, **LONG)
    steps(engine, 2)
    engine.update_weights(trained, keep_kv=True)
    expected = RolloutEngine.from_model(trained).generate_group(PROMPT, **LONG)
    assert drain(engine)[ticket].rollouts == [replace(r, versions=[1] * 30) for r in expected]


def test_a_second_turn_reuses_the_first(engine, model, tokenizer):
    ticket = engine.submit(PROMPT, **LONG)
    turn = PROMPT + drain(engine)[ticket][2].token_ids + [257, 3, 4]
    before = engine.stats()
    second = engine.generate_group(turn, **LONG)
    after = engine.stats()
    assert second == RolloutEngine.from_model(model, tokenizer).generate_group(turn, **LONG)
    assert second.prompt_ids == turn
    assert after.cached_tokens - before.cached_tokens == 64
    assert after.prefill_tokens - before.prefill_tokens == len(turn) - 64


def test_nan_fails_only_the_group_that_meets_it():
    model = make_model()
    model.model.embed_tokens.weight.data[257] = torch.nan
    engine = RolloutEngine.from_model(model)
    keywords = {"max_new_tokens": 5, "seed": 0}
    expected = engine.generate_group(PROMPT, **keywords)
    good, bad = engine.submit(PROMPT, **keywords), engine.submit([1, 257], **keywords)
    assert engine.generate_group(PROMPT, **keywords) == expected
    with pytest.raises(NumericalError) as failure:
        engine.step()
    assert failure.value.ticket == bad
    assert drain(engine) == {good: expected}


def test_ctrl_c_at_any_line_of_a_step_loses_no_group(model):
    engine = RolloutEngine.from_model(model, kv_cache_tokens=64, max_step_tokens=24)
    keywords = {"n": 2, "max_new_tokens": 3, "top_logprobs": 1, "seed": 0}
    prompts = [PROMPT[:21], [7]]
    expected = engine.generate_groups(prompts, **keywords)

    def run(line):
        engine.clear_cache()
        tickets = [engine.submit(prompt, **keywords) for prompt in prompts]
        early = []
        try:
            return interrupted(lambda: [early.extend(engine.step()) for _ in range(3)], line)
        finally:
            groups = {group.ticket: group for group in early} | drain(engine)
            assert [groups[ticket] for ticket in tickets] == expected
            assert engine.stats().kv_tokens_in_use == engine.stats().waiting_sequences == 0

    lines = run(None)
    assert lines > 500
    for line in range(1, lines, 3):
        with pytest.raises(KeyboardInterrupt):
            run(line)


def test_threads_submit_while_one_steps(engine):
    def submit(seed):
        return engine.submit(PROMPT, n=2, max_new_tokens=9, seed=seed)

    groups = {}
    with ThreadPoolExecutor(3) as pool:
        tickets = [pool.submit(submit, seed) for seed in range(30)]
        while len(groups) < 30:
            groups |= {group.ticket: group for group in engine.step()}
    for seed, ticket in enumerate(tickets):
        assert groups[ticket.result()] == engine.generate_group(
            PROMPT, n=2, max_new_tokens=9, seed=seed
        )


def test_closing_drops_what_was_submitted(engine, model):
    engine.submit(PROMPT)
    engine.close()
    assert not engine.busy
    for call in (engine.step, engine.sleep, engine.wake, lambda: engine.update_weights(model)):
        with pytest.raises(EngineStateError, match="closed"):
            call()


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("length", [2, 16, 17, 45])
def test_separate_requests_with_one_prompt_prefill_it_once(model, length, overlap):
    engine, prompt = RolloutEngine.from_model(model, async_scheduling=overlap), random_ids(length)
    keywords = {"max_new_tokens": 20, "ignore_eos": True, "seed": 0}
    tickets = [engine.submit(prompt, first_index=i, top_k=9 + i, **keywords) for i in range(3)]
    engine.step()
    tickets.append(engine.submit(prompt, first_index=3, top_k=12, **keywords))
    groups = drain(engine)
    assert engine.stats().prefill_tokens == length + 3  # each needs the last token's logits
    alone = RolloutEngine.from_model(model, prefix_cache_tokens=0)
    for i, ticket in enumerate(tickets):
        assert groups[ticket] == alone.generate_group(
            prompt, first_index=i, top_k=9 + i, **keywords
        )


def test_a_request_does_not_fork_from_a_prefill_under_older_weights(model, trained):
    engine, prompt = RolloutEngine.from_model(model), random_ids(9)
    engine.submit(prompt, max_new_tokens=99, ignore_eos=True)
    engine.step()
    engine.update_weights(trained, keep_kv=True)
    assert largest_error(trained, engine.generate_group(prompt, max_new_tokens=5)) < TOLERANCE
