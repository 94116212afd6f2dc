"""Finds the LoRA adapter of a PEFT policy, which an engine can take without the base model."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from accelerate.utils import is_peft_model
from torch.nn import Module

_FACTOR = re.compile(r"\.lora_(?:embedding_)?[AB]\.([^.]+)")


class PlainLora(NamedTuple):
    """A model's adapter, where the names of its tensors and its config say all about it."""

    name: str
    config: Any

    def owns(self, parameter: str) -> bool:
        return adapter_of_factor(parameter) == self.name

    def uses(self, parameter: str) -> bool:
        """Whether it is this adapter's or the base model's. TRL may keep a second adapter."""
        copy = parameter.partition(".modules_to_save.")[2].partition(".")[0]
        return (adapter_of_factor(parameter) or copy or self.name) == self.name


def adapter_of_factor(parameter: str) -> str | None:
    """None if the parameter is not one of LoRA's factors."""
    match = _FACTOR.search(parameter)
    return match[1] if match else None


def plain_lora(model: Any) -> PlainLora | None:
    """None unless exactly one adapter is on, unmerged, and at the scale that its config gives."""
    layers = list(peft_layers(model))
    names = {name for layer in layers for name in layer.active_adapters}
    if len(names) != 1 or needs_merging(model) or getattr(model, "is_quantized", False):
        return None
    [name] = names
    config = getattr(model, "peft_config", {}).get(name)
    if config is None or config.peft_type != "LORA":
        return None
    is_plain = all(_is_as_configured(layer, name, config) for layer in layers)
    return PlainLora(name, config) if is_plain else None


def peft_layers(model: Module) -> Iterator[Any]:
    # A transformers model has a method of this name, where PEFT's layers have a property.
    return (
        layer
        for layer in model.modules()
        if isinstance(getattr(type(layer), "disable_adapters", None), property)
    )


def adapters_are_off(model: Module) -> bool:
    return any(layer.disable_adapters for layer in peft_layers(model))


def adapters_are_merged(model: Module) -> bool:
    return any(vars(layer).get("merged_adapters") for layer in peft_layers(model))


def needs_merging(model: Any) -> bool:
    """Whether it has adapters other than plain LoRA, such as DoRA, which only PEFT can apply."""
    if not is_peft_model(model):
        return False
    plain = all(c.peft_type == "LORA" and not c.lora_bias for c in model.peft_config.values())
    return not plain or any(vars(layer).get("lora_variant") for layer in model.modules())


def _is_as_configured(layer: Any, name: str, config: Any) -> bool:
    state = vars(layer)  # PEFT's wrappers hand other attributes through, which is slow
    if layer.disable_adapters or state.get("merged_adapters"):
        return False
    if name not in state.get("scaling", ()):
        return True
    rank = layer.r[name]
    configured = layer.lora_alpha[name] / (math.sqrt(rank) if config.use_rslora else rank)
    return bool(layer.scaling[name] == configured)
