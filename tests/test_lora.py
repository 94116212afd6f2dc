"""Named adapters beside the base model, against PEFT and against each adapter run alone."""

import asyncio
from dataclasses import replace

import pytest
import torch
from lora_models import adapted
from peft import get_peft_model_state_dict
from tiny import (
    TOLERANCE,
    core_of,
    drain,
    largest_error,
    make_model,
    make_tokenizer,
    random_ids,
)

from rollout_engine import (
    ArgumentError,
    AsyncRolloutEngine,
    RolloutEngine,
    RolloutEngineError,
    SamplingParams,
    StateFileError,
)

PROMPT = random_ids(41)
CALL = {"n": 2, "max_new_tokens": 12, "seed": 0, "ignore_eos": True}
ADAPTERS = {
    "small": {"seed": 1, "r": 1, "target_modules": ["v_proj", "down_proj"]},
    "wide": {"seed": 2, "r": 19},
    "mixed": {"seed": 3, "rank_pattern": {"k_proj": 2}, "alpha_pattern": {"up_proj": 3}},
}


def numbers_of(group):
    """Only some of these engines have a tokenizer, or have had updates."""
    return [replace(rollout, text=None, versions=[]) for rollout in group]


def sample(engine, **keywords):
    return numbers_of(engine.generate_group(PROMPT, **CALL | keywords))


def alone(model, **options):
    return sample(RolloutEngine.from_model(model, max_running=1, speculation="off", **options))


def serving(kind="qwen2", sizes=None, **options):
    engine = RolloutEngine.from_model(make_model(kind, **sizes or {}), make_tokenizer(), **options)
    models = {name: adapted(kind, sizes=sizes, **settings) for name, settings in ADAPTERS.items()}
    for name, model in models.items():
        engine.load_adapter(name, model)
    return engine, models | {None: make_model(kind, **sizes or {})}


@pytest.mark.parametrize("kind", ["qwen2", "gemma3_text", "qwen3_5_text"])
@pytest.mark.parametrize(
    "options",
    [
        {"speculation": "always", "max_step_tokens": 23},
        {"kv_cache_tokens": 160, "chunk_tokens": 1, "swap_tokens": 64, "async_scheduling": True},
    ],
    ids=["drafts and chunks", "preemption"],
)
def test_adapters_in_one_batch_give_what_each_gives_alone(kind, options):
    engine, models = serving(kind, **options)
    for _ in range(2):  # the second time, the prefix cache and the history have them all
        groups = engine.generate_groups([PROMPT] * len(models), adapter=list(models), **CALL)
        for group, (name, model) in zip(groups, models.items(), strict=True):
            assert group.adapter == name
            assert largest_error(model, group) < TOLERANCE
            assert numbers_of(group) == alone(model)
    assert len({tuple(group[0].logprobs) for group in groups}) == len(models)


@pytest.mark.parametrize("dtype", ["fp8", "int8"])
def test_an_adapter_goes_over_quantised_weights(dtype):
    sizes = {"hidden_size": 192, "intermediate_size": 160}
    engine, models = serving(sizes=sizes, dtype=dtype)
    groups = engine.generate_groups([PROMPT] * len(models), adapter=list(models), **CALL)
    for group, model in zip(groups, models.values(), strict=True):
        assert numbers_of(group) == alone(model, dtype=dtype)


@pytest.mark.parametrize(
    "kind", ["qwen3_next", pytest.param("qwen2", marks=pytest.mark.exhaustive)]
)
def test_the_number_of_ranks_changes_no_bit(kind):
    models = {"a": adapted(kind, seed=1), "b": adapted(kind, seed=2, r=9)}
    with RolloutEngine.from_model(models["a"], tensor_parallel_size=2) as engine:
        engine.load_adapter("b", models["b"])
        first, second = engine.generate_groups([PROMPT] * 2, adapter=["default", "b"], **CALL)
    assert [numbers_of(first), numbers_of(second)] == list(map(alone, models.values()))


