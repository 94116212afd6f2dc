"""Turns a step's `StateMetadata` into the two tables that the recurrence's kernels read."""

from typing import Generic, NamedTuple, TypeVar

import numpy as np
import triton.language as tl

from rollout_engine.arrays import Ints
from rollout_engine.cache.layout import BEGUN, PAGE_SIZE, StateMetadata

_Array = TypeVar("_Array")

NO_SLOT = -1

# The columns of the rows' table.
POSITION = tl.constexpr(0)
EARLIER_ROWS = tl.constexpr(1)  # of its run
SOURCE = tl.constexpr(2)  # the slot that its run starts from. NO_SLOT in a row of padding
TARGET = tl.constexpr(3)  # the slot that keeps it. NO_SLOT if a later page of its run takes that
ROW_WORDS = tl.constexpr(4)

# The columns of the runs' table, whose first line has only their number.
FIRST_ROW = tl.constexpr(0)
ROW_COUNT = tl.constexpr(1)
FIRST_POSITION = tl.constexpr(2)
RUN_SOURCE = tl.constexpr(3)
BEGINS_PAGE = tl.constexpr(4)  # 1 if its first row does
RUN_WORDS = tl.constexpr(5)


class StatePlan(NamedTuple, Generic[_Array]):
    """Their sizes follow from the padded rows alone, as a graph needs."""

    rows: _Array
    runs: _Array


def plan_states(layout: StateMetadata, padded_rows: int) -> StatePlan[Ints]:
    rows = np.zeros((padded_rows, ROW_WORDS.value), np.int32)
    runs = np.zeros((1 + padded_rows, RUN_WORDS.value), np.int32)
    positions, slots, count = layout.positions, layout.slots, len(layout.positions)
    rows[count:, SOURCE.value :] = NO_SLOT
    if not count:
        return StatePlan(rows, runs)

    firsts, lengths, before = layout.runs.T
    starts_page, starts = positions % PAGE_SIZE == 0, positions[firsts]
    continues = starts_page[firsts] & (before != BEGUN) & (starts > 0)
    sources = np.where(continues, before, slots[firsts])
    earlier = np.arange(count) - firsts.repeat(lengths)
    pages = np.cumsum(starts_page | (earlier == 0))
    last_page = np.zeros(slots.max() + 1, pages.dtype)
    np.maximum.at(last_page, slots, pages)
    targets = np.where(last_page[slots] == pages, slots, NO_SLOT)
    rows[:count].T[:] = positions, earlier, sources.repeat(lengths), targets

    # A run's pages follow one another, so the longest runs must start first.
    table = np.array([firsts, lengths, starts, sources, continues | (starts == 0)])
    runs[0, 0], runs[1 : 1 + len(firsts)] = len(firsts), table.T[np.argsort(-lengths)]
    return StatePlan(rows, runs)
