"""Opens the model that verl trains, whose configuration may differ from its checkpoint's."""

import re
from typing import Any

from transformers import AutoConfig
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.config import HFModelConfig

from rollout_engine import ArgumentError, RolloutEngine
from rollout_engine.adapters.settings import Settings, refuse
from rollout_engine.adapters.verl.config import vllm_hf_overrides

# These concern training or bookkeeping. verl takes the special ids from its tokenizer.
_NOT_OF_A_ROLLOUT = re.compile(
    r"_implementation|dropout|pdrop|_token_id$|use_cache|router|^moe_config$|dtype$"
    r"|^_name_or_path$|^transformers_version$|^architectures$"
)


def open_engine(rollout: Any, model: Any, settings: Settings) -> tuple[RolloutEngine, int | None]:
    """Also gives the end token of verl's tokenizer, which need not be the checkpoint's."""
    model = omega_conf_to_dataclass(model, HFModelConfig)
    overrides = _changed_fields(model) | vllm_hf_overrides(rollout)
    engine = RolloutEngine.from_pretrained(
        model.local_path, hf_overrides=overrides, **settings.engine_options
    )
    _check_budget(rollout, engine, settings)
    if engine.tokenizer is not None and model.tokenizer_path != model.path:
        # The engine never draws an id that the checkpoint's tokenizer lacks.
        differs = engine.tokenizer.get_vocab() != model.tokenizer.get_vocab()
        refuse({"model.tokenizer_path with other tokens than model.path has": differs})
    return engine, model.tokenizer.eos_token_id


def _changed_fields(model: Any) -> dict[str, Any]:
    """What `override_config` and `hf_config_path` have changed, as verl's own model sees it."""
    stored = AutoConfig.from_pretrained(model.local_path, trust_remote_code=False).to_dict()
    changed = {
        name: value
        for name, value in model.hf_config.to_dict().items()
        if value != stored.get(name) and not _NOT_OF_A_ROLLOUT.search(name)
    }
    asked = model.override_config.get("model_config", model.override_config)
    refuse(
        {
            f"model.override_config.{name}, which is no field of the model's configuration": True
            for name in (changed.keys() & asked.keys()) - stored.keys()
        }
    )
    if asked.get("eos_token_id") is not None:
        changed["eos_token_id"] = asked["eos_token_id"]
    return changed


def _check_budget(rollout: Any, engine: RolloutEngine, settings: Settings) -> None:
    context, needed = engine.config.max_model_len, rollout.prompt_length + rollout.response_length
    if context is not None and context < needed:
        limit = "model.override_config.max_position_embeddings"
        raise ArgumentError(
            f"rollout.prompt_length ({rollout.prompt_length}) and rollout.response_length "
            f"({rollout.response_length}) need a context of {needed} tokens, but it has {context}, "
            "so responses would be cut short. Lower data.max_prompt_length or "
            "data.max_response_length, or raise "
            f"{'max_model_len' if settings.config.max_model_len else limit}"
        )
