"""A prompt's pictures and clips, as far as the scheduler and the model need to know them."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from rollout_engine.arrays import CacheKeys, Ints

if TYPE_CHECKING:
    from torch import Tensor

Content: TypeAlias = Any  # that of vision/content.py

ROPE_AXES = 3  # of M-RoPE: time, height and width


@dataclass(frozen=True, eq=False)
class MediaItem:
    """A picture or a clip. Each of its placeholder tokens takes a row of its features."""

    digest: bytes  # `Content.digest`
    positions: Ints  # of those tokens in the prompt, ascending. Text may lie between them
    content: Content  # what the tower encodes

    @cached_property
    def cache_keys(self) -> CacheKeys:
        """What stands for each placeholder in the prefix cache. It is negative, unlike an id."""
        words = hashlib.shake_128(self.digest).digest(8 * len(self.positions))
        keys: CacheKeys = np.frombuffer(words, "<i8") | np.iinfo(np.int64).min
        return keys


@dataclass(frozen=True, eq=False)
class PromptMedia:
    """It also serves every longer sequence that goes on from its prompt with text."""

    items: tuple[MediaItem, ...]
    rope_positions: Ints | None = None
    """With M-RoPE: [tokens, ROPE_AXES] for the first tokens, at least to the last placeholder."""
    rope_delta: int = 0
    """Each later token is rotated by its position plus this, on all axes."""

    @cached_property
    def digest(self) -> bytes:
        """The items' digests, one after another."""
        return b"".join(item.digest for item in self.items)

    @cached_property
    def end(self) -> int:
        """The position from which tokens are plain text, and `rope_delta` holds."""
        listed = 0 if self.rope_positions is None else len(self.rope_positions)
        return max(listed, *(int(item.positions[-1]) + 1 for item in self.items))

    @cached_property
    def overhang(self) -> int:
        """How far M-RoPE runs ahead of the count of tokens, as it can in a slow clip."""
        if self.rope_positions is None:
            return 0
        leads = self.rope_positions.max(axis=1) - np.arange(len(self.rope_positions))
        return max(0, self.rope_delta, int(leads.max()))

    def rope_positions_at(self, positions: Ints) -> Ints:
        """[len(positions), ROPE_AXES]"""
        found = np.repeat(positions[:, None] + self.rope_delta, ROPE_AXES, axis=1)
        if self.rope_positions is not None:
            listed = positions < len(self.rope_positions)
            found[listed] = self.rope_positions[positions[listed]]
        return found


def overhang(media: PromptMedia | None) -> int:
    """The positions of the context that a sequence takes beyond one for each token."""
    return media.overhang if media else 0


class MediaRows(NamedTuple):
    """The rows of a step that are placeholders of one item."""

    item: MediaItem
    adapter_slot: int  # of their sequence, since an adapter may change the tower too
    rows: Ints
    first: int  # the row of the item's features that the first of them takes


class FeatureRows(NamedTuple):
    """What the tower gives for all the placeholders of a step."""

    rows: Tensor  # int64
    values: Tensor
    """[rows, levels, hidden]. Level 0 replaces the embedding. With DeepStack, level `i + 1` is
    added to the residual after layer `i`."""

    def to(self, device: Any) -> FeatureRows:
        return FeatureRows(*(tensor.to(device, non_blocking=True) for tensor in self))

    def replace_embeddings(self, residual: Tensor) -> None:
        residual.index_copy_(0, self.rows, self.values[:, 0].float())

    def add_after_layer(self, layer: int, residual: Tensor) -> None:
        if layer + 1 < self.values.shape[1]:
            residual.index_add_(0, self.rows, self.values[:, layer + 1].float())
