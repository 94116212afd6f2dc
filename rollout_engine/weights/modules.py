"""Reads a trainer's module through its wrappers, and leaves it as it is."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, product
from typing import Any

from torch import Tensor
from torch.nn import Dropout, Module

from rollout_engine.errors import WeightError
from rollout_engine.weights.block_fp8 import merge_scales
from rollout_engine.weights.expert_lora import expert_products
from rollout_engine.weights.lora import (
    attach_products,
    is_factor,
    product_of,
    take_factors,
    trained_biases,
)
from rollout_engine.weights.names import (
    CHECKPOINT_WRAPPER,
    EMBEDDING,
    HEAD,
    checkpoint_name,
    is_adapted,
    is_router_bias,
    is_used,
    layer_index,
    unwrapped,
)
from rollout_engine.weights.packed_experts import unpacked
from rollout_engine.weights.tensors import LoraProduct, StoredTensor


def transformers_model(module: Module) -> Any:
    """The outermost module that has a transformers config, or None."""
    configured = (m for m in module.modules() if hasattr(getattr(m, "config", None), "model_type"))
    return next(configured, None)


def decoder_modules(module: Module, tower: bool = False) -> Iterator[tuple[str, Module]]:
    """As `named_modules`, without the parts that the engine does not run."""
    named = module.named_modules(remove_duplicate=False)
    return ((name, part) for name, part in named if is_used(name, tower))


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


def peft_settings(module: Module) -> Iterator[dict[str, Any]]:
    """The fields of each of its adapters' configs."""
    return (vars(c) for m in module.modules() for c in vars(m).get("peft_config", {}).values())


def inactive_adapters(module: Module) -> set[str]:
    layers: list[Any] = [layer for layer in module.modules() if "lora_A" in layer._modules]
    return {name for layer in layers for name in layer.lora_A if name not in layer.active_adapters}


def adapters_break_tie(module: Module) -> bool:
    """Whether PEFT trains the embedding or the head alone. At first, a tied pair is still equal."""
    if any(settings.get("ensure_weight_tying") for settings in peft_settings(module)):
        return False
    return any(
        is_adapted(name) and checkpoint_name(name) in (EMBEDDING, HEAD)
        for name, _ in module.named_parameters(remove_duplicate=False)
    )


def changes_to_the_base(module: Module, tower: bool = False) -> str | None:
    """Says what PEFT has done to its weights themselves, if anything."""
    for path, layer in decoder_modules(module, tower):
        if "base_layer" in layer._modules and layer.merged:
            return f"the policy's adapter is merged into {unwrapped(path)}"
        if "modules_to_save" in layer._modules and _active_copies(layer):
            return f"PEFT trains all of {unwrapped(path)} (modules_to_save)"
    return next(filter(None, map(trained_biases, peft_settings(module))), None)


def module_tensors(
    module: Module, live: bool = False, tower: bool = False
) -> dict[str, StoredTensor]:
    """By their names in a checkpoint: the weights and adapters that its forward pass would use."""
    state = {
        unwrapped(name): tensor
        for name, tensor in module.state_dict(keep_vars=live).items()
        if is_used(name, tower)
    }
    if live:
        _refuse_copies(module, state)
    scales: dict[tuple[str, str | None], float] = {}
    already_merged: set[str] = set()
    products: defaultdict[str, list[LoraProduct]] = defaultdict(list)
    for path, layer in decoder_modules(module, tower):
        # A wrapper hands attributes through, so ask for the children that only PEFT's layers have.
        children = dict(layer.named_children())
        if "token_adapter" in children:
            raise WeightError(
                f"{unwrapped(path)} has PEFT's trainable tokens, which are not supported"
            )
        if "base_layer" in children and hasattr(layer, "parameter_name"):
            for name, own in _take_parameter_adapters(state, unwrapped(path), layer, live):
                products[name].append(own)
        elif "base_layer" in children:
            scales |= _keep_active_adapters(state, unwrapped(path), layer)
            if layer.merged:
                already_merged.add(f"{unwrapped(path)}.weight")
        elif "modules_to_save" in children:
            _keep_active_copy(state, unwrapped(path), layer)

    tensors: dict[str, StoredTensor] = {}
    for name, tensor in state.items():
        if (known := checkpoint_name(name, tower)) is not None:
            tensors.update(unpacked(known, StoredTensor.of(name, tensor, live)))
    merge_scales(tensors)
    for adapter, (a, b) in take_factors(tensors).items():
        own = product_of(adapter, a, b, lambda adapter, _: scales[adapter.layer, adapter.name])
        products[f"{adapter.layer}.weight"].append(own)
    attach_products(tensors, products, already_merged)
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
    state: dict[str, Any], path: str, layer: Any, live: bool
) -> Iterator[tuple[str, LoraProduct]]:
    """LoRA on `target_parameters`: packed experts, or a router."""
    for factor, name in product("AB", layer.lora_A):
        state.pop(f"{path}.lora_{factor}.{name}.weight", None)
    adapted = f"{path}.{layer.parameter_name}"
    for name in _unmerged_adapters(path, layer):
        if name not in layer.lora_A:
            continue
        a, b = (
            StoredTensor.of(f"a LoRA factor of {adapted}", factors[name].weight, live)
            for factors in (layer.lora_A, layer.lora_B)
        )
        if layer.parameter_name == "weight":
            yield adapted, LoraProduct(a, b, layer.scaling[name], transposed=False)
        else:
            swapped = not getattr(layer, "_did_swap_in_out_features", False)
            count, scale = layer.num_experts, layer.scaling[name]
            yield from expert_products(adapted, count, a, b, scale, swapped)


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
    used = _active_copies(layer)
    for name, _ in layer.original_module.named_parameters():
        own = unwrapped(name)
        versions = {c: state.pop(f"{path}.{c}.{own}") for c in [*copies, "original_module"]}
        state[f"{path}.{own}"] = versions[used[0] if used else "original_module"]


def _active_copies(layer: Any) -> list[str]:
    active = [] if layer.disable_adapters else layer.active_adapters
    return [f"modules_to_save.{name}" for name in active if name in layer.modules_to_save]
