"""Tensor parallelism for recurrent layers, latent attention, shared experts and the rest."""

import pytest
import torch
from tiny import make_model, needs_family, random_ids, without_versions
from transformers import AutoConfig

from rollout_engine import ArgumentError, RolloutEngine
from rollout_engine.distributed.sharding import Shard, check_ranks
from rollout_engine.kernels.quantised import BLOCKS, FP8, SIDE, Quantised
from rollout_engine.models.config import ModelConfig
from rollout_engine.models.registry import model_spec

PROMPTS = [random_ids(length, length) for length in (3, 37, 20)]
SAMPLING = {"n": 3, "max_new_tokens": 20, "seed": 5, "ignore_eos": True}
CROWDED = {"speculation": "always", "kv_cache_tokens": 160, "swap_tokens": 64, "chunk_tokens": 2}
FOR_THREE = {"num_key_value_heads": 3}
RECURRENT_FOR_THREE = FOR_THREE | {"linear_num_key_heads": 3}
exhaustive = pytest.mark.exhaustive


@pytest.mark.parametrize(
    ("kind", "ranks", "sizes"),
    [
        ("qwen3_5_moe_text", 2, {}),
        ("deepseek_v3", 2, {}),
        *(
            pytest.param(*case, marks=exhaustive)
            for case in [
                ("qwen3_5_text", 2, {"tie_word_embeddings": True}),
                ("qwen3_5_text", 3, RECURRENT_FOR_THREE),
                ("qwen3_5_moe_text", 3, RECURRENT_FOR_THREE),
                ("qwen3_next", 2, {}),
                ("qwen3_next", 3, RECURRENT_FOR_THREE),
                ("glm4_moe", 2, {}),
                ("glm4_moe", 3, FOR_THREE),
                ("glm4_moe_lite", 2, {"q_lora_rank": None}),
                ("deepseek_v3", 3, {}),
                ("gemma3_text", 2, {}),
                ("gemma3_text", 3, {"num_key_value_heads": 1}),
                ("smollm3", 2, {}),
                ("smollm3", 3, FOR_THREE),
                ("phi3", 2, {}),
                ("seed_oss", 2, {}),
            ]
        ),
    ],
)
def test_ranks_have_the_bits_of_one_with_drafts_a_tight_pool_and_an_update(kind, ranks, sizes):
    model, trained = (make_model(kind, seed, **sizes) for seed in (0, 1))
    with RolloutEngine.from_model(model, tensor_parallel_size=ranks, **CROWDED) as engine:
        for weights in (model, trained):
            engine.sleep(level=2)
            engine.update_weights(weights)
            engine.wake()
            plain = RolloutEngine.from_model(weights, speculation="off")
            groups = [each.generate_groups(PROMPTS, **SAMPLING) for each in (engine, plain)]
            assert [*map(without_versions, groups[0])] == [*map(without_versions, groups[1])]


WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
WIDE_EXPERTS = WIDE | {"moe_intermediate_size": 32}
WIDE_RECURRENT = {"head_dim": 128, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
WIDE_RECURRENT |= {"linear_num_value_heads": 4}
WIDE_LATENT = {"num_key_value_heads": 4, "q_lora_rank": 128, "kv_lora_rank": 32}
WIDE_LATENT |= {"qk_nope_head_dim": 48, "qk_rope_head_dim": 16, "v_head_dim": 64}


@exhaustive
@pytest.mark.parametrize("dtype", ["bfloat16", "fp8", "int8"])
@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("qwen3_5_text", WIDE | WIDE_RECURRENT),
        ("qwen3_next", WIDE_EXPERTS | WIDE_RECURRENT | {"shared_expert_intermediate_size": 32}),
        ("deepseek_v3", WIDE_EXPERTS | WIDE_LATENT),
    ],
)
def test_narrower_types_have_the_whole_models_bits(kind, sizes, dtype):
    model = make_model(kind, **sizes)
    with RolloutEngine.from_model(model, dtype=dtype, tensor_parallel_size=2) as two:
        one = RolloutEngine.from_model(model, dtype=dtype)
        assert two.generate_groups(PROMPTS, **SAMPLING) == one.generate_groups(PROMPTS, **SAMPLING)


