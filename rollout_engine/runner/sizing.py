"""Turns an engine's options into the sizes that it runs with."""

from rollout_engine.config import EngineConfig
from rollout_engine.errors import ArgumentError
from rollout_engine.host import usable_memory
from rollout_engine.kernels.layout import PAGE_SIZE, pages_for
from rollout_engine.models.spec import ModelSpec
from rollout_engine.scheduling.scheduler import Limits

_MAX_RUNNING = 256
_MAX_STEP_TOKENS = 1024
_PREFIX_CACHE_BYTES = 96 << 20
_MAX_PAGES = 2**31 // PAGE_SIZE - 1  # slots are 32-bit


def context_length(config: EngineConfig, spec: ModelSpec) -> int:
    if config.max_model_len is None:
        return spec.context
    longest = max(spec.context, spec.rope.scaled_context)
    if config.max_model_len > longest:
        raise ArgumentError(
            f"max_model_len is {config.max_model_len}, but the model's context is {longest}"
        )
    return config.max_model_len


def scheduler_limits(config: EngineConfig, spec: ModelSpec, context: int) -> Limits:
    token_bytes, memory = spec.cache_shape.bytes_per_token, usable_memory()
    max_running = config.max_running or _MAX_RUNNING
    idle_tokens = config.prefix_cache_tokens
    if idle_tokens is None:
        idle_tokens = _PREFIX_CACHE_BYTES // token_bytes

    if config.kv_cache_tokens is None:
        tokens = min(
            int(config.memory_fraction * memory) // token_bytes,
            2 * max_running * (context + PAGE_SIZE) + idle_tokens,  # more would never be touched
        )
    elif config.kv_cache_tokens * token_bytes <= memory:
        tokens = config.kv_cache_tokens
    else:
        raise ArgumentError(
            f"kv_cache_tokens is {config.kv_cache_tokens}, but this machine's "
            f"{memory / 2**30:.1f} GiB hold at most {memory // token_bytes} tokens of this model"
        )
    pages = min(max(1, pages_for(tokens)), _MAX_PAGES)
    step_tokens = config.max_step_tokens or max(_MAX_STEP_TOKENS, max_running)
    return Limits(
        pages=pages,
        idle_pages=idle_tokens // PAGE_SIZE,
        max_running=max_running,
        max_step_tokens=min(step_tokens, pages * PAGE_SIZE),
    )
