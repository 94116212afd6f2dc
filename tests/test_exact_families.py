"""Exact mode with recurrent layers, latent attention, sigmoid routers and Gemma's layers."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from fp8_oracle import cosine
from peft import LoraConfig, get_peft_model
from published import VISION_MODELS, make_vision_model
from test_exact_sharing import (
    IDS,
    MASK,
    SYSTEM,
    TREE,
    by_transformers,
    gradient,
)
from tiny import make_model, needs_family, random_ids

from rollout_engine import ArgumentError, RolloutEngine
from rollout_engine.kernels.cpu.states import CpuStates
from rollout_engine.training import convert_to_fp8, episode_logprobs, exact_forward, exact_logprobs
from rollout_engine.training.conversion import Fp8Linear

exhaustive = pytest.mark.exhaustive
# Between them, these have every operation.
MAIN = ["qwen3_next", "deepseek_v3", "gemma3_text"]
OTHERS = ["qwen3_5_text", "qwen3_5_moe_text", "glm4_moe", "glm4_moe_lite", "smollm3"]
KINDS = [*MAIN, *(pytest.param(kind, marks=exhaustive) for kind in OTHERS)]


def assert_exact(model, **options):
    """The prompts part from each other before, at and after the edge of a page."""
    engine, text = RolloutEngine.from_model(model, **options), random_ids(70)
    prompts = [text[:length] + random_ids(2, length) for length in (0, 15, 16, 30, 49, 70)]
    groups = engine.generate_groups(prompts, n=2, max_new_tokens=19, temperature=0.7, seed=0)
    batch = groups.to_tensors()
    assert exact_logprobs(model, batch).equal(batch.tempered_logprobs)


def assert_same_gradient(model, ours, theirs):
    """With recurrent layers, transformers' own gradient in fp32 is up to 2e-4 from that in fp64."""
    limit = 4e-4 if any("A_log" in name for name in model.state_dict()) else 1e-4
    for got, expected in zip(gradient(model, ours), gradient(model, theirs), strict=True):
        assert (got - expected).norm() <= limit * expected.norm() + 1e-7


def assert_transformers(model):
    theirs, ours = by_transformers(model, 0.7)[0], exact_logprobs(model, IDS, MASK, 0.7)
    torch.testing.assert_close(ours, theirs, atol=5e-4, rtol=0)
    assert_same_gradient(model, ours, theirs)


@pytest.mark.parametrize("dtype", ["float32", "fp8"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_bits_are_the_engine_s(kind, dtype):
    assert_exact(make_model(kind), dtype=dtype, kv_dtype=dtype)


@exhaustive
@pytest.mark.parametrize(
    ("master", "options"),
    [
        (torch.float32, {}),
        (torch.float32, {"dtype": "bfloat16", "compute_dtype": "bfloat16"}),
        (torch.float32, {"dtype": "float16", "kv_dtype": "float16"}),
        (torch.bfloat16, {"kv_dtype": "bfloat16"}),
        (torch.bfloat16, {"dtype": "fp8"}),
    ],
)
@pytest.mark.parametrize("kind", MAIN + OTHERS)
def test_the_bits_in_every_type(instruction_set, kind, master, options):
    with torch.autocast("cpu"):
        assert_exact(make_model(kind, dtype=master), **options)


@exhaustive
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen3_5_text", {"head_dim": 16, "linear_value_head_dim": 16}),
        ("deepseek_v3", {"q_lora_rank": 32, "v_head_dim": 16, "moe_intermediate_size": 32}),
        ("gemma3_text", {"head_dim": 16}),
    ],
)
def test_the_bits_in_int8(kind, settings):
    model = make_model(kind, hidden_size=96, intermediate_size=64, **settings)
    assert_exact(model, dtype="int8")
    ours = gradient(model, exact_logprobs(model, IDS, MASK, dtype="int8"))
    assert all(part.isfinite().all() and part.any() for part in ours)


@pytest.mark.parametrize("kind", KINDS)
def test_values_and_gradients_are_transformers(kind):
    assert_transformers(make_model(kind, pad_token_id=SYSTEM[3]))


@exhaustive
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False}),
        ("gemma3_text", {"layer_types": ["sliding_attention"] * 2, "attention_bias": True}),
        ("gemma3_text", {"layer_types": ["full_attention"] * 2}),
        ("qwen3_5_text", {"linear_conv_kernel_dim": 2, "linear_num_value_heads": 2}),
    ],
)
def test_other_settings(kind, settings):
    model = make_model(kind, **settings)
    assert_exact(model)
    assert_transformers(model)


