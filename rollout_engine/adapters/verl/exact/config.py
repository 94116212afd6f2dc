"""What exact mode refuses of verl's configuration, and what it adds for the training workers."""

from typing import Any

from omegaconf import DictConfig, OmegaConf
from verl.trainer.ppo.utils import need_reference_policy
from verl.utils.config import omega_conf_to_dataclass

from rollout_engine.adapters.settings import refuse
from rollout_engine.adapters.verl.config import (
    FP8_LIBRARY,
    own_options,
    rollout_setting,
    settings_of,
    trainer_dtype,
    unsupported,
    uses_library,
    vllm_hf_overrides,
)

TYPES_KEY = "rollout_engine"  # in `fsdp_config.mixed_precision`, which takes any key

# Others, such as mooncake, round the weights to bf16 on their way.
_LOSSLESS_SYNCS = ("naive", "nccl", "nixl")


def configure(config: DictConfig) -> None:
    """Takes verl's whole configuration, before any worker has it."""
    roles = config.actor_rollout_ref
    rollout, model = omega_conf_to_dataclass(roles.rollout), omega_conf_to_dataclass(roles.model)
    policies = ["actor", "ref"] if need_reference_policy(config) else ["actor"]
    inexact = _of_the_run(config, model) | _of_the_rollouts(rollout, config.trainer.device)
    for role in policies:
        inexact |= _of_a_policy(role, roles[role])
    in_exact_mode = {f"{name} in exact mode": used for name, used in inexact.items()}
    refuse(unsupported(rollout, model) | in_exact_mode)

    engine = settings_of(rollout, model, trainer_dtype(config)).config
    types = {name: getattr(engine, name) for name in ("dtype", "kv_dtype", "compute_dtype")}
    for role in policies:
        key = f"{role}.fsdp_config.mixed_precision.{TYPES_KEY}"
        OmegaConf.update(roles, key, types, force_add=True)
    roles.actor.calculate_entropy = True  # verl would log it from the pass that is now skipped


def _of_the_run(config: DictConfig, model: Any) -> dict[str, object]:
    dropouts = {
        f"the model's {name}={rate} (set model.override_config.{name}=0)": rate
        for name, rate in model.hf_config.get_text_config().to_dict().items()
        if name.endswith("dropout")
    }
    return dropouts | {
        f"model.external_lib={FP8_LIBRARY} (set rollout.quantization=fp8)": (
            uses_library(model, FP8_LIBRARY)
        ),
        "model.enable_activation_offload": model.enable_activation_offload,
        "model.mtp.enable": model.mtp.enable,
        # These two need all the logits, which exact mode never holds.
        "actor.calculate_sum_pi_squared": config.actor_rollout_ref.actor.calculate_sum_pi_squared,
        "distillation.enabled": config.distillation.enabled,
    }


def _of_the_rollouts(rollout: Any, trainer_device: str) -> dict[str, object]:
    options, sync = own_options(rollout), rollout.checkpoint_engine.backend
    option = "rollout.engine_kwargs.rollout_engine"
    elsewhere = {
        f"{option}.{name}={value} with trainer.device={trainer_device}": (
            str(value).partition(":")[0] not in ("auto", trainer_device)
        )
        for name in ("device", "backend")
        if (value := options.get(name))
    }
    return elsewhere | {
        f"{option}.batch_invariant=False": options.get("batch_invariant") is False,
        f"{option}.dtype=auto": options.get("dtype") == "auto",  # it may change with an update
        f"rollout.name={rollout.name}": rollout.name != "rollout_engine",
        f"rollout.checkpoint_engine.backend={sync}": sync not in _LOSSLESS_SYNCS,
        "rollout.calculate_log_probs=False": not rollout.calculate_log_probs,
        "rollout.logprobs_mode=raw_logprobs": (
            rollout_setting(rollout, "logprobs_mode") == "raw_logprobs"
        ),
        "rollout.engine_kwargs.vllm.hf_overrides (set model.override_config)": (
            vllm_hf_overrides(rollout)
        ),
    }


def _of_a_policy(role: str, policy: DictConfig) -> dict[str, object]:
    def value(key: str) -> Any:
        return OmegaConf.select(policy, key)

    splits = ("ulysses_sequence_parallel_size", "fsdp_config.ulysses_sequence_parallel_size")
    return {f"{role}.{key} above 1": (value(key) or 1) > 1 for key in splits} | {
        f"{role}.strategy={policy.strategy} (set fsdp2)": policy.strategy != "fsdp2",
        f"{role}.fsdp_config.offload_policy (set param_offload)": (
            value("fsdp_config.offload_policy")
        ),
    }
