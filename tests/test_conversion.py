"""convert_to_fp8: the paper's three products, and a model that trainers can still use."""

import copy

import pytest
import torch
import transformers
from fp8_oracle import cosine, oracle_model, round_blocks
from lora_models import adapted
from peft import LoraConfig, get_peft_model
from tiny import make_model, oracle_logits, picked, random_ids
from torch import nn

from rollout_engine import RolloutEngine
from rollout_engine.selftest.models import random_model
from rollout_engine.selftest.subject import randn
from rollout_engine.training import convert_to_fp8
from rollout_engine.training.conversion import Fp8Linear

IDS = torch.tensor([random_ids(40, seed) for seed in range(3)])


def gradients(model):
    model.zero_grad()
    model(IDS, labels=IDS, use_cache=False).loss.backward()
    return [parameter.grad for parameter in model.parameters()]


def test_the_three_products():
    layer = convert_to_fp8(nn.Linear(140, 150))
    layer.weight.data, layer.bias.data = randn(150, 140) / 12, randn(150)
    x, dy = randn(2, 70, 140, seed=1).requires_grad_(), randn(140, 150, seed=2) * 1e-12
    y = layer(x)
    y.backward(dy.view(y.shape))
    weight = round_blocks(layer.weight.data.bfloat16().float(), 128, 128)
    saved = round_blocks(x.data.flatten(0, 1), 1, 128)
    for got, expected in (
        (y.flatten(0, 1), saved @ weight.T + layer.bias.bfloat16()),
        (x.grad.flatten(0, 1), round_blocks(dy, 1, 128) @ weight),
        (layer.weight.grad, round_blocks(dy, 128, 1).T @ round_blocks(saved, 128, 1)),
        (layer.bias.grad, dy.sum(0)),
    ):
        assert (got - expected).abs().max() < 1e-5 * expected.abs().max()


def test_an_input_is_saved_once_and_in_fp8():
    attention = convert_to_fp8(make_model()).model.layers[0].self_attn
    x, saved = randn(7, 60).requires_grad_() * 2, {}
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.setdefault(t.data_ptr(), t), lambda t: t
    ):
        first = [layer(x) for layer in (attention.q_proj, attention.k_proj, attention.v_proj)]
    kept = [(t.dtype, t.shape) for t in saved.values() if not isinstance(t, nn.Parameter)]
    assert kept == [(torch.float8_e4m3fn, (7, 60)), (torch.float32, (7, 1))]
    assert attention.q_proj(x.mul_(2)).equal(2 * first[0])


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
def test_the_forward_pass_is_the_oracle_s_and_near_the_engine_s(kind):
    model = make_model(kind, tie_word_embeddings=kind == "qwen2")
    converted = convert_to_fp8(copy.deepcopy(model))
    short = IDS.view(-1, 4)
    errors = (converted(short).logits - oracle_model(model)(short).logits).abs().amax(-1)
    assert errors.quantile(0.75) < 1e-4

    assert_nearer_the_engine(converted, model)


@pytest.mark.parametrize("converts_first", [False, True])
def test_lora_goes_over_the_converted_layers(converts_first):
    model = adapted()
    converted = convert_to_fp8(make_model("qwen2") if converts_first else copy.deepcopy(model))
    if converts_first:
        converted = get_peft_model(converted, model.peft_config["default"])
        converted.load_state_dict(model.state_dict())
    layer, x = converted.get_decoder().layers[0].mlp.up_proj, randn(5, 60)
    a, b = layer.lora_A.default.weight, layer.lora_B.default.weight
    assert type(layer.base_layer) is Fp8Linear
    torch.testing.assert_close(layer(x), layer.base_layer(x) + x @ a.T @ b.T * 7 / 4)
    assert_nearer_the_engine(converted, model)
    ours, theirs = ([g for g in gradients(m) if g is not None] for m in (converted, model))
    assert 0.9 <= cosine(ours, theirs) < 1