@exhaustive
@pytest.mark.parametrize("kind", MAIN)
def test_gradients_of_a_model_in_bf16(kind):
    model = make_model(kind, dtype=torch.bfloat16)
    wide = copy.deepcopy(model).float()
    with torch.autocast("cpu"):
        ours = gradient(model, exact_logprobs(model, IDS, MASK))
    assert cosine(ours, gradient(wide, by_transformers(wide)[0])) > 0.999


def test_a_recurrence_repeats_no_more_than_the_start_of_a_page(monkeypatch):
    model, rows, run = make_model("qwen3_5_text"), [], CpuStates.gated_delta_rule

    def counted(states, layer, qkvz, *others):
        rows.append(len(qkvz))
        return run(states, layer, qkvz, *others)

    monkeypatch.setattr(CpuStates, "gated_delta_rule", counted)
    exact_logprobs(model, torch.tensor([random_ids(37) + [i] * 10 for i in range(8)]))
    assert rows == [32, 8 * (5 + 9)] * 2


def test_packed_sequences_start_from_empty_states():
    model, positions = make_model("qwen3_5_text"), (MASK.cumsum(1) - 1)[MASK == 1]
    packed = exact_logprobs(model, IDS[MASK == 1][None], position_ids=positions[None])[0]
    alone = [exact_logprobs(model, torch.tensor([ids]))[0] for ids in TREE]
    assert packed[positions[1:] > 0].equal(torch.cat(alone))


@pytest.mark.parametrize("kind", KINDS)
def test_checkpointing_changes_no_bit(kind):
    model, results = make_model(kind), []
    for _ in range(2):
        logprobs = exact_logprobs(model, IDS, MASK)
        results.append([logprobs, *gradient(model, logprobs)])
        model.gradient_checkpointing_enable()
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_to_score_has_a_gradient_of_zero(kind):
    model = make_model(kind)
    exact_logprobs(model, IDS, 0 * MASK).sum().backward()
    assert not any(parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize("kind", KINDS)
def test_lora_on_every_linear_layer(kind):
    torch.manual_seed(0)
    model = make_model(kind)
    linear = [name for name, m in model.named_modules() if isinstance(m, torch.nn.Linear)]
    model = get_peft_model(model, LoraConfig(target_modules="|".join(linear[:-1])))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.1)
    assert_exact(model)
    assert_transformers(model)


def test_the_graph_does_not_grow_with_the_heads_of_latent_attention():
    def nodes(heads):
        model = make_model(
            "deepseek_v3", num_hidden_layers=1, num_attention_heads=heads, num_key_value_heads=heads
        )
        seen, waiting = set(), [exact_logprobs(model, IDS, MASK).grad_fn]
        while waiting:
            if (node := waiting.pop()) and node not in seen:
                seen.add(node)
                waiting += [following for following, _ in node.next_functions]
        return len(seen)

    assert nodes(2) == nodes(12)


def test_a_sigmoid_router_replays_its_own_routes_and_obeys_others(monkeypatch):
    """For other routes, the oracle is transformers with its last `topk` made to return them."""
    model = make_model("glm4_moe")
    engine = RolloutEngine.from_model(model, routed_experts=True)
    group = engine.generate_group(SYSTEM, n=3, max_new_tokens=9, seed=0)
    batch, own = group.to_tensors(), [rollout.routed_experts for rollout in group]
    assert exact_logprobs(model, batch, routed_experts=own).equal(batch.tempered_logprobs)

    routes = np.random.default_rng(0).random((*IDS.shape, 1, 12)).argsort(-1)[..., :3]
    records = [record[: len(ids) - 1] for record, ids in zip(routes, TREE, strict=True)]
    ours, topk = exact_logprobs(model, IDS, MASK, routed_experts=records), torch.topk
    chosen = None, torch.from_numpy(routes).flatten(0, 2)
    monkeypatch.setattr(torch, "topk", lambda x, k, **kw: chosen if k == 3 else topk(x, k, **kw))
    theirs = by_transformers(model)[0]
    torch.testing.assert_close(ours, theirs, atol=5e-4, rtol=0)
    assert_same_gradient(model, ours, theirs)


@pytest.mark.parametrize("kind", ["qwen3_next", pytest.param("qwen3_5_moe_text", marks=exhaustive)])
def test_the_router_s_loss_is_transformers(kind):
    model = make_model(kind)
    theirs = model(IDS, MASK, use_cache=False, output_router_logits=True).aux_loss
    ours = exact_forward(model, IDS, MASK, router_loss=True).router_loss
    torch.testing.assert_close(ours, theirs)
    assert_same_gradient(model, ours, theirs)


