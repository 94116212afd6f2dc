"""Fast, reproducible rollouts for reinforcement learning on language models."""

from importlib import import_module
from pkgutil import extend_path
from typing import TYPE_CHECKING, Any

from rollout_engine.config import EngineConfig, SamplingParams
from rollout_engine.errors import (
    ArgumentError,
    ArgumentTypeError,
    CheckpointError,
    EngineStateError,
    NumericalError,
    PromptError,
    RolloutEngineError,
)
from rollout_engine.outputs import Group, GroupTensors, Progress, Rollout, Stats

if TYPE_CHECKING:
    from rollout_engine.engine import RolloutEngine
    from rollout_engine.info import system_info

__version__ = "0.1.0"

# After `pip install .`, a program run in the clone imports this folder, which lacks the extension.
__path__ = extend_path(__path__, __name__)

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "CheckpointError",
    "EngineConfig",
    "EngineStateError",
    "Group",
    "GroupTensors",
    "NumericalError",
    "Progress",
    "PromptError",
    "Rollout",
    "RolloutEngine",
    "RolloutEngineError",
    "SamplingParams",
    "Stats",
    "system_info",
]

# These import torch, which takes seconds that `rollout-engine --help` should not.
_LAZY = {"RolloutEngine": "engine", "system_info": "info"}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
