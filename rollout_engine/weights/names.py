"""A tensor's name in a checkpoint, from its name inside a trainer's wrappers or a vision model."""

import re
from functools import lru_cache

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
_LANGUAGE_MODEL = re.compile(  # as modules name it, and as Gemma's and Kimi's files do
    r"^(?:model\.language_model|model\.text_model|language_model\.model)(?=\.|$)"
)
_TOWER = re.compile(r"(model\.)?(visual|vision_model|connector)(\.|$)")  # those that we can run
_UNUSED = re.compile(  # other vision towers, their projectors, and multi-token prediction
    r"(model\.)?(vision_tower|multi_modal_projector|mm_projector|mtp|mtp_layers)(\.|$)"
)
_TRAINED_COPY = re.compile(r"\.modules_to_save\.[^.]+")


@lru_cache(maxsize=1 << 17)  # an adapter's whole update takes only milliseconds
def unwrapped(name: str) -> str:
    """Of a module or a tensor, in a text-only model. The names of PEFT's adapters stay in it."""
    parts = (part for part in name.split(".") if part not in _WRAPPERS)
    name = ".".join(parts).removeprefix(_PEFT_ROOT)
    # transformers renames the layers of Kimi K2.5 as it does those of its tower when it saves them.
    name = name.replace("language_model.model.blocks.", "language_model.model.layers.")
    return _LANGUAGE_MODEL.sub("model", name).removeprefix("language_model.")


def spellings(name: str) -> list[str]:
    """What `unwrapped` gave, and what a vision model may have called it."""
    nested = (name.replace("model.", f"model.{n}.", 1) for n in ("language_model", "text_model"))
    return [name, *nested, f"language_model.{name}"]


def is_used(name: str, tower: bool) -> bool:
    """Whether a module or a tensor is in the decoder or, if `tower`, in front of it."""
    name = unwrapped(name)
    return tower if in_tower(name) else not _UNUSED.match(name)


def in_tower(name: str) -> bool:
    """For a name without wrappers."""
    return bool(_TOWER.match(name))


def layer_index(name: str) -> int | None:
    """Of the decoder's layer that a module is or belongs to."""
    match = _LAYER.match(unwrapped(name))
    return int(match[1]) if match else None


def is_adapted(name: str) -> bool:
    """Whether PEFT has put an adapter on the tensor's layer, or trains a copy of it."""
    return ".base_layer." in name or ".modules_to_save." in name


def is_router(name: str) -> bool:
    return name.endswith(".mlp.gate.weight")


def is_router_bias(name: str) -> bool:
    """No gradient trains it, so transformers keeps it in a buffer, which some trainers skip."""
    return name.endswith(".e_score_correction_bias")


def is_trained_copy(name: str) -> bool:
    return bool(_TRAINED_COPY.search(name))


@lru_cache(maxsize=1 << 16)
def checkpoint_name(name: str, tower: bool = False) -> str | None:
    """None for a tensor that is not used. A tower's are named as in `VisionConfig.shapes`."""
    # Older Llama checkpoints store the rotary frequencies, which transformers ignores too.
    # Beside a module that PEFT trains whole lies the frozen original.
    if name.endswith("rotary_emb.inv_freq") or ".original_module." in name:
        return None
    if not is_used(name, tower):
        return None
    known = _TRAINED_COPY.sub("", unwrapped(name))
    if in_tower(known):
        return "model." + known.removeprefix("model.")
    # PEFT wraps packed experts once for each tensor that it adapts, and only that tells them apart.
    return known.replace(".experts.lora_", f".experts.wrapper{name.count('.base_layer')}.lora_")
