"""Folders as people really have them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import TOLERANCE, largest_error, make_model, random_ids

from rollout_engine import CheckpointError, RolloutEngine


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


def edit_json(path, remove=(), **changes):
    stored = {k: v for k, v in json.loads(path.read_text()).items() if k not in remove}
    path.write_text(json.dumps(stored | changes))


def edit_weights(folder, edit):
    weights = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    edit(weights)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def generate(engine):
    return engine.generate_group(random_ids(40), n=2, max_new_tokens=20, seed=0)


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "qwen3"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("tied", "shard_size"), [(True, "1GB"), (False, "40KB")])
def test_a_saved_model_equals_the_live_one(kind, dtype, tied, shard_size, tmp_path):
    model = make_model(kind, dtype=dtype, tie_word_embeddings=tied)
    model.save_pretrained(tmp_path, max_shard_size=shard_size)
    assert (tmp_path / "model.safetensors.index.json").exists() == (shard_size == "40KB")
    group = generate(RolloutEngine.from_pretrained(tmp_path))
    assert group == generate(RolloutEngine.from_model(model))
    assert largest_error(model, group) < TOLERANCE
    assert group[0].text is None


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_theta": 500.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
        {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}},
    ],
)
def test_every_spelling_of_rope(spelling, tmp_path):
    model = make_model(rope_theta=500.0, rope_scaling={"rope_type": "linear", "factor": 2.0})
    model.save_pretrained(tmp_path)
    remove = ("rope_theta", "rope_scaling", "rope_parameters")
    edit_json(tmp_path / "config.json", remove, **spelling)
    assert largest_error(model, generate(RolloutEngine.from_pretrained(tmp_path))) < TOLERANCE


def test_generation_config_gives_end_tokens_and_no_sampling_default(folder):
    plain = generate(RolloutEngine.from_pretrained(folder))[0]
    path = folder / "generation_config.json"
    edit_json(path, top_k=2, top_p=0.3, temperature=0.1, repetition_penalty=2.0, do_sample=True)
    assert generate(RolloutEngine.from_pretrained(folder))[0] == plain

    end = plain.token_ids[5]
    edit_json(path, eos_token_id=[257, end])
    ended = generate(RolloutEngine.from_pretrained(folder))[0]
    assert ended.token_ids == plain.token_ids[: plain.token_ids.index(end) + 1]
    assert ended.finish_reason == "stop"


def test_a_head_that_differs_is_used_although_the_config_ties_it(folder, model):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert largest_error(model, generate(RolloutEngine.from_pretrained(folder))) < TOLERANCE


def test_stored_rotary_frequencies_are_ignored(folder, engine):
    name = "model.layers.0.self_attn.rotary_emb.inv_freq"
    edit_weights(folder, lambda weights: weights.update({name: torch.ones(5)}))
    assert generate(RolloutEngine.from_pretrained(folder)) == generate(engine)


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda w: w.pop("model.layers.1.mlp.up_proj.weight"), r"missing.*layers\.1\.mlp\.up_proj"),
        (lambda w: w.pop("lm_head.weight"), "missing.*lm_head"),
        (lambda w: w.update({"score.weight": torch.ones(1, 60)}), r"score\.weight"),
        (lambda w: w.update({"model.norm.weight": torch.ones(61)}), r"model\.norm.*61.*60"),
        (lambda w: w.update({"lm_head.weight": w["lm_head.weight"].char()}), "lm_head.*I8"),
    ],
)
def test_wrong_tensors_are_named(folder, edit, named):
    edit_weights(folder, edit)
    with pytest.raises(CheckpointError, match=named):
        RolloutEngine.from_pretrained(folder)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "nobody_knows"}, "nobody_knows"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
    ],
)
def test_unsupported_configs_are_named(folder, changes, named):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(CheckpointError, match=named):
        RolloutEngine.from_pretrained(folder)


@pytest.mark.parametrize(
    ("name", "named"),
    [
        ("model.safetensors", r"model\.safetensors.*truncated"),
        ("config.json", r"config\.json"),
        ("generation_config.json", r"generation_config\.json"),
        ("tokenizer.json", "tokenizer"),
    ],
)
def test_truncated_files_are_named(folder, name, named):
    (folder / name).write_bytes((folder / name).read_bytes()[:-10])
    with pytest.raises(CheckpointError, match=named):
        RolloutEngine.from_pretrained(folder)


def test_a_missing_shard_is_named(tmp_path, model):
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    shard = next(tmp_path.glob("model-00002-*"))
    shard.unlink()
    with pytest.raises(CheckpointError, match=shard.name):
        RolloutEngine.from_pretrained(tmp_path)


def test_pickled_weights_are_not_read(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match=r"pytorch_model\.bin.*from_model"):
        RolloutEngine.from_pretrained(folder)


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(CheckpointError, match=r"nowhere.*not a folder"):
        RolloutEngine.from_pretrained(tmp_path / "nowhere")
