"""One step's work as flat arrays."""

from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from rollout_engine.kernels.layout import NO_SHIFT, PAGE_SIZE, SEGMENT, Ints, Layout, Records
from rollout_engine.kernels.sampling import Draws
from rollout_engine.scheduling.batch import Batch, Slots
from rollout_engine.scheduling.drafts import Draft
from rollout_engine.scheduling.episodes import EpisodeStep
from rollout_engine.scheduling.sequence import NEVER, Sequence


class Moves(NamedTuple):
    """Source and target pages."""

    swap_outs: list[tuple[int, int]]
    swap_ins: list[tuple[int, int]]
    copies: list[tuple[int, int]]


@dataclass(frozen=True)
class StepPlan:
    # For the runner. It first moves pages, in this order: [count, (source, target)].
    swap_outs: Ints  # from the pool to the swap space
    swap_ins: Ints
    copies: Ints  # within the pool
    tokens: Ints  # [rows]
    layout: Layout
    sample_rows: Ints  # the row that each draw samples from
    draws: Draws
    watched_rows: Ints  # whose hidden states come back too

    # For the scheduler, when the samples come back.
    drawers: list[Sequence]  # of the first draws: running sequences, then their followers
    drawing_slots: Slots  # of those running sequences
    leaders: list[Sequence]  # those of them whose followers draw too
    drafts: list[Draft]  # of the next draws, one for each of their tokens
    scored: list[tuple[Sequence, int]]  # of the other draws, each with how many are its own
    watchers: list[Sequence]  # of `watched_rows`
    prefill_tokens: int

    # Of episodes, whose rows and draws come last. The runner moves keys after pages.
    key_moves: Ints = field(default_factory=lambda: np.zeros((0, 3), np.int32))
    episodes: EpisodeStep = field(default_factory=EpisodeStep)

    def page_moves(self, pool_pages: int) -> list[Ints]:
        """In their order, for a swap space whose pages are numbered on from the pool's."""
        moves = (
            (self.swap_outs, 0, pool_pages),
            (self.swap_ins, pool_pages, 0),
            (self.copies, 0, 0),
        )
        return [pairs + np.array(starts, np.int32) for pairs, *starts in moves if len(pairs)]

    def forward_only(self) -> "StepPlan":
        """For a rank that computes its part of the logits, and draws nothing. It is only arrays."""
        none = self.tokens[:0]
        draws = Draws(self.draws.rows[:0], {}, none)
        nobody: dict[str, Any] = {
            name: [] for name in ("drawers", "leaders", "drafts", "scored", "watchers")
        }
        return replace(self, draws=draws, watched_rows=none, episodes=EpisodeStep(), **nobody)


class _Points(NamedTuple):
    """Where draws are made."""

    sequences: list[Sequence]
    slots: Slots  # of the tokens before them
    lengths: Ints  # of those tokens
    rows: Ints | Slots


def build_plan(batch: Batch, moves: Moves, drafts: list[Draft]) -> StepPlan:
    """Lays out the tokens that `batch.scheduled` grants, sequence after sequence."""
    order = batch.order
    row_slots, layout = _lay_out(batch, order[batch.scheduled[order] > 0])
    positions = layout.positions

    own = _caught_up(batch, order)
    stems = np.flatnonzero(own.lengths == batch.stem_length[own.slots]).tolist()
    leaders = [own.sequences[i] for i in stems if own.sequences[i].followers]
    parts, drawers = [own], own.sequences
    if leaders:
        parts.append(_followers(own, stems))
        drawers = drawers + parts[-1].sequences
    if drafts:
        drafts.sort(key=lambda draft: draft.sequence.rank)  # as their rows are
        parts.append(_drafted(batch, drafts, row_slots, positions))
    sequences = [sequence for part in parts for sequence in part.sequences]
    draws, banned = _draws(batch, parts, sequences)
    watched = _watched(draws, sequences)
    followers = slice(len(own.sequences), len(drawers))
    draws["key"][followers] = [follower.key for follower in drawers[followers]]
    sample_rows = [part.rows for part in parts]

    scored: list[tuple[Sequence, int]] = []
    if batch.unscored[order].any():
        rows, scores = _score_draws(batch, row_slots, positions)
        draws = np.concatenate([draws, scores], dtype=draws.dtype)
        sample_rows.append(rows)
        counts = np.bincount(row_slots[rows], minlength=len(batch.length))[order].tolist()
        scored = [pair for pair in zip(batch.sequences, counts, strict=True) if pair[1]]

    decoded = len(own.slots) - len(stems) + sum(len(draft.tokens) for draft in drafts)
    all_rows = np.concatenate(sample_rows, dtype=np.int32)
    swap_outs, swap_ins, copies = (np.array(pairs, np.int32).reshape(-1, 2) for pairs in moves)
    return StepPlan(
        swap_outs=swap_outs,
        swap_ins=swap_ins,
        copies=copies,
        tokens=batch.tokens[row_slots, positions],
        layout=layout,
        sample_rows=all_rows,
        watched_rows=all_rows[watched],
        watchers=[sequences[i] for i in watched],
        draws=Draws(draws, batch.histories(), banned),
        drawers=drawers,
        drawing_slots=own.slots,
        leaders=leaders,
        drafts=drafts,
        scored=scored,
        prefill_tokens=len(positions) - decoded,
    )


