"""A LoRA adapter as the kernels take it, and the parts of one that have to be merged instead."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from rollout_engine.errors import WeightError
from rollout_engine.kernels.lora import MAX_RANK, AdapterFactors, Factors
from rollout_engine.layers.parameters import Shape
from rollout_engine.models.config import ModelConfig
from rollout_engine.weights.expert_lora import is_packed, products_by_shape
from rollout_engine.weights.fused import unfused_products
from rollout_engine.weights.lora import Products, Scales, check_fit, product_of, take_factors
from rollout_engine.weights.names import HEAD
from rollout_engine.weights.tensors import LoraProduct, StoredTensor

NEEDS_THE_WHOLE_MODEL = (
    "An adapter can be loaded alone only if it is plain LoRA on the layers' linear modules. Give "
    "the whole PEFT model to from_model or update_weights, or its folder to from_pretrained"
)


def take_products(tensors: dict[str, StoredTensor], scales: Scales, model: ModelConfig) -> Products:
    """Removes LoRA's factors. The result has the names of the model's own weights."""
    products: defaultdict[str, list[LoraProduct]] = defaultdict(list)
    for adapter, (a, b) in take_factors(tensors).items():
        if is_packed(adapter):
            for name, product in products_by_shape(adapter, a, b, scales, model.spec):
                products[name].append(product)
        else:
            products[f"{adapter.layer}.weight"].append(product_of(adapter, a, b, scales))
    return unfused_products(products, model)


def merge_unadaptable(tensors: dict[str, StoredTensor], model: ModelConfig) -> None:
    """No kernel adapts the embedding, the head or `kv_b_proj`. They are merged as they are read."""
    for name, base in tensors.items():
        if base.unmerged and not _is_adaptable(name, base.unmerged, model):
            tensors[name] = replace(
                base,
                read=partial(_merged, base),
                merged=True,
                read_quantised=None,
                products=base.unmerged,
                unmerged=(),
            )


def merged_into(tensors: Mapping[str, StoredTensor]) -> str | None:
    """Why these are not a base model's weights, if LoRA is merged into any."""
    name = next((name for name, stored in tensors.items() if stored.products), None)
    return name and f"the policy's LoRA is merged into {name}"


def unmerged_products(tensors: Mapping[str, StoredTensor]) -> Products:
    products = {name: stored.unmerged for name, stored in tensors.items() if stored.unmerged}
    for name, own in products.items():
        _check_rank(name, own)
    return products


def check_alone(products: Products, model: ModelConfig) -> None:
    """Refuses an adapter that cannot be applied to the weights that an engine already has."""
    for name, own in products.items():
        if name != HEAD:
            check_fit(name, own, _shape_of(name, model))
        if not _is_adaptable(name, own, model):
            layer = name.removesuffix(".weight")
            raise WeightError(f"the adapter has LoRA on {layer}. {NEEDS_THE_WHOLE_MODEL}")
        _check_rank(name, own)


def read_adapter(products: Products) -> AdapterFactors:
    return {name: read_factors(own) for name, own in products.items()}


def read_factors(products: Sequence[LoraProduct]) -> Factors:
    """Several adapters on one weight act as one, whose rank is the sum of theirs."""
    if len(products) == 1:
        return Factors(products[0].a.read(), products[0].b.read(), products[0].scale)
    a = torch.cat([product.a.read().float() for product in products])
    b = torch.cat([product.b.read().float() * product.scale for product in products], dim=1)
    return Factors(a, b, 1.0)


def _is_adaptable(name: str, products: Sequence[LoraProduct], model: ModelConfig) -> bool:
    if parameter := model.parameters.get(name):
        return parameter.adaptable
    return _shape_of(name, model) is not None and not products[0].transposed  # in the tower


def _shape_of(name: str, model: ModelConfig) -> Shape | None:
    return model.shapes.get(name) or (model.vision.shapes.get(name) if model.vision else None)


def _check_rank(name: str, products: Sequence[LoraProduct]) -> None:
    if (rank := sum(product.a.shape[0] for product in products)) > MAX_RANK:
        raise WeightError(
            f"LoRA has a rank of {rank:,} on {name}, and the limit is {MAX_RANK:,}; merge it"
        )


def _merged(base: StoredTensor) -> Tensor:
    weight = base.read().float()
    return sum((product.read().to(weight.device) for product in base.unmerged), weight)
