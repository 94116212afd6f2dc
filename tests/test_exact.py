"""exact_logprobs: the engine's bits forwards, and transformers' gradients backwards."""

import copy

import pytest
import torch
from fp8_oracle import cosine
from tiny import make_model, random_ids

from rollout_engine import NumericalError, RolloutEngine
from rollout_engine.training import convert_to_fp8, exact_logprobs, head

MODELS = {
    "llama": {"tie_word_embeddings": True, "mlp_bias": True, "attention_bias": True},
    "mistral": {"sliding_window": 7, "pad_token_id": 5},
    "qwen2": {"hidden_size": 132, "intermediate_size": 270},
    "qwen3": {"rope_scaling": {"rope_type": "yarn", "factor": 2.0}},
}
IDS = torch.tensor([[5, *random_ids(22, seed)] for seed in range(3)])
MASK = (torch.arange(23) < torch.tensor([[23], [17], [2]])).long()


def assert_exact(model, engine, temperature=0.7, **options):
    batch = engine.generate_group(
        random_ids(19), n=4, max_new_tokens=20, temperature=temperature, stop_token_ids=range(20)
    ).to_tensors()
    logprobs = exact_logprobs(model, batch.input_ids, batch.attention_mask, temperature, **options)
    assert logprobs[:, 18:].equal(batch.tempered_logprobs)
    return logprobs


def by_transformers(model, temperature=1.0):
    logits = model(IDS, use_cache=False).logits[:, :-1] / temperature
    return logits.log_softmax(-1).gather(2, IDS[:, 1:, None])[..., 0] * MASK[:, 1:]


def gradients(model, logprobs):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.autograd.grad((logprobs * torch.linspace(-1, 2, 22)).sum(), trained)


def assert_close(ours, theirs):
    for got, expected in zip(ours, theirs, strict=True):
        torch.testing.assert_close(got, expected, rtol=0, atol=2e-4 * max(expected.abs().max(), 1))


@pytest.mark.parametrize("dtype", ["auto", "float32", "bfloat16", "float16", "fp8"])
@pytest.mark.parametrize("kind", MODELS)
def test_the_bits_are_the_engine_s_through_training_steps(instruction_set, kind, dtype):
    model = make_model(kind, **MODELS[kind])
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    engine = RolloutEngine.from_model(model, dtype=dtype, seed=0)
    for temperature in (1.0, 0.7, 0):
        assert_exact(model, engine, temperature, dtype=dtype).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        engine.update_weights(model)


@pytest.mark.parametrize("kv_dtype", ["bfloat16", "float16", "fp8"])
@pytest.mark.parametrize("master", [torch.bfloat16, torch.float16])
def test_narrow_models_and_caches(master, kv_dtype):
    model = make_model("qwen3", dtype=master)
    engine = RolloutEngine.from_model(model, kv_dtype=kv_dtype, seed=0)
    with torch.autocast("cpu"):
        assert_exact(model, engine, kv_dtype=kv_dtype)
    ours = gradients(model, exact_logprobs(model, IDS, MASK, kv_dtype=kv_dtype))
    wide = copy.deepcopy(model).float()
    assert cosine(ours, gradients(wide, by_transformers(wide))) > 0.98


@pytest.mark.parametrize("kind", MODELS)
def test_values_and_gradients_are_transformers(kind):
    model = make_model(kind, **MODELS[kind])
    ours, theirs = exact_logprobs(model, IDS, MASK, 0.7), by_transformers(model, 0.7)
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=0)
    assert_close(gradients(model, ours), gradients(model, theirs))


def test_a_later_pad_id_and_autocast_change_no_gradient():
    model = make_model()
    expected = gradients(model, exact_logprobs(model, IDS, MASK))
    model.config.pad_token_id = 5
    with torch.autocast("cpu"):
        assert all(map(torch.equal, gradients(model, exact_logprobs(model, IDS, MASK)), expected))


def test_fp8_gradients_are_the_converted_model_s():
    model = make_model("qwen2", num_hidden_layers=1)
    ours = gradients(model, exact_logprobs(model, IDS, dtype="fp8") * MASK[:, 1:])
    plain = gradients(model, by_transformers(model))
    converted = gradients(model, by_transformers(convert_to_fp8(model)))
    assert 1 - cosine(ours, converted) < (1 - cosine(ours, plain)) / 3


def test_the_model_s_own_forward_pass_never_runs():
    model = make_model()
    for module in model.modules():
        module.register_forward_pre_hook(lambda *_: pytest.fail("a module ran"))
    assert all(g.any() for g in gradients(model, exact_logprobs(model, IDS, dtype="fp8")))


def test_padding_and_batch_change_no_bit():
    model = make_model()
    alone = exact_logprobs(model, IDS[:1, :10])[0]
    mask = torch.tensor([[0] * 3 + [1] * 4 + [0] * 2 + [1] * 6 + [0], [0] * 16, [1] + [0] * 15])
    ids = torch.full((3, 16), -100).masked_scatter(mask.bool(), IDS[0])
    got = exact_logprobs(model, ids.int(), mask.bool())
    assert got[got != 0].equal(alone)
    assert (got[0] != 0).tolist() == [0] * 3 + [1] * 3 + [0] * 2 + [1] * 6 + [0]


@pytest.mark.parametrize("shape", [(2, 1), (0, 5), (2, 5)])
def test_nothing_to_score_has_a_gradient_of_zero(shape):
    model = make_model()
    logprobs = exact_logprobs(model, torch.ones(shape, dtype=torch.long), torch.zeros(shape))
    assert logprobs.shape == (shape[0], shape[1] - 1)
    logprobs.sum().backward()
    assert not any(parameter.grad.any() for parameter in model.parameters())


def test_logits_in_several_parts(monkeypatch):
    model = make_model()
    whole = exact_logprobs(model, IDS, MASK)
    monkeypatch.setitem(head.LOGITS_AT_ONCE, "cpu", 258 * 7)
    parts = exact_logprobs(model, IDS, MASK)
    with torch.inference_mode():
        assert exact_logprobs(model, IDS, MASK).equal(whole)
    assert parts.equal(whole)
    assert_close(gradients(model, parts), gradients(model, whole))


def test_a_step_before_the_backward_pass_is_noticed():
    model = make_model()
    logprobs = exact_logprobs(model, IDS)
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        logprobs.sum().backward()


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model": "gpt2"}, "model"),
        ({"input_ids": IDS.tolist()}, "input_ids"),
        ({"input_ids": IDS.float()}, "input_ids"),
        ({"input_ids": IDS[0]}, "batch, length"),
        ({"input_ids": IDS + 200}, "vocabulary of 258"),
        ({"input_ids": IDS.repeat(1, 12)}, "context is 256"),
        ({"attention_mask": MASK[:2]}, "attention_mask has shape"),
        ({"attention_mask": MASK * 2}, "only 0 and 1"),
        ({"temperature": -1}, "temperature"),
        ({"dtype": "int8"}, "dtype"),
        ({"kv_dtype": "int8"}, "kv_dtype"),
        ({"backend": "reference"}, "batch-invariant"),
    ],
)
def test_bad_arguments(model, changes, named):
    with pytest.raises((ValueError, TypeError), match=named):
        exact_logprobs(**{"model": model, "input_ids": IDS} | changes)


def test_nan_weights_are_an_error():
    model = make_model()
    model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(NumericalError):
        exact_logprobs(model, IDS)
