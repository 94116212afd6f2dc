"""The models of verl's example scripts, by the last part of their paths.

Each has the fields of its config.json that the adapter's checks read. No file is fetched.
"""

from typing import Any

Fields = dict[str, Any]


def _sizes(kind: str, hidden: int, heads: int, kv_heads: int, context: int, **more: Any) -> Fields:
    return {
        "model_type": kind,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": context,
        **more,
    }


def _dense(kind: str, hidden: int, inner: int, heads: int, kv_heads: int, context: int) -> Fields:
    return _sizes(kind, hidden, heads, kv_heads, context, head_dim=128, intermediate_size=inner)


def _qwen3_moe(hidden: int, heads: int, context: int) -> Fields:
    return _sizes("qwen3_moe", hidden, heads, 4, context, head_dim=128, num_experts=128)


def _recurrent(
    kind: str, hidden: int, heads: int, kv_heads: int, values: int, **more: Any
) -> Fields:
    more |= {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": values}
    return _sizes(kind, hidden, heads, kv_heads, 262144, **more)


def _qwen3_5(kind: str, *sizes: int, **more: Any) -> Fields:
    return _with_a_tower(kind, _recurrent(kind, *sizes, **more))


def _with_a_tower(kind: str, text: Fields) -> Fields:
    return {"model_type": kind, "text_config": text | {"model_type": f"{kind}_text"}}


_ONE_GROUP = {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_INT4 = {
    "quant_method": "compressed-tensors",
    "config_groups": {"group_0": {"weights": {"num_bits": 4, "strategy": "group"}}},
}
_OF_OTHER_TYPES = {
    "DeepSeek-V4-Flash": "deepseek_v4",
    "GLM-4.1V-9B-Thinking": "glm4v",
    "gpt-oss-20b-bf16": "gpt_oss",
    "Hy3": "hy_v3",
    "MiniCPM-o-2_6": "minicpmo",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "nemotron_h",
}
MODELS: dict[str, Fields] = {name: {"model_type": kind} for name, kind in _OF_OTHER_TYPES.items()}
MODELS |= {
    "deepseek-llm-7b-chat": _dense("llama", 4096, 11008, 32, 32, 4096),
    "DeepSeek-V3": _sizes("deepseek_v3", 7168, 128, 128, 163840, n_routed_experts=256),
    "Kimi-K2.6": {
        "model_type": "kimi_k25",
        "text_config": _sizes("kimi_k2", 7168, 64, 64, 262144, n_routed_experts=384, **_ONE_GROUP),
        "quantization_config": _INT4,
    },
    "MiMo-7B-RL": _dense("mimo", 4096, 11008, 32, 8, 32768),
    "Mistral-Nemo-Instruct-2407": _dense("mistral", 5120, 14336, 32, 8, 131072),
    "Moonlight-16B-A3B": _sizes(
        "deepseek_v3", 2048, 16, 16, 8192, n_routed_experts=64, q_lora_rank=None, **_ONE_GROUP
    ),
    "Qwen2.5-7B": _dense("qwen2", 3584, 18944, 28, 4, 131072),
    "Qwen2.5-7B-Instruct": _dense("qwen2", 3584, 18944, 28, 4, 32768),
    "Qwen2.5-Math-7B": _dense("qwen2", 3584, 18944, 28, 4, 4096),
    "Qwen2.5-32B": _dense("qwen2", 5120, 27648, 40, 8, 131072),
    "Qwen2.5-72B-Instruct": _dense("qwen2", 8192, 29568, 64, 8, 32768),
    "Qwen2.5-VL-7B-Instruct": _with_a_tower(
        "qwen2_5_vl", _dense("qwen2", 3584, 18944, 28, 4, 128000)
    ),
    "Qwen3-0.6B": _dense("qwen3", 1024, 3072, 16, 8, 40960),
    "Qwen3-4B": _dense("qwen3", 2560, 9728, 32, 8, 40960),
    "Qwen3-8B": _dense("qwen3", 4096, 12288, 32, 8, 40960),
    "Qwen3-30B-A3B": _qwen3_moe(2048, 32, 40960),
    "Qwen3-30B-A3B-Base": _qwen3_moe(2048, 32, 32768),
    "Qwen3-30B-A3B-Instruct-2507": _qwen3_moe(2048, 32, 262144),
    "Qwen3-30B-MoE-merge": _qwen3_moe(2048, 32, 40960),
    "Qwen3-235B-A22B": _qwen3_moe(4096, 64, 40960),
    "Qwen3-Next-80B-A3B-Instruct": _recurrent("qwen3_next", 2048, 16, 2, 32, num_experts=512),
    "Qwen3-VL-8B-Instruct": _with_a_tower("qwen3_vl", _dense("qwen3", 4096, 12288, 32, 8, 262144)),
    "Qwen3-VL-30B-A3B-Instruct": _with_a_tower("qwen3_vl_moe", _qwen3_moe(2048, 32, 262144)),
    "Qwen3-VL-235B-A22B-Instruct": _with_a_tower("qwen3_vl_moe", _qwen3_moe(4096, 64, 262144)),
    "Qwen3.5-2B": _qwen3_5("qwen3_5", 2048, 8, 2, 16, intermediate_size=6144),
    "Qwen3.5-4B": _qwen3_5("qwen3_5", 2560, 16, 4, 32, intermediate_size=9216),
    "Qwen3.5-27B": _qwen3_5("qwen3_5", 5120, 24, 4, 48, intermediate_size=17408),
    "Qwen3.5-35B-A3B": _qwen3_5("qwen3_5_moe", 2048, 16, 2, 32, num_experts=256),
    "Qwen3.5-122B-A10B": _qwen3_5("qwen3_5_moe", 3072, 32, 2, 64, num_experts=256),
    "Qwen3.5-397B-A17B": _qwen3_5("qwen3_5_moe", 4096, 32, 2, 64, num_experts=512),
    "Seed-OSS-36B-Base": _dense("seed_oss", 5120, 27648, 80, 8, 524288),
}
PICKLED = {"deepseek-llm-7b-chat"}  # published without safetensors
