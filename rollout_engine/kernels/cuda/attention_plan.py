"""Cuts a step's segments into tiles for the attention kernel. Plain NumPy, once for all layers.

A row's keys are summed in splits of SPLIT, counted from position 0, and the splits are folded in
order. A tile may take one split, or fold a row's leading splits itself: the bits are the same.
So tiles can be cut for speed, and a stem's end, which falls anywhere, never cuts a split.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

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
        ("origin", np.int32),  # the position of the first page. The next five count from it
        ("first_key", np.int32),
        ("end_key", np.int32),
        ("own_start", np.int32),  # keys before it are in the stem's pages
        ("earliest", np.int32),  # of the rows' positions, after their shifts
        ("latest", np.int32),
        ("stem_pages", np.int32),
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

Indices = NDArray[np.intp]
Flags = NDArray[np.bool_]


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


@dataclass(frozen=True)
class AttentionPlan:
    rows: Ints  # of ROW
    work: Ints  # the counts, the narrow tiles, the wide tiles, and the lists that they index
    tiles: TileCounts


@dataclass(frozen=True)
class Spans:
    """A layout's segments as uncut tiles, each joined to the stem that it continues."""

    own: Records  # of TILE, with indices into the layout's lists
    stems: Records
    stem_of: Indices  # for each of `own`, or -1

    @classmethod
    def of(cls, layout: Layout) -> "Spans":
        segments = layout.segments
        segments = segments.compress((segments["length"] > 0) & (segments["rows"] > 0))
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
        renumbered = np.where(joined, is_stem.cumsum()[stem_of] - 1, -1)
        return cls(spans.compress(~is_stem), spans.compress(is_stem), renumbered[~is_stem])


def plan_attention(layout: Layout, rows: int, sizes: TileSizes, capacity: int) -> AttentionPlan:
    """Pads to `rows`, and needs at most `capacity` partial results."""
    spans, leads = _share_and_spread(Spans.of(layout), len(layout.positions), sizes, capacity)
    # A shared stem with that many rows is as much work as a prefill.
    wide = (spans["rows"] > _MOST_ROWS_TO_SPREAD) & (spans["shifts"] == NO_SHIFT)
    # Spans may overlap, and a graph knows from its rows alone whether to launch wide tiles.
    wide &= sizes.has_wide_tiles(min(int(spans["rows"] @ wide), rows))
    tiles, source = _cut(spans, leads, np.where(wide, sizes.wide_rows, sizes.narrow_rows))
    table, partials = _link_rows(tiles, layout, rows)

    # Programs start in this order, so the short tiles fill the gaps that the long ones leave.
    wide = wide[source]
    tiles = tiles.take(np.lexsort((tiles["first_key"] - tiles["end_key"], wide)))
    wide_tiles = int(np.count_nonzero(wide))
    counts = TileCounts(len(tiles) - wide_tiles, wide_tiles)

    pages_at = len(counts) + tiles.nbytes // 4
    shifts_at = pages_at + len(layout.pages)
    tiles["stem_pages"] += pages_at
    tiles["own_pages"] += pages_at
    tiles["shifts"][tiles["shifts"] != NO_SHIFT] += shifts_at
    tiles["partials"] += shifts_at + len(layout.shifts)
    lists = (counts, tiles.view(np.int32), layout.pages, layout.shifts, partials)
    return AttentionPlan(table.view(np.int32), np.concatenate(lists, dtype=np.int32), counts)


def runs(starts: Ints, counts: Ints) -> Indices:
    """Each start and the integers after it, end to end."""
    indices: Indices = (starts + counts - counts.cumsum()).repeat(counts)
    indices += np.arange(len(indices))
    return indices


def _find_stems(spans: Records, rows: int) -> Indices:
    """A stem is whole pages from position 0, where each row goes on in exactly one other span."""
    first_row, counts, plain = spans["first_row"], spans["rows"], spans["shifts"] == NO_SHIFT
    heads = np.flatnonzero(plain & (spans["first_key"] == 0) & (spans["end_key"] % PAGE_SIZE == 0))
    head_of_row = np.full(rows, -1)
    head_of_row[runs(first_row[heads], counts[heads])] = heads.repeat(counts[heads])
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


