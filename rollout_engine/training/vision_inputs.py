"""Finds a batch's placeholders from the keywords that transformers' forward pass would get."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rollout_engine.arrays import Ints
from rollout_engine.errors import ArgumentError
from rollout_engine.models.vision import VisionConfig
from rollout_engine.training.pieces import gridded, placeholder_count, tiles
from rollout_engine.training.placeholders import Placed, Placeholders, has_placeholder_id
from rollout_engine.training.sequences import Sequences
from rollout_engine.validation import wrong_type
from rollout_engine.vision.content import Piece
from rollout_engine.vision.placeholders import TOKEN_TYPES

_TILES = ("pixel_values", "pixel_attention_mask")
_GRIDDED = {
    "image": ("pixel_values", "image_grid_thw"),
    "video": ("pixel_values_videos", "video_grid_thw"),
}
_SECONDS, _TYPES = "second_per_grid_ts", "mm_token_type_ids"


def given_inputs(inputs: Any) -> dict[str, Any]:
    """Without the text's own tensors, so that a processor's whole result may be passed."""
    if inputs is not None and not isinstance(inputs, Mapping):
        raise wrong_type("vision_inputs", "a mapping, such as a processor returns", inputs)
    present = {name: value for name, value in (inputs or {}).items() if value is not None}
    return {n: value for n, value in present.items() if n not in ("input_ids", "attention_mask")}


def from_vision_inputs(
    inputs: Mapping[str, Any],
    sequences: Sequences,
    sampled: Tensor,
    vision: VisionConfig,
    rope_model: Any,
) -> Placeholders:
    """The pieces fill the placeholders in order. `rope_model` is transformers' base model."""
    tokens, by_kind = sequences.tokens, _pieces(inputs, vision)
    marked = ~sampled
    if _TYPES in inputs:
        marked = sequences.of_tokens(_TYPES, inputs[_TYPES]) != 0
        if (marked & ~has_placeholder_id(tokens, vision)).any():
            raise ArgumentError(f"{_TYPES} marks a token that is not a placeholder")
    placed: Placed = []
    types, owners = torch.zeros_like(tokens), sequences.owners.numpy()
    for kind, pieces in by_kind.items():
        places = (marked & (tokens == vision.placeholder_id(kind))).nonzero()[:, 0]
        types[places] = TOKEN_TYPES[kind]
        placed += _in_order(kind, pieces, places.int().numpy(), owners, vision)
    if vision.tiled or not placed:
        return Placeholders.of(placed, None, len(tokens))
    grids = {
        _GRIDDED[kind][1]: torch.stack([piece.layout for piece in pieces])
        for kind, pieces in by_kind.items()
        if pieces
    }
    keywords = grids | _seconds(inputs, len(by_kind["video"]), vision)
    rope_positions = _rope_positions(rope_model, types, sequences.lengths, keywords)
    return Placeholders.of(placed, rope_positions, len(tokens))


def _pieces(inputs: Mapping[str, Any], vision: VisionConfig) -> dict[str, list[Piece]]:
    pairs = {"image": _TILES} if vision.tiled else _GRIDDED
    known = [*(name for pair in pairs.values() for name in pair), _TYPES]
    known += [] if vision.tiled else [_SECONDS]
    if unknown := sorted(inputs.keys() - known):
        raise ArgumentError(
            f"vision_inputs has {unknown[0]!r}, but {vision.config.model_type} takes "
            f"{', '.join(known)}"
        )
    by_kind: dict[str, list[Piece]] = {kind: [] for kind in pairs}
    for kind, names in pairs.items():
        if inputs.keys() & names:
            values, layouts = map(inputs.get, names)
            by_kind[kind] = (
                tiles(values, layouts) if vision.tiled else gridded(values, layouts, names)
            )
    return by_kind


def _in_order(
    kind: str, pieces: list[Piece], places: Ints, owners: Ints, vision: VisionConfig
) -> Placed:
    counts = [placeholder_count(piece, vision) for piece in pieces]
    if sum(counts) != len(places):
        raise ArgumentError(
            f"the sequences have {len(places):,} {kind} placeholders (id "
            f"{vision.placeholder_id(kind)}), but vision_inputs fills {sum(counts):,}"
        )
    placed = list(zip(pieces, np.split(places, np.cumsum(counts, dtype=int))[:-1], strict=True))
    for _, own in placed:
        has_gaps = kind == "image" and own[-1] - own[0] >= len(own)  # a clip may have timestamps
        if has_gaps or owners[own[0]] != owners[own[-1]]:
            raise ArgumentError(
                f"the {kind} placeholders of sequence {owners[own[0]]} do not fit the pixel values "
                "that come next in vision_inputs"
            )
    return placed


def _seconds(inputs: Mapping[str, Any], clips: int, vision: VisionConfig) -> dict[str, Tensor]:
    """transformers would assume one second, and rotate a clip otherwise than the engine did."""
    if not clips or vision.config.model_type != "qwen2_5_vl":
        return {}
    seconds = torch.as_tensor(inputs.get(_SECONDS, ()), device="cpu")
    if seconds.shape != (clips,) or not (seconds.isfinite() & (seconds >= 0)).all():
        raise ArgumentError(f"vision_inputs needs {_SECONDS}, with a duration for each clip")
    return {_SECONDS: seconds}


def _rope_positions(
    model: Any, types: Tensor, lengths: list[int], keywords: dict[str, Tensor]
) -> Ints:
    """By transformers' own code, like the engine's."""
    padded = pad_sequence(list(types.split(lengths)), batch_first=True, padding_value=-1)
    real = padded >= 0
    try:
        with torch.device("cpu"):
            positions, _ = model.get_rope_index(
                torch.zeros_like(padded), mm_token_type_ids=padded, attention_mask=real, **keywords
            )
    except (RuntimeError, StopIteration) as error:
        raise ArgumentError("the runs of placeholders do not fit vision_inputs' grids") from error
    listed: Ints = positions[:, real].T.clamp(max=2**30).numpy().astype(np.int32, order="C")
    return listed
