"""Lays one step out: the arrays for the device, and the record that the scheduler keeps of it."""

from dataclasses import dataclass, field
from itertools import chain, compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollout_engine.arrays import NO_INTS, Ints, Records
from rollout_engine.cache.layout import NO_SHIFT, PAGE_SIZE, SEGMENT
from rollout_engine.cache.manager import PageMoves
from rollout_engine.scheduler.batch import Batch, Indices
from rollout_engine.scheduler.drafts import Draft
from rollout_engine.scheduler.extension import ExtraRows, with_extra_rows
from rollout_engine.scheduler.forward_batch import CacheMoves, ForwardBatch
from rollout_engine.scheduler.media_rows import with_media
from rollout_engine.scheduler.sequence import Sequence


class SamplePoints(NamedTuple):
    """Where draws are made, and for whom."""

    sequences: list[Sequence]
    indices: Indices  # in the batch, of the tokens before each draw
    lengths: Ints  # of those tokens


@dataclass(eq=False, slots=True)
class StepPlan:
    """Its draws are those of `running`, of children, of drafts, of scores and of `extra`."""

    forward: ForwardBatch
    running: SamplePoints  # the running sequences that get their next token
    points: SamplePoints  # those, and then the children's and the drafts'
    forks: list[tuple[Sequence, list[Sequence]]] = field(default_factory=list)  # parents, children
    drafts: list[Draft] = field(default_factory=list)
    scored: list[tuple[Sequence, int]] = field(default_factory=list)  # each with its count of draws
    score_draws: Records | None = None
    extra: ExtraRows | None = None
    prefill_tokens: int = 0
    only_stop_ids_matter: bool = False  # no running sequence has reached its `inspect_from`
    watchers: list[Sequence] = field(default_factory=list)  # whose hidden states come back
    dropped: set[Sequence] = field(default_factory=set)
    """Those that left the batch after it was planned. Their draws are ignored."""

    @property
    def first_draft_draw(self) -> int:
        return len(self.running.sequences) + sum(len(children) for _, children in self.forks)


def build_plan(
    batch: Batch, moves: PageMoves | None, drafts: list[Draft], extra: ExtraRows | None
) -> StepPlan:
    """Lays out the tokens that `batch.scheduled` grants, sequence after sequence."""
    order = batch.order
    scheduled = batch.scheduled[order]
    active = order[scheduled > 0]
    counts, computed = batch.scheduled[active], batch.computed[active]
    row_ends = np.cumsum(counts, dtype=np.int32)
    row_indices = np.repeat(active, counts)
    positions = np.arange(len(row_indices), dtype=np.int32)
    positions += np.repeat(computed + counts - row_ends, counts)

    # A sequence draws after its last known token. Any rows beyond that are a draft's.
    beyond = batch.computed[order] + scheduled - batch.length[order]
    drawing = (beyond >= 0) & batch.sampling[order]
    indices = order[drawing]
    running = SamplePoints(
        list(compress(batch.sequences, drawing.tolist())), indices, batch.length[indices]
    )
    own_rows = (np.cumsum(scheduled, dtype=np.int32) - beyond)[drawing] - 1
    parts = [running]
    sample_rows: list[NDArray[Any]] = [own_rows]

    # A prefill that ends gives the parent's children their first tokens too.
    prefilled = np.flatnonzero(running.lengths == batch.shared_length[indices]).tolist()
    forks = {i: children for i in prefilled if (children := running.sequences[i].children)}
    if forks:
        sources = [i for i, children in forks.items() for _ in children]
        everyone = list(chain.from_iterable(forks.values()))
        parts.append(SamplePoints(everyone, indices[sources], running.lengths[sources]))
        sample_rows.append(own_rows[sources])
    if drafts:
        drafts.sort(key=lambda draft: draft.sequence.arrival)  # as their rows are
        rows = np.flatnonzero(positions >= batch.length[row_indices])
        drafting = [draft.sequence for draft in drafts for _ in draft.tokens]
        parts.append(SamplePoints(drafting, row_indices[rows], positions[rows] + 1))
        sample_rows.append(rows)
    scored: list[tuple[Sequence, int]] = []
    score_draws = None
    if np.count_nonzero(batch.first_scored[active]):
        rows, score_draws = _score_draws(batch, row_indices, positions)
        sample_rows.append(rows)
        totals = np.bincount(row_indices[rows], minlength=len(batch.length))[order].tolist()
        scored = [pair for pair in zip(batch.sequences, totals, strict=True) if pair[1]]

    forward = ForwardBatch(
        tokens=batch.tokens[row_indices, positions],
        positions=positions,
        slots=slots_of(batch, row_indices, positions),
        segments=_segments(batch, active, computed, counts, row_ends),
        shifts=NO_INTS,
        sample_rows=np.concatenate(sample_rows, dtype=np.int32),
        page_table_update=batch.take_page_table_update(),
        moves=CacheMoves.of(moves, extra.key_moves if extra else []),
        adapter_slots=batch.adapter_slot[row_indices],
    )
    if batch.media:
        forward = with_media(forward, batch, row_indices)
    decoded = len(indices) - len(prefilled) + sum(len(draft.tokens) for draft in drafts)
    if extra:
        forward = with_extra_rows(forward, extra, batch.page_table.size)
        decoded += len(set(extra.sample_rows))
    return StepPlan(
        forward,
        running,
        _joined(parts),
        forks=[(running.sequences[i], children) for i, children in forks.items()],
        drafts=drafts,
        scored=scored,
        score_draws=score_draws,
        extra=extra,
        prefill_tokens=len(forward.tokens) - decoded,
    )


