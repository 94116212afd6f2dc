"""Probes attention on one sequence: whole, in chunks, in decode, and as a group's shared prompt."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rollout_engine.arrays import Ints
from rollout_engine.cache.layout import NO_SHIFT, PAGE_SIZE, SEGMENT, AttentionMetadata, pages_for
from rollout_engine.kernels.protocol import CacheShape, HeadNorm, Kernels
from rollout_engine.kernels.quantised import FP8, Operand, unquantised_dtype
from rollout_engine.kernels.reference import mrope_angles, rotate, split_heads
from rollout_engine.kernels.rounding import rounded
from rollout_engine.kernels.sum_tree import Sums
from rollout_engine.models.spec import ModelSpec
from rollout_engine.worker.tuning.probe import Batch, Probe, Sizes
from rollout_engine.worker.tuning.sums import RandomSums, SumsShape
from rollout_engine.worker.tuning.tolerances import Expected, sum_error

_MOST_DECODED_ROWS = 256
_MOST_DISPLACED_ROWS = 40  # at small positions, the rotary table's rounded angles still add up
_GROUP = 8  # rollouts of one prompt


def input_scale(shape: CacheShape) -> float:
    """Of random queries and keys, so that scores have the unit variance that tolerances assume."""
    return math.sqrt(shape.head_dim**-0.5 / shape.softmax_scale)


class AttentionProbe(Probe):
    """A row is a position. Several copies of the sequence make decode read as much as it would."""

    def __init__(
        self, kernels: Kernels, sizes: Sizes, spec: ModelSpec, qkv: SumsShape, window: int | None
    ) -> None:
        super().__init__(kernels, sizes)
        shape, length = spec.cache_shape, sizes.context
        ropes = shape.ropes and (shape.ropes[spec.windows.index(window)],)
        shape = self._shape = replace(shape, layers=1, ropes=ropes)
        self._window = window and min(window, length * 2 // 3)  # so that it hides some keys
        self._random = np.random.default_rng(0)
        pages = self._random.permutation((1 + sizes.sequences) * pages_for(length)).astype(np.int32)
        self._pages = pages.reshape(1 + sizes.sequences, -1)  # the last sequence is a spare
        self._rotary = spec.rotary_tables(length)
        self._cache = kernels.new_cache(shape, len(pages), self._rotary)
        self._qkv = RandomSums(self, qkv, length, input_scale(shape))
        self._norm = None
        if spec.head_norm:
            query, key = 1 + self.randn(2, shape.head_dim) / 5
            self._norm = HeadNorm(query.clone(), key.clone(), spec.norm_eps)

    def batches(self) -> Iterator[Batch]:
        length, (first, *others, _) = self.sizes.context, self._pages
        yield self._batch("a prefill", self._chunk(0, length))
        self._cache.copy_pages(np.concatenate([np.stack([first, to], axis=1) for to in others]))
        for rows in (count for count in self.sizes.batches if count < length):
            start = int(self._random.integers(length - rows + 1))
            yield self._rewriting(f"a chunk of {rows} at {start}", self._chunk(start, start + rows))
        for rows in (count for count in self.sizes.batches if count <= _MOST_DECODED_ROWS):
            yield self._rewriting(f"a decode step of {rows}", self._decode(rows, group=1))
            if rows > 1:
                yield self._rewriting(f"{rows} rows on shared prompts", self._decode(rows, _GROUP))
        yield from self._displaced(min(length // 3, _MOST_DISPLACED_ROWS))

    def expected(self, rows: Tensor) -> Sequence[Expected]:
        shape, kv_dtype = self._shape, self.kernels.kv_dtype
        rotary = self._angles().to(self.device).double()
        q, k, v = split_heads(self._qkv.totals.double(), shape, self._norm)
        q = rotate(q[rows], rotary[rows]).view(len(rows), shape.kv_heads, -1, shape.head_dim)
        k = rounded(rotate(k, rotary), kv_dtype)
        v = k[..., shape.rotary_dim :] if shape.latent else rounded(v, kv_dtype)
        scores = torch.einsum("rhgd,khd->hgrk", q, k) * shape.softmax_scale
        distance = rows[:, None] - torch.arange(len(k), device=self.device)
        hidden = (distance < 0) | (distance >= (self._window or len(k)))
        weights = scores.masked_fill_(hidden, -torch.inf).softmax(-1)
        values = torch.einsum("hgrk,khd->rhgd", weights, v)

        # Rounding a query or a weight moves each term of a result by about the same share, at
        # random. So the error follows the root of the terms' squares, and not the result.
        squares = torch.einsum("hgrk,khd->rhgd", weights.square_(), v.square())
        spread = (squares + values.square()).sqrt().flatten(1)
        dtypes = (unquantised_dtype(kv_dtype), self.kernels.operand_dtype)
        error = 8 * max(torch.finfo(dtype).eps for dtype in dtypes) + sum_error(len(k))
        tolerance = error * (spread + spread.mean(1, keepdim=True)) / 2
        return [Expected(values.flatten(1), tolerance)]

    def _angles(self) -> Tensor:
        """Of each position."""
        return self._shape.rotary_of(0, self._rotary)

    def _batch(self, description: str, layout: AttentionMetadata) -> Batch:
        rows = torch.from_numpy(layout.positions).to(self.device, torch.int64)
        return Batch(description, rows, partial(self._attend, self._qkv.take(rows), layout))

    def _rewriting(self, description: str, layout: AttentionMetadata) -> Batch:
        """Its keys and values are in the cache already, where they would hide a failed write.

        So a prefill, which has passed its check, first writes NaN over them.
        """
        spare = self._chunk(0, self.sizes.context, sequence=-1)
        spare.slots[: len(layout.slots)] = layout.slots
        self._attend(torch.full_like(self._qkv.totals, torch.nan), spare)
        return self._batch(description, layout)

    def _displaced(self, count: int) -> Iterator[Batch]:
        """The first rows, `count` positions later: by a shift, and then on keys that were moved."""
        rows, own = torch.arange(count, device=self.device), self._chunk(0, count)
        later = self._chunk(count, 2 * count, sequence=-1)  # whose keys nothing reads
        run = partial(self._attend, self._qkv.totals[rows])

        segments = np.array([(0, 0, count, 0, count, 0)], SEGMENT)
        distances = np.full(count, count, np.int32)
        shifted = replace(later, pages=own.pages, segments=segments, shifts=distances)
        yield Batch("rows with a shift", rows, partial(run, shifted), invariant=False)

        if self.kernels.kv_dtype != FP8:  # where a key that moves is quantised twice
            moved = self._chunk(0, count, sequence=1)
            self._cache.move_keys(np.stack([own.slots, moved.slots, distances], axis=1))
            segments = np.array([(0, count, count, 0, count, NO_SHIFT)], SEGMENT)
            layout = replace(later, pages=moved.pages, segments=segments)
            yield Batch("rows on moved keys", rows, partial(run, layout), invariant=False)

    def _attend(self, qkv: Sums, layout: AttentionMetadata) -> Sequence[Operand]:
        self._cache.plan(layout)
        return [self._cache.attention(0, qkv, self._window, self._norm)]

    def _chunk(self, start: int, end: int, sequence: int = 0) -> AttentionMetadata:
        positions, pages = np.arange(start, end, dtype=np.int32), self._pages[sequence]
        segments = np.array([(0, 0, end, 0, end - start, NO_SHIFT)], SEGMENT)
        return AttentionMetadata(positions, self._slots(sequence, positions), pages, segments)

    def _decode(self, rows: int, group: int) -> AttentionMetadata:
        """The rows of a group read their prompt from the first one's pages."""
        sequences, pages = self.sizes.sequences, self._pages.shape[1]
        shared = (pages * 7 // 8) * (group > 1)
        prompt, length = shared * PAGE_SIZE, self.sizes.context
        positions = self._random.integers(max(prompt, length // 2), length, rows, dtype=np.int32)
        owners = np.arange(rows, dtype=np.int32) % sequences
        segments = []
        for row, position in enumerate(positions):
            if shared and row % group == 0:
                readers = min(group, rows - row)
                segments.append(
                    (row // group % sequences * pages, 0, prompt, row, readers, NO_SHIFT)
                )
            own = owners[row] * pages + shared
            segments.append((own, prompt, position + 1 - prompt, row, 1, NO_SHIFT))
        slots = self._slots(owners, positions)
        return AttentionMetadata(positions, slots, self._pages.ravel(), np.array(segments, SEGMENT))

    def _slots(self, sequences: int | Ints, positions: Ints) -> Ints:
        slots: Ints = self._pages[sequences, positions // PAGE_SIZE] * PAGE_SIZE
        return slots + positions % PAGE_SIZE


class MropeProbe(AttentionProbe):
    """The sequence is rotated as if it were a clip, whose frames are 5 tokens by 7."""

    def _angles(self) -> Tensor:
        positions = torch.from_numpy(_in_clip(np.arange(self.sizes.context, dtype=np.int32)))
        return mrope_angles(super()._angles(), positions, self._shape.mrope_axes)

    def _attend(self, qkv: Sums, layout: AttentionMetadata) -> Sequence[Operand]:
        return super()._attend(qkv, replace(layout, rope_positions=_in_clip(layout.positions)))

    def _displaced(self, count: int) -> Iterator[Batch]:
        """No row with a shift has such positions."""
        return iter(())


def _in_clip(positions: Ints) -> Ints:
    return np.stack([positions // 35, positions // 7 % 5, positions % 7], axis=1)