def test_a_sigmoid_router_has_no_loss():
    with pytest.raises(ArgumentError, match="router_loss=True is not supported for deepseek_v3"):
        exact_forward(make_model("deepseek_v3"), IDS, router_loss=True)


@pytest.mark.parametrize(
    "kind", [k if k == "gemma3" else pytest.param(k, marks=exhaustive) for k in VISION_MODELS]
)
def test_the_language_model_of_a_vision_model(kind):
    needs_family(kind)
    model = make_vision_model(kind, pad_token_id=SYSTEM[3])
    assert_exact(model)
    assert_transformers(model)
    convert_to_fp8(model)
    converted = [name for name, m in model.named_modules() if isinstance(m, Fp8Linear)]
    assert converted and all(".language_model.layers." in name for name in converted)


@pytest.mark.parametrize(
    ("kind", "spared"),
    [
        ("qwen3_next", {"in_proj_ba", "shared_expert_gate"}),
        ("qwen3_5_text", {"in_proj_a", "in_proj_b"}),
        ("deepseek_v3", {"kv_b_proj"}),
        ("gemma3_text", set()),
    ],
)
def test_a_converted_model_has_the_engine_s_precision(kind, spared):
    """One code that flips changes all later tokens, so the sequences are short."""
    model, ids = make_model(kind), torch.tensor(random_ids(160)).view(-1, 4)
    engines = exact_logprobs(model, ids, dtype="fp8")
    convert_to_fp8(model)
    plain = (name for name, m in model.named_modules() if type(m) is torch.nn.Linear)
    assert {name.rpartition(".")[2] for name in plain} == {"lm_head", *spared}
    logprobs = model(ids, use_cache=False).logits[:, :-1].log_softmax(-1)
    converted = logprobs.gather(2, ids[:, 1:, None])[..., 0]
    assert (converted - engines).abs().quantile(0.75) < 1e-4
    parameters = list(model.parameters())
    ours, theirs = (torch.autograd.grad(x.sum(), parameters) for x in (converted, engines))
    assert cosine(ours, theirs) > 0.99


@pytest.mark.parametrize(
    "kind",
    [
        "deepseek_v3",
        "gemma3_text",
        *(pytest.param(k, marks=exhaustive) for k in ("glm4_moe", "smollm3")),
    ],
)
def test_an_episode_of_hogwild_is_replayed(kind):
    """The oracle is the engine for two workers, and transformers for the plain text of one."""
    model = make_model(kind)
    engine = RolloutEngine.from_model(model)
    options = {"step_end_ids": list(range(45)), "max_new_tokens": 20, "seed": 0}
    episode = engine.generate_hogwild(SYSTEM, 2, **options)
    expected = episode.to_tensors().tempered_logprobs
    torch.testing.assert_close(episode_logprobs(model, episode), expected, atol=2e-4, rtol=0)

    episode = engine.generate_hogwild(SYSTEM, 1, **options)
    ids = torch.tensor(SYSTEM + episode[0].token_ids)
    logprobs = model(ids[None], use_cache=False).logits[0, -21:-1].log_softmax(-1)
    theirs = logprobs.gather(1, ids[-20:, None]).sum()
    assert_same_gradient(model, episode_logprobs(model, episode).sum(), theirs)
    with pytest.raises(ArgumentError, match="qwen3_5_text, which has recurrent layers"):
        episode_logprobs(make_model("qwen3_5_text"), episode)


@exhaustive
def test_ddp_and_fsdp_on_two_ranks(tmp_path):
    needs_family("qwen3_5")
    script = Path(__file__).with_name("two_ranks_families.py")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, script, tmp_path / "store"]
    ranks = [subprocess.Popen([*command, rank], env=environment, cwd=tmp_path) for rank in "01"]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def test_a_stray_config_field_does_not_change_what_is_converted():
    model = make_model("deepseek_v3")
    model.config.attention_multiplier = 3.0
    assert type(convert_to_fp8(model).model.layers[0].self_attn.kv_b_proj) is torch.nn.Linear


def test_an_architecture_that_the_engine_lacks_can_still_be_converted():
    model = convert_to_fp8(make_model("gpt_neox"))
    plain = [module for module in model.modules() if type(module) is torch.nn.Linear]
    assert plain == [model.get_output_embeddings()]
