"""The shapes of real models, as one layer of each kind, without weights."""

from dataclasses import replace

import torch

from rollout_engine.kernels.delta_rule import RecurrentShape
from rollout_engine.kernels.formats import Epilogue
from rollout_engine.kernels.protocol import CacheShape
from rollout_engine.layers.feed_forward import Experts, SigmoidRouter
from rollout_engine.layers.latent_attention import LatentHeads
from rollout_engine.layers.rotary import Rope
from rollout_engine.models.spec import ModelSpec


def one_layer(
    vocabulary: int,
    hidden: int,
    inner: int,
    heads: int,
    kv_heads: int,
    head_dim: int,
    unrotated: int = 0,
) -> ModelSpec:
    shape = CacheShape(1, heads, kv_heads, head_dim, unrotated)
    rope = Rope(torch.ones(shape.rotary_dim // 2), 1, 0)
    sizes = (vocabulary, hidden, inner, shape, (None,), 512, rope, 1e-6)
    return ModelSpec(*sizes)


def _hybrid(model_type: str, attention: ModelSpec, experts: Experts | None = None) -> ModelSpec:
    """A recurrent layer, and then one with attention."""
    return replace(
        attention,
        cache_shape=replace(attention.cache_shape, quantises_result=False),
        windows=(None, None),
        head_norm=True,
        model_type=model_type,
        experts=experts,
        gated_attention=True,
        recurrent_layers=(0,),
        recurrent_shape=RecurrentShape(1, 16, 32, 128, 128, 4),
    )


def _latent(
    vocabulary: int, hidden: int, heads: int, query_rank: int | None, experts: Experts
) -> ModelSpec:
    spec = one_layer(vocabulary, hidden, 0, heads, 1, 576, unrotated=512)
    return replace(
        spec,
        cache_shape=replace(spec.cache_shape, latent=True, quantises_result=False),
        model_type="deepseek_v3",
        experts=experts,
        latent_heads=LatentHeads(query_rank, 128, 128, True),
    )


SHAPES = {
    "qwen3-8b": replace(one_layer(151936, 4096, 12288, 32, 8, 128), head_norm=True),
    "qwen2.5-1.5b": replace(one_layer(151936, 1536, 8960, 12, 2, 128), qkv_bias=True),
    "qwen2.5-0.5b": replace(one_layer(151936, 896, 4864, 14, 2, 64), qkv_bias=True),
    "qwen3-1.7b": replace(one_layer(151936, 2048, 6144, 16, 8, 128), head_norm=True),
    "qwen2.5-7b": replace(one_layer(152064, 3584, 18944, 28, 4, 128), qkv_bias=True),
    "llama-3.2-1b": one_layer(128256, 2048, 8192, 32, 8, 64),
    "llama-2-7b": one_layer(32000, 4096, 11008, 32, 32, 128),
    "llama-3-70b": one_layer(128256, 8192, 28672, 64, 8, 128),
    "smollm2-135m": one_layer(49152, 576, 1536, 9, 3, 64),
    "qwen3-30b-a3b": replace(
        one_layer(151936, 2048, 6144, 32, 4, 128),
        head_norm=True,
        model_type="qwen3_moe",
        experts=Experts((0,), 128, 8, 768, True),
    ),
    "qwen3.5-4b": _hybrid("qwen3_5_text", one_layer(248320, 2560, 9216, 16, 4, 256, 192)),
    "qwen3-next-80b": _hybrid(
        "qwen3_next",
        one_layer(151936, 2048, 5120, 16, 2, 256, 192),
        Experts((0, 1), 512, 10, 512, True, shared_size=512, gates_shared=True),
    ),
    "glm-4.5-air": replace(
        one_layer(151552, 4096, 10944, 96, 8, 128, 64),
        qkv_bias=True,
        model_type="glm4_moe",
        experts=Experts((0,), 128, 8, 1408, True, SigmoidRouter(1, 1, 1.0), 1408),
    ),
    "moonlight-16b": _latent(
        163840, 2048, 16, None, Experts((0,), 64, 6, 1408, True, SigmoidRouter(1, 1, 2.446), 2816)
    ),
    "deepseek-v3": _latent(
        129280, 7168, 128, 1536, Experts((0,), 256, 8, 2048, True, SigmoidRouter(8, 4, 2.5), 2048)
    ),
    "gemma-3-4b": replace(
        one_layer(262208, 2560, 10240, 8, 4, 256),
        windows=(1024,),
        head_norm=True,
        model_type="gemma3_text",
        embedding_scale=2560**0.5,
        epilogue=Epilogue.GEGLU,
    ),
}