def test_a_call_that_names_no_adapter_samples_the_policy():
    policy = adapted()
    engine = RolloutEngine.from_model(policy)
    engine.load_adapter("other", adapted(seed=5))
    assert engine.adapters == ["default", "other"] and engine.version == 0
    assert sample(engine) == alone(policy)
    base = alone(make_model("qwen2"))
    assert sample(engine, adapter=None) == base
    assert sample(engine, sampling_params=SamplingParams(adapter=None)) == base
    assert sample(engine, sampling_params=SamplingParams(adapter="other"), adapter=None) == base
    engine.unload_adapter("default")
    assert sample(engine) == base and engine.version == 1


def test_scores_take_an_adapter():
    engine, _ = serving()
    for name in ("wide", None):
        [rollout, _] = sample(engine, adapter=name, top_logprobs=2)
        assert engine.score(PROMPT, rollout.token_ids, adapter=name) == rollout.tempered_logprobs
        assert engine.score_top(PROMPT, rollout.token_ids, 2, adapter=name) == rollout.top_logprobs


def test_episodes_and_conversations_take_an_adapter():
    engine, models = serving()
    own = RolloutEngine.from_model(models["wide"], make_tokenizer())
    keywords = {"max_new_tokens": 9, "seed": 0}
    episode = {"preamble": "", "label": "w", **keywords}
    engine.submit(PROMPT, max_new_tokens=60, adapter="small")  # it shares their steps
    assert engine.generate_hogwild(PROMPT, adapter="wide", **episode) == own.generate_hogwild(
        PROMPT, **episode
    )
    chat = [[{"role": "user", "content": "Hi"}]], lambda _: [{"role": "user", "content": "More"}]
    keywords["max_turns"] = 3
    assert engine.generate_conversations(
        *chat, adapter="wide", **keywords
    ) == own.generate_conversations(*chat, **keywords)


def test_each_adapter_has_its_own_prefixes_and_history():
    engine, models = serving()
    sample(engine, adapter="small")
    cached = engine.stats().cached_tokens
    group = sample(engine, adapter="wide", lenience=float("inf"))
    assert engine.stats().cached_tokens == cached and group == alone(models["wide"])
    again = sample(engine, adapter="wide", lenience=float("inf"))
    assert engine.stats().cached_tokens >= cached + 32 and again[0].reused_tokens


def test_a_slot_that_is_used_again_keeps_nothing_of_its_last_adapter():
    engine, _ = serving()
    slots = core_of(engine).model.adapters.slots
    sample(engine, adapter="wide")
    slot = slots.find("wide").slot
    engine.unload_adapter("wide")
    engine.load_adapter("wide", new := adapted(seed=8, r=2, target_modules=["q_proj"]))
    assert slots.find("wide").slot == slot
    assert sample(engine, adapter="wide") == alone(new)


def test_rollouts_go_on_under_a_replacement_and_outlast_an_unloading():
    engine, models = serving(speculation="off")
    replaced = engine.submit(PROMPT, adapter="small", **CALL)
    unloaded = engine.submit(PROMPT, adapter="wide", **CALL)
    for _ in range(4):
        engine.step()
    engine.unload_adapter("wide")
    engine.load_adapter("next", adapted(seed=7))
    engine.load_adapter("small", new := adapted(seed=9, r=6))
    with pytest.raises(
        ArgumentError, match=r"no adapter is named 'wide'.*'small', 'mixed', 'next'"
    ):
        sample(engine, adapter="wide")
    groups = drain(engine)
    assert numbers_of(groups[unloaded]) == alone(models["wide"])
    rollout = groups[replaced][0]
    old = rollout.versions.count(0)
    assert 0 < old < 12 and rollout.versions[old:] == [1] * (12 - old)
    scores = RolloutEngine.from_model(new).score(PROMPT, rollout.token_ids)
    assert rollout.logprobs[:old] == alone(models["small"])[0].logprobs[:old]
    assert rollout.logprobs[old:] == scores[old:]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state, last: state.pop(last), "both of LoRA's factors"),
        (lambda state, last: state.update({last: state[last][:-1]}), "do not fit a weight"),
        (lambda state, last: state.update({last: "text"}), "must be a tensor"),
        (lambda state, _: state.update({"model.norm.weight": torch.ones(60)}), "all of model.norm"),
        (lambda state, _: state.clear(), "no LoRA adapter"),
    ],
)
def test_a_replacement_that_is_refused_leaves_the_old_adapter(damage, message):
    engine, models = serving()
    new = adapted(seed=9)
    state = get_peft_model_state_dict(new)
    damage(state, list(state)[-1])
    with pytest.raises(RolloutEngineError, match=message):
        engine.load_adapter("wide", state, peft_config=new.peft_config)
    assert sample(engine, adapter="wide") == alone(models["wide"]) and engine.version == 0


