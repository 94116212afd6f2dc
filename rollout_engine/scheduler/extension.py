"""How a method adds rows of its own to a step. Hogwild! does."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from rollout_engine.arrays import NO_INTS, Ints
from rollout_engine.cache.layout import SEGMENT
from rollout_engine.media import ROPE_AXES
from rollout_engine.sampling.metadata import SeenTokens
from rollout_engine.scheduler.forward_batch import ForwardBatch, PageTableUpdate
from rollout_engine.scheduler.sequence import Sequence


@dataclass
class ExtraRows:
    """Rows that go after the batch's. Their indices count from their own first row and page."""

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    adapter_slots: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    segments: list[tuple[int, int, int, int, int, int]] = field(default_factory=list)
    shifts: list[int] = field(default_factory=list)
    key_moves: list[tuple[int, int, int]] = field(default_factory=list)

    hosts: list[Sequence] = field(default_factory=list)
    writers: list[Sequence] = field(default_factory=list)  # one for each draw
    sample_rows: list[int] = field(default_factory=list)
    seen_tokens: dict[Sequence, SeenTokens] = field(default_factory=dict)  # of penalised writers


class Reservation(NamedTuple):
    rows: int
    pages: int


class SchedulerExtension(Protocol):
    """Runs the scripts of the batch's hosts. A host is queued and preempted like any sequence."""

    def start(self, host: Sequence, pages: list[int]) -> None:
        """The host has joined the batch, with these pages for its own tokens."""

    def reserve(self, ready: list[Sequence], step_tokens: int) -> Reservation:
        """What the next step should leave for it. `ready` are the hosts that are computed."""

    def add_rows(self, ready: list[Sequence], most_rows: int) -> ExtraRows:
        """Takes the pages for them. Here, `ready` also has the hosts that this step completes."""

    def commit(self, rows: ExtraRows) -> list[Sequence]:
        """The writers have their tokens. Returns the hosts that have finished."""

    def release(self, host: Sequence) -> None:
        """The host is leaving the batch, so the pages that were taken for it go back."""

    def held_pages(self) -> list[int]: ...


def with_extra_rows(batch: ForwardBatch, extra: ExtraRows, table_size: int) -> ForwardBatch:
    """Their lists of pages go behind the batch's part of the page table, for this step."""
    segments = np.array(extra.segments, SEGMENT)
    segments["first_page"] += table_size
    segments["first_row"] += len(batch.tokens)
    _, indices, pages = batch.page_table_update or (0, NO_INTS, NO_INTS)
    end = table_size + len(extra.pages)
    update = PageTableUpdate(
        end, _joined(indices, range(table_size, end)), _joined(pages, extra.pages)
    )
    sample_rows = [len(batch.tokens) + row for row in extra.sample_rows]
    if (rope_positions := batch.rope_positions) is not None:
        own = np.array(extra.positions, np.int32)[:, None].repeat(ROPE_AXES, axis=1)
        rope_positions = np.concatenate([rope_positions, own])
    return batch._replace(
        tokens=_joined(batch.tokens, extra.tokens),
        positions=_joined(batch.positions, extra.positions),
        slots=_joined(batch.slots, extra.slots),
        segments=np.concatenate([batch.segments, segments], dtype=SEGMENT),
        shifts=np.array(extra.shifts, np.int32),
        sample_rows=_joined(batch.sample_rows, sample_rows),
        page_table_update=update,
        adapter_slots=_joined(batch.adapter_slots, extra.adapter_slots),
        rope_positions=rope_positions,
    )


def _joined(array: Ints, more: list[int] | range) -> Ints:
    return np.concatenate([array, np.array(more, np.int32)])
