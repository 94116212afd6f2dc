"""Sequences that begin alike, as trees in which each shared token is one row."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from rollout_engine.arrays import NO_INTS, Ints
from rollout_engine.cache.layout import NO_SHIFT, PAGE_SIZE, SEGMENT, AttentionMetadata, pages_for
from rollout_engine.kernels.training import TreeMask


class PagedRows(NamedTuple):
    """A tree as the engine's attention reads it.

    A page holds fixed positions of one sequence, and the engine's bits depend on that. So a branch
    that leaves its parent inside a page writes the start of that page again, in rows of its own.
    """

    layout: AttentionMetadata
    page_count: int
    sources: Ints  # for each row of the layout, its row of the tree
    originals: Ints  # for each row of the tree, its first row in the layout


class Run(NamedTuple):
    """The rows at these positions of a path from a root."""

    path: Ints
    start: int
    stop: int

    @property
    def rows(self) -> Ints:
        return self.path[self.start : self.stop]

    @property
    def parent(self) -> int | None:
        return int(self.path[self.start - 1]) if self.start else None

    @property
    def last(self) -> int:
        return int(self.path[self.stop - 1])


@dataclass(frozen=True)
class PrefixTree:
    """Its rows are in depth-first order. A branch is the rows that one sequence adds."""

    row_of: Ints  # for each token of the sequences, laid end to end
    token_of: Ints  # for each row, one of the tokens that it stands for
    mask: TreeMask
    branches: list[tuple[int, Ints]]  # how many rows each shares, and then its whole path

    @classmethod
    def of(cls, keys: Ints, lengths: list[int]) -> "PrefixTree":
        """`keys` is [tokens, fields]. Tokens are shared as far as all their fields agree."""
        spans = [slice(*ends) for ends in pairwise(accumulate(lengths, initial=0))]
        row_of, token_of, positions, ends = np.empty((4, len(keys)), np.int32)
        branches, path, previous, rows = [], NO_INTS, keys[:0], 0
        # In sorted order, no earlier sequence shares more with a sequence than the last one does.
        for span in sorted(spans, key=lambda span: keys[span].tobytes()):
            own = keys[span]
            shared = _common_length(own, previous)
            new = np.arange(rows, rows + len(own) - shared, dtype=np.int32)
            positions[new] = np.arange(shared, len(own))
            token_of[new] = span.start + positions[new]
            ends[path[shared:]] = rows
            row_of[span] = path = np.concatenate([path[:shared], new])
            previous, rows = own, rows + len(new)
            if len(new):
                branches.append((shared, path))
        ends[path] = rows
        return cls(row_of, token_of[:rows], TreeMask(positions[:rows], ends[:rows]), branches)

    def in_pages(self) -> PagedRows:
        """Each branch is one segment, whose first pages are those that its ancestors fill."""
        segments = np.zeros(len(self.branches), SEGMENT)
        sources, slots, tables, table = [], [], [], NO_INTS
        page_count = listed = rows = 0
        for index, (shared, path) in enumerate(self.branches):
            inherited = shared // PAGE_SIZE
            first, new = inherited * PAGE_SIZE, pages_for(len(path)) - inherited
            table = np.concatenate([table[:inherited], page_count + np.arange(new, dtype=np.int32)])
            segments[index] = listed, 0, len(path), rows, len(path) - first, NO_SHIFT
            sources.append(path[first:])
            slots.append(page_count * PAGE_SIZE + np.arange(len(path) - first, dtype=np.int32))
            tables.append(table)
            page_count, listed = page_count + new, listed + len(table)
            rows += len(path) - first
        source = np.concatenate(sources)
        positions, _, rope_positions = self.mask
        layout = AttentionMetadata(
            positions[source],
            np.concatenate(slots),
            np.concatenate(tables),
            segments,
            rope_positions=None if rope_positions is None else rope_positions[source],
        )
        originals = np.unique(source, return_index=True)[1].astype(np.int32)
        return PagedRows(layout, page_count, source, originals)

    def in_runs(self, alignment: int = 1, longest: int | None = None) -> list[list[Run]]:
        """For a recurrence, level by level: a run's parent is the last row of one a level above.

        A branch starts at a multiple of `alignment`, and repeats the shared rows from there on.
        """
        starts = [(shared - shared % alignment, path) for shared, path in self.branches]
        forks = np.zeros(len(self.token_of), bool)
        forks[[path[start - 1] for start, path in starts if start]] = True
        levels: defaultdict[int, list[Run]] = defaultdict(list)
        depths: dict[int | None, int] = {None: -1}
        for start, path in starts:
            cuts = start + 1 + np.flatnonzero(forks[path[start:-1]])
            for first, stop in pairwise([start, *cuts.tolist(), len(path)]):
                for ends in pairwise([*range(first, stop, longest or len(path)), stop]):
                    run = Run(path, *ends)
                    depths[run.last] = depths[run.parent] + 1
                    levels[depths[run.last]].append(run)
        return list(levels.values())


def _common_length(a: Ints, b: Ints) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero((a[:length] != b[:length]).any(1))
    return int(differences[0]) if len(differences) else length
