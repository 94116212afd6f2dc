"""Cuts a step's segments into tiles for the attention kernel. Plain NumPy, once for all layers.

A row's keys are summed in splits of SPLIT, counted from position 0, and the splits are folded in
order. A tile may take one split, or fold a row's leading splits itself: the bits are the same.
So tiles can be cut for speed, and a stem's end, which falls anywhere, never cuts a split.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rollout_engine.kernels.layout import NO_SHIFT, PAGE_SIZE, Ints, Layout, Records, ceil_div

SPLIT = 256
NO_SLOT = -1  # of a row that only pads a step

# Longer runs of rows are a prefill, which has tiles enough without spreading its keys.
_MOST_ROWS_TO_SPREAD = 64

# Consecutive rows and the keys that they read. Indices are into `AttentionPlan.work`.
TILE = np.dtype(
    [
        ("first_row", np.int32),
        ("rows", np.int32),
        ("first_key", np.int32),  # positions, like the next two
        ("end_key", np.int32),
        ("own_start", np.int32),  # keys before it are in the stem's pages
        ("stem_pages", np.int32),
        ("own_pages", np.int32),
        ("shifts", np.int32),  # or NO_SHIFT
        ("partials", np.int32),  # where each row's result goes
    ]
)
ROW = np.dtype(
    [
        ("position", np.int32),
        ("slot", np.int32),
        ("first_partial", np.int32),
        ("end_partial", np.int32),
    ]
)

Indices = NDArray[np.intp]


@dataclass(frozen=True)
class AttentionPlan:
    rows: Ints  # of ROW
    work: Ints  # the number of tiles, the tiles, and the lists that they index
    tiles: int


@dataclass(frozen=True)
class Spans:
    """A layout's segments as uncut tiles, each joined to the stem that it continues."""

    own: Records  # of TILE, with indices into the layout's lists
    stems: Records
    stem_of: Indices  # for each of `own`, or -1

    @classmethod
    def of(cls, layout: Layout) -> "Spans":
        segments = layout.segments[(layout.segments["length"] > 0) & (layout.segments["rows"] > 0)]
        spans = np.zeros(len(segments), TILE)
        spans["first_row"], spans["rows"] = segments["first_row"], segments["rows"]
        spans["first_key"] = spans["own_start"] = segments["first_position"]
        spans["end_key"] = segments["first_position"] + segments["length"]
        spans["own_pages"], spans["shifts"] = segments["first_page"], segments["first_shift"]

        stem_of = _find_stems(spans, len(layout.positions))
        joined = stem_of >= 0
        is_stem = np.zeros(len(spans), bool)
        is_stem[stem_of[joined]] = True
        spans["stem_pages"] = spans["own_pages"][stem_of]
        spans["first_key"][joined] = 0
        renumbered = np.where(joined, np.cumsum(is_stem)[stem_of] - 1, -1)
        return cls(spans[~is_stem], spans[is_stem], renumbered[~is_stem])


