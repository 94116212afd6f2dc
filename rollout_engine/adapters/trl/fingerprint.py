"""Tells whether a model has changed, without keeping a copy of it."""

from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from rollout_engine.weights.modules import router_biases

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ADAPTER_STATE = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")


def fingerprint(model: Module) -> tuple[object, ...]:
    """Of the weights that this process holds, and of which PEFT adapters are on.

    It reads the values, because torch's version counters miss a change made through `.data`.
    """
    sums: dict[torch.device, list[Tensor]] = {}
    generators: dict[torch.device, torch.Generator] = {}
    for parameter in chain(model.parameters(), router_biases(model).values()):
        values = _local_values(parameter)
        if values.is_meta or not values.numel():
            continue
        if values.device not in generators:
            generators[values.device] = torch.Generator(values.device).manual_seed(0)
        sums.setdefault(values.device, []).append(_checksum(values, generators[values.device]))
    return [torch.stack(part).tolist() for part in sums.values()], adapter_state(model)


def adapter_state(model: Module) -> list[str]:
    layers = (layer for layer in model.modules() if hasattr(type(layer), "disable_adapters"))
    return [
        repr([getattr(layer, name, None) for name in _ADAPTER_STATE])
        for layer in layers
        if not callable(layer.disable_adapters)  # a transformers model has a method of that name
    ]


def _local_values(parameter: Any) -> Tensor:
    shard = getattr(parameter, "ds_tensor", parameter).detach()  # ZeRO-3
    values: Tensor = shard.to_local() if hasattr(shard, "to_local") else shard  # FSDP2
    return values


def _checksum(values: Tensor, generator: torch.Generator) -> Tensor:
    """Sums the bits of each row and each column, and adds those up with random weights.

    A single total would miss rows or columns that have changed places.
    """
    matrix = torch.atleast_2d(values).flatten(0, -2).view(_INTEGERS[values.element_size()])
    at_once = 2**18 if values.is_cpu else 2**24  # bounds the widened copy
    if len(matrix) == 1:  # a vector, or a flat shard, which may be too large to widen whole
        pieces = matrix[0].split(at_once)
        return torch.stack([_weighted_sum(piece.long(), generator) for piece in pieces]).sum()
    row_sums, column_sums = [], matrix.new_zeros(matrix.shape[1], dtype=torch.int64)
    for rows in matrix.split(max(at_once // matrix.shape[1], 1)):
        wide = rows.long()
        row_sums.append(wide.sum(1))
        column_sums += wide.sum(0)
    return _weighted_sum(torch.cat([*row_sums, column_sums]), generator)


def _weighted_sum(numbers: Tensor, generator: torch.Generator) -> Tensor:
    """Modulo 2**64. The weights are odd, so a change of any one number shows."""
    return (numbers * (torch.empty_like(numbers).random_(generator=generator) | 1)).sum()
