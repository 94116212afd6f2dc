"""Weights load and update under the names, layouts and types that publishers and trainers use."""

import copy
import json
import re

import pytest
import torch
from peft import LoraConfig, get_peft_model
from published import VISION_MODELS, edit_config, edit_tensors, installed, make_vision_model
from safetensors.torch import load_file
from serving import serving
from test_updates import PROMPT, ROUTES, fresh, sample
from tiny import TOLERANCE, core_of, largest_error, make_model

from rollout_engine import CheckpointError, RolloutEngine, StateFileError, WeightError
from rollout_engine.kernels import fp8
from rollout_engine.kernels.quantised import BLOCKS
from rollout_engine.training import exact_logprobs
from rollout_engine.weights import pretrained
from rollout_engine.weights.modules import checkpointed_layers

BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"
FP8_CONFIG = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": BLOCKS}
IN_BLOCKS = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
OTHER_ROUTES = [pytest.param(route, marks=pytest.mark.exhaustive) for route in ("module", "stream")]
some_routes = pytest.mark.parametrize("route", ["in place", *OTHER_ROUTES])


def error_of(engine, model):
    return largest_error(model, engine.generate_group(PROMPT, max_new_tokens=6, seed=0))


@pytest.fixture
def names_read(monkeypatch):
    names, read = [], pretrained._Reader.read

    def noting(reader, path, name):
        names.append(name)
        return read(reader, path, name)

    monkeypatch.setattr(pretrained._Reader, "read", noting)
    return names


@pytest.mark.parametrize("kind", installed(*VISION_MODELS))
def test_a_vision_model_serves_its_text(kind, tmp_path, names_read):
    old, new = make_vision_model(kind), make_vision_model(kind, seed=1)
    old.save_pretrained(tmp_path)
    engine = RolloutEngine.from_pretrained(tmp_path, language_model_only=kind.startswith("qwen"))
    before = sample(engine)
    assert error_of(engine, old) < TOLERANCE
    assert before == fresh(old) == fresh(make_model(VISION_MODELS[kind][0]))
    for route in ("module", "parameters", "in place"):
        ROUTES[route](engine, new)
        assert error_of(engine, new) < TOLERANCE
    engine.update_weights(tmp_path)
    assert sample(engine) == before
    assert not any(re.search("vis|projector", name) for name in names_read)
    new.gradient_checkpointing_enable()
    assert checkpointed_layers(new) == set(range(new.config.text_config.num_hidden_layers))


def test_the_server_updates_from_a_vision_checkpoint(tmp_path):
    engine = RolloutEngine.from_model(make_vision_model("gemma3"))
    new = make_vision_model("gemma3", seed=1)
    new.save_pretrained(tmp_path)
    with serving(engine) as served:
        served.post("/update_weights_from_disk", model_path=str(tmp_path))
    assert sample(engine) == fresh(new)


@pytest.mark.parametrize("level", ["outer", "inner"])
def test_the_tie_and_the_end_token_on_either_level(level, tmp_path):
    model = make_vision_model("gemma3")
    model.save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    first = sample(RolloutEngine.from_pretrained(tmp_path))[0].token_ids[0]
    given = {"tie_word_embeddings": True, "eos_token_id": [first]}
    silent = dict.fromkeys(given)
    overruled = silent | {"tie_word_embeddings": False}
    outer, inner = (given, overruled) if level == "outer" else (silent, given)
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    edit_config(tmp_path, text_config=text | inner, **outer)
    assert sample(RolloutEngine.from_pretrained(tmp_path))[0].token_ids == [first]


@pytest.mark.parametrize("kind", installed("qwen3_5"))
def test_a_head_that_the_outer_config_unties_may_leave_the_embedding(kind):
    model = make_vision_model(kind, tie_word_embeddings=False)
    model.config.text_config.tie_word_embeddings = True
    model.lm_head.weight.data.copy_(model.get_input_embeddings().weight)
    engine = RolloutEngine.from_model(model)
    model.lm_head.weight.data.mul_(2)
    engine.update_weights(model)
    assert error_of(engine, model) < TOLERANCE


