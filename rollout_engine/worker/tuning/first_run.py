"""Checks and tunes the kernels when a GPU first meets a model, and remembers the result."""

import os
import threading
from collections.abc import Hashable
from dataclasses import fields

import torch

from rollout_engine.config import EngineConfig
from rollout_engine.errors import CHECK_VARIABLE, ArgumentError
from rollout_engine.kernels.cuda.target import Target
from rollout_engine.kernels.quantised import unquantised_dtype
from rollout_engine.models.spec import ModelSpec
from rollout_engine.worker.memory import cache_dtype
from rollout_engine.worker.tuning import cache
from rollout_engine.worker.tuning.suite import Suite
from rollout_engine.worker.tuning.tuner import tune

_NOT_SIZES = ("rope", "other_ropes", "context", "part_of")
_SIZES = [field.name for field in fields(ModelSpec) if field.name not in _NOT_SIZES]

_known: dict[Hashable, dict[str, str]] = {}  # exact mode comes here in every call
_lock = threading.Lock()  # probes that ran side by side would spoil each other's timings


def check_and_tune(
    target: Target,
    config: EngineConfig,
    spec: ModelSpec,
    dtype: torch.dtype,
    exact_mode: bool = False,
) -> None:
    """Gives `target` its choices, or raises `KernelError`. Only a pass is remembered."""
    if not _is_wanted(target.device):
        return
    choices = _choices(target, config, spec, dtype, Suite.ENGINE)
    if exact_mode:  # which has an engine's kernels, and some more
        choices = _choices(target, config, spec, dtype, Suite.EXACT_MODE) | choices
    target.choices = choices


def check_and_tune_lora(
    target: Target, config: EngineConfig, spec: ModelSpec, dtype: torch.dtype
) -> None:
    """The same for the kernels of adapters, which an engine without any never compiles."""
    if _is_wanted(target.device):
        choices = _choices(target, config, spec, dtype, Suite.LORA)
        target.choices = {**choices, **target.choices}


def _choices(
    target: Target, config: EngineConfig, spec: ModelSpec, dtype: torch.dtype, suite: Suite
) -> dict[str, str]:
    kv_dtype = cache_dtype(config, unquantised_dtype(dtype))
    model = (dtype, kv_dtype, config.batch_invariant, suite.name, _sizes(spec))
    if (target.device, model) not in _known:
        with _lock:
            key = cache.key_for(target, repr(model))
            choices = _known.get((target.device, model), cache.load(key))
            if choices is None:
                choices = tune(target, config, spec, dtype, suite).choices
                cache.store(key, choices)
            _known[target.device, model] = choices
    return _known[target.device, model]


def _sizes(spec: ModelSpec) -> tuple[Hashable, ...]:
    """All of a model that its kernels depend on."""
    part = spec.part_of and (_sizes(spec.part_of.whole), spec.part_of.rank, spec.part_of.ranks)
    return (*(getattr(spec, name) for name in _SIZES), part)


def _is_wanted(device: torch.device) -> bool:
    """By default, not in the interpreter."""
    setting = os.environ.get(CHECK_VARIABLE, "")
    if setting not in ("", "0", "1"):
        raise ArgumentError(f"{CHECK_VARIABLE} is {setting!r}; it must be 0 or 1")
    return setting == "1" if setting else device.type == "cuda"
