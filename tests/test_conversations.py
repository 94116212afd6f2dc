"""Conversations have the bits of a loop of plain calls, whatever their tools do meanwhile."""

import asyncio
import pickle
import signal
import sys
import threading
import time
from functools import cache
from urllib.error import HTTPError

import numpy as np
import pytest
import torch
from chats import user
from lockstep import PROMPTS, SAMPLING, as_lockstep, delayed, least_prefill, lockstep, respond
from tiny import EOS, core_of, make_model, make_tokenizer
from tool_chats import TOOLS, needs_parser, qwen_tokenizer

from rollout_engine import (
    ArgumentError,
    ArgumentTypeError,
    AsyncRolloutEngine,
    EngineStateError,
    Pruner,
    RolloutEngine,
    training,
)

MODELS = {"llama": {}, "mistral": {"sliding_window": 19}, "qwen3_moe": {}}
OK = [{"role": "tool", "content": "ok"}]
PATIENCE = 60  # seconds, after which a test that would hang fails


@cache
def model_of(kind):
    return make_model(kind, eos_token_id=EOS, **MODELS[kind])


def engine_of(kind="llama", **options):
    return RolloutEngine.from_model(model_of(kind), make_tokenizer(), **options)


@cache
def expected(kind="llama"):
    with engine_of(kind, speculation="off") as engine:
        return lockstep(engine, **SAMPLING)


def everyone(groups):
    return [each for group in groups for each in group]


def audited(engine, monkeypatch):
    scheduler = core_of(engine).scheduler
    update = scheduler.update

    def update_and_audit(*arguments):
        output = update(*arguments)
        scheduler.audit()
        return output

    monkeypatch.setattr(scheduler, "update", update_and_audit)
    return engine


def assert_no_trace(engine):
    core_of(engine).scheduler.audit()
    assert engine.stats().kv_tokens_in_use == engine.stats().waiting_sequences == 0
    assert core_of(engine).idle and not core_of(engine).lock.calls_in_flight


ROOMY = [
    {"prefix_cache_tokens": 0},
    {"speculation": "always", "max_running": 2},
    {"async_scheduling": True, "speculation": "off", "max_step_tokens": 7},
]
TIGHT = [
    {"kv_cache_tokens": 224, "chunk_tokens": 4, "speculation": "always"},
    {"kv_cache_tokens": 224, "chunk_tokens": 1, "async_scheduling": True, "swap_tokens": 4096},
]


@pytest.mark.parametrize("options", ROOMY + TIGHT)
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_they_equal_a_lockstep_loop_and_prefill_no_turn_twice(kind, options, monkeypatch):
    with audited(engine_of(kind, **options), monkeypatch) as engine:
        groups = engine.generate_conversations(PROMPTS, delayed, **SAMPLING)
        assert as_lockstep(groups) == expected(kind)
        if options in ROOMY:
            assert engine.stats().prefill_tokens == least_prefill(groups)
        assert_no_trace(engine)
        again = engine.generate_conversations(PROMPTS, respond, **SAMPLING)  # drafted from those
        assert again == groups
    turns = [turn for each in everyone(groups) for turn in each.turns]
    assert {turn.finish_reason for turn in turns} == {"stop", "length"}


def test_a_turn_that_ends_with_its_first_token_keeps_its_pages(engine):
    sampling = SAMPLING | {"max_new_tokens": 1}
    groups = engine.generate_conversations(PROMPTS, respond, **sampling)
    assert engine.stats().prefill_tokens == least_prefill(groups)
    assert as_lockstep(groups) == lockstep(engine, **sampling)


def test_constraints_and_penalties_apply_to_each_turn(engine):
    sampling = {"n": 3, "seed": 1, "regex": "[a-c]{2,5}", "frequency_penalty": 2.0}
    groups = engine.generate_conversations(PROMPTS, delayed, **sampling)
    assert as_lockstep(groups) == lockstep(engine, **sampling)


