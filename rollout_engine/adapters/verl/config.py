"""Our settings from verl's."""

import re
from typing import Any

import ray

from rollout_engine.adapters.settings import Settings, refuse, require_version

require_version("verl", "0.9.1", "0.10")

FP8_LIBRARY = "rollout_engine.adapters.verl.fp8"
FP8_REMEDY = f"Set model.external_lib={FP8_LIBRARY} and actor.strategy=fsdp2"
_HARMLESS_OVERRIDE = re.compile(
    r"_implementation|dropout|pdrop|_token_id|use_cache|router|max_position|^moe_config|^model_config"
)


def settings_of(rollout: Any, model: Any) -> Settings:
    """From `actor_rollout_ref.rollout` and `actor_rollout_ref.model`."""
    overrides = {**model.override_config, **model.override_config.get("model_config", {})}
    has_lora = model.lora_rank or model.lora_adapter_path or model.lora.get("rank")
    options = dict(rollout.engine_kwargs.get("rollout_engine") or {})
    parallel = (f"{kind}_parallel_size" for kind in ("data", "pipeline_model", "expert"))
    known_mode = rollout.logprobs_mode in (None, "processed_logprobs", "raw_logprobs")
    known_format = rollout.quantization in (None, "fp8")
    refuse(
        {f"rollout.{name} above 1": getattr(rollout, name) > 1 for name in parallel}
        | {
            f"rollout.quantization={rollout.quantization}": not known_format,
            f"rollout.logprobs_mode={rollout.logprobs_mode}": not known_mode,
            "rollout.full_determinism": rollout.full_determinism,
            "rollout.prometheus": rollout.prometheus.enable,
            "model.mtp.enable_rollout": model.mtp.enable and model.mtp.enable_rollout,
            "LoRA without model.lora.merge=True": has_lora and not model.lora.get("merge"),
            "tensor_parallel_size in engine_kwargs; set rollout.tensor_model_parallel_size": (
                "tensor_parallel_size" in options
            ),
        }
        | {f"model.override_config.{key}": not _HARMLESS_OVERRIDE.search(key) for key in overrides}
    )
    fp8 = rollout.quantization or FP8_LIBRARY in str(model.external_lib)
    derived = {
        "dtype": "fp8" if fp8 else rollout.dtype,
        "tensor_parallel_size": rollout.tensor_model_parallel_size,
        "device_fraction": rollout.gpu_memory_utilization,
        "max_model_len": rollout.max_model_len,
        "max_running": rollout.max_num_seqs,
        "cuda_graphs": not rollout.enforce_eager,
        "routed_experts": rollout.enable_rollout_routing_replay,
        "seed": rollout.seed,
    }
    settings = Settings(options, derived)
    settings.check_fp8(FP8_LIBRARY in str(model.external_lib), FP8_REMEDY)
    return settings


def server_name(replica_rank: int) -> str:
    """By which a training worker finds its server. Jobs may share a Ray namespace."""
    return f"rollout_engine_{ray.get_runtime_context().get_job_id()}_{replica_rank}"
