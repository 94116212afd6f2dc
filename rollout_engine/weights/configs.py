"""Makes a transformers config from the fields of a config.json and a user's overrides."""

import copy
import reprlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeAlias

from transformers import AutoConfig

from rollout_engine.errors import ArgumentError, CheckpointError
from rollout_engine.models.registry import family_of, model_spec
from rollout_engine.validation import token_ids, wrong_type

Fields: TypeAlias = Mapping[str, Any]

SPECIAL_IDS = ("eos_token_id", "pad_token_id")
_ROPE_BLOCKS = ("rope_scaling", "rope_parameters")  # transformers 4's name, and 5's
_DEFAULT_ROPE_THETA = 10_000.0
_ABSENT = object()


def checked_overrides(overrides: Any) -> dict[str, Any]:
    if overrides is None:
        return {}
    if not isinstance(overrides, Mapping) or not all(isinstance(key, str) for key in overrides):
        raise wrong_type("hf_overrides", "a mapping from config fields to values", overrides)
    for name in _ROPE_BLOCKS:
        if not isinstance(overrides.get(name), Mapping | None):
            raise wrong_type(f"{name} in hf_overrides", "a mapping", overrides[name])
    return dict(overrides)


def make_config(stored: Fields, overrides: Fields) -> Any:
    """Refuses an override that the engine would ignore, unless the config says the same anyway."""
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


def _config(stored: Fields, overrides: Fields) -> Any:
    fields = {**stored, **overrides}
    family_of(fields.get("model_type"))
    for name in (*_ROPE_BLOCKS, "rope_theta"):
        fields.pop(name, None)
    for source in (stored, overrides):  # transformers 5 saves the count under a name that 4 ignores
        for name in ("num_experts", "num_local_experts"):
            if name in source:
                fields["num_experts"] = source[name]
    fields.pop("num_local_experts", None)
    return AutoConfig.for_model(**copy.deepcopy(fields | _rope_fields(stored, overrides)))


def _rope_fields(stored: Fields, overrides: Fields) -> dict[str, Any]:
    """In the spelling of transformers 4, which 5 reads too. An overridden block keeps the base."""
    if any(overrides.get(name) for name in _ROPE_BLOCKS):
        scaling = _scaling("hf_overrides", overrides)
    elif removed := [name for name in _ROPE_BLOCKS if name in overrides]:
        # None picks the other of two blocks. Otherwise it turns the scaling off.
        both = all(stored.get(name) for name in _ROPE_BLOCKS)
        kept = {name: stored[name] for name in _ROPE_BLOCKS if both and name not in removed}
        scaling = _scaling("config.json", kept)
    else:
        scaling = _scaling("config.json", stored)
    theta = _theta("hf_overrides", overrides) or _theta("config.json", stored)
    return {"rope_scaling": scaling, "rope_theta": theta or _DEFAULT_ROPE_THETA}


def _scaling(place: str, fields: Fields) -> dict[str, Any] | None:
    """The rope's block without its base. Two blocks must describe the same rope."""
    blocks = [dict(fields[name]) for name in _ROPE_BLOCKS if fields.get(name)]
    for block in blocks:
        block.setdefault("rope_type", block.pop("type", "default"))
        block.setdefault("rope_theta", fields.get("rope_theta") or _DEFAULT_ROPE_THETA)
    if len(blocks) == 2 and blocks[0] != blocks[1]:
        raise CheckpointError(
            f"{place} is ambiguous: it has both rope_scaling={fields['rope_scaling']} and "
            f"rope_parameters={fields['rope_parameters']}, and transformers would drop the second "
            "with its rope_theta. Keep one block, or pass the one that you mean as "
            "hf_overrides={'rope_parameters': {...}}"
        )
    return {key: v for key, v in blocks[0].items() if key != "rope_theta"} if blocks else None


def _theta(place: str, fields: Fields) -> Any:
    given = {
        f"{name}.rope_theta": (fields.get(name) or {}).get("rope_theta") for name in _ROPE_BLOCKS
    }
    given["rope_theta"] = fields.get("rope_theta")
    thetas = {name: theta for name, theta in given.items() if theta is not None}
    if len(set(thetas.values())) > 1:
        listed = " and ".join(f"{name}={theta}" for name, theta in thetas.items())
        raise CheckpointError(
            f"{place} is ambiguous: it has {listed}, and versions of transformers differ in which "
            "they use. Keep one, or pass the one that you mean as hf_overrides={'rope_theta': ...}"
        )
    return next(iter(thetas.values()), None)


def _check_ids(name: str, value: Any, vocab_size: int) -> None:
    ids = () if value is None else token_ids(f"hf_overrides' {name}", value, vocab_size)
    if ids and max(ids) >= vocab_size:
        raise ArgumentError(
            f"hf_overrides has {name}={value}, but the model's ids end at {vocab_size - 1}"
        )


def _is_ignored(name: str, stored: Fields, overrides: Fields, effect: object) -> bool:
    """Found by leaving the override out, since one field can turn another off."""
    try:
        without = _config(stored, {key: v for key, v in overrides.items() if key != name})
        if _effect(without) != effect:
            return False
    except Exception:  # the model needs this override, whatever transformers raises for its lack
        return False
    value = overrides[name]
    if name in _ROPE_BLOCKS:  # only a block that names no type of scaling can go unread
        block = _scaling("hf_overrides", {name: value}) or {}
        return block.get("rope_type") == "default" and len(block) > 1
    return name != "rope_theta" and value not in (
        stored.get(name, _ABSENT),
        getattr(without, name, _ABSENT),
    )


def _effect(config: Any) -> object:
    """What the engine takes from a config, apart from special ids, in a form that compares."""
    spec: Any = model_spec(config)
    rope = spec.rope.frequencies.tolist(), spec.rope.scale, spec.rope.scaled_context
    return replace(spec, rope=rope), bool(config.tie_word_embeddings)
