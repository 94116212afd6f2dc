"""A folder is served as its owner means it, with `hf_overrides` too, or it is refused."""

import json
import shutil
from fnmatch import fnmatch

import pytest
from lora_models import adapted
from tiny import TOLERANCE, largest_error, make_model, random_ids

from rollout_engine import ArgumentError, CheckpointError, RolloutEngine

PLAIN = {"rope_type": "default", "rope_theta": 1e6}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def save(folder, kind="qwen2", **fields):
    """With `fields` written into config.json by hand, in place of its rope."""
    make_model(kind).save_pretrained(folder)
    path = folder / "config.json"
    stored = json.loads(path.read_text())
    path.write_text(json.dumps({k: v for k, v in stored.items() if "rope" not in k} | fields))
    return folder


def generate(folder, max_new_tokens=12, **overrides):
    options = {"hf_overrides": overrides} if overrides else {}
    engine = RolloutEngine.from_pretrained(folder, **options)
    return engine.generate_group(random_ids(40), max_new_tokens=max_new_tokens, seed=0)


@pytest.mark.parametrize(
    "stored",
    [
        {"rope_parameters": PLAIN},
        {"rope_theta": 1e6},
        {"rope_parameters": PLAIN, "rope_scaling": YARN},
        {"rope_theta": 1e6, "rope_scaling": {"type": "linear", "factor": 2.0}},
    ],
)
@pytest.mark.parametrize("block", ["rope_scaling", "rope_parameters"])
def test_an_overridden_rope_block_keeps_the_base(tmp_path, stored, block):
    group = generate(save(tmp_path, **stored), **{block: YARN})
    oracle = make_model("qwen2", rope_theta=1e6, rope_scaling=YARN)
    assert largest_error(oracle, group) < TOLERANCE


@pytest.mark.parametrize(
    ("stored", "overrides"),
    [
        ({"rope_parameters": PLAIN}, {"rope_theta": 500.0}),
        ({"rope_theta": 1e6}, {"rope_parameters": PLAIN | {"rope_theta": 500.0}}),
        ({"rope_parameters": PLAIN, "rope_theta": 1e4}, {"rope_theta": 500.0}),
        ({"rope_parameters": YARN | {"rope_theta": 500.0}}, {"rope_scaling": None}),
        (
            {"rope_parameters": PLAIN | {"rope_theta": 500.0}, "rope_scaling": YARN},
            {"rope_scaling": None},
        ),
    ],
)
def test_overrides_of_the_base_and_of_no_scaling(tmp_path, stored, overrides):
    group = generate(save(tmp_path, **stored), **overrides)
    assert largest_error(make_model("qwen2", rope_theta=500.0), group) < TOLERANCE


@pytest.mark.parametrize(
    ("added", "named"),
    [
        ({"rope_scaling": YARN}, "ambiguous.*rope_scaling.*rope_parameters"),
        ({"rope_theta": 5e6}, r"ambiguous.*rope_parameters\.rope_theta.*rope_theta=5"),
    ],
)
def test_a_rope_added_by_hand_beside_another_is_refused(tmp_path, added, named):
    with pytest.raises(CheckpointError, match=named):
        generate(save(tmp_path, rope_parameters=PLAIN, **added))


def test_two_rope_blocks_that_agree_are_read(tmp_path):
    save(tmp_path, rope_parameters=YARN | {"rope_theta": 1e6}, rope_scaling=YARN, rope_theta=1e6)
    oracle = make_model("qwen2", rope_theta=1e6, rope_scaling=YARN)
    assert largest_error(oracle, generate(tmp_path)) < TOLERANCE


def test_an_overridden_end_token_replaces_the_stored_ones(tmp_path):
    tokens = generate(save(tmp_path))[0].token_ids
    assert len(set(tokens[:6])) == 6
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": tokens[2]}))
    assert generate(tmp_path)[0].token_ids == tokens[:3]
    assert generate(tmp_path, eos_token_id=tokens[5])[0].token_ids == tokens[:6]
    assert generate(tmp_path, eos_token_id=[257, tokens[4]])[0].token_ids == tokens[:5]