def plan_attention(layout: Layout, rows: int, tile_rows: int, capacity: int) -> AttentionPlan:
    """Pads to `rows`, and needs at most `capacity` partial results."""
    spans, real = Spans.of(layout), len(layout.positions)
    own, stems, stem_of = spans.own, spans.stems, spans.stem_of

    # Spread: a tile for each split. A row with several spans folds each whole, in any batch.
    spans_of_row = np.bincount(runs(own["first_row"], own["rows"]), minlength=real)
    spare = capacity - int(own["rows"].sum())
    if spare < 0:
        raise ValueError(f"a step's rows may read at most {capacity} segments in all")
    spread = (own["rows"] <= _MOST_ROWS_TO_SPREAD) & (spans_of_row[own["first_row"]] == 1)

    # A stem's whole splits are read once for all its rows. Each reads the remainder with its own.
    stems["end_key"] -= stems["end_key"] % SPLIT
    extra = spread * own["rows"] * (_splits(own) - 1)
    if not (spread_stems := extra.sum() <= spare):  # then a stem folds its splits into one result
        extra -= spread * own["rows"] * np.append(_splits(stems) - 1, 0).clip(0)[stem_of]
        spread &= np.cumsum(extra) <= spare
    # A row that is not spread must fold from position 0, so its stem is not shared.
    unshared = np.zeros(len(stems) + 1, bool)
    unshared[stem_of[~spread & (stem_of >= 0)]] = True
    spread &= ~unshared[stem_of]
    stems["end_key"][unshared[:-1]] = 0
    own["first_key"][stem_of >= 0] = stems["end_key"][stem_of[stem_of >= 0]]
    stems = stems[stems["end_key"] > 0]
    tiles = _cut(
        np.concatenate([stems, own], dtype=TILE),
        np.concatenate([np.full(len(stems), spread_stems), spread]),
        tile_rows,
    )

    # Each row's partial results lie together, in the order in which they are folded.
    readers = runs(tiles["first_row"], tiles["rows"])
    partials = np.empty(len(readers), np.int32)
    partials[np.argsort(readers, kind="stable")] = np.arange(len(readers))
    counts = np.bincount(readers, minlength=rows)
    table = np.zeros(rows, ROW)
    table["slot"] = NO_SLOT
    table["position"][:real], table["slot"][:real] = layout.positions, layout.slots
    table["end_partial"] = np.cumsum(counts)
    table["first_partial"] = table["end_partial"] - counts

    pages_at = 1 + tiles.nbytes // 4
    shifts_at = pages_at + len(layout.pages)
    tiles["stem_pages"] += pages_at
    tiles["own_pages"] += pages_at
    tiles["shifts"][tiles["shifts"] != NO_SHIFT] += shifts_at
    tiles["partials"] = shifts_at + len(layout.shifts) + np.cumsum(tiles["rows"]) - tiles["rows"]
    lists = ([len(tiles)], tiles.view(np.int32), layout.pages, layout.shifts, partials)
    return AttentionPlan(table.view(np.int32), np.concatenate(lists, dtype=np.int32), len(tiles))


def runs(starts: Ints, counts: Ints) -> Indices:
    """Each start and the integers after it, end to end."""
    indices: Indices = np.arange(counts.sum()) + np.repeat(
        starts - np.cumsum(counts) + counts, counts
    )
    return indices


def _find_stems(spans: Records, rows: int) -> Indices:
    """A stem is whole pages from position 0, where each row goes on in exactly one other span."""
    first_row, counts, plain = spans["first_row"], spans["rows"], spans["shifts"] == NO_SHIFT
    heads = np.flatnonzero(plain & (spans["first_key"] == 0) & (spans["end_key"] % PAGE_SIZE == 0))
    head_of_row = np.full(rows, -1)
    head_of_row[runs(first_row[heads], counts[heads])] = np.repeat(heads, counts[heads])
    head = head_of_row[first_row]
    continues = (
        plain
        & (head >= 0)
        & (spans["end_key"][head] == spans["first_key"])
        & (first_row + counts <= (first_row + counts)[head])
    )
    continued = np.bincount(runs(first_row[continues], counts[continues]), minlength=rows)
    whole = np.bincount(head[continues], counts[continues], len(spans)) == counts
    whole[head_of_row[(continued != 1) & (head_of_row >= 0)]] = False
    return np.where(continues & whole[head], head, -1)


def _splits(spans: Records) -> Ints:
    splits: Ints = ceil_div(spans["end_key"], SPLIT) - spans["first_key"] // SPLIT
    return splits


def _cut(spans: Records, spread: NDArray[np.bool_], tile_rows: int) -> Records:
    across = ceil_div(spans["rows"], tile_rows)
    counts = across * np.where(spread, _splits(spans), 1)
    source = np.repeat(np.arange(len(spans)), counts)
    split, band = np.divmod(runs(np.zeros_like(counts), counts), across[source])
    tiles = spans.take(source)
    skipped = band * tile_rows
    tiles["first_row"] += skipped
    tiles["rows"] = np.minimum(tiles["rows"] - skipped, tile_rows)
    tiles["shifts"] += skipped * (tiles["shifts"] != NO_SHIFT)
    start = (tiles["first_key"] // SPLIT + split) * SPLIT
    tiles["first_key"] = np.maximum(tiles["first_key"], start)
    np.minimum(tiles["end_key"], start + SPLIT, out=tiles["end_key"], where=spread[source])
    return tiles
