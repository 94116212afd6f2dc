"""What transformers' forward pass needs for the pictures and clips of a batch."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rollout_engine.media import MediaItem
from rollout_engine.outputs import GroupTensors
from rollout_engine.validation import wrong_type
from rollout_engine.vision.content import Piece
from rollout_engine.vision.placeholders import rope_inputs, token_types

_PIXEL_NAMES = {"image": "pixel_values", "video": "pixel_values_videos"}


def vision_inputs(batch: GroupTensors) -> dict[str, Tensor]:
    """The keywords for `model(...)` beside `input_ids` and `attention_mask`.

    They are what the processor would give, on the batch's device. Rows of text alone have none.
    """
    if not isinstance(batch, GroupTensors):
        raise wrong_type("batch", "what to_tensors() returns", batch)
    by_row = [media.items if media else () for media in batch.media or ()]
    if not (items := [item for own in by_row for item in own]):
        return {}
    contents = {item.digest: item.content for item in items}
    pieces = {digest: content.pieces() for digest, content in contents.items()}
    if grids := rope_inputs(items):
        inputs = grids | _patches(items, pieces)
        inputs["mm_token_type_ids"] = _token_types(by_row, batch.attention_mask.cpu())
    else:
        inputs = _tiles([[tile for item in own for tile in pieces[item.digest]] for own in by_row])
    return {name: tensor.to(batch.attention_mask.device) for name, tensor in inputs.items()}


def _patches(items: list[MediaItem], pieces: dict[bytes, list[Piece]]) -> dict[str, Tensor]:
    values: dict[str, list[Tensor]] = {}
    for item in items:
        [piece] = pieces[item.digest]
        values.setdefault(_PIXEL_NAMES[item.content.kind], []).append(piece.pixel_values)
    return {name: torch.cat(own) for name, own in values.items()}


def _token_types(by_row: list[tuple[MediaItem, ...]], attention_mask: Tensor) -> Tensor:
    types = torch.zeros_like(attention_mask)
    for row, (items, kept) in enumerate(zip(by_row, attention_mask.bool(), strict=True)):
        types[row, kept] = token_types(items, int(kept.sum())).to(types.dtype)
    return types


def _tiles(by_row: list[list[Piece]]) -> dict[str, Tensor]:
    """Rows with fewer tiles get some of zeros, which the model skips."""
    example = next(tile for own in by_row for tile in own)
    return {
        name: pad_sequence(
            [torch.stack([t[field] for t in own]) if own else like[None][:0] for own in by_row],
            batch_first=True,
        )
        for field, (name, like) in enumerate(
            zip(("pixel_values", "pixel_attention_mask"), example, strict=True)
        )
    }
