"""A trainer's padded batch as the engine's rows: each sequence's real tokens, end to end."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollout_engine.cache.layout import NO_SHIFT, PAGE_SIZE, SEGMENT, AttentionMetadata, pages_for
from rollout_engine.errors import ArgumentError
from rollout_engine.models.spec import ModelSpec
from rollout_engine.validation import wrong_type


@dataclass(frozen=True)
class Packed:
    tokens: Tensor  # [rows]: all real tokens but each sequence's last
    lengths: list[int]
    scoring_rows: Tensor  # [targets]: the rows whose next token is scored
    targets: Tensor  # those next tokens
    scored: Tensor  # [batch, scored columns]: where the targets are

    @classmethod
    def of(
        cls, input_ids: Any, attention_mask: Any, spec: ModelSpec, columns: int | None
    ) -> "Packed":
        """The last `columns` are scored, or else all but the first."""
        ids, real = _checked(input_ids, attention_mask, spec)
        count = real.cumsum(1)
        follows, fed = real & (count > 1), real & (count < count[:, -1:])
        first = 1 if columns is None else ids.shape[1] - columns
        scored = follows.clone()
        scored[:, :first] = False
        if not scored.any():  # a rank with nothing to score must still join the backward pass
            nothing = ids.new_zeros(1)
            return cls(nothing, [1], nothing, nothing, scored[:, first:])
        lengths = [length for length in fed.sum(1).tolist() if length]
        rows = scored[follows].nonzero()[:, 0]
        return cls(ids[fed], lengths, rows, ids[scored], scored[:, first:])

    def layout(self) -> AttentionMetadata:
        lengths = np.array(self.lengths)
        pages = np.array([pages_for(length) for length in self.lengths])
        segments = np.zeros(len(lengths), SEGMENT)
        segments["length"] = segments["rows"] = lengths
        segments["first_page"], segments["first_shift"] = pages.cumsum() - pages, NO_SHIFT
        segments["first_row"] = lengths.cumsum() - lengths
        positions = np.concatenate([np.arange(length, dtype=np.int32) for length in lengths])
        slots = positions + np.repeat(segments["first_page"], lengths) * PAGE_SIZE
        return AttentionMetadata(positions, slots, np.arange(pages.sum(), dtype=np.int32), segments)

    def unpack(self, values: Tensor) -> Tensor:
        scored = self.scored.to(values.device)
        return values.new_zeros(scored.shape).masked_scatter(scored, values)


def _checked(ids: Any, mask: Any, spec: ModelSpec) -> tuple[Tensor, Tensor]:
    if not isinstance(ids, Tensor) or ids.dtype not in (torch.int32, torch.int64):
        raise wrong_type("input_ids", "a tensor of integers, or a batch from to_tensors()", ids)
    if ids.ndim != 2 or not ids.shape[1]:
        raise ArgumentError(f"input_ids must be [batch, length], got {tuple(ids.shape)}")
    if mask is None:
        mask = torch.ones_like(ids)
    if not isinstance(mask, Tensor):
        raise wrong_type("attention_mask", "a tensor", mask)
    if mask.shape != ids.shape:
        raise ArgumentError(
            f"attention_mask has shape {tuple(mask.shape)}, but input_ids has {tuple(ids.shape)}"
        )
    if not ((mask == 0) | (mask == 1)).all():
        raise ArgumentError("attention_mask must hold only 0 and 1, with one sequence in each row")
    ids, real = ids.cpu().long(), mask.cpu().bool()
    if len(outside := ids[real & ((ids < 0) | (ids >= spec.vocab_size))]):
        raise ArgumentError(
            f"input_ids holds {int(outside[0])}, outside the vocabulary of {spec.vocab_size}"
        )
    if (longest := max(real.sum(1).tolist(), default=0)) > spec.longest_context:
        raise ArgumentError(
            f"input_ids has a row of {longest} tokens, but the model's context is "
            f"{spec.longest_context}"
        )
    return ids, real
