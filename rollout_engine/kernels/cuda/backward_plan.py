"""Finds the pairs of blocks of rows that attention's backward pass must visit in a tree.

A block's partners are listed as runs of consecutive blocks, such as a prompt and then a branch. So
the plan stays small, and a kernel's loads run ahead within each run.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollout_engine.arrays import Ints
from rollout_engine.kernels.training import TreeMask

JOB = np.dtype([("block", np.int32), ("first_run", np.int32), ("end_run", np.int32)])
RUN = np.dtype([("first_block", np.int32), ("end_block", np.int32)])
# `place` is the pair's index among those of its pass, in the order of their blocks of queries.
PAIR = np.dtype([("query_block", np.int32), ("key_block", np.int32), ("place", np.int32)])
OWNER = np.dtype([("block", np.int32), ("first_pair", np.int32), ("end_pair", np.int32)])


class Visits(NamedTuple):
    jobs: Ints  # of JOB, one for each block. The longest come first, and the rest fill their gaps
    runs: Ints  # of RUN


class Pass(NamedTuple):
    """All the pairs of some blocks of queries, listed twice. Owners of many pairs come first."""

    by_query: Ints  # of PAIR
    queries: Ints  # of OWNER
    by_key: Ints
    keys: Ints


def in_whole_blocks(mask: TreeMask, size: int) -> TreeMask:
    """Each row that pads the last block is a tree of its own. It keeps only what rows see."""
    rows = len(mask.positions)
    ends = np.arange(rows, rows + -rows % size, dtype=np.int32) + 1
    return TreeMask(np.pad(mask.positions, (0, len(ends))), np.append(mask.subtree_ends, ends))


def plan_visits(mask: TreeMask, size: int, window: int | None) -> tuple[Visits, Visits]:
    """The keys that each block of queries sees, and the queries that see each block of keys.

    Without a window, every pair that it lists has a visible key. With one, it may list a few more
    where a block holds parts of two branches.
    """
    positions, ends = (array.reshape(-1, size) for array in mask[:2])
    blocks = np.arange(len(positions))
    last_readers = (ends.max(1) - 1) // size
    first_ancestors = np.searchsorted(np.maximum.accumulate(last_readers), blocks)
    # Between blocks, only keys whose subtrees go on meet only queries whose trees began earlier.
    latest_keys = np.where(ends > (blocks[:, None] + 1) * size, positions, 0).max(1)
    began_earlier = np.minimum.accumulate(positions, axis=1) > 0
    earliest_queries = np.where(began_earlier, positions, positions.max()).min(1)

    def meet(queries: NDArray[np.intp], keys: NDArray[np.intp]) -> NDArray[np.bool_]:
        seen: NDArray[np.bool_] = queries <= last_readers[keys]
        if window:
            seen &= (earliest_queries[queries] - latest_keys[keys] < window) | (queries == keys)
        return seen

    before = (blocks[first : block + 1] for block, first in enumerate(first_ancestors))
    after = (blocks[block : last + 1] for block, last in enumerate(last_readers))
    return (
        _visits(keys[meet(keys[-1:], keys)] for keys in before),
        _visits(queries[meet(queries, queries[:1])] for queries in after),
    )


def plan_passes(of_queries: Visits, most_pairs: int) -> list[Pass]:
    """A pass has more than `most_pairs` only if it has a single block of queries."""
    passes: list[list[NDArray[np.intp]]] = []
    room = 0
    for block, first_run, end_run in sorted(of_queries.jobs.tolist()):
        keys = np.concatenate([np.arange(*run) for run in of_queries.runs[first_run:end_run]])
        if len(keys) > room:
            passes.append([])
            room = most_pairs
        passes[-1].append(np.column_stack([np.full_like(keys, block), keys]))
        room -= len(keys)
    return [_pass(np.concatenate(blocks)) for blocks in passes]


def _pass(blocks: NDArray[np.intp]) -> Pass:
    by_query = np.column_stack([blocks, np.arange(len(blocks))]).astype(np.int32)
    by_key = by_query[np.argsort(by_query[:, 1], kind="stable")]
    return Pass(by_query, _owners(by_query[:, 0]), by_key, _owners(by_key[:, 1]))


def _owners(sorted_blocks: Ints) -> Ints:
    blocks, firsts, counts = np.unique(sorted_blocks, return_index=True, return_counts=True)
    owners = np.column_stack([blocks, firsts, firsts + counts]).astype(np.int32)
    return owners[np.argsort(-counts, kind="stable")]


def _visits(partners: Iterable[NDArray[np.intp]]) -> Visits:
    """From each block's partners, in rising order."""
    jobs, lengths = [], []
    runs: list[tuple[int, int]] = []
    for block, others in enumerate(partners):
        gaps, first_run = np.flatnonzero(others[1:] > others[:-1] + 1), len(runs)
        runs += zip(others[[0, *gaps + 1]], others[[*gaps, -1]] + 1, strict=True)
        jobs.append((block, first_run, len(runs)))
        lengths.append(len(others))
    longest_first = np.argsort(np.negative(lengths), kind="stable")
    return Visits(np.array(jobs, np.int32)[longest_first], np.array(runs, np.int32))
