"""Checks the factors of an adapter that comes alone against the config that came with them.

No base weight comes with them, so nothing else would show that some are missing.
"""

import re
from collections.abc import Mapping
from typing import Any

from rollout_engine.errors import WeightError
from rollout_engine.models.config import ModelConfig
from rollout_engine.weights.lora import Products, by_pattern
from rollout_engine.weights.names import layer_index, spellings

_LAYER = re.compile(r"(?<=^model\.layers\.)\d+")


def check_against_config(
    products: Products, settings: Mapping[str, Any], model: ModelConfig
) -> None:
    _check_ranks(products, settings)
    # PEFT may not have found a target at all, as in a model that fuses it with another.
    for kind in sorted({_LAYER.sub("{}", name) for name in products if _LAYER.search(name)}):
        for name in map(kind.format, range(model.spec.layers)):
            if name not in products and name in model.shapes and _is_target(name, settings):
                raise WeightError(
                    f"peft_config puts LoRA on {name.removesuffix('.weight')}, but its factors "
                    "are missing; send the whole adapter"
                )


def _check_ranks(products: Products, settings: Mapping[str, Any]) -> None:
    """Only if the config's rank fits no module, since PEFT changes it for some fused ones."""
    if not isinstance(default := settings.get("r"), int):
        return
    for name, [product, *_] in products.items():
        expected = by_pattern(settings.get("rank_pattern"), name.removesuffix(".weight"), default)
        if product.a.shape[0] == expected or ".experts." in name:
            return
    raise WeightError(
        f"peft_config has r={expected}, but the factors of {name.removesuffix('.weight')} have a "
        f"rank of {product.a.shape[0]}; it is the config of another adapter"
    )


def _is_target(name: str, settings: Mapping[str, Any]) -> bool:
    layers = settings.get("layers_to_transform")
    layers = [layers] if isinstance(layers, int) else layers
    if layers and layer_index(name) not in layers:
        return False
    targets, module = settings.get("target_modules"), name.removesuffix(".weight")
    if _matches(settings.get("exclude_modules"), module):
        return False
    return targets == "all-linear" or _matches(targets, module)


def _matches(modules: Any, module: str) -> bool:
    """PEFT takes a string as a regular expression, and a list as the ends of names."""
    if isinstance(modules, str):
        return any(re.fullmatch(modules, name) for name in spellings(module))
    ends = tuple(f".{end}" for end in modules or ())
    return any(f".{name}".endswith(ends) for name in spellings(module))
