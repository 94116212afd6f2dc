"""Every architecture and option, against transformers."""

import copy

import pytest
import torch
from tiny import TOLERANCE, largest_error, make_model, random_ids

from rollout_engine import ArgumentError, CheckpointError, RolloutEngine

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
SECOND_LAYER_SLIDES = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}

VARIANTS = {
    "llama": ("llama", {}),
    "llama-tied": ("llama", {"tie_word_embeddings": True}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama-head-dim": ("llama", {"head_dim": 64}),
    "llama-no-grouping": ("llama", {"num_key_value_heads": 6}),
    "llama-one-kv-head": ("llama", {"num_key_value_heads": 1}),
    "llama-theta": ("llama", {"rope_theta": 300.0}),
    "llama-linear": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 3.0}}),
    "llama-llama3": ("llama", {"rope_scaling": LLAMA3}),
    "mistral": ("mistral", {"sliding_window": None}),
    "mistral-window": ("mistral", {"sliding_window": 7}),
    "qwen2": ("qwen2", {}),
    "qwen2-yarn": ("qwen2", {"rope_scaling": YARN}),
    "qwen2-window": ("qwen2", SECOND_LAYER_SLIDES),
    "qwen2-unused-window": ("qwen2", SECOND_LAYER_SLIDES | {"use_sliding_window": False}),
    "qwen3": ("qwen3", {}),
    "qwen3-everything": (
        "qwen3",
        {"attention_bias": True, "tie_word_embeddings": True, "rope_scaling": YARN}
        | SECOND_LAYER_SLIDES,
    ),
}


def generate(model, **options):
    engine = RolloutEngine.from_model(model, max_step_tokens=29, **options)
    return engine.generate_group(random_ids(53), n=3, max_new_tokens=30, seed=0)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logprobs_match_transformers(variant, backend):
    kind, overrides = VARIANTS[variant]
    model = make_model(kind, **overrides)
    assert largest_error(model, generate(model, backend=backend)) < TOLERANCE


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_lose_nothing(dtype, instruction_set):
    model = make_model("qwen2", dtype=dtype, tie_word_embeddings=True)
    group = generate(model)
    assert RolloutEngine.from_model(model).config.dtype == str(dtype).removeprefix("torch.")
    assert largest_error(model, group) < TOLERANCE
    assert group == generate(model, dtype="float32")


def test_a_chosen_dtype_rounds_as_torch_does():
    model = make_model("qwen2")
    rounded = copy.deepcopy(model).to(torch.bfloat16)
    assert generate(model, dtype="bfloat16") == generate(rounded) != generate(model)


def test_mixed_dtypes_are_not_narrowed():
    model = make_model(dtype=torch.bfloat16)
    model.lm_head = make_model().lm_head
    assert generate(model) == generate(model, dtype="float32")


def test_from_model_copies_the_weights():
    model = make_model("qwen3")
    engine = RolloutEngine.from_model(model)
    before = engine.generate_group([1, 2, 3], max_new_tokens=8, seed=0)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert engine.generate_group([1, 2, 3], max_new_tokens=8, seed=0) == before


@pytest.mark.filterwarnings("ignore")
def test_yarn_reaches_past_the_stated_context_when_asked():
    model = make_model("qwen2", max_position_embeddings=64, rope_scaling=YARN)
    assert largest_error(model, generate(model, max_model_len=256)) < TOLERANCE
    with pytest.raises(ArgumentError, match=r"max_model_len is 257.*256"):
        generate(model, max_model_len=257)


@pytest.mark.parametrize(
    ("kind", "overrides", "named"),
    [
        ("gemma", {"head_dim": 10}, "gemma"),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("llama", {"hidden_act": "gelu"}, "gelu"),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("llama", {"partial_rotary_factor": 0.6}, "partial_rotary_factor"),
    ],
)
def test_what_is_lacking_is_refused_by_name(kind, overrides, named):
    with pytest.raises(CheckpointError, match=named):
        RolloutEngine.from_model(make_model(kind, **overrides))


def test_a_model_without_values_is_refused():
    with pytest.raises(CheckpointError, match="meta device"):
        RolloutEngine.from_model(make_model().to("meta"))