def test_the_batch_is_ready_to_train_on():
    details = {"top_logprobs": 2, "entropy": True, "sampling_mask": True, "top_k": 5}
    with engine_of("qwen3_moe", routed_experts=True) as engine:
        groups = engine.generate_conversations(PROMPTS, respond, **SAMPLING, **details)
        each, prompt = groups[0][2], groups[0].prompt_ids
        last = each.turns[-1]
        alone = SAMPLING | details | {"n": 1, "first_index": 2}
        [plain] = engine.generate_group(prompt + each.token_ids[: last.start], **alone)
    assert np.array_equal(each.routed_experts, plain.routed_experts)
    for name in ("top_logprobs", "entropies", "sampling_mask", "versions"):
        assert getattr(each, name)[last.start :] == getattr(plain, name)
    inserted = last.start - 1
    assert each.sampling_mask[inserted] == [each.token_ids[inserted]]
    assert (each.top_logprobs[inserted], each.versions[inserted]) == ({}, -1)

    batch = groups.to_tensors()
    assert batch.loss_mask[2].tolist()[: last.end] == each.loss_mask
    assert torch.equal(batch.completion_mask, batch.loss_mask)
    assert batch.attention_mask[2].sum() == len(prompt) + last.end
    routes = [each.routed_experts for each in everyone(groups)]
    exact = training.exact_forward(model_of("qwen3_moe"), batch, routed_experts=routes)
    assert torch.equal(exact.logprobs, batch.tempered_logprobs)
    report = training.mismatch_report(exact.logprobs, batch.tempered_logprobs, batch.loss_mask)
    assert report.tokens == sum(sum(each.loss_mask) for each in everyone(groups))
    assert training.group_advantages(groups[0], [0, 1, 2]).tolist() == pytest.approx(
        [-1, 0, 1], abs=1e-5
    )


def test_a_slow_tool_holds_nobody_up_and_its_pages_starve_nobody():
    others_done = threading.Event()

    def slow(chat):
        assert others_done.wait(PATIENCE)
        return respond(chat)

    def progress(now):
        if now.finished_rollouts == 3:
            others_done.set()

    with engine_of(kv_cache_tokens=224) as engine:
        responds = [slow, respond, slow]
        groups = engine.generate_conversations(PROMPTS, responds, progress=progress, **SAMPLING)
        assert as_lockstep(groups) == expected()


async def never(chat):
    await asyncio.Event().wait()


async def exits(chat):
    sys.exit(1)


@pytest.mark.parametrize(
    ("bad", "reason", "cause"),
    [
        (lambda chat: 1 / 0, "error", "division"),
        (lambda chat: sys.exit("bye"), "error", "bye"),
        (exits, "error", "1"),
        (lambda chat: "text", "error", "a list of messages"),
        (lambda chat: [{"content": "a"}], "error", "role"),
        (lambda chat: chat + OK, "error", "only the new ones"),
        (lambda chat: [user("\ud800")], "error", "surrogate"),
        (lambda chat: [user("a", mood="calm")], "error", "never reads the 'mood'"),
        (lambda chat: time.sleep(PATIENCE), "timeout", "respond_timeout"),
        (never, "timeout", "respond_timeout"),
    ],
)
def test_a_bad_tool_ends_only_its_own_conversation(engine, bad, reason, cause):
    timeout = 1 if reason == "timeout" else PATIENCE
    with pytest.warns(RuntimeWarning, match="3 of 9 conversations"):
        groups = engine.generate_conversations(
            PROMPTS, [respond, bad, respond], respond_timeout=timeout, **SAMPLING
        )
    assert as_lockstep(groups[::2]) == expected()[:3] + expected()[6:]
    for each, whole in zip(groups[1], expected()[3:6], strict=True):
        assert each.finish_reason == reason and cause in str(each.error)
        assert each.token_ids == whole["token_ids"][: each.turns[0].end]
    assert_no_trace(engine)


def test_results_can_be_pickled_whatever_a_tool_raised(engine):
    def fails(chat):
        raise HTTPError("url", 503, "busy", {}, None)

    with pytest.warns(RuntimeWarning):
        groups = engine.generate_conversations(PROMPTS[:1], fails, **SAMPLING)
    copied = pickle.loads(pickle.dumps(groups))
    assert copied == groups and "busy" in str(copied[0][0].error)


def test_respond_has_its_own_chat_and_may_use_the_engine(engine):
    seen, running = [], []

    def judge(chat):
        running.append(chat)
        seen.append((chat.prompt_index, chat.rollout_index, len(running)))
        assert [m["role"] for m in chat[1:]] == ["assistant", "tool"] * (len(chat) // 2 - 1) + [
            "assistant"
        ]
        chat[0]["content"] = "changed"
        engine.generate_group("Is it good?", max_new_tokens=2)
        with pytest.raises(EngineStateError, match="cannot call sleep"):
            engine.sleep()
        running.pop()
        return respond(chat)

    groups = engine.generate_conversations(PROMPTS, judge, max_responding=1, **SAMPLING)
    assert as_lockstep(groups) == expected()
    assert set(seen) == {(i, each.index, 1) for i, group in enumerate(groups) for each in group}
    assert all(each.messages[0] == user("Hi") for each in groups[0])


