"""The fields that vLLM's and SGLang's weight routes have in common."""

import re
from typing import Any

import torch

from rollout_engine.errors import ArgumentError
from rollout_engine.server.errors import bad_field
from rollout_engine.server.fields import Fields, text
from rollout_engine.server.packing import TensorSpec
from rollout_engine.server.weight_group import Rendezvous
from rollout_engine.validation import MAX_INT32, choice, integer, items

MAX_TENSORS = 2**20
MAX_NAME_CHARACTERS = 4096
_MAX_WORLD_SIZE = 2**16
_MAX_DIMENSIONS = 8
# The engine says which it can take. With the others, it can at least finish the broadcast.
_DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}


def take_rendezvous(fields: Fields, name: str | None) -> Rendezvous:
    world_size = fields.require("world_size", integer, 2, _MAX_WORLD_SIZE)
    return Rendezvous(
        address=fields.require("master_address", short_text).strip("[]"),
        port=fields.require("master_port", _port),
        rank=fields.require("rank_offset", integer, 1, world_size - 1),
        world_size=world_size,
        backend=fields.take("backend", choice, ("nccl", "gloo"), default="nccl"),
        name=name,
    )


def take_specs(fields: Fields, dtypes_field: str) -> list[TensorSpec]:
    names = fields.require("names", _each, short_text)
    dtypes = fields.require(dtypes_field, _each, _dtype)
    shapes = fields.require("shapes", _each, _shape)
    if not len(names) == len(dtypes) == len(shapes) > 0:
        reason = f"must have at least one entry, and as many as {dtypes_field} and shapes"
        raise bad_field(fields.full_name("names"), reason)
    return list(map(TensorSpec, names, dtypes, shapes))


def short_text(name: str, value: Any) -> str:
    if not 0 < len(text(name, value)) <= MAX_NAME_CHARACTERS or not value.isprintable():
        raise ArgumentError(f"{name} must have 1 to {MAX_NAME_CHARACTERS:,} printable characters")
    return str(value)


def _port(name: str, value: Any) -> int:
    """AReaL sends it as a string."""
    is_digits = isinstance(value, str) and re.fullmatch("[0-9]{1,5}", value)
    return integer(name, int(value) if is_digits else value, 1, 2**16 - 1)


def _each(name: str, value: Any, check: Any) -> list[Any]:
    return [check(f"{name}[{i}]", item) for i, item in enumerate(items(name, value, MAX_TENSORS))]


def _dtype(name: str, value: Any) -> torch.dtype:
    if (dtype := _DTYPES.get(text(name, value).removeprefix("torch."))) is None:
        raise ArgumentError(f"{name} must name one of torch's types, got {value[:40]!r}")
    return dtype


def _shape(name: str, value: Any) -> tuple[int, ...]:
    return tuple(integer(name, size, 1, MAX_INT32) for size in items(name, value, _MAX_DIMENSIONS))
