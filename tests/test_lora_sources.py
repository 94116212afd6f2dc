"""The ways in which an adapter reaches an engine: modules, state dicts, streams and folders."""

import json

import pytest
import torch
import transformers
from lora_models import adapted
from peft import PeftModel, get_peft_model_state_dict
from test_lora import CALL, PROMPT, alone, sample
from tiny import TOLERANCE, drain, largest_error, make_model, make_tokenizer

from rollout_engine import ArgumentError, CheckpointError, GroupError, RolloutEngine, WeightError

BEYOND_THE_LAYERS = {
    "lm_head": {"target_modules": ["q_proj", "lm_head"]},
    "embed_tokens": {"target_modules": ["q_proj", "embed_tokens"]},
    "model.norm": {"modules_to_save": ["model.norm"]},
    "bias": {"bias": "all"},
}


def error(engine, model):
    return largest_error(model, engine.generate_group(PROMPT, **CALL))


def save(policy, folder, kind="qwen2", **sizes):
    """As training leaves it: the adapter's folder names that of its base."""
    make_model(kind, **sizes).save_pretrained(folder / "base")
    make_tokenizer().save_pretrained(folder / "base")
    policy.peft_config["default"].base_model_name_or_path = str(folder / "base")
    policy.save_pretrained(folder / "adapter")
    return folder / "adapter"


@pytest.mark.parametrize("route", ["saved names", "live names", "stream", "in place", "folder"])
def test_an_update_may_be_the_adapter_alone(route, tmp_path):
    engine = RolloutEngine.from_model(make_model("qwen2"))
    for seed, rank in ((1, 4), (2, 4), (3, 11)):
        policy = adapted(seed=seed, r=rank, use_rslora=True)
        live = {name: p for name, p in policy.named_parameters() if p.requires_grad}
        sources = {"saved names": get_peft_model_state_dict(policy), "live names": live}
        if route == "folder":
            version = engine.update_weights(save(policy, tmp_path))
        else:
            source, staged = sources.get(route, iter(live.items())), route != "in place"
            version = engine.update_weights(source, peft_config=policy.peft_config, staged=staged)
        assert version == seed and sample(engine) == alone(policy)
    assert sample(engine, adapter=None) == alone(make_model("qwen2"))
    engine.update_weights(make_model("qwen2", seed=4))
    assert sample(engine) == alone(make_model("qwen2", seed=4)) and engine.adapters == []


def test_an_adapter_that_breaks_off_leaves_the_policy_whole_even_in_place():
    engine, new = RolloutEngine.from_model(adapted()), adapted(seed=1)
    pairs = list(get_peft_model_state_dict(new).items())[:-1]
    with pytest.raises(WeightError, match="both of LoRA's factors"):
        engine.update_weights(iter(pairs), peft_config=new.peft_config, staged=False)
    assert sample(engine) == alone(adapted())


def test_a_step_that_merging_into_bf16_would_lose_is_kept():
    policy = adapted(dtype=torch.bfloat16, size=3e-3)
    engine = RolloutEngine.from_model(policy)
    assert engine.config.dtype == "bfloat16"
    merged = RolloutEngine.from_model(adapted(dtype=torch.bfloat16, size=3e-3).merge_and_unload())
    assert error(engine, policy) < 2e-5 < TOLERANCE < error(merged, policy)


@pytest.mark.parametrize("kind", ["phi3", "qwen3_moe", "qwen3_next", "deepseek_v3"])
def test_fused_projections_experts_and_routers(kind, tmp_path):
    targets = ["qkv_proj", "gate_up_proj"] if kind == "phi3" else ["o_proj", "q_a_proj"]
    settings = {"target_modules": targets}
    if kind != "phi3" and transformers.__version__ < "5":
        targets += ["up_proj", "down_proj"]
    elif kind != "phi3":
        settings["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj", "gate.weight"]
        settings["rank_pattern"] = {"experts.down_proj": 3}
        settings["alpha_pattern"] = {"experts.gate_up_proj": 11}
    policy = adapted(kind, **settings)
    engine = RolloutEngine.from_model(make_model(kind))
    engine.load_adapter("module", policy)
    engine.load_adapter("folder", save(policy, tmp_path, kind))
    group = engine.generate_group(PROMPT, adapter="module", **CALL)
    assert largest_error(policy, group) < TOLERANCE < largest_error(make_model(kind), group)
    expected = sample(engine, adapter="module")
    assert sample(engine, adapter="folder") == expected
    engine.update_weights(policy.state_dict(), peft_config=policy.peft_config)
    assert sample(engine) == expected


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("settings", [{}, *BEYOND_THE_LAYERS.values()])
def test_an_adapters_folder_is_opened_with_its_base(settings, tied, tmp_path):
    sizes = {"tie_word_embeddings": tied}
    folder = save(adapted(sizes=sizes, **settings), tmp_path, **sizes)
    engine = RolloutEngine.from_pretrained(folder)
    assert (
        error(engine, PeftModel.from_pretrained(make_model("qwen2", **sizes), folder)) < TOLERANCE
    )
    assert engine.tokenizer is not None
    if not settings:
        assert sample(engine, adapter=None) == alone(make_model("qwen2", **sizes))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"base_model_name_or_path": None}, "no base_model_name_or_path"),
        ({"base_model_name_or_path": "/no/such/base"}, "base of the adapter.*/no/such/base"),
        ({"peft_type": "IA3"}, "only plain LoRA"),
        ({"use_dora": True}, "use_dora"),
        ({"init_lora_weights": "pissa"}, "changes the base weights"),
    ],
)
def test_a_folder_that_cannot_be_served_says_why(change, message, tmp_path):
    path = save(adapted(), tmp_path) / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises((CheckpointError, ArgumentError), match=message):
        RolloutEngine.from_pretrained(path.parent)