def _lay_out(batch: Batch, slots: Slots) -> tuple[Slots, Layout]:
    """Each row's slot, and what the rows write and read."""
    counts, computed = batch.scheduled[slots], batch.computed[slots]
    row_ends = np.cumsum(counts, dtype=np.int32)
    row_slots = np.repeat(slots, counts)
    positions = np.arange(len(row_slots), dtype=np.int32)
    positions += np.repeat(computed + counts - row_ends, counts)
    page_numbers, offsets = np.divmod(positions, PAGE_SIZE)
    pages = batch.pages[slots, : page_numbers.max(initial=0) + 1]
    return row_slots, Layout(
        positions=positions,
        slots=batch.pages[row_slots, page_numbers] * PAGE_SIZE + offsets,
        pages=pages.ravel(),
        segments=_segments(pages, batch.stem_length[slots], computed, counts, row_ends),
    )


def _segments(pages: Ints, stem_length: Ints, computed: Ints, counts: Ints, ends: Ints) -> Records:
    """A segment for each run of sequences with the same stem, then one for each one's own pages."""
    sequences, width = pages.shape
    if not sequences:
        return np.zeros(0, SEGMENT)
    index = np.arange(sequences)
    first_rows = ends - counts
    shared = np.minimum(stem_length, computed) // PAGE_SIZE
    # A page stands for every token up to its end, so the last shared page identifies a stem.
    anchors = np.where(shared > 0, pages[index, shared - 1], -1)
    firsts = np.flatnonzero(np.concatenate([[True], anchors[1:] != anchors[:-1]]))
    run_ends = np.append(first_rows[firsts[1:]], ends[-1])
    firsts, run_ends = firsts[shared[firsts] > 0], run_ends[shared[firsts] > 0]

    segments = np.zeros(len(firsts) + sequences, SEGMENT)
    segments["first_shift"] = NO_SHIFT
    stems, own = segments[: len(firsts)], segments[len(firsts) :]
    stems["first_page"] = firsts * width
    stems["length"] = shared[firsts] * PAGE_SIZE
    stems["first_row"] = first_rows[firsts]
    stems["rows"] = run_ends - first_rows[firsts]
    own["first_page"] = index * width + shared
    own["first_position"] = shared * PAGE_SIZE
    own["length"] = computed + counts - shared * PAGE_SIZE
    own["first_row"] = first_rows
    own["rows"] = counts
    return segments


def _caught_up(batch: Batch, order: Slots) -> _Points:
    """After the last known token of each sequence that gets there in this step."""
    scheduled = batch.scheduled[order]
    beyond = batch.computed[order] + scheduled - batch.length[order]  # a draft's tokens
    drawing = (beyond >= 0) & (batch.unscored[order] == 0) & ~batch.hosting[order]
    slots = order[drawing]
    rows = (np.cumsum(scheduled, dtype=np.int32) - beyond)[drawing] - 1
    return _Points(
        list(compress(batch.sequences, drawing.tolist())), slots, batch.length[slots], rows
    )


def _followers(own: _Points, stems: list[int]) -> _Points:
    """A prefill that ends gives its followers their first tokens too."""
    sources = [i for i in stems for _ in own.sequences[i].followers or ()]
    followers = [follower for i in stems for follower in own.sequences[i].followers or ()]
    return _Points(followers, own.slots[sources], own.lengths[sources], own.rows[sources])


def _drafted(batch: Batch, drafts: list[Draft], row_slots: Slots, positions: Ints) -> _Points:
    rows = np.flatnonzero(positions >= batch.length[row_slots])
    sequences = [draft.sequence for draft in drafts for _ in draft.tokens]
    return _Points(sequences, row_slots[rows], positions[rows] + 1, rows)


def _draws(batch: Batch, parts: list[_Points], sequences: list[Sequence]) -> tuple[Records, Ints]:
    """The draws, and the stop ids that `min_new_tokens` still bans."""
    slots = np.concatenate([part.slots for part in parts])
    lengths = np.concatenate([part.lengths for part in parts])
    draws = batch.draws.take(slots)
    draws["position"] = lengths - draws["prompt_length"]
    _add_offers(draws, sequences)
    banned: list[int] = []
    young = np.flatnonzero(lengths < batch.min_length[slots])
    if len(young):
        stop_ids = [sequences[i].rules.stop_ids for i in young.tolist()]
        starts = {}
        for ids in set(stop_ids):
            starts[ids] = len(banned)
            banned += ids
        draws["first_banned"][young] = [starts[ids] for ids in stop_ids]
        draws["banned_count"][young] = list(map(len, stop_ids))
    return draws, np.array(banned, np.int32)


def _add_offers(draws: Records, sequences: list[Sequence]) -> None:
    offers = [(i, sequence.offer) for i, sequence in enumerate(sequences) if sequence.offer]
    positions = draws["position"].tolist() if offers else []
    if standing := [(i, offer, positions[i]) for i, offer in offers if positions[i] < offer.end]:
        rows = [i for i, _, _ in standing]
        draws["offered"][rows] = 1
        draws["offered_token"][rows] = [offer.tokens[at] for _, offer, at in standing]
        draws["bar"][rows] = [offer.bars[at] for _, offer, at in standing]


def _watched(draws: Records, sequences: list[Sequence]) -> list[int]:
    if not (watching := [i for i, sequence in enumerate(sequences) if sequence.watch_at != NEVER]):
        return []
    positions = draws["position"].tolist()
    return [i for i in watching if positions[i] + 1 == sequences[i].watch_at]


def _score_draws(batch: Batch, row_slots: Slots, positions: Ints) -> tuple[Slots, Records]:
    """The rows that precede an unscored token, and draws that cannot but take it."""
    following = batch.length[row_slots] - 1 - positions
    rows = np.flatnonzero((following > 0) & (following <= batch.unscored[row_slots]))
    draws = batch.draws.take(row_slots[rows])
    draws["offered"], draws["bar"] = 1, -np.inf
    draws["offered_token"] = batch.tokens[row_slots[rows], positions[rows] + 1]
    return rows, draws
