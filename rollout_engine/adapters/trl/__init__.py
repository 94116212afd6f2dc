"""TRL's GRPOTrainer on the engine. See docs/trl.md."""

from typing import Any

from rollout_engine import Pruner, RolloutEngine
from rollout_engine.adapters.settings import refuse, require_version
from rollout_engine.validation import wrong_type

__all__ = ["use_rollout_engine"]


def use_rollout_engine(
    trainer: Any, *, pruner: Pruner | None = None, **options: Any
) -> RolloutEngine:
    """Makes a `GRPOTrainer` generate with an engine, and returns that. Call it before `train`.

    `options` are `EngineConfig`'s, with `refresh`, `lenience` and `allow_fp8_mismatch`.
    """
    require_version("trl", "1.16", "1.21")
    from trl import GRPOTrainer

    from rollout_engine.adapters.trl.generation import Generation
    from rollout_engine.adapters.trl.pruning import PruningInTheLoss

    if not isinstance(trainer, GRPOTrainer):
        raise wrong_type("trainer", "a GRPOTrainer", trainer)
    if not isinstance(pruner, Pruner | None):
        raise wrong_type("pruner", "a Pruner", pruner)
    args, loss = trainer.args, trainer.loss_type
    per_sequence = args.vllm_importance_sampling_mode.startswith("sequence")
    refuse(
        {
            "a trainer that has a generation engine already; leave use_vllm off": trainer.use_vllm,
            "rollout_func, which would bypass it": trainer.rollout_func,
            "vllm_structured_outputs_regex": args.vllm_structured_outputs_regex,
            "loss_type='vespo' with a vllm_importance_sampling_mode for sequences": (
                loss == "vespo" and args.vllm_importance_sampling_correction and per_sequence
            ),
            f"a pruner with loss_type={loss!r}": pruner and loss in ("bnpo", "vespo"),
            "a pruner with tools": pruner and trainer.tools,
        }
    )
    generation = Generation(trainer, pruner, options)
    if pruner:
        PruningInTheLoss(trainer, generation, pruner).install()
    # TRL syncs weights, and corrects for the sampler, only on the path that it has for vLLM.
    trainer.use_vllm, trainer.vllm_mode = True, "colocate"
    trainer.vllm_generation, trainer._last_loaded_step = generation, -1
    return generation.engine
