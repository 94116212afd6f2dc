"""Cuts transformers' pixel values into the pieces that a tower encodes, and finds equal ones."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rollout_engine.errors import ArgumentError
from rollout_engine.models.vision import VisionConfig
from rollout_engine.validation import wrong_type
from rollout_engine.vision.content import Piece


def tiles(values: Any, masks: Any) -> list[Piece]:
    """SmolVLM's. A tile of zeros is padding, as in transformers."""
    if _pixels("pixel_values", values).ndim not in (4, 5):
        raise ArgumentError(
            f"pixel_values must be [rows, tiles, 3, height, width], got {tuple(values.shape)}"
        )
    shape = (*values.shape[:-3], *values.shape[-2:])
    if masks is None:
        masks = torch.ones((), dtype=torch.bool, device=values.device).expand(shape)
    if not isinstance(masks, Tensor):
        raise wrong_type("pixel_attention_mask", "a tensor", masks)
    if masks.shape != shape:
        raise ArgumentError(
            f"pixel_attention_mask has shape {tuple(masks.shape)}, but pixel_values needs {shape}"
        )
    values, masks = values.flatten(0, -4), masks.flatten(0, -3)
    real = values.flatten(1).any(1).nonzero()[:, 0].tolist()
    return [Piece(values[index], masks[index].bool()) for index in real]


def gridded(values: Any, grids: Any, names: tuple[str, str]) -> list[Piece]:
    """Qwen's pictures, or its clips. `names` are those of the two tensors."""
    if not isinstance(grids, Tensor) or grids.is_floating_point() or grids.shape[1:] != (3,):
        raise wrong_type(names[1], "a tensor of integers, [items, 3]", grids)
    grids = grids.cpu().long()
    sizes = grids.prod(1).tolist()
    if _pixels(names[0], values).ndim != 2 or (grids < 1).any() or sum(sizes) != len(values):
        raise ArgumentError(
            f"{names[0]} has shape {tuple(values.shape)}, but {names[1]} counts {sum(sizes):,} "
            "patches"
        )
    return list(map(Piece, values.split(sizes), grids))


def placeholder_count(piece: Piece, vision: VisionConfig) -> int:
    """Refuses a piece that is not for this tower."""
    tower, shape = vision.config.vision_config, tuple(piece.pixel_values.shape)
    if vision.tiled:
        side = tower.patch_size * vision.config.scale_factor
        if len(shape) == 3 and shape[0] == tower.num_channels and shape[1] == shape[2] >= side:
            return int((shape[1] // side) ** 2)
    else:
        merged = tower.spatial_merge_size
        width = tower.in_channels * tower.temporal_patch_size * tower.patch_size**2
        if shape[1:] == (width,) and not (piece.layout[1:] % merged).any():
            return int(shape[0] // merged**2)
    raise ArgumentError(
        f"pixel values of shape {shape} do not fit the tower of this {vision.config.model_type}; "
        "they come from another model's processor"
    )


def distinct(pieces: Sequence[Piece]) -> tuple[list[Piece], list[int]]:
    """Each piece once, and every piece's place among those. It compares them where they are."""
    found: list[Piece] = []
    by_sum: defaultdict[object, list[int]] = defaultdict(list)
    places: dict[int, int] = {}
    for piece in {id(piece): piece for piece in pieces}.values():
        values = piece.pixel_values
        alike = by_sum[values.shape, values.dtype, float(values.sum(dtype=torch.float32))]
        equal = (place for place in alike if all(map(Tensor.equal, found[place], piece)))
        if (place := next(equal, len(found))) == len(found):
            alike.append(place)
            found.append(piece)
        places[id(piece)] = place
    return found, [places[id(piece)] for piece in pieces]


def _pixels(name: str, values: Any) -> Tensor:
    if not isinstance(values, Tensor) or not values.is_floating_point():
        raise wrong_type(name, "a tensor of floats", values)
    if values.requires_grad:
        raise ArgumentError(f"{name} requires a gradient, which exact mode does not give to pixels")
    return values
