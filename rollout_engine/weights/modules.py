"""Reads a trainer's module through its wrappers, and leaves it as it is."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, product
from typing import Any

import torch
from torch import Tensor
from torch.nn import Dropout, Module

from rollout_engine.errors import WeightError
from rollout_engine.weights.block_fp8 import merge_scales
from rollout_engine.weights.lora import is_factor, merge_products, take_products
from rollout_engine.weights.names import (
    CHECKPOINT_WRAPPER,
    EMBEDDING,
    HEAD,
    checkpoint_name,
    is_adapted,
    is_beside_the_decoder,
    is_router_bias,
    layer_index,
    unwrapped,
)
from rollout_engine.weights.packed_experts import unpacked
from rollout_engine.weights.tensors import StoredTensor


def transformers_model(module: Module) -> Any:
    """The outermost module that has a transformers config, or None."""
    configured = (m for m in module.modules() if hasattr(getattr(m, "config", None), "model_type"))
    return next(configured, None)


def decoder_modules(module: Module) -> Iterator[tuple[str, Module]]:
    """As `named_modules`, without a vision tower and its like."""
    named = module.named_modules(remove_duplicate=False)
    return ((name, part) for name, part in named if not is_beside_the_decoder(name))


def router_biases(module: Module) -> dict[str, Tensor]:
    """Those that are buffers, which a walk over the parameters misses."""
    return {name: buffer for name, buffer in module.named_buffers() if is_router_bias(name)}


def is_converted_to_fp8(module: Module) -> bool:
    """Whether `training.convert_to_fp8` has changed its layers, which then carry this mark."""
    return any(getattr(layer, "multiplies_in_fp8", False) for layer in module.modules())


def has_dropout(module: Module) -> bool:
    return any(isinstance(layer, Dropout) and layer.p for _, layer in decoder_modules(module))


def checkpointed_layers(module: Module) -> set[int]:
    """Those with transformers' gradient checkpointing on, or with torch's wrapper around a part."""
    names = (
        name
        for name, part in module.named_modules()
        if getattr(part, "gradient_checkpointing", False) or name.endswith(CHECKPOINT_WRAPPER)
    )
    return {layer for name in names if (layer := layer_index(name)) is not None}


def adapters_break_tie(module: Module) -> bool:
    """Whether PEFT trains the embedding or the head alone. At first, a tied pair is still equal."""
    configs = (c for m in module.modules() for c in vars(m).get("peft_config", {}).values())
    if any(getattr(config, "ensure_weight_tying", False) for config in configs):
        return False
    return any(
        is_adapted(name) and checkpoint_name(name) in (EMBEDDING, HEAD)
        for name, _ in module.named_parameters(remove_duplicate=False)
    )


def module_tensors(module: Module, live: bool = False) -> dict[str, StoredTensor]:
    """By their names in a checkpoint: the weights that its forward pass would use now."""
    state = {
        unwrapped(name): tensor
        for name, tensor in module.state_dict(keep_vars=live).items()
        if not is_beside_the_decoder(name)
    }
    if live:
        _refuse_copies(module, state)
    scales: dict[tuple[str, str | None], float] = {}
    already_merged: set[str] = set()
    deltas: defaultdict[str, list[Callable[[], Tensor]]] = defaultdict(list)
    for path, layer in decoder_modules(module):
        # A wrapper hands attributes through, so ask for the children that only PEFT's layers have.
        children = dict(layer.named_children())
        if "token_adapter" in children:
            raise WeightError(
                f"{unwrapped(path)} has PEFT's trainable tokens, which are not supported"
            )
        if "base_layer" in children and hasattr(layer, "parameter_name"):
            adapted = f"{unwrapped(path)}.{layer.parameter_name}"
            deltas[adapted] += _take_parameter_adapters(state, unwrapped(path), layer)
        elif "base_layer" in children:
            scales |= _keep_active_adapters(state, unwrapped(path), layer)
            if layer.merged:
                already_merged.add(f"{unwrapped(path)}.weight")
        elif "modules_to_save" in children:
            _keep_active_copy(state, unwrapped(path), layer)

    tensors: dict[str, StoredTensor] = {}
    for name, tensor in state.items():
        if (known := checkpoint_name(name)) is not None:
            stored = StoredTensor.of(name, tensor, live)
            if own := deltas.get(name):
                stored = replace(stored, read=partial(_with_deltas, stored, own, live), merged=True)
            tensors.update(unpacked(known, stored))
    merge_scales(tensors)
    products = take_products(tensors, lambda adapter, _: scales[adapter.layer, adapter.name])
    merge_products(tensors, products, already_merged)
    return tensors


def _refuse_copies(module: Module, state: dict[str, Any]) -> None:
    own = set(map(id, chain(module.parameters(), module.buffers())))
    for name, tensor in state.items():
        if id(tensor) not in own:
            raise WeightError(
                f"state_dict() has only a copy of {name}, as under FSDP1, so no gradient would "
                "reach it; DDP and FSDP2 are supported"
            )


def _keep_active_adapters(
    state: dict[str, Any], path: str, layer: Any
) -> dict[tuple[str, str | None], float]:
    """Keeps the tensors of the LoRA adapters in use, merged or not, and returns their scales."""
    active = _unmerged_adapters(path, layer)
    if active and (not hasattr(layer, "lora_A") or set(active) & set(_variants(layer))):
        raise WeightError(
            f"{path} has an adapter other than plain LoRA; call merge_adapter() before the update"
        )
    is_lora = hasattr(layer, "lora_A")
    merged = [name for name in layer.merged_adapters if is_lora and name not in _variants(layer)]
    for name, _ in layer.named_parameters():
        parts = unwrapped(name).split(".")  # "weight", or as in "lora_A.default.weight"
        full_name = ".".join([path, *parts])
        if len(parts) > 1 and parts[1] not in (active + merged if is_factor(full_name) else active):
            state.pop(full_name, None)
    return {(path, name): layer.scaling[name] for name in active + merged if name in layer.scaling}


def _take_parameter_adapters(
    state: dict[str, Any], path: str, layer: Any
) -> list[Callable[[], Tensor]]:
    """LoRA on `target_parameters`, as on packed experts. Only PEFT knows its factors' layout."""
    for factor, name in product("AB", layer.lora_A):
        state.pop(f"{path}.lora_{factor}.{name}.weight", None)
    active = (name for name in _unmerged_adapters(path, layer) if name in layer.lora_A)
    return [partial(layer.get_delta_weight, name) for name in active]


