"""Finds PEFT's LoRA factors among a model's tensors, without importing PEFT."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from rollout_engine.errors import ArgumentError, WeightError
from rollout_engine.layers.parameters import Shape
from rollout_engine.validation import real, wrong_type
from rollout_engine.weights.names import spellings
from rollout_engine.weights.tensors import LoraProduct, StoredTensor

_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.([^.]+?))??(?:\.weight)?")
_MAX_ALPHA = 1e9
_FROM_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")


class Adapter(NamedTuple):
    layer: str
    name: str | None  # a saved adapter's tensors have none
    transposed: bool  # an embedding's


Scales = Callable[[Adapter, int], float]  # from an adapter and its rank
Products = Mapping[str, Sequence[LoraProduct]]  # by the name of the weight that they adapt


def is_factor(name: str) -> bool:
    return bool(_FACTOR.fullmatch(name))


def lora_settings(config: Any) -> Mapping[str, Any]:
    """`config` is a LoraConfig, or a mapping such as adapter_config.json."""
    settings = config if isinstance(config, Mapping) else getattr(config, "__dict__", {})
    if len(settings) == 1 and "lora_alpha" not in settings:  # a PeftModel's peft_config
        return lora_settings(*settings.values())
    if "lora_alpha" not in settings:
        raise wrong_type("peft_config", "a LoraConfig, or a mapping with 'lora_alpha'", config)
    for variant in ("use_dora", "alora_invocation_tokens", "arrow_config", "layer_replication"):
        if settings.get(variant):
            raise ArgumentError(f"peft_config has {variant}; only plain LoRA is supported")
    return settings


def is_taken_from_base(settings: Mapping[str, Any]) -> bool:
    """Whether PEFT changed the base weights when it made the adapters."""
    return str(settings.get("init_lora_weights")).lower().startswith(_FROM_THE_BASE)


def trained_biases(settings: Mapping[str, Any]) -> str | None:
    """Says so, if PEFT trains the base model's biases too."""
    which = settings.get("bias", "none")
    return None if which == "none" else f"PEFT trains the biases (bias={which!r})"


def scales_from_settings(settings: Mapping[str, Any]) -> Scales:
    alpha = real("lora_alpha", settings["lora_alpha"], -_MAX_ALPHA, _MAX_ALPHA)
    first_adapter_of: dict[str, str | None] = {}

    def scale(adapter: Adapter, rank: int) -> float:
        if first_adapter_of.setdefault(adapter.layer, adapter.name) != adapter.name:
            raise WeightError(
                f"{adapter.layer} has several adapters; pass the module, which knows the active"
            )
        own_alpha = by_pattern(settings.get("alpha_pattern"), adapter.layer, alpha)
        return float(own_alpha / (rank**0.5 if settings.get("use_rslora") else rank))

    return scale


def by_pattern(patterns: Mapping[str, Any] | None, layer: str, default: Any) -> Any:
    """A layer's value in PEFT's `alpha_pattern` or `rank_pattern`."""
    for key, value in (patterns or {}).items():
        if any(re.fullmatch(rf"(.*\.)?({key})", name) for name in spellings(layer)):
            return value
    return default


def take_factors(
    tensors: dict[str, StoredTensor],
) -> dict[Adapter, tuple[StoredTensor, StoredTensor]]:
    """Removes LoRA's factors, and returns them in pairs of A and B."""
    adapters: defaultdict[Adapter, dict[str, StoredTensor]] = defaultdict(dict)
    for name in list(tensors):
        if match := _FACTOR.fullmatch(name):
            layer, embedding, factor, adapter_name = match.groups()
            adapters[Adapter(layer, adapter_name, bool(embedding))][factor] = tensors.pop(name)
    pairs = {}
    for adapter, factors in adapters.items():
        if len(factors) < 2:
            raise WeightError(f"{adapter.layer} needs both of LoRA's factors")
        a, b = pairs[adapter] = factors["A"], factors["B"]
        if not (len(a.shape) == len(b.shape) == 2 and 0 < a.shape[0] == b.shape[1]):
            raise WeightError(
                f"LoRA's factors of {adapter.layer} have shapes {a.shape} and {b.shape}, which do "
                "not fit a linear layer"
            )
    return pairs


def product_of(adapter: Adapter, a: StoredTensor, b: StoredTensor, scales: Scales) -> LoraProduct:
    return LoraProduct(a, b, scales(adapter, a.shape[0]), adapter.transposed)


def check_fit(name: str, products: Sequence[LoraProduct], shape: Shape | None) -> None:
    """`shape` is that of the weight, or None if there is none of this name."""
    layer = name.removesuffix(".weight")
    if shape is None:
        raise WeightError(f"LoRA adapts {layer}, but there is no base weight of that name")
    for product in products:
        if product.shape != shape:
            raise WeightError(
                f"LoRA's factors of {layer} have shapes {product.a.shape} and {product.b.shape}, "
                f"which do not fit a weight of {shape}"
            )


def attach_products(
    tensors: dict[str, StoredTensor], products: Products, already_merged: Collection[str] = ()
) -> None:
    """Notes each product on the weight that it adapts."""
    for name, own in products.items():
        check_fit(name, own, tensors[name].shape if name in tensors else None)
        if name in already_merged:
            tensors[name] = replace(tensors[name], products=tuple(own))
        else:
            tensors[name] = replace(tensors[name], unmerged=tuple(own))
