"""A config is read as transformers reads it, or refused with the name of the field."""

import json

import pytest
import transformers
from packaging.version import Version
from published import edit_config, edit_tensors, installed
from tiny import TOLERANCE, largest_error, make_model, random_ids

from rollout_engine import ArgumentError, CheckpointError, RolloutEngine
from rollout_engine.models.registry import FAMILIES

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
ROPE = ("rope_parameters", "rope_scaling", "rope_theta", "rope_local_base_freq")
REMOTE = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
ROUTING = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
# What published configs have beside the fields of transformers' classes.
EXTRAS = {
    "llama": {"is_llama_config": True, "rope_interleaved": False, "sliding_window": 4096},
    "qwen2": {"use_mrope": False, "max_window_layers": 21},
    "qwen3_moe": {"use_qk_norm": True, "qkv_bias": False, "shared_expert_intermediate_size": 0},
    "qwen3_5_moe_text": {
        "attn_output_gate": True,
        "output_gate_type": "swish",
        "full_attention_interval": 4,
        "mamba_ssm_dtype": "float32",
        "mlp_only_layers": [],
        "mtp_num_hidden_layers": 1,
        "mtp_use_dedicated_embeddings": False,
    },
    "qwen3_next": {"full_attention_interval": 4, "use_sliding_window": False},
    "glm4_moe": {"num_nextn_predict_layers": 1},
    "glm4_moe_lite": {"topk_method": "noaux_tc", "first_k_dense_replace": 1},
    "deepseek_v3": ROUTING | {"ep_size": 1, "aux_loss_alpha": 0.001, "seq_aux": True},
    "gemma3_text": {"cache_implementation": "hybrid", "sliding_window_pattern": 6},
    "smollm3": {"max_window_layers": 28, "pretraining_tp": 2},
    "phi3": {"attention_bias": False, "resid_pdrop": 0.1, "embd_pdrop": 0.1},
}
NOTES = {
    "unsloth_version": "2025.9.1",
    "unsloth_fixed": True,
    "use_flash_attention_2": True,
    "attn_implementation": "eager",
    "moe_aux_loss_coeff": 0.01,
    "max_grad_norm": 0.5,
    "transformers.js_config": {"kv_cache_dtype": "float16"},
}


def saved(folder, model, without=(), **fields):
    model.save_pretrained(folder)
    path = folder / "config.json"
    stored = json.loads(path.read_text())
    path.write_text(json.dumps({k: v for k, v in stored.items() if k not in without}))
    return edit_config(folder, **fields)


def error_of(model, folder=None, **overrides):
    if folder:
        engine = RolloutEngine.from_pretrained(folder, hf_overrides=overrides)
    else:
        engine = RolloutEngine.from_model(model)
    return largest_error(model, engine.generate_group(random_ids(40), max_new_tokens=6, seed=0))


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_family_that_transformers_lacks_names_the_version(kind, tmp_path, monkeypatch):
    since = FAMILIES[kind].since
    assert bool(installed(kind)) == (Version(transformers.__version__) >= Version(since))
    if installed(kind):
        monkeypatch.setattr("rollout_engine.models.registry.CONFIG_MAPPING", {})
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind}))
    with pytest.raises(CheckpointError, match=f"{kind}.*needs transformers {since} or later"):
        RolloutEngine.from_pretrained(tmp_path)


@pytest.mark.parametrize("kind", installed(*EXTRAS))
def test_published_extras_and_a_trainers_notes_are_accepted(kind, tmp_path):
    model = make_model(kind)
    assert error_of(model, saved(tmp_path, model, **EXTRAS[kind] | NOTES)) < TOLERANCE


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        case
        for case in [
            ("deepseek_v3", "scoring_func", "softmax"),
            ("deepseek_v3", "topk_method", "greedy"),
            ("deepseek_v3", "moe_layer_freq", 2),
            ("deepseek_v3", "index_topk", 2048),
            ("glm4_moe", "sliding_window", 8),
            ("qwen3_5_text", "attn_output_gate", False),
            ("qwen3_5_text", "output_gate_type", "sigmoid"),
            ("qwen3_5_moe_text", "norm_topk_prob", False),
            ("qwen3_moe", "routed_scaling_factor", 2.5),
            ("gemma3_text", "final_logit_softcapping", 30.0),
            ("llama", "attn_logit_softcapping", 50.0),
            ("llama", "residual_multiplier", 0.22),
            ("llama", "layer_types", ["sliding_attention", "full_attention"]),
            ("qwen2", "dual_chunk_attention_config", {"chunk_size": 64}),
            ("qwen3", "clip_qkv", 8.0),
            ("llama", "per_layer_config", {"1": {"rms_norm_eps": 0.1}}),
        ]
        if installed(case[0])
    ],
)
def test_arithmetic_that_is_not_applied_is_refused(kind, name, value, tmp_path):
    model = make_model(kind)
    with pytest.raises(CheckpointError, match=name):
        RolloutEngine.from_pretrained(saved(tmp_path, model, **{name: value}))
    setattr(model.config, name, value)
    with pytest.raises(CheckpointError, match=name):
        RolloutEngine.from_model(model)


def test_a_refused_field_can_be_dismissed(tmp_path):
    model = make_model()
    assert error_of(model, saved(tmp_path, model, scale_notes="none"), scale_notes=None) < TOLERANCE