def _with_deltas(base: StoredTensor, deltas: list[Callable[[], Tensor]], live: bool) -> Tensor:
    weight = base.read().float()
    with (
        torch.set_grad_enabled(live and torch.is_grad_enabled()),
        torch.autocast(weight.device.type, enabled=False),
    ):
        return sum((StoredTensor.of("a LoRA delta", d(), live).read() for d in deltas), weight)


def _unmerged_adapters(path: str, layer: Any) -> list[str]:
    if layer.merged and layer.disable_adapters:
        raise WeightError(f"{path} has adapters that are merged but disabled; unmerge them first")
    return [] if layer.merged or layer.disable_adapters else list(layer.active_adapters)


def _variants(layer: Any) -> list[str]:
    dora = [name for name, used in getattr(layer, "use_dora", {}).items() if used]
    return [*getattr(layer, "lora_variant", {}), *dora]


def _keep_active_copy(state: dict[str, Any], path: str, layer: Any) -> None:
    """Of a module that PEFT trains whole."""
    copies = [f"modules_to_save.{name}" for name in layer.modules_to_save]
    active = [] if layer.disable_adapters else layer.active_adapters
    used = [f"modules_to_save.{name}" for name in active if name in layer.modules_to_save]
    for name, _ in layer.original_module.named_parameters():
        own = unwrapped(name)
        versions = {c: state.pop(f"{path}.{c}.{own}") for c in [*copies, "original_module"]}
        state[f"{path}.{own}"] = versions[used[0] if used else "original_module"]
