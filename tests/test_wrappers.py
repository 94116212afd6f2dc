"""Models as trainers really hold them: in PEFT, DDP, FSDP, torch.compile and checkpointing."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model, get_peft_model_state_dict
from tiny import TOLERANCE, largest_error, make_model, random_ids, without_versions
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from rollout_engine import RolloutEngine

LORAS = {
    "plain": {"target_modules": ["q_proj", "v_proj"]},
    "rank-stabilised": {"target_modules": "all-linear", "use_rslora": True},
    "patterns": {
        "target_modules": ["k_proj", "up_proj"],
        "rank_pattern": {"up_proj": 2},
        "alpha_pattern": {r"layers\.1.*k_proj": 1},
    },
    "embedding and head": {"target_modules": ["embed_tokens", "lm_head"]},
    "whole modules": {"target_modules": ["o_proj"], "modules_to_save": ["lm_head", "model.norm"]},
}


def generate(engine):
    return engine.generate_group(random_ids(20), n=2, max_new_tokens=8, seed=0)


def updated(source, **options):
    engine = RolloutEngine.from_model(make_model("qwen2", seed=9))
    engine.update_weights(source, lora_merged=False, **options)  # its base is another
    return generate(engine)


def train(adapted, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data = torch.randn(parameter.shape, generator=generator) * 0.1
    return adapted.eval()


def with_lora(**settings):
    return train(get_peft_model(make_model("qwen2"), LoraConfig(r=4, lora_alpha=6, **settings)))


@pytest.mark.parametrize("settings", LORAS.values(), ids=LORAS)
def test_lora_arrives_alike_by_every_route(settings):
    adapted = with_lora(**settings)
    before = copy.deepcopy(adapted.state_dict())
    expected = without_versions(generate(RolloutEngine.from_model(adapted)))

    with torch.autocast("cpu"):
        group = updated(adapted)
    assert largest_error(adapted, group) < TOLERANCE
    assert without_versions(group) == expected
    config = adapted.peft_config["default"]
    assert updated(adapted.state_dict(), peft_config=adapted.peft_config) == group
    assert updated(adapted.named_parameters(), peft_config=config) == group
    assert updated(adapted.named_parameters(), peft_config=config.to_dict(), staged=False) == group
    torch.testing.assert_close(adapted.state_dict(), before, rtol=0, atol=0)


def test_a_saved_adapter_beside_its_base():
    adapted = with_lora(target_modules=["q_proj"])
    weights = make_model("qwen2").state_dict() | get_peft_model_state_dict(adapted)
    assert updated(weights, peft_config=adapted.peft_config) == updated(adapted)
    with pytest.raises(ValueError, match="base_layer"):
        updated(iter(weights.items()), peft_config=adapted.peft_config, staged=False)


def test_a_module_gives_the_weights_that_it_would_use():
    def check():
        assert largest_error(adapted, updated(adapted)) < TOLERANCE

    adapted = with_lora(**LORAS["whole modules"])
    adapted.add_adapter("other", LoraConfig(r=2, target_modules=["o_proj", "gate_proj"]))
    adapted.set_adapter("other")
    train(adapted, seed=1)
    check()
    with pytest.raises(ValueError, match="several adapters"):
        updated(adapted.state_dict(), peft_config=adapted.peft_config["other"])
    adapted.set_adapter("default")
    check()
    with adapted.disable_adapter():
        check()
    adapted.merge_adapter()
    check()


@pytest.mark.parametrize(
    "config",
    [
        LoraConfig(target_modules=["q_proj"], use_dora=True),
        IA3Config(target_modules=["k_proj"], feedforward_modules=[]),
    ],
    ids=["DoRA", "IA3"],
)
def test_other_adapters_must_be_merged_first(config):
    adapted = train(get_peft_model(make_model("qwen2"), config))
    with pytest.raises(ValueError, match="merge_adapter"):
        updated(adapted)
    adapted.merge_adapter()
    assert largest_error(adapted, updated(adapted)) < TOLERANCE


def test_lora_tensors_without_a_scale_are_refused():
    adapted = with_lora(target_modules=["q_proj"])
    with pytest.raises(ValueError, match="peft_config"):
        updated(adapted.state_dict())


@pytest.mark.parametrize("lora", [False, True])
def test_compiled_and_checkpointed(lora):
    model = with_lora(target_modules=["q_proj"]) if lora else make_model("qwen2")
    expected, options = updated(model), {"peft_config": getattr(model, "peft_config", None)}
    layers = model.get_decoder().layers
    layers[0], layers[1] = checkpoint_wrapper(layers[0]), torch.compile(layers[1], backend="eager")
    compiled = torch.compile(model, backend="eager")
    assert updated(compiled) == updated(compiled.named_parameters(), **options) == expected
    assert without_versions(generate(RolloutEngine.from_model(compiled))) == without_versions(
        expected
    )


def test_ddp_and_fsdp_on_two_ranks(tmp_path):
    script = Path(__file__).with_name("two_ranks.py")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, script, tmp_path / "store"]
    ranks = [subprocess.Popen([*command, rank], env=environment, cwd=tmp_path) for rank in "01"]
    try:
        assert [rank.wait(timeout=180) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.filterwarnings("ignore:Model (has|with)")
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj", "embed_tokens"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "embed_tokens"]},
    ],
)
def test_peft_may_train_a_tied_pair_apart(settings):
    adapted = get_peft_model(make_model(tie_word_embeddings=True), LoraConfig(r=4, **settings))
    engine = RolloutEngine.from_model(adapted)
    engine.update_weights(train(adapted))
    assert largest_error(adapted, generate(engine)) < TOLERANCE

    tied = RolloutEngine.from_model(make_model(tie_word_embeddings=True))
    for source in (adapted, adapted.named_parameters()):
        with pytest.raises(ValueError, match=r"ties them|tied pair|lm_head, but .* no base"):
            tied.update_weights(source, peft_config=adapted.peft_config)


def test_an_offloaded_parameter_is_refused():
    model = make_model("qwen2")
    model.model.layers[1].mlp.up_proj.weight.untyped_storage().resize_(0)
    for source in (model, model.state_dict(), model.named_parameters()):
        with pytest.raises(ValueError, match=r"up_proj.*freed"):
            updated(source)
