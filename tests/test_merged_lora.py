"""A mapping looks the same whether or not LoRA is merged, and the adapter must count once."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from test_updates import PROMPT, fresh, sample
from tiny import TOLERANCE, largest_error, make_model

from rollout_engine import RolloutEngine, WeightError


def with_lora(dtype=torch.float32, targets="all-linear", **settings):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = LoraConfig(r=4, lora_alpha=8, target_modules=targets, **settings)
        return get_peft_model(make_model("qwen2", dtype=dtype), config).eval()


def step(adapted, seed, size=0.02, part="lora_"):
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in adapted.named_parameters():
        if part in name:
            parameter.data += size * torch.randn(parameter.shape, generator=generator)


def send(engine, adapted, route="mapping", **keywords):
    source = adapted.state_dict() if route == "mapping" else adapted.named_parameters()
    engine.update_weights(
        source, peft_config=adapted.peft_config, staged=route != "in place", **keywords
    )


def error(engine, adapted):
    return largest_error(adapted, engine.generate_group(PROMPT, max_new_tokens=8, seed=0))


@pytest.mark.parametrize("route", ["mapping", "stream", "in place"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_counts_once_from_the_first_update_on(route, dtype):
    engine = RolloutEngine.from_model(make_model("qwen2", dtype=dtype), dtype="float32")
    adapted = with_lora(dtype)
    for seed, merged in enumerate([True, True, False, True, False, False, True]):
        step(adapted, seed)
        if merged:
            adapted.merge_adapter()
        for _ in range(2):
            send(engine, adapted, route)
            assert error(engine, adapted) < TOLERANCE
        if merged:
            adapted.unmerge_adapter()


def test_steps_that_bf16_hardly_shows_count_once():
    adapted = with_lora(torch.bfloat16)
    engine = RolloutEngine.from_model(adapted, dtype="float32")
    for seed in range(12):
        step(adapted, seed, size=1e-4)
        adapted.merge_adapter()
        send(engine, adapted)
        assert sample(engine) == fresh(adapted)
        adapted.unmerge_adapter()


@pytest.mark.parametrize("targets", [["embed_tokens"], ["lm_head"], ["k_proj"]])
@pytest.mark.parametrize("made", ["unmerged", "merged", "updated without factors"])
def test_the_engine_may_have_had_this_very_policy(targets, made):
    adapted = with_lora(targets=targets)
    step(adapted, 0)
    engine = RolloutEngine.from_model(adapted)
    adapted.merge_adapter()
    if made == "merged":
        engine = RolloutEngine.from_model(adapted)
    elif made != "unmerged":
        engine.update_weights(copy.deepcopy(adapted).unload())
    send(engine, adapted)
    assert error(engine, adapted) < TOLERANCE
    adapted.unmerge_adapter()
    send(engine, adapted)
    assert error(engine, adapted) < TOLERANCE


def test_only_some_layers_may_be_merged():
    adapted = with_lora()
    engine = RolloutEngine.from_model(adapted)
    step(adapted, 0)
    adapted.base_model.model.model.layers[1].mlp.up_proj.merge()
    send(engine, adapted)
    assert error(engine, adapted) < TOLERANCE


def test_auto_refuses_a_merge_that_has_rounded_the_adapter_away():
    adapted = with_lora(torch.bfloat16)
    engine = RolloutEngine.from_model(adapted)
    step(adapted, 0)
    adapted.merge_adapter()
    with pytest.raises(WeightError, match=r"already merged into these 16-bit .* unmerged"):
        send(engine, adapted)


@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize("cause", ["other weights", "unloaded", "pissa", "olora"])
def test_an_engine_that_never_had_the_base_asks_once(cause, merged):
    adapted = with_lora(init_lora_weights=cause if cause in ("pissa", "olora") else True)
    start = make_model("qwen2", seed=9 * (cause == "other weights"))
    if cause == "unloaded":
        step(adapted, 5)
        start = copy.deepcopy(adapted).merge_and_unload()
    engine = RolloutEngine.from_model(start)
    for seed in range(2):
        step(adapted, seed, size=1e-3)
        if merged:
            adapted.merge_adapter()
        if seed == 0:
            with pytest.raises(WeightError, match=r"unclear whether .* lora_merged"):
                send(engine, adapted)
        send(engine, adapted, lora_merged=None if seed else merged)
        assert error(engine, adapted) < TOLERANCE
        if merged:
            adapted.unmerge_adapter()


def test_a_new_adapter_adds_nothing_to_any_base():
    engine, adapted = RolloutEngine.from_model(make_model("qwen2", seed=9)), with_lora()
    send(engine, adapted)
    assert error(engine, adapted) < TOLERANCE


def test_an_adapter_that_is_folded_in_for_good_is_followed_by_a_new_one():
    adapted = with_lora()
    engine = RolloutEngine.from_model(adapted)
    step(adapted, 0)
    send(engine, adapted)
    adapted.merge_adapter()
    for layer in adapted.modules():
        if hasattr(layer, "lora_B"):
            layer.merged_adapters.clear()
            layer.lora_B["default"].weight.data *= 0.3
    for seed in (1, 2):
        send(engine, adapted)
        assert error(engine, adapted) < TOLERANCE
        step(adapted, seed, size=1e-3)


@pytest.mark.parametrize("merged", [False, True])
def test_a_base_that_trains_too_must_say_whether_it_is_merged(merged):
    adapted = with_lora()
    engine = RolloutEngine.from_model(adapted)
    before = sample(engine)
    step(adapted, 0, size=1e-3, part="")
    step(adapted, 1)
    if merged:
        adapted.merge_adapter()
    with pytest.raises(WeightError, match="lora_merged"):
        send(engine, adapted)
    assert sample(engine) == before
    send(engine, adapted, lora_merged=merged)
    assert error(engine, adapted) < TOLERANCE
