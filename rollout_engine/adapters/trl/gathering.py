"""Reads some of a model's parameters whole and unmerged, however they are sharded."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn import Module

NamedTensors = Iterator[tuple[str, Tensor]]
Wanted = Callable[[str], bool]  # takes the name of a parameter, or of a module


def gathered(model: Module, wanted: Wanted, backend: Any, device: torch.device) -> NamedTensors:
    """Each tensor is valid until the next is asked for. Every process must ask for them all.

    `backend` is TRL's DistributedBackend. The names keep PEFT's and FSDP's wrappers.
    """
    if isinstance(model, FullyShardedDataParallel):
        yield from _of_fsdp1(model, wanted)
        return
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if not wanted(name):
            continue
        if hasattr(parameter, "full_tensor"):  # FSDP2, which may have offloaded the shard
            shard: Any = parameter.detach().to(device)
            yield name, shard.full_tensor()
        else:
            with backend.gather_params([parameter]):  # ZeRO-3
                yield name, parameter.data


def _of_fsdp1(model: Module, wanted: Wanted) -> NamedTensors:
    """FSDP1 gathers all of a wrapper's parameters at once, and only then do they have names."""
    for path, wrapper in model.named_modules():
        if not isinstance(wrapper, FullyShardedDataParallel):
            continue
        parts = dict(_held_modules(wrapper, path))
        if not any(map(wanted, parts)):
            continue
        with FullyShardedDataParallel.summon_full_params(wrapper, recurse=False, writeback=False):
            for prefix, part in parts.items():
                own = part.named_parameters(prefix, recurse=False)
                yield from ((name, parameter.data) for name, parameter in own if wanted(name))


def _held_modules(module: Module, path: str) -> Iterator[tuple[str, Module]]:
    """Those below it, down to the next of FSDP1's wrappers."""
    for name, child in module.named_children():
        if not isinstance(child, FullyShardedDataParallel):
            own_path = f"{path}.{name}".removeprefix(".")
            yield own_path, child
            yield from _held_modules(child, own_path)
