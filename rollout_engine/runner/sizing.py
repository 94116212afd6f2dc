"""Turns an engine's options into the sizes that it runs with."""

from dataclasses import dataclass, replace

import torch

from rollout_engine.config import EngineConfig
from rollout_engine.errors import ArgumentError
from rollout_engine.host import usable_memory
from rollout_engine.kernels.dtypes import named_dtype
from rollout_engine.kernels.layout import PAGE_SIZE, pages_for
from rollout_engine.models.blueprint import Blueprint
from rollout_engine.models.spec import ModelSpec
from rollout_engine.scheduling.limits import Limits

_MAX_PAGES = 2**31 // PAGE_SIZE - 1  # slots are 32-bit
_MOST_DEFAULT_SWAP_BYTES = 4 << 30  # all of it is pinned when the engine is made, which takes time


@dataclass(frozen=True)
class Room:
    """A device's memory for the cache, and the defaults that suit it."""

    total_bytes: int
    free_bytes: int  # for the cache
    token_bytes: int
    prefix_cache_bytes: int
    max_running: int
    max_step_tokens: int
    fixed_rows: float  # a first guess at where arithmetic overtakes reading the weights
    swap_bytes: int
    flops_per_swapped_byte: float  # the arithmetic that takes as long as moving a byte
    # The weights and the working memory on this device. The CPU back end counts only weights.
    taken_bytes: int | None = None

    @classmethod
    def of_host(cls, memory: int, token_bytes: int) -> "Room":
        return cls(
            memory,
            memory,
            token_bytes,
            96 << 20,
            max_running=256,
            max_step_tokens=1024,
            fixed_rows=6,
            swap_bytes=0,  # the same memory does more in the pool
            flops_per_swapped_byte=200e9 / 10e9,
        )

    @classmethod
    def of_gpu(cls, memory: int, token_bytes: int) -> "Room":
        """Its pool is taken whole, so cached prefixes may as well fill it."""
        return cls(
            memory,
            memory,
            token_bytes,
            memory,
            max_running=1024,
            max_step_tokens=8192,
            fixed_rows=200,
            # Eight ranks may share a host, and torch pins memory in powers of two.
            swap_bytes=min(1 << (usable_memory() // 16).bit_length() - 1, _MOST_DEFAULT_SWAP_BYTES),
            flops_per_swapped_byte=400e12 / 25e9,
        )

    @staticmethod
    def tightest(rooms: "list[Room]") -> "Room":
        """One that fits in each. The device with least free need not be the one that holds most."""
        return replace(
            min(rooms, key=lambda room: room.free_bytes),
            total_bytes=min(room.total_bytes for room in rooms),
            taken_bytes=max(rooms, key=lambda room: room.taken_bytes or 0).taken_bytes,
        )

    def shared_by(self, ranks: int) -> "Room":
        """Where all ranks keep their parts in the same memory."""
        taken = self.taken_bytes and self.taken_bytes * ranks
        return replace(self, token_bytes=self.token_bytes * ranks, taken_bytes=taken)

    def step_tokens_for(self, config: EngineConfig) -> int:
        return config.max_step_tokens or max(self.max_step_tokens, config.max_running or 0)


def cache_dtype(config: EngineConfig, default: torch.dtype) -> torch.dtype:
    return (
        named_dtype(config.kv_dtype) if config.kv_dtype and config.kv_dtype != "auto" else default
    )


def context_length(config: EngineConfig, spec: ModelSpec) -> int:
    if config.max_model_len is None:
        return spec.context
    longest = spec.longest_context
    if config.max_model_len > longest:
        raise ArgumentError(
            f"max_model_len is {config.max_model_len}, but the model's context is {longest}"
        )
    return config.max_model_len


def memory_fraction(config: EngineConfig, owns_gpu: bool = False) -> float:
    """By default, half of the memory is left for a trainer. 1 takes whatever is free."""
    if config.memory_fraction is not None:
        return config.memory_fraction
    return 1.0 if owns_gpu or config.device_fraction is not None else 0.5


def scheduler_limits(
    config: EngineConfig, room: Room, blueprint: Blueprint, context: int
) -> Limits:
    max_running = config.max_running or room.max_running
    most_tokens = room.free_bytes // room.token_bytes
    idle_tokens = config.prefix_cache_tokens
    if idle_tokens is None:
        idle_tokens = room.prefix_cache_bytes // room.token_bytes

    if config.kv_cache_tokens is None:
        allowed = min(_allowed_bytes(config, room, blueprint), room.free_bytes)
        tokens = min(
            allowed // (room.token_bytes * PAGE_SIZE) * PAGE_SIZE,
            2 * max_running * (context + PAGE_SIZE) + idle_tokens,  # more would never be touched
        )
    elif config.kv_cache_tokens <= most_tokens:
        tokens = config.kv_cache_tokens
    else:
        raise ArgumentError(
            f"kv_cache_tokens is {config.kv_cache_tokens}, but the {room.free_bytes / 2**30:.1f} "
            f"GiB that the cache can have hold at most {most_tokens} tokens of this model"
        )
    pages = min(max(1, pages_for(tokens)), _MAX_PAGES)
    return Limits(
        pages=pages,
        idle_pages=min(idle_tokens // PAGE_SIZE, pages),
        max_running=max_running,
        max_step_tokens=min(room.step_tokens_for(config), pages * PAGE_SIZE),
        chunk_tokens=config.chunk_tokens,
        swap_pages=_swap_pages(config, room, pages),
        swap_from=_swap_from(room, blueprint.spec),
    )


def weight_budget(config: EngineConfig, room: Room) -> int | None:
    """The most that `device_fraction` allows a CPU's weights, beside one page of the cache."""
    if config.device_fraction is None or config.kv_cache_tokens is not None:
        return None
    return int(config.device_fraction * room.total_bytes) - room.token_bytes * PAGE_SIZE


def _allowed_bytes(config: EngineConfig, room: Room, blueprint: Blueprint) -> int:
    allowed = int(memory_fraction(config) * room.total_bytes)
    if config.device_fraction is None:
        return allowed
    budget = int(config.device_fraction * room.total_bytes)
    taken = room.taken_bytes or blueprint.nbytes
    if budget < taken + room.token_bytes * PAGE_SIZE:
        what = (
            "the weights and a step's working memory" if room.taken_bytes else "the weights alone"
        )
        raise ArgumentError(
            f"device_fraction={config.device_fraction:g}, a trainer's gpu_memory_utilization, is "
            f"{budget / 2**30:.1f} GiB, but {what} take {taken / 2**30:.1f} GiB, which leaves "
            "no room for the cache"
        )
    if config.dtype == "auto" and not room.taken_bytes:  # on a CPU, an update may widen them
        widened = replace(blueprint, dtype=torch.float32).nbytes
        taken = widened if widened <= (weight_budget(config, room) or 0) else taken
    return min(allowed, budget - taken)


def _swap_pages(config: EngineConfig, room: Room, pool_pages: int) -> int:
    if config.swap_tokens is None:
        return min(room.swap_bytes // (room.token_bytes * PAGE_SIZE), pool_pages)
    memory = usable_memory()
    if room.swap_bytes:  # on a GPU each rank pins its own, and torch pins in powers of two
        memory = 1 << (memory // config.tensor_parallel_size).bit_length() - 1
    if config.swap_tokens > (most := memory // room.token_bytes):
        raise ArgumentError(
            f"swap_tokens is {config.swap_tokens}, but the host's memory holds at most {most} "
            "tokens of this model"
        )
    return pages_for(config.swap_tokens)


def _swap_from(room: Room, spec: ModelSpec) -> int:
    """The length from which a prefill costs more than moving its pages out and in again."""
    shape = spec.cache_shape
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    weights = spec.hidden_size * (2 * queries + 2 * keys + 3 * spec.active_features)
    # In FLOPs a token and layer: the products take 2 * weights, and attention 2 * queries * length.
    moving = 2 * room.token_bytes / shape.layers * room.flops_per_swapped_byte
    return max(0, int((moving - 2 * weights) / (2 * queries)))
