"""Folds PEFT's LoRA adapters into the weights that they adapt, without importing PEFT."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from rollout_engine.errors import ArgumentError, WeightError
from rollout_engine.validation import real, wrong_type
from rollout_engine.weights.names import spellings
from rollout_engine.weights.tensors import LoraProduct, StoredTensor

_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.([^.]+?))??(?:\.weight)?")
_MAX_ALPHA = 1e9
_FROM_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


class Adapter(NamedTuple):
    layer: str
    name: str | None  # a saved adapter's tensors have none
    transposed: bool  # an embedding's


Scales = Callable[[Adapter, int], float]  # from an adapter and its rank


def is_factor(name: str) -> bool:
    return bool(_FACTOR.fullmatch(name))


def lora_settings(config: Any) -> Mapping[str, Any]:
    """`config` is a LoraConfig, or a mapping such as adapter_config.json."""
    settings = config if isinstance(config, Mapping) else getattr(config, "__dict__", {})
    if len(settings) == 1 and "lora_alpha" not in settings:  # a PeftModel's peft_config
        return lora_settings(*settings.values())
    if "lora_alpha" not in settings:
        raise wrong_type("peft_config", "a LoraConfig, or a mapping with 'lora_alpha'", config)
    for variant in ("use_dora", "alora_invocation_tokens", "arrow_config"):
        if settings.get(variant):
            raise ArgumentError(f"peft_config has {variant}; only plain LoRA is merged")
    return settings


def is_taken_from_base(settings: Mapping[str, Any]) -> bool:
    """Whether PEFT changed the base weights when it made the adapters."""
    return str(settings.get("init_lora_weights")).lower().startswith(_FROM_THE_BASE)


def scales_from_settings(settings: Mapping[str, Any]) -> Scales:
    alpha = real("lora_alpha", settings["lora_alpha"], -_MAX_ALPHA, _MAX_ALPHA)
    patterns = settings.get("alpha_pattern") or {}
    first_adapter_of: dict[str, str | None] = {}

    def scale(adapter: Adapter, rank: int) -> float:
        if first_adapter_of.setdefault(adapter.layer, adapter.name) != adapter.name:
            raise WeightError(
                f"{adapter.layer} has several adapters; pass the module, which knows the active"
            )
        own = (
            own_alpha
            for key, own_alpha in patterns.items()
            if any(re.fullmatch(rf"(.*\.)?({key})", name) for name in spellings(adapter.layer))
        )
        return float(next(own, alpha) / (rank**0.5 if settings.get("use_rslora") else rank))

    return scale


def take_products(tensors: dict[str, StoredTensor], scales: Scales) -> dict[str, list[LoraProduct]]:
    """Removes LoRA's factors, and returns them by the name of the weight that they adapt."""
    products: defaultdict[str, list[LoraProduct]] = defaultdict(list)
    adapters: defaultdict[Adapter, dict[str, StoredTensor]] = defaultdict(dict)
    for name in list(tensors):
        if match := _FACTOR.fullmatch(name):
            layer, embedding, factor, adapter_name = match.groups()
            adapters[Adapter(layer, adapter_name, bool(embedding))][factor] = tensors.pop(name)
    for adapter, factors in adapters.items():
        weight = f"{adapter.layer}.weight"
        base, a, b = tensors.get(weight), factors.get("A"), factors.get("B")
        if not (base and a and b):
            raise WeightError(f"{adapter.layer} needs its base weight and both of LoRA's factors")
        shape = base.shape[:: -1 if adapter.transposed else 1]
        rank = a.shape[0] if a.shape else 0
        if (
            not rank
            or len(shape) != 2
            or (b.shape, a.shape) != ((shape[0], rank), (rank, shape[1]))
        ):
            raise WeightError(
                f"LoRA's factors of {adapter.layer} have shapes {a.shape} and {b.shape}, "
                f"which do not fit a weight of {base.shape}"
            )
        products[weight].append(LoraProduct(a, b, scales(adapter, rank), adapter.transposed))
    return dict(products)


def merge_products(
    tensors: dict[str, StoredTensor],
    products: Mapping[str, Sequence[LoraProduct]],
    already_merged: Collection[str],
) -> None:
    """Replaces each adapted weight by one that is merged when it is read."""
    for name, own in products.items():
        base = tensors[name]
        if name not in already_merged:
            base = replace(base, read=partial(_merged, base, own), merged=True, read_quantised=None)
        tensors[name] = replace(base, products=tuple(own))


def _merged(base: StoredTensor, products: Sequence[LoraProduct]) -> Tensor:
    weight = base.read().float()
    return sum((product.read().to(weight.device) for product in products), weight)
