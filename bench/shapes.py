"""The shapes of real models, as one layer without weights."""

from dataclasses import replace

import torch

from rollout_engine.kernels.protocol import CacheShape
from rollout_engine.layers.feed_forward import Experts
from rollout_engine.layers.rotary import Rope
from rollout_engine.models.spec import ModelSpec


def one_layer(
    vocabulary: int, hidden: int, inner: int, heads: int, kv_heads: int, head_dim: int
) -> ModelSpec:
    shape, rope = CacheShape(1, heads, kv_heads, head_dim), Rope(torch.ones(head_dim // 2), 1, 0)
    sizes = (vocabulary, hidden, inner, shape, (None,), 512, rope, 1e-6)
    return ModelSpec(*sizes)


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
}
