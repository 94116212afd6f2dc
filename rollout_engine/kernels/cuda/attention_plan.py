"""Cuts a step's segments into tiles for the attention kernel. It is done once for all layers.

A row's keys are summed in splits of SPLIT, counted from position 0, and the splits are folded in
order. A tile may take one split, or fold a row's leading splits itself: the bits are the same.
So tiles can be cut for speed, and a prefix's end, which falls anywhere, never cuts a split.

This file defines the records. The planner is csrc/attention_plan.cpp, since it runs in every step.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rollout_engine import _native
from rollout_engine.arrays import Ints
from rollout_engine.cache.layout import AttentionMetadata

SPLIT = 256
NO_SLOT = -1  # of a row that only pads a step


# Consecutive rows and the keys that they read. The pages are indices into the page table, and
# `shifts` and `partials` are indices into `AttentionPlan.work`.
TILE = np.dtype(
    [
        ("first_row", np.int32),
        ("rows", np.int32),
        ("origin", np.int32),  # the position of the first page. The next five count from it
        ("first_key", np.int32),
        ("end_key", np.int32),
        ("own_start", np.int32),  # keys before it are in the prefix's pages
        ("earliest", np.int32),  # of the rows' positions, after their shifts
        ("latest", np.int32),
        ("prefix_pages", np.int32),
        ("own_pages", np.int32),
        ("shifts", np.int32),  # or NO_SHIFT
        ("partials", np.int32),  # where each row's partial result goes
        ("whole", np.int32),  # whether it holds all the keys of all its rows
    ]
)
ROW = np.dtype(
    [
        ("position", np.int32),
        ("slot", np.int32),
        ("first_partial", np.int32),
        ("end_partial", np.int32),
        ("whole", np.int32),  # whether its tile is
        ("shifted", np.int32),  # whether any of its tiles has shifts
    ]
)


class TileCounts(NamedTuple):
    narrow: int
    wide: int


@dataclass(frozen=True)
class TileSizes:
    """What suits a GPU and a model's heads. No bit of a result depends on it."""

    narrow_rows: int
    wide_rows: int
    wide_from: int | None  # the fewest rows of prefill that take wide tiles, if any do
    at_once: int  # how many narrow tiles the GPU runs at a time

    def has_wide_tiles(self, prefill_rows: int) -> bool:
        return self.wide_from is not None and prefill_rows >= self.wide_from


class AttentionPlan(NamedTuple):
    rows: Ints  # of ROW
    work: Ints  # the counts, the narrow tiles, the wide tiles, and the lists that they index

    @property
    def tiles(self) -> TileCounts:
        return TileCounts(*self.work[:2].tolist())


def plan_attention(
    layout: AttentionMetadata, rows: int, sizes: TileSizes, capacity: int
) -> AttentionPlan:
    """Pads to `rows`, and needs at most `capacity` partial results."""
    step = layout.positions, layout.slots, layout.segments, layout.shifts
    wide_from = -1 if sizes.wide_from is None else sizes.wide_from
    shapes = sizes.narrow_rows, sizes.wide_rows, wide_from, sizes.at_once
    return AttentionPlan(*_native.plan_attention(*step, rows, *shapes, capacity))
