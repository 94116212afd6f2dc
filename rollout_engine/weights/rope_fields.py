"""Spells a config's rope as transformers 4 does. Version 5 reads that too, but 4 reads no other."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from rollout_engine.errors import CheckpointError

Fields: TypeAlias = Mapping[str, Any]

ROPE_BLOCKS = ("rope_scaling", "rope_parameters")  # transformers 4's name, and 5's
_OUTSIDE = ("rope_theta", "partial_rotary_factor")  # of the block in 4, and inside it in 5
_PLAIN = {"rope_type": "default"}
_USUAL_THETA = 10_000.0


def with_rope(stored: Fields, overrides: Fields) -> dict[str, Any]:
    """All the fields of both. An overridden block keeps the base and the share of a head."""
    stored, overrides = _global_rope(stored), _global_rope(overrides)
    merged = {**stored, **overrides}
    fields = {name: v for name, v in merged.items() if name not in (*ROPE_BLOCKS, *_OUTSIDE)}
    theta = _theta("hf_overrides", overrides) or _theta("config.json", stored)
    share = _share(overrides) or _share(stored)
    # What neither gives is left to the family's default.
    fields |= {name: value for name, value in zip(_OUTSIDE, (theta, share), strict=True) if value}
    if local := fields.pop("rope_local_scaling", None):  # only transformers 5 can spell it
        fields["rope_parameters"] = {"full_attention": {}, "sliding_attention": local}
    scaling = _chosen_scaling(stored, overrides)
    if axes := _mrope_settings(stored):  # they say where a picture's tokens are, at any scaling
        scaling = _PLAIN | axes | (scaling or {})
    return fields | {"rope_scaling": None if scaling == _PLAIN else scaling}


def is_unread_block(name: str, value: Any) -> bool:
    """Whether an override adds settings to a block that names no type of scaling."""
    block = _scaling("hf_overrides", _global_rope({name: value})) or {}
    settings = [key for key in block if key != "rope_type" and not key.startswith("mrope_")]
    return block.get("rope_type") == "default" and bool(settings)


def scaling_type(fields: Fields) -> str:
    return str((_scaling("config.json", fields) or _PLAIN)["rope_type"])


def _mrope_settings(fields: Fields) -> dict[str, Any]:
    blocks = (fields.get(name) or {} for name in ROPE_BLOCKS)
    return {key: v for block in blocks for key, v in block.items() if key.startswith("mrope_")}


def _global_rope(fields: Fields) -> Fields:
    """Gemma 3 has a block for each type of layer. That of the sliding layers is moved out."""
    flat = dict(fields)
    for name in ROPE_BLOCKS:
        blocks = fields.get(name) or {}
        if not blocks or blocks.keys() - {"full_attention", "sliding_attention"}:
            continue
        del flat[name]
        if "full_attention" in blocks:
            flat[name] = blocks["full_attention"]
        local = dict(blocks.get("sliding_attention") or {})
        if "rope_theta" in local:
            flat["rope_local_base_freq"] = local.pop("rope_theta")
        if "sliding_attention" in blocks:
            flat["rope_local_scaling"] = None if local == _PLAIN else local
    return flat


def _chosen_scaling(stored: Fields, overrides: Fields) -> dict[str, Any] | None:
    if any(overrides.get(name) for name in ROPE_BLOCKS):
        return _scaling("hf_overrides", overrides)
    if removed := [name for name in ROPE_BLOCKS if name in overrides]:
        # None picks the other of two blocks. Otherwise it turns the scaling off.
        both = all(stored.get(name) for name in ROPE_BLOCKS)
        stored = {name: stored[name] for name in ROPE_BLOCKS if both and name not in removed}
    return _scaling("config.json", stored)


def _scaling(place: str, fields: Fields) -> dict[str, Any] | None:
    """The rope's block, without what goes outside it. Two blocks must describe the same rope."""
    blocks = [dict(fields[name]) for name in ROPE_BLOCKS if fields.get(name)]
    for block in blocks:
        block.setdefault("rope_type", block.pop("type", "default"))
        if block["rope_type"] == "mrope":  # Qwen2.5-VL's name for the plain frequencies
            block["rope_type"] = "default"
        block.setdefault("rope_theta", fields.get("rope_theta") or _USUAL_THETA)
    if len(blocks) == 2 and blocks[0] != blocks[1]:
        raise CheckpointError(
            f"{place} is ambiguous: it has both rope_scaling={fields['rope_scaling']} and "
            f"rope_parameters={fields['rope_parameters']}, and transformers would drop the second "
            "with its rope_theta. Keep one block, or pass the one that you mean as "
            "hf_overrides={'rope_parameters': {...}}"
        )
    return {key: v for key, v in blocks[0].items() if key not in _OUTSIDE} if blocks else None


def _theta(place: str, fields: Fields) -> Any:
    given = {
        f"{name}.rope_theta": (fields.get(name) or {}).get("rope_theta") for name in ROPE_BLOCKS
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


def _share(fields: Fields) -> Any:
    """transformers 5 saves its default beside the block's own value, and uses the block's."""
    places = [*(fields.get(name) or {} for name in ROPE_BLOCKS), fields]
    return next(filter(None, (place.get("partial_rotary_factor") for place in places)), None)
