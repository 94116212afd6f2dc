"""Loads, replaces and unloads LoRA adapters. The base weights stay as they are."""

import os
from collections.abc import Mapping
from typing import Any, TypeAlias

from torch import Tensor
from torch.nn import Module

from rollout_engine.adapter_slots import POLICY
from rollout_engine.config import adapter_name
from rollout_engine.engine.core import EngineCore
from rollout_engine.errors import ArgumentError, WeightError
from rollout_engine.kernels.lora import AdapterFactors
from rollout_engine.profiling import phase
from rollout_engine.validation import wrong_type
from rollout_engine.weights.adapter import read_adapter
from rollout_engine.weights.incoming import IncomingWeights
from rollout_engine.weights.modules import inactive_adapters
from rollout_engine.weights.pretrained import existing_folder, read_saved_adapter

AdapterSource: TypeAlias = Module | str | os.PathLike[str] | Mapping[str, Tensor]


def load_adapter(core: EngineCore, name: str, source: AdapterSource, peft_config: Any) -> None:
    name = adapter_name("name", name)
    core.check_open()
    if isinstance(source, str | os.PathLike):
        source, peft_config = adapter_in_folder(source)
    if not isinstance(source, Module | Mapping):
        raise wrong_type("source", "a PEFT model, its folder, or its state dict", source)
    if isinstance(source, Module) and name != POLICY and name in inactive_adapters(source):
        raise WeightError(
            f"the model's own adapter {name!r} is not active, so another would be loaded under its "
            f"name; call set_adapter({name!r}) first"
        )
    incoming = IncomingWeights(core.model.config, peft_config)
    incoming.view(source)
    factors = read_adapter(incoming.take_adapter(core.model.base_weights))
    with core.lock.hold():
        changes_a_policy = name == POLICY or name in core.model.adapters
        write_adapter(core, name, factors)
        if changes_a_policy:
            core.change_version(core.version + 1, keep_kv=False)


def unload_adapter(core: EngineCore, name: str) -> None:
    name, adapters = adapter_name("name", name), core.model.adapters
    with core.lock.hold():
        core.check_open()
        if name not in adapters:
            raise ArgumentError(f"no adapter named {name!r} is loaded")
        if name == POLICY:
            write_adapter(core, name, {})
            core.change_version(core.version + 1, keep_kv=False)
        else:
            core.quiesce()
            adapters.remove(core.model.executor, name)


def write_adapter(core: EngineCore, name: str, factors: AdapterFactors) -> None:
    """The caller holds the lock, and changes the version if rollouts may have used the last."""
    core.check_open()
    if cause := core.model.adapters.slots.base_is_lost:
        raise WeightError(
            f"an adapter needs its base model, but {cause}. Call update_weights with the whole "
            "model instead"
        )
    with phase("write adapter"):
        core.quiesce()
        core.model.adapters.write(core.model.executor, name, factors)


def adapter_in_folder(path: str | os.PathLike[str]) -> tuple[dict[str, Tensor], Mapping[str, Any]]:
    """Its state dict and its config."""
    settings, tensors = read_saved_adapter(existing_folder(path))
    return {name: stored.read() for name, stored in tensors.items()}, settings
