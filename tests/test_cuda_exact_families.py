"""Exact mode for the families of test_exact_families.py, on the Triton kernels."""

import pytest
import torch
from test_cuda_engine import interpreted
from tiny import make_model, random_ids

from rollout_engine.outputs import to_tensors
from rollout_engine.selftest.exact_checks import gradients_of, transformers_logprobs
from rollout_engine.training import exact_logprobs

_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
_GROUPS = {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2}
MODELS = {
    "qwen3_next": _HEADS
    | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "num_experts": 3}
    | {"num_experts_per_tok": 2, "mlp_only_layers": [0]},
    "deepseek_v3": _GROUPS
    | {"num_attention_heads": 2, "num_key_value_heads": 2}
    | {"num_hidden_layers": 1, "first_k_dense_replace": 0},
    "gemma3_text": _HEADS | {"sliding_window": 9},
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["float32", "float16", "fp8"])
@pytest.mark.parametrize("kind", MODELS)
def test_shared_prompts_have_the_engines_bits_and_transformers_gradient(kind, dtype):
    model, start = make_model(kind, **MODELS[kind]), random_ids(19)
    prompts = [start + random_ids(length, seed=length) for length in (1, 14)]
    with interpreted(model, speculation="off", dtype=dtype) as engine:
        groups = engine.generate_groups(prompts, n=2, max_new_tokens=2, temperature=2.0, seed=0)
    batch = to_tensors(groups)
    logprobs = exact_logprobs(model, batch, backend="cuda")
    assert logprobs.equal(batch.tempered_logprobs)
    ours = gradients_of(model, logprobs)
    assert all(gradient.isfinite().all() and gradient.any() for gradient in ours.values())
    if dtype == "float32":
        expected = torch.cat([transformers_logprobs(model, group, 2.0) for group in groups])
        for name, gradient in gradients_of(model, expected).items():
            assert (ours[name] - gradient).norm() <= 4e-4 * gradient.norm(), name
