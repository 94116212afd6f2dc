"""TRL's GRPOTrainer and RLOOTrainer on the engine. See docs/trainers.md.

Importing this delays the start of colocated vLLM in those trainers until they first use it, so
that one with `use_vllm=True` can be built and then handed to `use_rollout_engine`.
"""

from contextlib import suppress
from typing import Any

from rollout_engine import ArgumentError, Pruner, RolloutEngine
from rollout_engine.adapters.settings import require_version
from rollout_engine.validation import boolean, wrong_type

__all__ = ["use_rollout_engine"]

_VERSIONS = ("trl", "1.16", "1.21")


def use_rollout_engine(
    trainer: Any, *, exact: bool = False, pruner: Pruner | None = None, **options: Any
) -> RolloutEngine:
    """Makes a `GRPOTrainer` or an `RLOOTrainer` generate with an engine, and returns that.

    Call it before `train`. `options` are `EngineConfig`'s, with `refresh`, `lenience` and
    `allow_fp8_mismatch`. With `exact`, the trainer's own passes run in exact mode: they have the
    rollouts' bits, and compute each shared prompt once.
    """
    require_version(*_VERSIONS)
    from trl import GRPOTrainer, RLOOTrainer

    from rollout_engine.adapters.trl.exact_pass import ExactPass
    from rollout_engine.adapters.trl.generation import Generation
    from rollout_engine.adapters.trl.old_logprobs import OldLogprobs
    from rollout_engine.adapters.trl.pruning import PruningInTheLoss
    from rollout_engine.adapters.trl.ratios import MeasuredRatios
    from rollout_engine.adapters.trl.siblings import SiblingsTogether
    from rollout_engine.adapters.trl.translation import engine_settings, refuse_unsupported

    if not isinstance(trainer, GRPOTrainer | RLOOTrainer):
        raise wrong_type("trainer", "a GRPOTrainer or an RLOOTrainer", trainer)
    if not isinstance(pruner, Pruner | None):
        raise wrong_type("pruner", "a Pruner", pruner)
    settings = engine_settings(trainer, options, boolean("exact", exact))
    refuse_unsupported(trainer, pruner, settings.config, exact)
    generation = Generation(trainer, pruner, settings, exact)
    generation.install()
    if pruner:
        PruningInTheLoss(trainer, generation, pruner).install()
    if exact:  # each of these wraps the trainer's methods as the one before has left them
        ExactPass(trainer, generation.engine).install()
        OldLogprobs(trainer, generation).install()
        MeasuredRatios(trainer).install()
        SiblingsTogether(trainer).install()
    return generation.engine


with suppress(ArgumentError):  # `use_rollout_engine` reports a missing or untested TRL
    require_version(*_VERSIONS)
    from rollout_engine.adapters.trl.lazy_vllm import LazyVLLM

    LazyVLLM.install()