def slots_of(batch: Batch, indices: Indices, positions: Ints) -> Ints:
    page_numbers, offsets = np.divmod(positions, PAGE_SIZE)
    slots: Ints = batch.page_table[indices, page_numbers] * PAGE_SIZE + offsets
    return slots


def _segments(batch: Batch, indices: Indices, computed: Ints, counts: Ints, ends: Ints) -> Records:
    """A segment for each run of sequences with one shared prefix, then one for each's own pages."""
    if not len(indices):
        return np.zeros(0, SEGMENT)
    table_starts, first_rows = indices * batch.page_table.shape[1], ends - counts
    shared = np.minimum(batch.shared_length[indices], computed) // PAGE_SIZE
    shared *= batch.first_page[indices] == 0  # a freed page may be another prefix's by now

    # A page stands for every token up to its end, so the last shared page identifies a prefix.
    anchors = np.where(shared > 0, batch.page_table[indices, shared - 1], -1)
    firsts = np.flatnonzero(np.concatenate([[True], anchors[1:] != anchors[:-1]]))
    run_ends = np.append(first_rows[firsts[1:]], ends[-1])
    firsts, run_ends = firsts[shared[firsts] > 0], run_ends[shared[firsts] > 0]

    segments = np.zeros(len(firsts) + len(indices), SEGMENT)
    segments["first_shift"] = NO_SHIFT
    prefixes, own = segments[: len(firsts)], segments[len(firsts) :]
    prefixes["first_page"] = table_starts[firsts]
    prefixes["length"] = shared[firsts] * PAGE_SIZE
    prefixes["first_row"] = first_rows[firsts]
    prefixes["rows"] = run_ends - first_rows[firsts]
    own["first_page"] = table_starts + shared
    own["first_position"] = shared * PAGE_SIZE
    own["length"] = computed + counts - shared * PAGE_SIZE
    own["first_row"] = first_rows
    own["rows"] = counts
    return segments


def _score_draws(batch: Batch, row_indices: Indices, positions: Ints) -> tuple[Indices, Records]:
    """The rows that precede an unscored token, and draws that are forced to take that token."""
    first, following = batch.first_scored[row_indices], positions + 1
    rows = np.flatnonzero(
        (first > 0) & (following >= first) & (following < batch.length[row_indices])
    )
    draws = batch.draws.take(row_indices[rows])
    draws["try_reuse"], draws["accept_threshold"] = 1, -np.inf
    draws["reuse_token"] = batch.tokens[row_indices[rows], following[rows]]
    return rows, draws


def _joined(parts: list[SamplePoints]) -> SamplePoints:
    if len(parts) == 1:
        return parts[0]
    sequences, indices, lengths = zip(*parts, strict=True)
    return SamplePoints(list(chain(*sequences)), np.concatenate(indices), np.concatenate(lengths))