def test_fp8_codes_in_several_runs_keep_their_scales():
    spec = model_spec(make_model("qwen3_5_text", **WIDE | WIDE_RECURRENT).config)
    whole, name = ModelConfig(spec, FP8, False), "model.layers.0.linear_attn.in_proj_qkv.weight"
    weight = Quantised(torch.randn(1024, 128).to(FP8), torch.rand(8, 1), BLOCKS)
    queries, keys, values = weight.dequantise().split([256, 256, 512])
    for rank in range(2):
        expected = torch.cat([rows.chunk(2)[rank] for rows in (queries, keys, values)])
        assert torch.equal(Shard(whole, rank, 2).parts(name, weight)[name].dequantise(), expected)


def qwen3_5(hidden, heads, kv_heads, value_heads, **others):
    sizes = {"hidden_size": hidden, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    sizes |= {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": value_heads}
    return sizes | {"linear_key_head_dim": 128, "linear_value_head_dim": 128} | others


def latent(hidden, heads, experts, **others):
    sizes = {"hidden_size": hidden, "num_attention_heads": heads, "num_key_value_heads": heads}
    return sizes | {"n_routed_experts": experts} | others


GLM = {"hidden_size": 5120, "num_attention_heads": 96, "num_key_value_heads": 8, "head_dim": 128}
GLM |= {"intermediate_size": 12288, "n_routed_experts": 160}
ONE_GROUP = {"n_group": 1, "topk_group": 1}
PUBLISHED = {
    "Qwen3.5-0.8B": ("qwen3_5_text", qwen3_5(1024, 8, 2, 16, intermediate_size=3584), 8),
    "Qwen3.5-27B": ("qwen3_5_text", qwen3_5(5120, 24, 4, 48, intermediate_size=17408), 8),
    "Qwen3.5-35B": ("qwen3_5_moe_text", qwen3_5(2048, 16, 2, 32, num_experts=256), 8),
    "Qwen3.5-397B": ("qwen3_5_moe_text", qwen3_5(4096, 32, 2, 64, num_experts=512), 16),
    "Qwen3-Next": ("qwen3_next", qwen3_5(2048, 16, 2, 32, num_experts=512), 8),
    "GLM-4.5": ("glm4_moe", GLM, 24),
    "DeepSeek-V3": ("deepseek_v3", latent(7168, 128, 256), 64),
    "Kimi K2": ("deepseek_v3", latent(7168, 64, 384, **ONE_GROUP), 32),
    "Moonlight": ("deepseek_v3", latent(2048, 16, 64, q_lora_rank=None, **ONE_GROUP), 8),
}


@pytest.mark.parametrize(("kind", "sizes", "most"), PUBLISHED.values(), ids=PUBLISHED)
def test_published_sizes_split_evenly_and_between_blocks(kind, sizes, most):
    needs_family(kind)
    spec = model_spec(AutoConfig.for_model(kind, num_hidden_layers=4, **sizes))
    for dtype in (torch.bfloat16, FP8):
        for fewer in (n for n in (2, 4, 8, 16, 32) if n < most):
            check_ranks(spec, dtype, fewer)
        with pytest.raises(ArgumentError, match=f"allows 1, 2, .*{most}$"):
            check_ranks(spec, dtype, 2 * most)

    whole = ModelConfig(spec, FP8, False)
    shard = Shard(whole, most - 1, most).model_config
    assert shard.spec.state_bytes * most == spec.state_bytes
    for name, parameter in shard.parameters.items():
        for run in parameter.split.runs if parameter.split and parameter.quantisable else ():
            ends = whole.shapes[name][parameter.split.axis]
            assert run.start % SIDE == 0 and (run.stop % SIDE == 0 or run.stop == ends), name


@pytest.mark.parametrize(
    ("kind", "sizes", "options", "message"),
    [
        ("qwen3_5_text", FOR_THREE, {"tensor_parallel_size": 3}, "2 key heads of .* recurrent"),
        ("deepseek_v3", {}, {"tensor_parallel_size": 4}, "6 heads; this model allows 1, 2, 3, 6"),
        ("qwen3_5_text", WIDE | WIDE_RECURRENT | {"linear_key_head_dim": 64}, {}, "share a scale"),
        ("deepseek_v3", WIDE | WIDE_LATENT | {"qk_nope_head_dim": 16}, {}, "share a scale"),
    ],
)
def test_a_split_that_does_not_fit_is_refused(kind, sizes, options, message):
    options = options or {"tensor_parallel_size": 2, "dtype": "fp8"}
    with pytest.raises(ArgumentError, match=message):
        RolloutEngine.from_model(make_model(kind, **sizes), **options)
