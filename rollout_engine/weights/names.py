"""A tensor's name in a checkpoint, from its name inside a trainer's wrappers."""

import re

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
CHECKPOINT_WRAPPER = "_checkpoint_wrapped_module"

_WRAPPERS = {
    "module",  # DDP, DeepSpeed
    "_fsdp_wrapped_module",
    "_orig_mod",  # torch.compile
    CHECKPOINT_WRAPPER,
    "base_layer",  # PEFT
}
_PEFT_ROOT = "base_model.model."
_LAYER = re.compile(r"model\.layers\.(\d+)")
_TRAINED_COPY = re.compile(r"\.modules_to_save\.[^.]+")


def unwrapped(name: str) -> str:
    """Of a module or a tensor. The names of PEFT's adapters stay in it."""
    parts = (part for part in name.split(".") if part not in _WRAPPERS)
    return ".".join(parts).removeprefix(_PEFT_ROOT)


def layer_index(name: str) -> int | None:
    """Of the decoder's layer that a module is or belongs to."""
    match = _LAYER.match(unwrapped(name))
    return int(match[1]) if match else None


def is_adapted(name: str) -> bool:
    """Whether PEFT has put an adapter on the tensor's layer, or trains a copy of it."""
    return ".base_layer." in name or ".modules_to_save." in name


def checkpoint_name(name: str) -> str | None:
    """None for a tensor that the forward pass does not use."""
    # Older Llama checkpoints store the rotary frequencies, which transformers ignores too.
    # Beside a module that PEFT trains whole lies the frozen original.
    if name.endswith("rotary_emb.inv_freq") or ".original_module." in name:
        return None
    return _TRAINED_COPY.sub("", unwrapped(name))
