"""The settings that exact mode would ignore, or under which its bits would not be the engine's."""

from typing import Any

from accelerate.utils import DynamoBackend
from trl import GRPOTrainer, RLOOTrainer
from trl.distributed import DistributedBackend

from rollout_engine import EngineConfig
from rollout_engine.adapters.trl.lora import needs_merging
from rollout_engine.weights.modules import has_dropout
from rollout_engine.worker.backends import choose_backend


def obstacles_to_exact_mode(trainer: Any, config: EngineConfig) -> dict[str, object]:
    in_use = _in_the_engine(trainer, config) | _in_the_pass(trainer) | _in_the_processes(trainer)
    return {f"exact=True with {name}": used for name, used in in_use.items()}


def overrides(trainer: Any, method: str) -> bool:
    """Whether a subclass has its own version of one of TRL's methods."""
    stock = GRPOTrainer if isinstance(trainer, GRPOTrainer) else RLOOTrainer
    return getattr(type(trainer), method) is not getattr(stock, method)


def _in_the_engine(trainer: Any, config: EngineConfig) -> dict[str, object]:
    device = choose_backend(config)[1] if config.device == "auto" else config.device
    kind = trainer.accelerator.device.type
    return {
        "batch_invariant=False": not config.batch_invariant,
        "backend='reference'": config.backend == "reference",
        "dtype='auto', which lets the engine's type change": config.dtype == "auto",
        f"an engine on {device} and a trainer on {kind}": device.partition(":")[0] != kind,
    }


def _in_the_pass(trainer: Any) -> dict[str, object]:
    """Exact mode never calls the model's `forward`, so it would miss whatever changes that."""
    args, model, state = trainer.args, trainer.model, trainer.accelerator.state
    replaced = ("_get_per_token_logps_and_entropies", "_prepare_inputs")
    return {
        "dropout; set disable_dropout=True": has_dropout(model),
        "attention_dropout": getattr(model.config.get_text_config(), "attention_dropout", 0),
        "neftune_noise_alpha": args.neftune_noise_alpha,
        "cast_lm_head_to_fp32": getattr(args, "cast_lm_head_to_fp32", False),
        "use_liger_kernel": args.use_liger_kernel,
        "torch_compile": state.dynamo_plugin.backend != DynamoBackend.NO,
        "Accelerate's FP8; pass dtype='fp8'": state.mixed_precision == "fp8",
        "a quantised model, as in QLoRA": getattr(model, "is_quantized", False),
        "adapters other than plain LoRA": needs_merging(model),
    } | {f"a subclass that overrides {name}": overrides(trainer, name) for name in replaced}


def _in_the_processes(trainer: Any) -> dict[str, object]:
    accelerator = trainer.accelerator
    offload = getattr(getattr(accelerator.state, "fsdp_plugin", None), "cpu_offload", None)
    parallelism = getattr(accelerator, "parallelism_config", None)
    return {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "FSDP1; set fsdp_version=2": DistributedBackend(accelerator).fsdp_version == 1,
        "FSDP's CPU offload": type(offload).__name__ == "CPUOffloadPolicy",
        "tensor, context or sequence parallelism in the trainer": (
            parallelism and parallelism.non_data_parallel_size > 1
        ),
        "a model that transformers sharded as it loaded": getattr(
            trainer, "is_distributed_loading_by_transformers", False
        ),
    }