@pytest.mark.parametrize(
    ("options", "keywords", "most"),
    [
        ({"max_model_len": 100}, {}, 100 - 20),
        ({"kv_cache_tokens": 96}, {}, 96 - 20),
        ({}, {"max_conversation_tokens": 50}, 50),
        ({}, {"max_conversation_tokens": 3}, 3),
    ],
)
def test_a_conversation_that_has_no_room_ends_with_length(options, keywords, most):
    with engine_of(**options) as engine:
        responds = [lambda chat: OK, lambda chat: [user("a" * 90)], lambda chat: user("a" * 10**5)]
        groups = engine.generate_conversations([PROMPTS[0]] * 3, responds, **SAMPLING, **keywords)
        assert_no_trace(engine)
    assert len(groups[0].prompt_ids) == 20
    for each in everyone(groups):
        assert each.finish_reason == "length" and len(each.token_ids) <= most
        assert each.loss_mask[-1] == 1 and each.messages[-1]["role"] == "assistant"
    assert all(len(each.token_ids) >= most - 21 for each in groups[0])


def test_max_turns_tells_an_unfinished_conversation_from_a_finished_one(engine):
    [group] = engine.generate_conversations(PROMPTS[:1], respond, max_turns=2, **SAMPLING)
    assert [len(each.turns) for each in group] == [2, 2, 2]
    assert [each.finish_reason == "max_turns" for each in group] == [False, True, True]
    assert engine.generate_conversations([], respond) == []


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"prefix": [1]}, "prefix does not apply"),
        ({"lenience": 1.5}, "lenience does not apply"),
        ({"pruner": Pruner}, "pruner does not apply"),
        ({"continue_final_message": True}, "continue_final_message does not apply"),
        ({"max_turn": 2}, "did you mean 'max_turns'"),
        ({"respond_timeout": 0}, "respond_timeout must be"),
        ({"respond": [respond]}, "1 values for 3 prompts"),
        ({"respond": None}, "respond must be callable"),
        ({"prompts": ["Hi"]}, "prompt 0: a conversation begins with a list of chat messages"),
        ({"tools": TOOLS}, "their calls cannot be parsed"),
    ],
)
def test_bad_arguments_are_refused_by_name(engine, keywords, message):
    with pytest.raises((ArgumentError, ArgumentTypeError), match=message):
        engine.generate_conversations(**{"prompts": PROMPTS, "respond": respond} | keywords)
    assert_no_trace(engine)


@needs_parser
def test_tool_calls_reach_respond_parsed():
    tokenizer = qwen_tokenizer(tags=[])
    model = make_model("qwen3", vocab_size=len(tokenizer), max_position_embeddings=2048)
    call = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
    thought, broken = f"<think>\nHm\n</think>\n\n{call}", call.replace("1", "")

    def run_tools(chat):
        calls = chat[-1].get("tool_calls", [])
        return [{"role": "tool", "tool_call_id": each["id"], "content": "2"} for each in calls]

    with RolloutEngine.from_model(model, tokenizer) as engine:
        keywords = {"tools": TOOLS, "max_turns": 2, "choice": [[thought], [broken]]}
        groups = engine.generate_conversations(PROMPTS[:2], run_tools, **keywords)
        raw = engine.generate_conversations(
            PROMPTS[:2], run_tools, response_template=False, **keywords
        )
    [good], [bad] = groups
    function = {"name": "add", "arguments": {"a": 1}}
    assert good.messages[3] == {
        "role": "assistant",
        "content": "",
        "reasoning_content": "Hm",
        "tool_calls": [{"id": "call00002", "type": "function", "function": function}],
    }
    whole = tokenizer.apply_chat_template(good.messages, tools=TOOLS, tokenize=False)
    assert tokenizer.decode(groups[0].prompt_ids + good.token_ids) + "\n" == whole
    assert (bad.messages[-1]["content"], bad.finish_reason) == (broken, "stop")
    assert raw[0][0].messages[-1] == {"role": "assistant", "content": thought}