def _share_and_spread(
    spans: Spans, rows: int, sizes: TileSizes, capacity: int
) -> tuple[Records, Ints]:
    """The spans to read, and how many leading splits of each go to one tile.

    Each later split gets a tile, and so a partial result for each of its rows.
    """
    own, stems, stem_of = spans.own, spans.stems, spans.stem_of
    spare = capacity - int(own["rows"].sum())
    if spare < 0:
        raise ValueError(f"a step's rows may read at most {capacity} segments in all")
    own["origin"] = own["first_key"]
    for field in ("first_key", "end_key", "own_start"):
        own[field] -= own["origin"]

    # A row with several spans folds each of them whole, in any batch.
    spans_of_row = np.bincount(runs(own["first_row"], own["rows"]), minlength=rows)
    with_others = np.concatenate([[0], (spans_of_row > 1).cumsum()])
    can_cut = with_others[own["first_row"] + own["rows"]] == with_others[own["first_row"]]
    can_cut &= own["rows"] <= _MOST_ROWS_TO_SPREAD

    # A stem's whole splits are read once for all its rows. Each reads the remainder with its own.
    stems["end_key"] -= stems["end_key"] % SPLIT
    shared, cost = _stems_to_share(spans, can_cut, spare)
    after_stem = np.concatenate([shared, [False]])[stem_of]
    own["first_key"][after_stem] = stems["end_key"][stem_of[after_stem]]
    words = stems.compress(shared).view(np.int32), own.view(np.int32)  # records join slowly
    all_spans = np.concatenate(words).view(TILE)
    for_stems = np.ones(len(all_spans) - len(own), bool)
    can_cut = np.concatenate([for_stems, can_cut])
    after_stem = np.concatenate([~for_stems, after_stem])

    # No tile should take over half of a program's share, unless partial results run short.
    splits = _splits(all_spans)
    work = int(splits @ ceil_div(all_spans["rows"], sizes.narrow_rows))
    lead = max(work // (2 * sizes.at_once), 1)
    cut_rows = all_spans["rows"] * (can_cut & ~after_stem)
    while cut_rows @ np.maximum(splits - lead, 0) > spare - cost:
        lead += ceil_div(lead, 2)
    return all_spans, np.where(after_stem, 1, np.where(can_cut, np.minimum(splits, lead), splits))


def _stems_to_share(spans: Spans, can_cut: Flags, spare: int) -> tuple[Flags, int]:
    """Those that save the most reading for each partial result, and how many results they need."""
    own, lengths = spans.own, spans.stems["end_key"]
    if np.count_nonzero(spans.stem_of >= 0) == len(lengths):  # each stem has one sequence
        return np.zeros(len(lengths), bool), 0

    def sum_by_stem(values: NDArray[Any]) -> NDArray[Any]:
        return np.bincount(spans.stem_of + 1, values, len(lengths) + 1)[1:]

    saved = lengths * (sum_by_stem(can_cut) - 1) * (sum_by_stem(~can_cut) == 0)
    costs = sum_by_stem(own["rows"] * _splits(own)) - spans.stems["rows"] * (lengths // SPLIT)
    shared = saved > 0
    if costs @ shared > spare:
        order = np.argsort(-saved / costs, kind="stable")
        shared[order] &= np.cumsum(costs[order]) <= spare
    return shared, int(costs @ shared)


def _cut(spans: Records, leads: Ints, tile_rows: Ints) -> tuple[Records, Indices]:
    """The tiles, in the order in which each row folds them, and the span of each."""
    across = -(-spans["rows"] // tile_rows)
    counts = across * (_splits(spans) - leads + 1)
    source = np.arange(len(spans)).repeat(counts)
    along, band = np.divmod(runs(np.zeros_like(counts), counts), across[source])
    tiles, tile_rows = spans.take(source), tile_rows[source]
    skipped = band * tile_rows
    tiles["first_row"] += skipped
    tiles["rows"] = np.minimum(tiles["rows"] - skipped, tile_rows)
    tiles["shifts"] += skipped * (tiles["shifts"] != NO_SHIFT)
    end = tiles["first_key"] + (leads[source] + along) * SPLIT
    tiles["first_key"] = np.where(along > 0, end - SPLIT, tiles["first_key"])
    tiles["end_key"] = np.minimum(tiles["end_key"], end)
    return tiles, source


def _link_rows(tiles: Records, layout: Layout, rows: int) -> tuple[Records, Ints]:
    """Fills in what the tiles know of their rows. Returns the rows, and the tiles' partials."""
    real, sizes = len(layout.positions), tiles["rows"]
    readers, starts = runs(tiles["first_row"], sizes), sizes.cumsum() - sizes
    table = np.zeros(rows, ROW)
    table["slot"] = NO_SLOT
    table["position"][:real], table["slot"][:real] = layout.positions, layout.slots

    positions = layout.positions[readers]
    if len(layout.shifts):
        shifted = np.repeat(tiles["shifts"] != NO_SHIFT, sizes)
        positions[shifted] -= layout.shifts[runs(tiles["shifts"], sizes)[shifted]]
        table["shifted"][readers[shifted]] = True
    tiles["earliest"] = np.minimum.reduceat(positions, starts) - tiles["origin"]
    tiles["latest"] = np.maximum.reduceat(positions, starts) - tiles["origin"]
    tiles["end_key"] = np.minimum(tiles["end_key"], tiles["latest"] + 1)

    # Each row's partial results lie together, in the order in which they are folded.
    partials = np.empty(len(readers), np.int32)
    partials[readers.argsort(kind="stable")] = np.arange(len(readers))
    counts = np.bincount(readers, minlength=rows)
    table["end_partial"] = counts.cumsum()
    table["first_partial"] = table["end_partial"] - counts
    tiles["partials"] = starts
    tiles["whole"] = np.maximum.reduceat(counts[readers], starts) == 1
    table["whole"][readers] = tiles["whole"].repeat(sizes)
    return table, partials