@pytest.mark.skipif(transformers.__version__ < "5", reason="the experts are not packed")
def test_lora_on_packed_experts_is_refused_before_and_after_the_conversion():
    config = LoraConfig(target_modules=[], target_parameters=["experts.down_proj"])
    with pytest.raises(ValueError, match="experts has LoRA through target_parameters"):
        convert_to_fp8(get_peft_model(make_model("qwen3_moe"), config))
    model = get_peft_model(convert_to_fp8(make_model("qwen3_moe")), config)
    with pytest.raises(ValueError, match="experts has LoRA through target_parameters"):
        model(IDS)


def assert_nearer_the_engine(converted, model):
    engine = RolloutEngine.from_model(converted, dtype="fp8")
    group = engine.generate_group(random_ids(3), n=8, max_new_tokens=8, seed=0)

    def gap(trainer):
        logprobs = (
            oracle_logits(trainer, group.prompt_ids, r.token_ids).log_softmax(-1) for r in group
        )
        theirs = [picked(p, r.token_ids) for p, r in zip(logprobs, group, strict=True)]
        return (torch.tensor(theirs) - group.to_tensors().logprobs).abs().mean()

    assert gap(converted) < gap(model) / 4


def test_names_and_parameters_stay(tmp_path):
    model = make_model("qwen2", tie_word_embeddings=True)
    before = dict(model.state_dict(keep_vars=True))
    assert convert_to_fp8(convert_to_fp8(model)) is model
    logits = model(IDS).logits
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before) and all(after[name] is before[name] for name in before)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert len(model.lm_head._forward_pre_hooks) == 1
    assert copy.deepcopy(model)(IDS).logits.equal(logits)
    model.save_pretrained(tmp_path)
    assert convert_to_fp8(type(model).from_pretrained(tmp_path, attn_implementation="eager"))(
        IDS
    ).logits.equal(logits)


def test_gradients_point_the_same_way():
    model = random_model("small", torch.float32, "cpu")
    ours, theirs = gradients(convert_to_fp8(copy.deepcopy(model))), gradients(model)
    assert 0.98 <= cosine(ours, theirs) < 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_changes_nothing(reentrant):
    model = convert_to_fp8(make_model("qwen3")).train()
    expected = gradients(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert all(map(torch.equal, gradients(model), expected))


def test_a_compiled_model():
    model = convert_to_fp8(nn.Sequential(nn.LayerNorm(9), nn.Linear(9, 5)))
    model[0].weight.data = randn(9)
    x = randn(3, 9)
    assert torch.compile(model, backend="aot_eager")(x).equal(model(x))


def test_autocast_bf16_frozen_weights_and_no_rows():
    model = convert_to_fp8(make_model())
    layer = model.model.layers[0].mlp.up_proj
    with torch.autocast("cpu"):
        assert layer(randn(2, 60)).dtype == torch.bfloat16
        assert all(g.dtype == torch.float32 and g.isfinite().all() for g in gradients(model))
    with torch.inference_mode():
        assert layer(randn(0, 60)).shape == (0, 77)
    layer.weight.requires_grad_(False)
    got = gradients(model.bfloat16())
    assert [g is None for g in got] == [p is layer.weight for p in model.parameters()]


def test_what_cannot_be_converted_is_refused_and_left_alone():
    class Other(nn.Linear):
        pass

    mixed = nn.Sequential(nn.Linear(2, 2), Other(2, 2))
    dora = get_peft_model(make_model(), LoraConfig(target_modules=["q_proj"], use_dora=True))
    for model, named in ((mixed, "1 is a Other"), (dora, "plain LoRA"), (nn.ReLU(), "no torch.nn")):
        with pytest.raises(ValueError, match=named):
            convert_to_fp8(model)
    assert type(mixed[0]) is nn.Linear
    with pytest.raises(TypeError, match="model"):
        convert_to_fp8("gpt2")
