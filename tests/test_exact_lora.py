"""Exact mode with unmerged LoRA: the engine's bits forwards, and PEFT's gradients backwards."""

import copy

import pytest
import torch
import transformers
from fp8_oracle import cosine
from lora_models import adapted
from peft import LoraConfig
from test_exact_families import assert_same_gradient, assert_transformers
from test_exact_sharing import IDS, MASK, by_transformers, gradient
from tiny import random_ids

from rollout_engine import RolloutEngine
from rollout_engine.training import episode_logprobs, exact_logprobs

exhaustive = pytest.mark.exhaustive
SIZES = {"hidden_size": 192, "intermediate_size": 160}
TYPES = [
    {},
    {"dtype": "fp8"},
    {"dtype": "int8"},
    {"dtype": "bfloat16", "compute_dtype": "bfloat16"},
    pytest.param({"dtype": "float16"}, marks=exhaustive),
]


def sampled(engine, **keywords):
    prompts = [random_ids(length) for length in (3, 21)]
    call = {"n": 2, "max_new_tokens": 9, "temperature": 0.7, "seed": 0}
    return engine.generate_groups(prompts, **call | keywords).to_tensors()


def assert_exact(model, **options):
    batch = sampled(RolloutEngine.from_model(model, **options))
    assert exact_logprobs(model, batch).equal(batch.tempered_logprobs)


def on_experts_and_routers(kind="qwen3_moe", **settings):
    if transformers.__version__ < "5":
        return adapted(kind, target_modules=["o_proj", "up_proj", "down_proj"], **settings)
    return adapted(
        kind,
        target_modules=["o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj", "gate.weight"],
        rank_pattern={"experts.down_proj": 3},
        **settings,
    )


def with_two_adapters():
    model = adapted(target_modules=["k_proj", "up_proj"])
    second = LoraConfig(r=3, target_modules=["up_proj", "o_proj"], init_lora_weights=False)
    torch.manual_seed(0)
    model.add_adapter("second", second)
    model.base_model.set_adapter(["default", "second"])
    return model


MODELS = {
    "all linear": adapted,
    "some of a matrix's parts": lambda: adapted(target_modules=["v_proj", "gate_proj"], r=33),
    "fused projections": lambda: adapted("phi3"),
    "experts and routers": on_experts_and_routers,
    "two adapters": with_two_adapters,
    "a merged head": lambda: adapted(target_modules=["q_proj", "lm_head", "embed_tokens"]),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_bits_are_the_engine_s_and_the_gradients_peft_s(name):
    model = MODELS[name]()
    assert_exact(model)
    assert_transformers(model)
    model.requires_grad_()  # the base learns too
    model.gradient_checkpointing_enable()
    assert_transformers(model)


@pytest.mark.parametrize("options", TYPES)
def test_the_adapter_goes_over_every_type_of_base(options):
    model = adapted(sizes=SIZES, size=0.05)
    for name, parameter in model.named_parameters():
        if name.endswith("base_layer.weight"):  # at full size, rounding alone turns the gradient
            parameter.data /= 4
    engine = RolloutEngine.from_model(model, **options)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for _ in range(2):
        batch = sampled(engine)
        logprobs = exact_logprobs(model, batch)
        assert logprobs.equal(batch.tempered_logprobs)
        logprobs.sum().backward()
        optimizer.step()
        engine.update_weights(model)
    ours = gradient(model, exact_logprobs(model, IDS, MASK, **options))
    limit = 0.98 if options.get("dtype") == "fp8" else 0.999
    assert cosine(ours, gradient(model, by_transformers(model)[0])) > limit


@exhaustive
@pytest.mark.parametrize("options", TYPES)
@pytest.mark.parametrize(
    ("kind", "sizes"),
    [("qwen3_moe", {"head_dim": 16}), ("deepseek_v3", {"q_lora_rank": 32, "v_head_dim": 16})],
)
def test_experts_in_every_type(instruction_set, kind, sizes, options):
    sizes = SIZES | sizes | {"moe_intermediate_size": 32}
    assert_exact(on_experts_and_routers(kind, sizes=sizes), **options)


def test_a_narrow_base_keeps_a_small_adapter():
    model = adapted(dtype=torch.bfloat16, size=1e-3)
    batch = sampled(RolloutEngine.from_model(model))
    assert batch.dtype == "bfloat16"
    assert exact_logprobs(model, batch).equal(batch.tempered_logprobs)
    with model.disable_adapter():
        assert not exact_logprobs(model, batch).equal(batch.tempered_logprobs)


def test_disabled_and_named_adapters():
    model, other = adapted(), adapted(seed=1, r=9)
    engine = RolloutEngine.from_model(model)
    engine.load_adapter("other", other)
    batch = sampled(engine, adapter="other")
    assert exact_logprobs(other, batch).equal(batch.tempered_logprobs)
    batch = sampled(engine, adapter=None)
    with model.disable_adapter():
        assert exact_logprobs(model, batch).equal(batch.tempered_logprobs)


def test_an_adapter_that_peft_has_merged_is_not_added_again():
    model = adapted()
    model.merge_adapter()
    assert_exact(model)
    merged = copy.deepcopy(model).merge_and_unload()
    assert exact_logprobs(model, IDS, MASK).equal(exact_logprobs(merged, IDS, MASK))


def test_the_factors_of_idle_experts_get_zeros():
    model = on_experts_and_routers()
    exact_logprobs(model, torch.tensor([[1, 2]])).sum().backward()
    assert all(p.grad is not None for p in model.parameters() if p.requires_grad)


def test_an_episode():
    model, prompt = adapted(), random_ids(12)
    engine = RolloutEngine.from_model(model)
    options = {"step_end_ids": list(range(45)), "max_new_tokens": 9, "seed": 0}
    episode = engine.generate_hogwild(prompt, 2, **options)
    expected = episode.to_tensors().tempered_logprobs
    torch.testing.assert_close(episode_logprobs(model, episode), expected, atol=2e-4, rtol=0)

    episode = engine.generate_hogwild(prompt, 1, **options)
    ids = torch.tensor(prompt + episode[0].token_ids)
    logprobs = model(ids[None], use_cache=False).logits[0, 11:-1].log_softmax(-1)
    theirs = logprobs.gather(1, ids[12:, None]).sum()
    assert_same_gradient(model, episode_logprobs(model, episode).sum(), theirs)
