"""Exact mode with unmerged LoRA, on the Triton kernels."""

import pytest
from lora_models import adapted
from test_cuda_engine import interpreted
from test_cuda_exact_families import MODELS
from test_exact_families import assert_same_gradient
from test_exact_lora import on_experts_and_routers
from tiny import random_ids

from rollout_engine.selftest.exact_checks import transformers_logprobs
from rollout_engine.training import exact_logprobs

exhaustive = pytest.mark.exhaustive
SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
WIDE = {"hidden_size": 64, "intermediate_size": 96}
POLICIES = {
    "dense": lambda: adapted(sizes=SMALL | WIDE),
    "experts": lambda: on_experts_and_routers("deepseek_v3", sizes=MODELS["deepseek_v3"]),
    "recurrent": lambda: adapted("qwen3_next", sizes=MODELS["qwen3_next"]),
}


@pytest.mark.parametrize(
    ("policy", "dtype"),
    [
        ("dense", "fp8"),
        *(
            pytest.param(policy, dtype, marks=exhaustive)
            for policy in POLICIES
            for dtype in ("float32", "bfloat16", "float16", "fp8")
            if (policy, dtype) != ("dense", "fp8")
        ),
        pytest.param("dense", "int8", marks=exhaustive),
    ],
)
def test_the_bits_are_the_engine_s_and_the_gradients_peft_s(policy, dtype):
    model = POLICIES[policy]()
    with interpreted(model, speculation="off", dtype=dtype) as engine:
        group = engine.generate_group(random_ids(5), n=2, max_new_tokens=2, temperature=2.0, seed=0)
    batch = group.to_tensors()
    expected = transformers_logprobs(model, group, 2.0)  # first: PEFT writes to target_parameters
    logprobs = exact_logprobs(model, batch, backend="cuda")
    assert logprobs.equal(batch.tempered_logprobs)
    if dtype == "float32":
        assert_same_gradient(model, logprobs.sum(), expected.sum())
