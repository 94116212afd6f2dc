"""Tells whether a model has changed, without keeping a copy of it."""

from collections import defaultdict
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from xxhash import xxh3_64_intdigest

from rollout_engine.adapters.trl.lora import adapter_of_factor, peft_layers
from rollout_engine.weights.modules import router_biases

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_WIDENED_AT_ONCE = 2**24  # elements
_ADAPTER_STATE = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")


class Fingerprint(NamedTuple):
    factors: list[int]  # LoRA's
    the_rest: tuple[list[int], list[str]]  # the other weights, and which PEFT adapters are on


def fingerprint(model: Module) -> Fingerprint:
    """Of the weights that this process holds.

    It reads the values, because torch's version counters miss a change made through `.data`.
    """
    factors: list[Tensor] = []
    others: list[Tensor] = []
    for name, parameter in chain(model.named_parameters(), router_biases(model).items()):
        values = _local_values(parameter)
        if values.numel() and not values.is_meta:
            (factors if adapter_of_factor(name) else others).append(values)
    return Fingerprint(checksums(factors), (checksums(others), adapter_state(model)))


def adapter_state(model: Module) -> list[str]:
    return [
        repr([getattr(layer, name, None) for name in _ADAPTER_STATE])
        for layer in peft_layers(model)
    ]


def checksums(tensors: list[Tensor]) -> list[int]:
    """Under LoRA this reads the base at every step, so on a CPU it takes a much faster hash."""
    by_device: defaultdict[torch.device, list[Tensor]] = defaultdict(list)
    for values in tensors:
        by_device[values.device].append(values)
    sums: list[int] = []
    for device, own in by_device.items():
        if device.type == "cpu":
            sums += (xxh3_64_intdigest(v.reshape(-1).view(torch.uint8).numpy().data) for v in own)
        else:
            generator = torch.Generator(device).manual_seed(0)
            sums += torch.stack([device_checksum(values, generator) for values in own]).tolist()
    return sums


def _local_values(parameter: Any) -> Tensor:
    shard = getattr(parameter, "ds_tensor", parameter).detach()  # ZeRO-3
    values: Tensor = shard.to_local() if hasattr(shard, "to_local") else shard  # FSDP2
    return values


def device_checksum(values: Tensor, generator: torch.Generator) -> Tensor:
    """Sums the bits of each row and each column, and adds those up with random weights.

    A single total would miss rows or columns that have changed places.
    """
    matrix = torch.atleast_2d(values).flatten(0, -2).view(_INTEGERS[values.element_size()])
    if len(matrix) == 1:  # a vector, or a flat shard, which may be too large to widen whole
        pieces = matrix[0].split(_WIDENED_AT_ONCE)
        return torch.stack([_weighted_sum(piece.long(), generator) for piece in pieces]).sum()
    row_sums, column_sums = [], matrix.new_zeros(matrix.shape[1], dtype=torch.int64)
    for rows in matrix.split(max(_WIDENED_AT_ONCE // matrix.shape[1], 1)):
        wide = rows.long()
        row_sums.append(wide.sum(1))
        column_sums += wide.sum(0)
    return _weighted_sum(torch.cat([*row_sums, column_sums]), generator)


def _weighted_sum(numbers: Tensor, generator: torch.Generator) -> Tensor:
    """Modulo 2**64. The weights are odd, so a change of any one number shows."""
    return (numbers * (torch.empty_like(numbers).random_(generator=generator) | 1)).sum()
