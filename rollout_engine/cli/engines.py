"""The engine of a command."""

from typing import TYPE_CHECKING, Any

import rollout_engine

if TYPE_CHECKING:
    from rollout_engine.engine.sync_engine import RolloutEngine


def open_engine(
    model: str,
    options: dict[str, Any],
    hf_overrides: dict[str, Any] | None,
    replicas: int | None = None,
) -> "RolloutEngine":
    """No trainer runs beside a command, so its cache may fill a GPU."""
    if replicas is not None and replicas != 1:  # a pool knows whether its replicas have whole GPUs
        return rollout_engine.ReplicaPool.from_pretrained(
            model, hf_overrides=hf_overrides, replicas=replicas, **options
        )
    # These import torch, which --help and a mistyped flag should not wait for.
    from rollout_engine.worker.backends import choose_backend
    from rollout_engine.worker.memory import memory_fraction

    config = rollout_engine.EngineConfig(**options)
    share = memory_fraction(config, owns_gpu=choose_backend(config)[1] != "cpu")
    options = options | {"memory_fraction": share}
    return rollout_engine.RolloutEngine.from_pretrained(model, hf_overrides=hf_overrides, **options)