@pytest.mark.parametrize("kind", installed("qwen3_5"))
@pytest.mark.exhaustive
def test_yarn_as_qwens_model_card_asks_for_it(kind, tmp_path):
    rope = {"rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [1, 1, 1]}
    rope |= {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    make_vision_model(kind).save_pretrained(tmp_path)
    overrides = {"text_config": {"rope_parameters": rope}}
    engine = RolloutEngine.from_pretrained(tmp_path, hf_overrides=overrides)
    assert error_of(engine, make_vision_model(kind, rope_parameters=rope)) < TOLERANCE
    with pytest.raises(CheckpointError, match=r"rope_parameters.*outside text_config"):
        RolloutEngine.from_pretrained(edit_config(tmp_path, rope_parameters=rope))


def test_only_the_layers_for_multi_token_prediction_are_skipped(tmp_path, names_read):
    model = make_model("deepseek_v3", num_nextn_predict_layers=1)
    model.save_pretrained(tmp_path)
    extra = {name: torch.ones(3, 3) for name in ("model.layers.2.eh_proj.weight", "mtp.fc.weight")}
    edit_tensors(tmp_path, lambda tensors: tensors | extra)
    engine = RolloutEngine.from_pretrained(tmp_path)
    for source in (tmp_path, model.state_dict() | extra):
        engine.update_weights(source)
        assert sample(engine) == fresh(model)
    assert not extra.keys() & set(names_read)
    for name in ("model.layers.3.eh_proj.weight", "model.language_model.extra.weight"):
        with pytest.raises(WeightError, match="unknown tensor"):
            engine.update_weights(model.state_dict() | {name: torch.ones(3)})
    with pytest.raises(CheckpointError, match=r"unknown tensors.*layers\.2"):
        RolloutEngine.from_pretrained(edit_config(tmp_path, num_nextn_predict_layers=0))


@pytest.mark.parametrize("staged", [True, False])
@pytest.mark.parametrize("event", ["nothing", "sleep", "widening"])
def test_an_update_without_the_routers_bias_keeps_the_last(staged, event):
    old, last, new = (make_model("deepseek_v3", seed, torch.bfloat16) for seed in range(3))
    engine = RolloutEngine.from_model(old)
    engine.update_weights(last)
    new.get_buffer(BIAS).copy_(last.get_buffer(BIAS))
    last.get_buffer(BIAS).zero_()
    if event == "sleep":
        engine.sleep(level=2)
    if event == "widening":
        new.float().lm_head.weight.data *= 1.001
    engine.update_weights(new.named_parameters(), staged=staged)
    engine.wake()
    assert sample(engine) == fresh(new)


def test_some_routers_biases_without_the_others_are_refused():
    model = make_model("deepseek_v3", first_k_dense_replace=0)
    weights = {name: tensor for name, tensor in model.state_dict().items() if name != BIAS}
    with pytest.raises(WeightError, match=f"missing.*{BIAS}"):
        RolloutEngine.from_model(model).update_weights(weights)


@some_routes
@pytest.mark.parametrize("kind", installed("qwen3_5_text", "deepseek_v3"))
def test_what_is_kept_in_fp32_beside_bf16_matrices_loses_nothing(kind, route):
    model, wide = make_model(kind, 1, torch.bfloat16), make_model(kind, 1)
    for name, parameter in model.named_parameters():
        if re.search("A_log|dt_bias|norm|conv1d", name):
            parameter.data = wide.get_parameter(name).data * 1.001
        elif name.endswith("mlp.gate.weight"):  # as transformers loads it
            parameter.data = parameter.data.float()
    engine = RolloutEngine.from_model(make_model(kind, 0, torch.bfloat16))
    ROUTES[route](engine, model)
    for each in (engine, RolloutEngine.from_model(model)):
        assert each.config.dtype == "bfloat16"
        assert sample(each) == fresh(model, dtype="float32")


@some_routes
def test_a_router_that_was_trained_in_fp32_widens_the_engine(route):
    model = make_model("deepseek_v3", dtype=torch.bfloat16)
    engine, router = RolloutEngine.from_model(model), model.model.layers[1].mlp.gate.weight
    router.data = router.data.float() * 1.001
    ROUTES[route](engine, model)
    assert sample(engine) == fresh(model) == fresh(model, dtype="float32")


@pytest.mark.parametrize("kind", installed("qwen3_next", "deepseek_v3"))
@pytest.mark.exhaustive
def test_every_kind_of_parameter_survives_widening_in_place(kind):
    engine = RolloutEngine.from_model(make_model(kind, 0, torch.bfloat16))
    narrow = core_of(engine).model.config.nbytes
    trained = make_model(kind, 1, torch.bfloat16).float()
    trained.lm_head.weight.data *= 1.001  # the last tensor
    ROUTES["in place"](engine, trained)
    assert sample(engine) == fresh(trained)
    tensors = trained.state_dict().items()
    in_fp32 = sum(t.nbytes for name, t in tensors if t.ndim == 1 or "conv1d" in name)
    assert core_of(engine).model.config.nbytes == sum(t.nbytes for _, t in tensors)
    assert 2 * narrow == sum(t.nbytes for _, t in tensors) + in_fp32


@pytest.mark.parametrize("staged", [True, False])
@pytest.mark.parametrize("kind", installed("qwen3_5_moe"))
def test_experts_as_megatrons_exporters_send_them(kind, staged):
    model = make_vision_model(kind, seed=1)
    engine, sent = RolloutEngine.from_model(make_vision_model(kind)), {}
    for name, tensor in model.state_dict().items():
        experts, _, module = name.rpartition(".")
        if experts.endswith(".experts"):  # one by one, each with its gate and up projection fused
            sent |= {f"{experts}.{i}.{module}.weight": rows for i, rows in enumerate(tensor)}
        else:
            sent[name] = tensor
    engine.update_weights(iter(sent.items()), staged=staged)
    assert sample(engine) == fresh(model)


def in_fp8(tensors, left_alone):
    """The published tensors, and the values that they stand for."""
    published, values = dict(tensors), dict(tensors)
    for name, tensor in tensors.items():
        if tensor.ndim == 2 and not re.search(rf"embed|lm_head|gate\.weight|{left_alone}", name):
            quantised = fp8.quantise(tensor, BLOCKS)
            published |= {name: quantised.codes, f"{name}_scale_inv": quantised.scales}
            values[name] = quantised.dequantise()
    return published, values


@pytest.mark.parametrize(
    ("kind", "left_alone", "sizes"),
    [
        case
        for case in [
            ("deepseek_v3", "mtp", {"num_key_value_heads": 2}),
            ("qwen3_next", "in_proj_ba", {}),
            ("qwen3_5_text", "mtp", {}),
            ("phi3", "mtp", {}),
        ]
        if installed(case[0])
    ],
)
def test_a_checkpoint_in_block_fp8(kind, left_alone, sizes, tmp_path):
    model = make_model(kind, dtype=torch.bfloat16, **IN_BLOCKS | sizes)
    model.save_pretrained(tmp_path)
    published, values = in_fp8(load_file(tmp_path / "model.safetensors"), left_alone)
    edit_tensors(tmp_path, lambda _: values)
    edit_config(tmp_path, dtype="float32", torch_dtype="float32")
    oracle = type(model).from_pretrained(tmp_path, attn_implementation="eager")
    oracle.config._experts_implementation = "eager"
    edit_config(edit_tensors(tmp_path, lambda _: published), quantization_config=FP8_CONFIG)
    assert error_of(RolloutEngine.from_pretrained(tmp_path, dtype="float32"), oracle) < TOLERANCE
    engine = RolloutEngine.from_pretrained(tmp_path)
    loaded = sample(engine)
    assert engine.config.dtype == "fp8"
    assert loaded == fresh(oracle, dtype="fp8")
    for staged in (True, False):
        engine.update_weights(reversed(published.items()), staged=staged)
        assert (sample(engine), engine.config.dtype) == (loaded, "fp8")


def with_lora(model, **settings):
    torch.manual_seed(0)
    config = LoraConfig(r=2, init_lora_weights=False, **settings)
    return get_peft_model(model, config), config


@pytest.mark.parametrize(
    ("kind", "modules"),
    [
        case
        for case in [
            ("phi3", "all-linear"),
            ("gemma3", "all-linear"),
            ("qwen3_5", "all-linear"),
            ("deepseek_v3", ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"]),
        ]
        if installed(case[0])
    ],
)
def test_lora_on_the_new_modules(kind, modules):
    base = make_vision_model(kind) if kind in VISION_MODELS else make_model(kind)
    engine = RolloutEngine.from_model(base)
    alphas = {r"language_model\.layers\.1\.mlp\.up_proj": 3, "gate_up_proj": 5}
    model, config = with_lora(base, target_modules=modules, alpha_pattern=alphas)
    engine.update_weights(model)
    expected = sample(engine)
    assert error_of(engine, model) < TOLERANCE
    assert expected == fresh(model)
    for staged in (True, False):
        engine.update_weights(iter(model.state_dict().items()), peft_config=config, staged=staged)
        assert sample(engine) == expected
    model.merge_adapter()
    engine.update_weights(model.state_dict(), peft_config=config)
    assert error_of(engine, model) < TOLERANCE


@pytest.mark.parametrize("lora", [False, True])
def test_exact_mode_reaches_phis_fused_projections(lora):
    model = make_model("phi3")
    model = with_lora(model, target_modules="all-linear")[0] if lora else model
    twin, engine = copy.deepcopy(model), RolloutEngine.from_model(model)
    [rollout] = group = engine.generate_group(PROMPT, max_new_tokens=5, seed=0)
    batch = group.to_tensors()
    logprobs = exact_logprobs(model, batch)
    assert torch.equal(logprobs, batch.tempered_logprobs)
    logprobs.sum().backward()
    logits = twin(torch.tensor([PROMPT + rollout.token_ids])).logits[0, len(PROMPT) - 1 : -1]
    logits.log_softmax(-1)[range(5), rollout.token_ids].sum().backward()
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=2e-4, rtol=1e-3)


def test_a_fused_projection_of_the_wrong_shape_or_beside_its_parts_is_refused():
    model, name = make_model("phi3"), "model.layers.0.self_attn.{}_proj.weight"
    engine, weights = RolloutEngine.from_model(model), model.state_dict()
    fused = weights[name.format("qkv")]
    with pytest.raises(WeightError, match=r"qkv_proj\.weight has shape \(99, 60\)"):
        engine.update_weights(weights | {name.format("qkv"): fused[1:]})
    with pytest.raises(WeightError, match=r"q_proj\.weight comes twice"):
        engine.update_weights(weights | {name.format("q"): fused[:60]})


@pytest.mark.parametrize(
    ("kind", "other", "cause"),
    [
        case
        for case in [
            ("qwen3_5_text", {"linear_conv_kernel_dim": 3}, "recurrence"),
            ("deepseek_v3", {"rope_interleave": False}, "latent attention"),
            ("deepseek_v3", {"topk_group": 1}, "sigmoid"),
            ("gemma3_text", {"rope_local_base_freq": 50.0}, "other rotary embedding"),
            ("gemma3_text", {"query_pre_attn_scalar": 18}, "scale"),
            ("smollm3", {"no_rope_layers": [0, 1]}, "ropes"),
        ]
        if installed(case[0])
    ],
)
@pytest.mark.exhaustive
def test_a_saved_state_tells_the_architectures_apart(kind, other, cause, tmp_path):
    engine = RolloutEngine.from_model(make_model(kind))
    engine.save_state(tmp_path / "state")
    engine.load_state(tmp_path / "state")
    with pytest.raises(StateFileError, match=f"another model.*{cause}"):
        RolloutEngine.from_model(make_model(kind, **other)).load_state(tmp_path / "state")