def test_an_overridden_context_takes_effect(tmp_path):
    group = generate(save(tmp_path), 1000, max_position_embeddings=300)
    assert len(group.prompt_ids + group[0].token_ids) == 300
    assert largest_error(make_model("qwen2", max_position_embeddings=300), group) < TOLERANCE


@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        ("llama", {"rms_norm_eps": 0.1, "use_cache": True, "vocab_size": 258}),
        ("mistral", {"sliding_window": 8}),
        ("qwen3_moe", {"num_experts_per_tok": 2, "num_experts": 7}),
    ],
)
def test_other_fields_are_overridden_or_restated(tmp_path, kind, overrides):
    group = generate(save(tmp_path, kind), **overrides)
    assert largest_error(make_model(kind, **overrides), group) < TOLERANCE


@pytest.mark.parametrize(
    "overrides",
    [
        {"max_position_embedding": 300},
        {"attention_dropout": 0.5},
        {"torch_dtype": "bfloat16"},
        {"sliding_window": 8},  # use_sliding_window is off
        {"rope_scaling": {"factor": 4.0}},
        {"eos_token_id": 258},
    ],
)
def test_an_override_that_would_do_nothing_is_refused(tmp_path, overrides):
    with pytest.raises(ArgumentError, match=f"hf_overrides has {next(iter(overrides))}"):
        generate(save(tmp_path), **overrides)


@pytest.mark.parametrize(
    "overrides",
    [
        "{}",
        {3: 4},
        {"rope_scaling": "yarn"},
        {"max_position_embeddings": "long"},
        {"rope_theta": "big"},
    ],
)
def test_malformed_overrides_are_named(tiny_folder, overrides):
    with pytest.raises((TypeError, ValueError), match="hf_overrides"):
        RolloutEngine.from_pretrained(tiny_folder, hf_overrides=overrides)


def put_on_the_hub(folder, monkeypatch):
    def download(name, revision, allow_patterns):
        snapshot = shutil.copytree(folder, folder.with_name("snapshot"), dirs_exist_ok=True)
        for path in snapshot.rglob("*.*"):
            if not any(fnmatch(str(path.relative_to(snapshot)), p) for p in allow_patterns):
                path.unlink()
        return snapshot

    monkeypatch.setattr("rollout_engine.weights.pretrained.snapshot_download", download)
    return "someone/model"


def test_the_files_that_the_index_names_are_downloaded(tmp_path, monkeypatch):
    folder = tmp_path / "model"
    make_model("qwen2").save_pretrained(folder, max_shard_size="20KB")
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"model-', '"layers-'))
    for shard in folder.glob("model-*"):
        shard.rename(folder / shard.name.replace("model-", "layers-"))
    (folder / "consolidated.safetensors").touch()
    RolloutEngine.from_pretrained(put_on_the_hub(folder, monkeypatch))
    assert not (tmp_path / "snapshot/consolidated.safetensors").exists()


@pytest.mark.parametrize("on_the_hub", [False, True])
@pytest.mark.parametrize("place", ["", "lora_adapter"])
def test_weights_with_an_adapter_beside_them_are_refused(tmp_path, monkeypatch, place, on_the_hub):
    name = folder = tmp_path / "model"
    save(folder)
    adapted().save_pretrained(folder / place, save_embedding_layers=False)
    if on_the_hub:
        name = put_on_the_hub(folder, monkeypatch)
    with pytest.raises(
        CheckpointError, match=rf"PEFT adapter \({place}/?adapter_config.*load_adapter"
    ):
        RolloutEngine.from_pretrained(name)


def test_an_adapter_on_the_hub_is_fetched_with_its_tensors(tmp_path, monkeypatch):
    save(tmp_path / "base")
    policy = adapted(target_modules=["q_proj"])
    policy.peft_config["default"].base_model_name_or_path = str(tmp_path / "base")
    policy.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    engine = RolloutEngine.from_pretrained(put_on_the_hub(tmp_path / "adapter", monkeypatch))
    assert largest_error(policy, engine.generate_group([1, 2], max_new_tokens=5)) < TOLERANCE
