"""Tiny models in the forms in which their families are published."""

import json

from safetensors.torch import load_file, save_file
from tiny import make_model
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForImageTextToText

_QWEN_TOWER = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
_QWEN_TOWER |= {"out_hidden_size": 60, "patch_size": 2, "num_position_embeddings": 4}
_TOWER = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8, "patch_size": 2}
_TOWER |= {"num_attention_heads": 2}
VISION_MODELS = {
    "qwen3_5": ("qwen3_5_text", _QWEN_TOWER),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN_TOWER),
    "gemma3": ("gemma3_text", _TOWER | {"image_size": 32}),
    "kimi_k25": ("deepseek_v3", _TOWER),
}


def installed(*kinds):
    """Those that this transformers has. test_configs.py checks what happens to the others."""
    return [kind for kind in kinds if kind in CONFIG_MAPPING]


def make_vision_model(kind, seed=0, **overrides):
    """A ...ForConditionalGeneration, whose language model is `make_model`'s."""
    text_kind, tower = VISION_MODELS[kind]
    text = make_model(text_kind, seed, **overrides)
    config = AutoConfig.for_model(
        kind,
        text_config=text.config.to_dict(),
        vision_config=dict(tower),
        tie_word_embeddings=text.config.tie_word_embeddings,
        **({"projection_hidden_size": 8} if kind == "kimi_k25" else {}),
    )
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    model.config.text_config._experts_implementation = "eager"
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    return model


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    return folder


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    tensors = edit(load_file(path))
    save_file({name: t.contiguous().clone() for name, t in tensors.items()}, path)
    return folder