@pytest.mark.parametrize(("name", "settings"), BEYOND_THE_LAYERS.items())
def test_what_changes_the_base_is_served_whole_and_never_passes_for_the_base(name, settings):
    policy = adapted(**settings)
    engine = RolloutEngine.from_model(make_model("qwen2"))
    with pytest.raises(WeightError, match=rf"{name}.*whole PEFT model"):
        engine.load_adapter("a", policy)
    with pytest.raises(WeightError, match="whole PEFT model"):
        engine.update_weights(get_peft_model_state_dict(policy), peft_config=policy.peft_config)
    for source, config in ((policy, None), (policy.state_dict(), policy.peft_config)):
        engine.update_weights(source, peft_config=config)
        assert error(engine, policy) < TOLERANCE
        with pytest.raises(ArgumentError, match=rf"needs the base model.*{name}"):
            sample(engine, adapter=None)
        with pytest.raises(WeightError, match=rf"needs its base model.*{name}"):
            engine.load_adapter("a", adapted())
    engine.update_weights(adapted())
    assert sample(engine, adapter=None) == alone(make_model("qwen2"))


@pytest.mark.parametrize("route", ["module", "state dict"])
def test_an_adapter_that_was_cut_from_its_base_needs_that_base_once(route):
    policy = adapted(init_lora_weights="pissa")
    engine = RolloutEngine.from_model(make_model("qwen2"))
    source = policy if route == "module" else get_peft_model_state_dict(policy)
    with pytest.raises(WeightError, match="changes the base weights"):
        engine.load_adapter("default", source, peft_config=policy.peft_config)
    engine.update_weights(policy)
    engine.load_adapter("default", source, peft_config=policy.peft_config)
    assert error(engine, policy) < TOLERANCE


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"target_modules": ["q_proj", "down_proj"], "rank_pattern": {"q_proj": 2}},
        {"target_modules": r".*\.mlp\.up_proj"},
    ],
)
def test_a_part_of_an_adapter_or_anothers_config_is_refused(settings):
    engine, policy = RolloutEngine.from_model(make_model("qwen2")), adapted(**settings)
    state, config = get_peft_model_state_dict(policy), policy.peft_config["default"]
    with pytest.raises(WeightError, match="factors are missing"):
        engine.update_weights(list(state.items())[:-2], peft_config=config)
    with pytest.raises(WeightError, match="config of another adapter"):
        engine.update_weights(state, peft_config={"lora_alpha": 7, "r": 16})
    assert engine.update_weights(state, peft_config=config) == 1


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj"], "layers_to_transform": [1]},
        {"target_modules": ["q_proj"], "exclude_modules": ["0.self_attn.q_proj"]},
        {"target_modules": ["layers.1.mlp.up_proj"]},
    ],
)
def test_an_adapter_may_leave_layers_out(settings):
    engine, policy = RolloutEngine.from_model(make_model("qwen2")), adapted(**settings)
    state, config = get_peft_model_state_dict(policy), policy.peft_config["default"]
    engine.update_weights(state, peft_config=config)
    assert largest_error(policy, engine.generate_group([1, 2], max_new_tokens=4)) < TOLERANCE


def test_an_inactive_adapter_is_never_mistaken_for_the_active_one():
    policy = adapted()
    policy.add_adapter("reference", policy.peft_config["default"])
    with pytest.raises(WeightError, match="set_adapter"):
        RolloutEngine.from_model(policy).load_adapter("reference", policy)


@pytest.mark.parametrize("keep_kv", [False, True])
def test_rollouts_of_the_base_model_end_when_an_update_merges_the_adapter(keep_kv):
    policy, keywords = adapted(), {"max_new_tokens": 30, "ignore_eos": True}
    engine = RolloutEngine.from_model(policy, speculation="off")
    of_base, of_policy = (engine.submit([1], adapter=a, **keywords) for a in (None, "default"))
    engine.step()
    policy.merge_adapter()
    engine.update_weights(policy, keep_kv=keep_kv)
    with pytest.raises(GroupError, match="adapter=None needs the base model") as error:
        drain(engine)
    assert error.value.ticket == of_base and list(drain(engine)) == [of_policy]
