"""Checks that the weights fit in memory in another type, before any of them is replaced."""

import socket
from collections.abc import Sequence
from dataclasses import dataclass

from rollout_engine.config import EngineConfig
from rollout_engine.host import available_memory
from rollout_engine.runner.sizing import Room, weight_budget


@dataclass(frozen=True)
class Growth:
    """Of one copy of a model on a CPU, with all its ranks."""

    bytes_before: int
    bytes_after: int
    budget_bytes: int | None
    host: str
    available_bytes: int  # to all the copies on that host

    @classmethod
    def here(cls, before: int, after: int, config: EngineConfig, room: Room) -> "Growth":
        budget = weight_budget(config, room)
        return cls(before, after, budget, socket.gethostname(), available_memory())


def shortage(growths: Sequence[Growth]) -> str | None:
    """Why they do not fit, or None if they do."""
    for growth in growths:
        if growth.budget_bytes is not None and growth.bytes_after > growth.budget_bytes:
            return (
                f"they take {_size(growth.bytes_after)}, and device_fraction allows them "
                f"{_size(growth.budget_bytes)} of memory"
            )
        needed = sum(g.bytes_after - g.bytes_before for g in growths if g.host == growth.host)
        if needed > growth.available_bytes:
            return (
                f"they need {_size(needed)} more memory, and {growth.host} has "
                f"{_size(growth.available_bytes)} available"
            )
    return None


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**20:,.1f} MiB"