def test_a_field_that_a_later_transformers_declares_must_have_its_default():
    class LaterConfig(transformers.LlamaConfig):
        def __init__(self, lookahead=0, **fields):
            self.lookahead = lookahead

    model = make_model()
    model.config.__class__, model.config.lookahead = LaterConfig, 0
    RolloutEngine.from_model(model)
    model.config.lookahead = 2
    with pytest.raises(CheckpointError, match="lookahead=2"):
        RolloutEngine.from_model(model)


def test_an_unknown_setting_of_the_rope_is_refused(tmp_path):
    saved(tmp_path, make_model(), ROPE, rope_scaling=YARN | {"llama_4_scaling_beta": 0.1})
    with pytest.raises(CheckpointError, match="llama_4_scaling_beta"):
        RolloutEngine.from_pretrained(tmp_path)


@pytest.mark.parametrize("kind", ["smollm3", "gemma3_text"])
def test_a_missing_base_is_the_familys_own(kind, tmp_path):
    model = make_model(kind)
    assert error_of(model, saved(tmp_path, model, ROPE)) < TOLERANCE


@pytest.mark.parametrize("version", [4, 5])
def test_gemmas_two_ropes_in_either_spelling(version, tmp_path):
    linear = {"rope_type": "linear", "factor": 8.0}
    old = {"rope_theta": 900.0, "rope_local_base_freq": 30.0, "rope_scaling": linear}
    blocks = {
        "full_attention": linear | {"rope_theta": 900.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
    }
    model = make_model("gemma3_text", **old)
    saved(tmp_path, model, ROPE, **old if version == 4 else {"rope_parameters": blocks})
    assert error_of(model, tmp_path) < TOLERANCE
    for changed in ({"rope_scaling": YARN}, {"rope_local_base_freq": 7.0}):
        assert error_of(make_model("gemma3_text", **old | changed), tmp_path, **changed) < TOLERANCE


@pytest.mark.parametrize("kind", installed("glm4_moe", "phi3"))
def test_an_overridden_block_keeps_the_share_of_a_head(kind, tmp_path):
    rope = {"rope_theta": 500.0, "partial_rotary_factor": 0.6}
    saved(tmp_path, make_model(kind), ROPE, rope_parameters={"rope_type": "default"} | rope)
    assert error_of(make_model(kind, **rope), tmp_path) < TOLERANCE
    other, block = make_model(kind, **rope | {"rope_theta": 70.0}), {"rope_theta": 70.0}
    assert error_of(other, tmp_path, rope_parameters=block) < TOLERANCE


def test_overrides_of_the_router_take_effect_or_are_refused(tmp_path):
    saved(tmp_path, make_model("deepseek_v3"))
    changed = {"routed_scaling_factor": 0.5, "topk_group": 1, "rope_interleave": False}
    assert error_of(make_model("deepseek_v3", **changed), tmp_path, **changed) < TOLERANCE
    with pytest.raises(ArgumentError, match="aux_loss_alpha"):
        error_of(None, tmp_path, aux_loss_alpha=0.1)


@pytest.mark.parametrize(("mscale", "all_dims"), [(1.0, 1.0), (1.3, 0.707)])
def test_kimi_is_deepseek_and_its_code_never_runs(mscale, all_dims, tmp_path):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    yarn |= {"beta_fast": 1.0, "beta_slow": 1.0, "mscale": mscale, "mscale_all_dim": all_dims}
    rope = {"rope_theta": 50000.0, "rope_scaling": yarn}
    model = make_model("deepseek_v3", n_group=1, topk_group=1, **rope)
    saved(tmp_path, model, ROPE, model_type="kimi_k2", **REMOTE | ROUTING | rope)
    (tmp_path / "own.py").write_text("raise SystemExit('the checkpoint ran its code')")
    assert error_of(model, tmp_path) < TOLERANCE


def test_a_model_with_a_config_class_of_its_own():
    class OwnConfig(transformers.PretrainedConfig):
        model_type = "kimi_k2"

    model = make_model("deepseek_v3", q_lora_rank=None)  # as Moonlight
    lacks = ("model_type", "head_dim", "qk_head_dim", "rope_interleave")
    fields = {name: value for name, value in model.config.to_dict().items() if name not in lacks}
    real, model.config = model.config, OwnConfig(**fields | ROUTING)
    group = RolloutEngine.from_model(model).generate_group(random_ids(40), max_new_tokens=6)
    model.config = real
    assert largest_error(model, group) < TOLERANCE


def test_mimo_is_qwen2_without_its_prediction_layers(tmp_path, tokenizer):
    model, extra = make_model("qwen2"), "model.mtp_layers.0.input_proj.weight"
    fields = {"attention_bias": True, "use_mrope": False, "num_nextn_predict_layers": 1}
    saved(tmp_path, model, model_type="mimo", **fields | REMOTE)
    edit_tensors(tmp_path, lambda tensors: tensors | {extra: tensors["lm_head.weight"]})
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "own.py").write_text("raise SystemExit('the checkpoint ran its code')")
    assert error_of(model, tmp_path) < TOLERANCE


def test_phi_with_a_window_and_rope_on_a_part_of_each_head(tmp_path):
    model = make_model("phi3", partial_rotary_factor=0.6, sliding_window=9)
    assert error_of(model, saved(tmp_path, model)) < TOLERANCE
    factors = {"short_factor": [1.0] * 3, "long_factor": [2.0] * 3}
    with pytest.raises(CheckpointError, match="longrope"):
        error_of(model, tmp_path, rope_scaling={"type": "longrope"} | factors)
