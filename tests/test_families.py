"""The families beyond Llama's layer: against transformers, and under every way of scheduling."""

import pytest
import torch
from combinations import check
from tiny import largest_error, make_model, random_ids

from rollout_engine import CheckpointError, RolloutEngine

TOLERANCE = 5e-4
YARN = {
    "rope_type": "yarn",
    "factor": 8.0,
    "original_max_position_embeddings": 32,
    "mscale": 0.7,
    "mscale_all_dim": 1.3,
}
CASES = {
    "qwen3.5": ("qwen3_5_text", {}),
    "qwen3.5 with wide heads": (
        "qwen3_5_text",
        {"linear_key_head_dim": 32, "linear_value_head_dim": 48, "linear_num_value_heads": 2}
        | {"linear_conv_kernel_dim": 2, "tie_word_embeddings": True, "attention_bias": True},
    ),
    "qwen3.5 with experts": ("qwen3_5_moe_text", {}),
    "qwen3-next": ("qwen3_next", {"mlp_only_layers": [1], "norm_topk_prob": False}),
    "glm-4.5": ("glm4_moe", {}),
    "glm-4.5-air": ("glm4_moe", {"use_qk_norm": False, "n_group": 1, "topk_group": 1}),
    "glm-4.7-flash": ("glm4_moe_lite", {}),
    "deepseek-v3": ("deepseek_v3", {"rope_scaling": YARN}),
    "moonlight": (
        "deepseek_v3",
        {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False},
    ),
    "gemma 3": ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "smollm3": ("smollm3", {}),
    "phi-4": ("phi3", {"partial_rotary_factor": 0.6, "sliding_window": 21}),
    "seed-oss": ("seed_oss", {"head_dim": 14}),
}


@pytest.mark.parametrize("case", CASES)
def test_logprobs_match_transformers(backend, case):
    kind, settings = CASES[case]
    model = make_model(kind, **settings)
    engine = RolloutEngine.from_model(model, backend=backend, max_step_tokens=23)
    group = engine.generate_group(random_ids(41), n=2, max_new_tokens=26, seed=0)
    assert largest_error(model, group) < TOLERANCE


@pytest.mark.parametrize("kind", ["qwen3_next", "deepseek_v3", "gemma3_text"])
def test_weights_in_bfloat16_are_computed_in_fp32(kind):
    model = make_model(kind, dtype=torch.bfloat16)
    engine = RolloutEngine.from_model(model)
    assert engine.config.dtype == "bfloat16"
    group = engine.generate_group(random_ids(20), max_new_tokens=20, seed=0)
    assert largest_error(model, group) < TOLERANCE


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("qwen3_5_text", {"layer_types": ["linear_attention"] * 3}, "at least one full_attention"),
        ("qwen3_5_text", {"linear_num_key_heads": 4}, "must divide linear_num_value_heads"),
        ("glm4_moe", {"n_group": 5}, "n_group"),
        ("glm4_moe", {"topk_group": 1, "num_experts_per_tok": 5}, "more than topk_group"),
        ("glm4_moe", {"head_dim": 10}, "partial_rotary_factor"),
        ("deepseek_v3", {"attention_bias": True}, "attention_bias"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3_text", {"hidden_activation": "gelu"}, "hidden_activation"),
    ],
)
def test_what_a_family_cannot_compute_is_refused(kind, settings, cause):
    with pytest.raises(CheckpointError, match=cause):
        RolloutEngine.from_model(make_model(kind, **settings))


@pytest.mark.parametrize("kind", ["glm4_moe", "deepseek_v3", "gemma3_text"])
@pytest.mark.parametrize(
    "features",
    [
        {"drafts", "swapping", "partial", "pruning", "lenience", "exact", "constraints"},
        {"drafts", "swapping", "FP8", "exact"},
        {"Hogwild!", "exact"},
    ],
    ids=["methods", "fp8", "hogwild"],
)
def test_the_methods_work_with_each_kind_of_attention(kind, features):
    check(features, kind=kind)
