"""A stream's events, joined, are the blocking call's rollouts."""

import asyncio
from collections import defaultdict

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from test_one_rule import parts, sampling, scheduling
from tiny import core_of, make_model, random_ids
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from rollout_engine import (
    AsyncRolloutEngine,
    EngineStateError,
    NumericalError,
    Pruner,
    RolloutEngine,
)

PROMPTS = [random_ids(21), [7], random_ids(21)]
LONG = {"n": 2, "max_new_tokens": 40, "ignore_eos": True, "seed": 0}


def assert_joins_to(events, groups):
    by_rollout = defaultdict(list)
    for event in events:
        by_rollout[event.prompt_index, event.index].append(event)
    assert len(by_rollout) == sum(map(len, groups))
    for place, group in enumerate(groups):
        for rollout in group:
            own = by_rollout[place, rollout.index]
            assert [token for event in own for token in event.token_ids] == rollout.token_ids
            assert [value for event in own for value in event.logprobs] == rollout.logprobs
            assert "".join(event.text or "" for event in own) == (rollout.text or "")
            reasons = [event.finish_reason for event in own]
            assert reasons == [None] * (len(own) - 1) + [rollout.finish_reason]
            assert own[-1].rollout == rollout


def is_idle(engine):
    stats = engine.stats()
    return not (stats.kv_tokens_in_use or stats.running_sequences or stats.waiting_sequences)


@settings(max_examples=25)
@given(keywords=sampling, options=scheduling, pool=st.integers(80, 300), prune=st.booleans())
def test_bit_equal_to_the_plain_call(keywords, options, pool, prune):
    call = keywords | {"n": 4, "max_new_tokens": [30, 8, 20]}
    call["pruner"] = Pruner(5, warmup_steps=0) if prune else None
    plain = RolloutEngine.from_model(*parts("qwen3"), speculation="off", threads=1)
    engine = RolloutEngine.from_model(*parts("qwen3"), kv_cache_tokens=pool, **options)
    assert_joins_to(engine.stream(PROMPTS, **call), plain.generate_groups(PROMPTS, **call))


def piece_tokenizer(clean_up):
    """As SentencePiece: spaces are part of pieces, and bytes have tokens of their own."""
    pieces = ["▁a", "b", "▁", ".", "▁.", "n", "'", "t", "▁n", "s", "<0xC3>", "<0xA9>", "<0x41>"]
    inner = Tokenizer(models.WordLevel({piece: i for i, piece in enumerate(pieces)}, "b"))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    inner.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    inner.add_special_tokens(["<pad>"])
    return PreTrainedTokenizerFast(tokenizer_object=inner, clean_up_tokenization_spaces=clean_up)


@pytest.mark.parametrize("clean_up", [False, True])
@pytest.mark.parametrize("stop", [(), ["bbs", "t a."]])
def test_text_is_never_taken_back(clean_up, stop):
    engine = RolloutEngine.from_model(make_model(vocab_size=14), piece_tokenizer(clean_up))
    call = {"n": 60, "max_new_tokens": 60, "temperature": 50, "seed": 0, "stop": stop}
    events = list(engine.stream([[0, 1], [10]], **call))
    assert_joins_to(events, engine.generate_groups([[0, 1], [10]], **call))
    early = sum(len(event.text) for event in events if not event.finish_reason)
    assert early > 0.7 * sum(len(event.text) for event in events)


def test_tokens_come_as_they_are_sampled(model):
    engine = RolloutEngine.from_model(model, speculation="off")
    reports = []
    events = engine.stream([[1]], max_new_tokens=9, ignore_eos=True, progress=reports.append)
    seen = [(engine.stats().generated_tokens, len(e.token_ids), e.text) for e in events]
    assert seen == [(count, 1, None) for count in range(1, 10)]
    assert [(r.finished_rollouts, r.generated_tokens) for r in reports[-2:]] == [(0, 8), (1, 9)]


def test_no_prompts_and_rollouts_that_need_no_step(engine):
    assert list(engine.stream([])) == []
    [event] = engine.stream([[1]], prefix=[2], max_new_tokens=1)
    assert (event.token_ids, event.finish_reason) == ([], "length")
    with pytest.raises(ValueError, match="prompt 1"):
        engine.stream([[1], []])
    assert is_idle(engine)


def test_leaving_the_loop_aborts_the_rest(engine):
    kept = engine.stream(PROMPTS, **LONG)
    for _ in kept:
        assert not is_idle(engine)
        break
    assert is_idle(engine) and list(kept) == []
    with pytest.raises(ZeroDivisionError):
        [1 / 0 for _ in engine.stream(PROMPTS, **LONG)]
    engine.stream(PROMPTS, **LONG)  # never read
    assert is_idle(engine)
    core_of(engine).scheduler.audit()


def test_one_prompt_can_be_ended_early(engine):
    whole, stream, last = (
        engine.generate_groups(PROMPTS, **LONG),
        engine.stream(PROMPTS, **LONG),
        {},
    )
    engine.clear_cache()
    for event in stream:
        stream.abort(0)
        last[event.prompt_index, event.index] = event.rollout
    assert [last[0, i].finish_reason for i in range(2)] == ["aborted"] * 2
    assert last[0, 0].token_ids == whole[0][0].token_ids[: len(last[0, 0].token_ids)]
    assert [last[2, r.index] for r in whole[2]] == whole[2].rollouts
    with pytest.raises(ValueError, match="prompt_index"):
        stream.abort(3)


def test_the_engine_can_be_used_inside_the_loop(model, trained):
    engine, events = RolloutEngine.from_model(model, speculation="off"), []
    for event in engine.stream([[1]], **LONG | {"n": 1}):
        events.append(event)
        if len(events) == 3:
            engine.generate_group([2], max_new_tokens=2, ignore_eos=True)
            engine.update_weights(trained)
            engine.sleep()
            engine.wake()
    rollout = events[-1].rollout
    assert rollout.versions == [0] * 5 + [1] * 35
    assert [token for event in events for token in event.token_ids] == rollout.token_ids
    with pytest.raises(EngineStateError, match="new version"):
        for _ in engine.stream([[1]], **LONG):
            engine.update_weights(model, version=engine.version)


def test_an_error_ends_the_stream():
    faulty = make_model()
    faulty.model.embed_tokens.weight.data[257] = torch.nan
    engine = RolloutEngine.from_model(faulty)
    with pytest.raises(NumericalError):
        list(engine.stream([[1], [257]], **LONG))
    assert is_idle(engine)


def test_the_async_twin(engine):
    server = AsyncRolloutEngine(engine)

    async def read(prompts, **call):
        return [event async for event in server.stream(prompts, **call)]

    async def main():
        await server.pause()
        async with server.stream(PROMPTS, **LONG) as stream:
            await stream.abort(1)
            assert (await anext(stream)).finish_reason == "aborted"
        assert is_idle(engine)
        await server.resume()
        async for _ in server.stream(PROMPTS, **LONG | {"n": 64, "max_new_tokens": 200}):
            break
        assert not (await server.stats()).running_sequences
        with pytest.raises(ValueError, match="n must"):
            await read(PROMPTS, n=0)
        return await asyncio.gather(read(PROMPTS, **LONG), read([[5]], **LONG))

    both = asyncio.run(asyncio.wait_for(main(), 60))
    assert engine.stats().generated_tokens < 3 * 64 * 200
    assert_joins_to(both[0], engine.generate_groups(PROMPTS, **LONG))
    assert_joins_to(both[1], engine.generate_groups([[5]], **LONG))
    assert is_idle(engine)