@pytest.mark.parametrize("keep_kv", [False, True])
def test_each_token_has_the_version_that_sampled_it(engine, trained, keep_kv):
    def update(chat):
        if len(chat.turns) == 1:
            engine.update_weights(trained, keep_kv=keep_kv)
            return OK

    [group] = engine.generate_conversations(PROMPTS[:1], update, **SAMPLING | {"n": 1})
    [each], [first, second] = group, group[0].turns
    counts = first.end, second.start - first.end, second.end - second.start
    assert each.versions == [0] * counts[0] + [-1] * counts[1] + [1] * counts[2]
    before, after = each.token_ids[: second.start], each.token_ids[second.start :]
    fresh = engine.score(group.prompt_ids + before, after, SAMPLING["temperature"])
    assert (each.tempered_logprobs[second.start :] == fresh) != keep_kv

    with pytest.raises(EngineStateError, match="give each update a new version"):
        engine.generate_conversations(
            PROMPTS, lambda chat: engine.update_weights(trained, 1) and OK, **SAMPLING
        )
    assert_no_trace(engine)


def test_abort_all_returns_what_there_is(engine):
    def abort(chat):
        if chat.rollout_index == 1 and len(chat.turns) == 2:
            engine.abort_all()
            time.sleep(PATIENCE)
        return respond(chat)

    groups = engine.generate_conversations(PROMPTS, [abort, never, respond], **SAMPLING)
    assert {each.finish_reason for each in [*groups[1], groups[0][1]]} == {"aborted"}
    for own, whole in zip(as_lockstep(groups), expected(), strict=True):
        assert all(values == whole[name][: len(values)] for name, values in own.items())
    assert_no_trace(engine)


def test_ctrl_c_and_close_end_a_call_that_waits_for_its_tools(engine):
    def interrupt(chat):
        if chat.rollout_index == 1:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(PATIENCE)

    with pytest.raises(KeyboardInterrupt):
        engine.generate_conversations(PROMPTS, [interrupt, never, respond], **SAMPLING)
    assert_no_trace(engine)
    with pytest.raises(EngineStateError, match="closed"):
        engine.generate_conversations(PROMPTS[:2], [never, lambda chat: engine.close()], **SAMPLING)


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE))


def test_coroutines_run_on_the_callers_loop_unless_the_call_blocks_it(engine):
    async def main():
        loops, front = set(), AsyncRolloutEngine(engine)

        async def tool(chat):
            loops.add(asyncio.get_running_loop())
            await front.generate_group("Is it good?", max_new_tokens=2)
            return respond(chat)

        responds = [tool, lambda chat: tool(chat), delayed]
        groups = await front.generate_conversations(PROMPTS, responds, **SAMPLING)
        assert as_lockstep(groups) == expected() and loops == {asyncio.get_running_loop()}
        assert engine.generate_conversations(PROMPTS, responds, **SAMPLING) == groups

    run(main())
    assert_no_trace(engine)


def test_cancelling_a_call_or_leaving_its_block_cancels_its_tools(engine):
    async def main():
        waiting, cancelled = asyncio.Semaphore(0), asyncio.Semaphore(0)

        async def tool(chat):
            waiting.release()
            try:
                await never(chat)
            finally:
                cancelled.release()

        async with AsyncRolloutEngine(engine) as front:
            calls = [front.generate_conversations([p], tool, max_new_tokens=3) for p in PROMPTS[:2]]
            first, second = map(asyncio.create_task, calls)
            await waiting.acquire(), await waiting.acquire()
            assert engine.stats().kv_tokens_in_use
            first.cancel()
            await asyncio.wait([first])
            await cancelled.acquire()
        with pytest.raises(EngineStateError, match="block ended"):
            await second
        await cancelled.acquire()

    run(main())
    assert_no_trace(engine)


def test_a_pause_freezes_them_and_a_sleep_waits_for_them(engine):
    async def main():
        front, paused = AsyncRolloutEngine(engine), asyncio.Event()

        async def tool(chat):
            if not paused.is_set():
                await front.pause()
                paused.set()
            else:
                await front.generate_group("Is it good?", max_new_tokens=2)
            return respond(chat)

        call = asyncio.create_task(front.generate_conversations(PROMPTS, tool, **SAMPLING))
        await paused.wait()
        steps = engine.stats().forward_steps
        await asyncio.sleep(0.05)
        assert engine.stats().forward_steps == steps and not call.done()
        await front.sleep()
        assert engine.asleep and as_lockstep(await call) == expected()

    run(main())
