"""Runs whenever verl is imported, and verl hides its errors. So it only registers names."""

import os
from importlib import import_module
from typing import Any

if os.environ.get("VERL_PLATFORM") == "cpu":
    import_module("rollout_engine.adapters.verl.cpu")  # before verl's modules ask for the platform

from verl.workers.rollout.base import _ROLLOUT_REGISTRY
from verl.workers.rollout.replica import RolloutReplicaRegistry


def _replica_class() -> Any:
    return import_module("rollout_engine.adapters.verl.replica").Replica


RolloutReplicaRegistry.register("rollout_engine", _replica_class)
_ROLLOUT_REGISTRY["rollout_engine", "async"] = "rollout_engine.adapters.verl.adapter.Adapter"
