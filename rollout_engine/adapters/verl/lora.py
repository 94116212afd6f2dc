"""How a verl run's LoRA reaches the engine: as an adapter alone, or with the whole model."""

import json
from pathlib import Path
from typing import Any

from verl.utils.fs import copy_to_local

MERGE_REMEDY = "set model.lora.merge=True"


def has_lora(model: Any) -> bool:
    """FSDP reads `lora_rank`, and Megatron `lora.rank`."""
    return bool(model.lora_rank or model.lora_adapter_path or model.lora.get("rank"))


def syncs_adapter_alone(model: Any) -> bool:
    """verl then sends the base at most once, and never unless `load_format` is `dummy`."""
    return has_lora(model) and not model.lora.get("merge")


def peft_config_of(model: Any) -> dict[str, Any]:
    """The scales and the targets of an FSDP actor's adapter."""
    if not model.lora_adapter_path:
        return {"lora_alpha": model.lora_alpha, "target_modules": model.target_modules}
    folder = copy_to_local(model.lora_adapter_path, use_shm=model.use_shm)
    return dict(json.loads(Path(folder, "adapter_config.json").read_text()))


def adapts_embedding_or_head(model: Any) -> bool:
    """If they are tied, verl merges the adapter into both, though its actor applies it to one."""
    targets = str(peft_config_of(model).get("target_modules")) if has_lora(model) else ""
    return "embed_tokens" in targets or "lm_head" in targets
