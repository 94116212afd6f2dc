"""Models with random weights, most of them in Qwen's shapes."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rollout_engine.models.registry import model_spec
from rollout_engine.models.spec import ModelSpec

_FIELDS = (
    "model_type",
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
    "tie_word_embeddings",
    # Only a mixture of experts has the rest.
    "num_experts",
    "num_experts_per_tok",
    "moe_intermediate_size",
    "norm_topk_prob",
)
SHAPES = {
    "tiny": ("qwen3", 1, 48, 56, 4, 2, 16, 100, True),
    "tiny-qwen2": ("qwen2", 1, 32, 48, 2, 1, 16, 100, True),
    "tiny-int8": ("qwen3", 1, 64, 96, 4, 2, 16, 100, True),
    "tiny-moe": ("qwen3_moe", 1, 32, 48, 2, 1, 16, 100, False, 2, 2, 16, True),
    "small": ("qwen3", 2, 512, 1408, 8, 2, 128, 5000, False),
    "qwen3-0.6b": ("qwen3", 28, 1024, 3072, 16, 8, 128, 151936, True),
    "qwen2.5-1.5b": ("qwen2", 28, 1536, 8960, 12, 2, 128, 151936, True),
    "qwen3-1.7b": ("qwen3", 28, 2048, 6144, 16, 8, 128, 151936, True),
    "qwen3-8b": ("qwen3", 36, 4096, 12288, 32, 8, 128, 151936, False),
    "tiny-hybrid": ("qwen3_5_text", 2, 32, 48, 2, 1, 16, 100, True),
    "small-hybrid": ("qwen3_5_text", 2, 512, 1408, 8, 2, 256, 5000, False),
    "tiny-latent": ("deepseek_v3", 1, 32, 48, 2, 2, 8, 100, True, 4, 2, 16, True),
    "small-latent": ("deepseek_v3", 2, 512, 1408, 16, 16, 64, 5000, False, 8, 2, 256, True),
    # Qwen3-30B-A3B with 8 of its 48 layers.
    "qwen3-30b-a3b-short": (
        "qwen3_moe",
        8,
        2048,
        6144,
        32,
        4,
        128,
        151936,
        False,
        128,
        8,
        768,
        True,
    ),
}
# A hybrid's first layer is recurrent. These are its key heads, its value heads, and their size.
_RECURRENT = {"tiny-hybrid": (1, 2, 16), "small-hybrid": (4, 8, 128)}
# The size of a latent, and that of a head without its rotated part.
_LATENT = {"tiny-latent": (16, 16), "small-latent": (512, 128)}


def shape_config(shape: str, layers: int | None = None) -> Any:
    sizes: dict[str, Any] = dict(zip(_FIELDS, SHAPES[shape], strict=False))
    sizes["num_hidden_layers"] = layers or sizes["num_hidden_layers"]
    sizes |= {"bos_token_id": None, "eos_token_id": None}
    if shape in _RECURRENT:
        key_heads, value_heads, dim = _RECURRENT[shape]
        later = ["full_attention"] * (sizes["num_hidden_layers"] - 1)
        sizes["layer_types"] = ["linear_attention", *later]
        sizes |= {"linear_num_key_heads": key_heads, "linear_num_value_heads": value_heads}
        sizes |= {"linear_key_head_dim": dim, "linear_value_head_dim": dim}
    if shape in _LATENT:
        rank, dim = _LATENT[shape]
        sizes |= {"kv_lora_rank": rank, "qk_nope_head_dim": dim, "v_head_dim": dim}
        sizes |= {"q_lora_rank": rank, "qk_rope_head_dim": sizes.pop("head_dim")}
        sizes |= {"n_routed_experts": sizes.pop("num_experts"), "n_group": 2, "topk_group": 1}
        sizes["first_k_dense_replace"] = sizes["num_hidden_layers"] - 1
    return AutoConfig.for_model(max_position_embeddings=40960, **sizes)


def shape_spec(shape: str, layers: int | None = None) -> ModelSpec:
    return model_spec(shape_config(shape, layers))


@torch.no_grad()
def random_model(
    shape: str,
    dtype: torch.dtype,
    device: str,
    seed: int = 0,
    layers: int | None = None,
    logit_spread: float = 1,
) -> Any:
    """The same weights for the same seed and kind of device."""
    config = shape_config(shape, layers)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    model = model.to(dtype).to_empty(device=device).eval()
    model.tie_weights()
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)
    generator = torch.Generator(device).manual_seed(seed)
    for parameter in model.parameters():
        mean, spread = (1, 0.1) if parameter.ndim == 1 else (0, parameter.shape[-1] ** -0.5)
        parameter.normal_(mean, spread, generator=generator)
    for name, tensor in model.state_dict().items():
        if name.endswith("e_score_correction_bias"):  # a buffer
            tensor.normal_(0, 0.1, generator=generator)
        elif name.endswith("A_log"):
            tensor -= 5  # so that a recurrent layer remembers for pages
    model.model.norm.weight *= logit_spread
    return model
