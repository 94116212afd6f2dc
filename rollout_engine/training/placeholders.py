"""Which of a batch's tokens take a tower's features, and where M-RoPE puts every token."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout_engine.arrays import Ints
from rollout_engine.errors import ArgumentError
from rollout_engine.media import ROPE_AXES, FeatureRows, PromptMedia
from rollout_engine.models.vision import VisionConfig
from rollout_engine.training.pieces import distinct, placeholder_count
from rollout_engine.training.sequences import Sequences
from rollout_engine.validation import one_for_each, wrong_type
from rollout_engine.vision.content import Content, Piece
from rollout_engine.vision.decoding import KINDS

TEXT = -1  # in place of a piece

Placed = list[tuple[Piece, Ints]]  # each with the tokens that take its rows of features


@dataclass(frozen=True)
class Placeholders:
    pieces: list[Piece]  # no two are equal
    sources: Ints  # [tokens, 2]: a piece or TEXT, and the row of its features
    rope_positions: Ints | None  # [tokens, ROPE_AXES]

    @classmethod
    def of(cls, placed: Placed, rope_positions: Ints | None, tokens: int) -> "Placeholders":
        pieces, places = distinct([piece for piece, _ in placed])
        sources = np.full((tokens, 2), TEXT, np.int32)
        for place, (_, own) in zip(places, placed, strict=True):
            sources[own, 0], sources[own, 1] = place, np.arange(len(own))
        return cls(pieces, sources, rope_positions)

    @property
    def keys(self) -> Ints:
        """[tokens, fields]: what two tokens must agree in, beside their ids, to share a row."""
        if self.rope_positions is None:
            return self.sources
        return np.hstack([self.sources, self.rope_positions])

    def take(self, tokens: NDArray[Any]) -> "Placeholders":
        """Those tokens, with only the pieces that they need."""
        sources = self.sources[tokens]
        filled = sources[:, 0] != TEXT
        used, sources[filled, 0] = np.unique(sources[filled, 0], return_inverse=True)
        rope_positions = None if self.rope_positions is None else self.rope_positions[tokens]
        return Placeholders([self.pieces[place] for place in used], sources, rope_positions)

    def feature_rows(self, features: Sequence[Tensor]) -> FeatureRows:
        """From the features of each piece."""
        rows = np.flatnonzero(self.sources[:, 0] != TEXT)
        starts = np.array(list(accumulate(map(len, features), initial=0)))
        values, taken = torch.cat(list(features)), starts[self.sources[rows, 0]]
        taken = torch.from_numpy(taken + self.sources[rows, 1]).to(values.device)
        return FeatureRows(torch.from_numpy(rows).to(values.device), values.index_select(0, taken))


def from_media(media: Any, sequences: Sequences, vision: VisionConfig) -> Placeholders:
    """`media` has each sequence's `PromptMedia`, or None."""
    lengths, tokens = sequences.lengths, sequences.tokens.numpy()
    rope_positions = np.repeat(sequences.positions.int().numpy()[:, None], ROPE_AXES, axis=1)
    placed: Placed = []
    pieces_of, starts = cache(Content.pieces), accumulate(lengths, initial=0)
    for index, own in enumerate(one_for_each("media", media, len(lengths), "sequences")):
        start, length = next(starts), lengths[index]
        if own is None:
            continue
        if not isinstance(own, PromptMedia):
            raise wrong_type(f"media[{index}]", "the `media` of a group or a conversation", own)
        for item in own.items:
            places, pieces = start + item.positions, pieces_of(item.content)
            counts = [placeholder_count(piece, vision) for piece in pieces]
            fits = item.positions[-1] < length and sum(counts) == len(places)
            if not fits or (tokens[places] != vision.placeholder_id(item.content.kind)).any():
                raise ArgumentError(f"sequence {index} lacks the placeholders that its media fills")
            placed += zip(pieces, np.split(places, np.cumsum(counts[:-1], dtype=int)), strict=True)
        counted = np.arange(length, dtype=np.int32)
        rope_positions[start : start + length] = own.rope_positions_at(counted)
    return Placeholders.of(placed, None if vision.tiled else rope_positions, len(tokens))


def has_placeholder_id(tokens: Tensor, vision: VisionConfig) -> Tensor:
    return torch.isin(tokens, tokens.new_tensor([vision.placeholder_id(kind) for kind in KINDS]))


def refuse_unfilled(
    placeholders: Placeholders | None, sequences: Sequences, sampled: Tensor, vision: VisionConfig
) -> None:
    """A placeholder that the model has sampled is an ordinary token, as in the engine."""
    unfilled = has_placeholder_id(sequences.tokens, vision) & ~sampled
    if placeholders:
        unfilled &= torch.from_numpy(placeholders.sources[:, 0] == TEXT)
    if unfilled.any():
        first = int(unfilled.nonzero()[0])
        raise ArgumentError(
            f"sequence {int(sequences.owners[first])} has a placeholder (id "
            f"{int(sequences.tokens[first])}) at position {int(sequences.positions[first])}, but "
            "no picture or clip for it. Keep the batch's media, or pass media or vision_inputs"
        )
