"""Makes a transformers config from the fields of a config.json and a user's overrides."""

import copy
import reprlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig

from rollout_engine.errors import ArgumentError, CheckpointError
from rollout_engine.models.registry import FAMILIES, SAME_AS, TEXT_MODEL_OF, family_of, model_spec
from rollout_engine.models.unread_fields import may_change_arithmetic
from rollout_engine.validation import token_ids, wrong_type
from rollout_engine.weights.rope_fields import (
    ROPE_BLOCKS,
    Fields,
    is_unread_block,
    scaling_type,
    with_rope,
)

SPECIAL_IDS = ("eos_token_id", "pad_token_id")
_ABSENT = object()


def checked_overrides(overrides: Any) -> dict[str, Any]:
    if overrides is None:
        return {}
    if not isinstance(overrides, Mapping) or not all(isinstance(key, str) for key in overrides):
        raise wrong_type("hf_overrides", "a mapping from config fields to values", overrides)
    if "text_config" in overrides:  # as vLLM's users write them for a vision model
        outer = {name: value for name, value in overrides.items() if name != "text_config"}
        return checked_overrides(outer | checked_overrides(overrides["text_config"]))
    for name in ROPE_BLOCKS:
        if not isinstance(overrides.get(name), Mapping | None):
            raise wrong_type(f"{name} in hf_overrides", "a mapping", overrides[name])
    return dict(overrides)


def text_config(config: Any) -> Any:
    """A loaded model's config, or its text model's, as transformers' own class for the family."""
    kind = config.model_type
    if kind in FAMILIES and kind in CONFIG_MAPPING and isinstance(config, CONFIG_MAPPING[kind]):
        return config
    return make_config(config.to_dict(), {})


def mtp_layers(config: Any) -> int:
    """How many layers for multi-token prediction a checkpoint may have after its last."""
    return getattr(config, "num_nextn_predict_layers", None) or 0


def make_config(stored: Fields, overrides: Fields) -> Any:
    """Refuses an override that the engine would ignore, unless the config says the same anyway."""
    stored = _text_fields(stored)
    config = _config(stored, overrides)
    for name, value in overrides.items():
        if name in SPECIAL_IDS:
            _check_ids(name, value, config.vocab_size)
        elif _is_ignored(name, stored, overrides, _effect(config)):
            raise ArgumentError(
                f"hf_overrides has {name}={reprlib.repr(value)}, which would change nothing: "
                f"the engine does not use that field of this {config.model_type} model's config"
            )
    return config


def _text_fields(stored: Fields) -> Fields:
    """A vision model's `text_config`, with what may stand on either level."""
    kind = stored.get("model_type")
    if not isinstance(kind, str) or kind not in TEXT_MODEL_OF:
        return stored
    if kind == "qwen2_5_vl":
        stored = _nested_qwen2_5_vl(stored)
    if not isinstance(text := stored.get("text_config"), Mapping):
        raise CheckpointError(f"the config of this {kind} model has no text_config")
    for name, value in stored.items():
        of_tower = name == "scale_factor"  # by which SmolVLM's connector merges patches
        if value != text.get(name) and may_change_arithmetic(name, value) and not of_tower:
            raise CheckpointError(
                f"the config has {name}={reprlib.repr(value)} outside text_config, where "
                "transformers ignores it. Move it there, or remove it"
            )
    fields = {"model_type": TEXT_MODEL_OF[kind], **text}
    if kind.startswith("qwen3_vl"):  # its text config may lack the field
        fields.setdefault("tie_word_embeddings", False)
    for name in (*SPECIAL_IDS, "quantization_config", "tie_word_embeddings"):
        if stored.get(name) is not None:
            fields[name] = stored[name]
    return fields


def _nested_qwen2_5_vl(stored: Fields) -> Fields:
    """Its published files are flat, and transformers 4 saves the same fields on both levels."""
    text = stored.get("text_config") or {n: v for n, v in stored.items() if n != "vision_config"}
    tied = bool(stored.get("tie_word_embeddings") or text.get("tie_word_embeddings"))
    outer = [*SPECIAL_IDS, "quantization_config"]
    if scaling_type(stored) not in ("default", scaling_type(text)):
        outer += ROPE_BLOCKS  # so that it is refused there
    return {name: stored[name] for name in outer if name in stored} | {
        "text_config": {**text, "model_type": TEXT_MODEL_OF["qwen2_5_vl"]},
        "tie_word_embeddings": tied,
    }


def _config(stored: Fields, overrides: Fields) -> Any:
    fields = with_rope(stored, overrides)
    kind = fields.get("model_type")
    fields["model_type"] = SAME_AS.get(str(kind), kind)
    family_of(fields["model_type"])
    for source in (stored, overrides):  # transformers 5 saves the count under a name that 4 ignores
        for name in ("num_experts", "num_local_experts"):
            if name in source:
                fields["num_experts"] = source[name]
    fields.pop("num_local_experts", None)
    return AutoConfig.for_model(**copy.deepcopy(fields))


def _check_ids(name: str, value: Any, vocab_size: int) -> None:
    ids = () if value is None else token_ids(f"hf_overrides' {name}", value, vocab_size)
    if ids and max(ids) >= vocab_size:
        raise ArgumentError(
            f"hf_overrides has {name}={value}, but the model's ids end at {vocab_size - 1}"
        )


def _is_ignored(name: str, stored: Fields, overrides: Fields, effect: object) -> bool:
    """Found by leaving the override out, since one field can turn another off."""
    others = {key: value for key, value in overrides.items() if key != name}
    try:
        without = _config(stored, others)
        if _effect(without) != effect:
            return False
    except Exception:  # the model needs this override, whatever transformers raises for its lack
        return False
    value = overrides[name]
    if name in ROPE_BLOCKS:
        return is_unread_block(name, value)
    return name != "rope_theta" and value not in (
        stored.get(name, _ABSENT),
        with_rope(stored, others).get(name, _ABSENT),
        getattr(without, name, _ABSENT),
    )


def _effect(config: Any) -> object:
    """What the engine takes from a config, apart from special ids, in a form that compares."""
    spec: Any = model_spec(config)
    rope, *others = [
        (rope.frequencies.tolist(), rope.scale, rope.scaled_context)
        for rope in (spec.rope, *spec.other_ropes)
    ]
    tied = bool(config.tie_word_embeddings)
    return replace(spec, rope=rope, other_ropes=others), tied, mtp_layers(config)