def test_adapters_outlast_sleep_and_go_over_new_base_weights_of_a_wider_type():
    engine = RolloutEngine.from_model(make_model("qwen2", seed=3, dtype=torch.bfloat16))
    engine.load_adapter("a", source := adapted())
    expected = alone(source)
    for parameter in source.parameters():
        parameter.data.zero_()
    engine.sleep(2)
    engine.load_adapter("b", adapted(seed=1))
    engine.update_weights(make_model("qwen2"))
    engine.wake()
    assert engine.config.dtype == "float32"
    assert sample(engine, adapter="a") == expected
    assert sample(engine, adapter="b") == alone(adapted(seed=1))


def test_a_saved_group_goes_on_with_its_adapter(tmp_path):
    engine, models = serving()
    tickets = {name: engine.submit(PROMPT, adapter=name, **CALL) for name in ("wide", None)}
    engine.step()
    engine.save_state(tmp_path / "state")
    resumed = RolloutEngine.from_model(models["small"], make_tokenizer())
    with pytest.raises(StateFileError, match="no adapter is named 'wide'"):
        resumed.load_state(tmp_path / "state")
    resumed.load_adapter("wide", models["wide"])
    resumed.load_state(tmp_path / "state")
    groups = drain(resumed)
    for name, ticket in tickets.items():
        assert numbers_of(groups[ticket]) == alone(models[name])


def test_the_async_engine_loads_beside_running_calls():
    async def main():
        async with AsyncRolloutEngine(RolloutEngine.from_model(make_model("qwen2"))) as engine:
            running = asyncio.create_task(engine.generate_group(PROMPT, **CALL))
            await engine.load_adapter("a", adapted())
            group = await engine.generate_group(PROMPT, adapter="a", **CALL)
            await engine.unload_adapter("a")
            assert engine.adapters == []
            return numbers_of(await running), numbers_of(group)

    assert asyncio.run(main()) == (alone(make_model("qwen2")), alone(adapted()))


def test_bad_names_and_sources_are_refused():
    engine = RolloutEngine.from_model(make_model("qwen2"))
    for call, message in [
        (lambda: sample(engine, adapter=3), "adapter must be the name of an adapter"),
        (lambda: engine.load_adapter("", adapted()), "name is empty"),
        (lambda: engine.load_adapter("a", 3), "a PEFT model, its folder"),
        (lambda: engine.load_adapter("a", make_model("qwen2")), "no LoRA adapter"),
        (lambda: engine.load_adapter("a", adapted(sizes={"hidden_size": 48})), "do not fit"),
        (lambda: engine.load_adapter("a", adapted(sizes={"num_hidden_layers": 3})), "layers.2"),
        (lambda: engine.load_adapter("a", adapted(r=1025, target_modules=["q_proj"])), "1,024"),
        (lambda: engine.load_adapter("a", adapted(use_dora=True)), "other than plain LoRA"),
        (lambda: engine.unload_adapter("a"), "no adapter named 'a'"),
    ]:
        with pytest.raises(RolloutEngineError, match=message):
            call()
