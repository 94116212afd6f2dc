"""FlashInfer's paged and cascade attention, for `batch_invariant=False`.

Written against flashinfer-python 0.7.8. It plans on the host for the step's exact shape, so these
steps run without a graph.
"""

from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout_engine import _native
from rollout_engine.arrays import Ints
from rollout_engine.cache.layout import NO_SHIFT, PAGE_SIZE, AttentionMetadata, pages_for
from rollout_engine.kernels.protocol import CacheShape

WORKSPACE_BYTES = 256 << 20


class Level(NamedTuple):
    """Runs of rows and the pages that each reads, in the order of FlashInfer's arguments."""

    row_starts: Ints  # with the end of the last, like the next
    page_starts: Ints
    pages: Ints
    last_page_lengths: Ints


@dataclass(frozen=True)
class Levels:
    whole: Level
    cascade: tuple[Level, Level] | None  # the prefixes, then each sequence's own pages

    @classmethod
    def of(cls, layout: AttentionMetadata) -> "Levels | None":
        """None unless each row is among the last tokens of one plain sequence."""
        own, prefixes, prefix_of = _native.join_prefixes(layout.segments, len(layout.positions))
        row_starts = _starts(own["rows"])
        if not (
            (own["shifts"] == NO_SHIFT).all()
            and not own["first_key"].any()
            and np.array_equal(row_starts[:-1], own["first_row"])
            and np.array_equal(_runs(own["end_key"] - own["rows"], own["rows"]), layout.positions)
        ):
            return None
        in_prefix = own["own_start"] // PAGE_SIZE
        in_own = pages_for(own["end_key"]) - in_prefix
        last = (own["end_key"] - 1) % PAGE_SIZE + 1
        firsts = np.stack([own["prefix_pages"], own["own_pages"]], 1).ravel()
        both = layout.pages[_runs(firsts, np.stack([in_prefix, in_own], 1).ravel())]
        whole = Level(row_starts, _starts(in_prefix + in_own), both, last)

        # Every level must cover every row, and a second one pays only if prefixes are shared.
        prefix_starts = _starts(prefixes["rows"])
        covered = (prefix_of >= 0).all() and np.array_equal(
            prefix_starts[:-1], prefixes["first_row"]
        )
        if not covered or len(prefixes) == len(own):
            return cls(whole, None)
        counts = prefixes["end_key"] // PAGE_SIZE
        prefix_pages = layout.pages[_runs(prefixes["own_pages"], counts)]
        shared = Level(
            prefix_starts, _starts(counts), prefix_pages, np.full_like(counts, PAGE_SIZE)
        )
        own_pages = layout.pages[_runs(own["own_pages"], in_own)]
        return cls(whole, (shared, Level(row_starts, _starts(in_own), own_pages, last)))


class FlashInferAttention:
    def __init__(self, shape: CacheShape, dtype: torch.dtype, workspace: Tensor) -> None:
        self._flashinfer = import_module("flashinfer")
        self._sizes = (shape.heads, shape.kv_heads, shape.head_dim, PAGE_SIZE)
        self._dtype, self._scale = dtype, shape.softmax_scale
        self._workspace = workspace
        self._wrappers: dict[tuple[bool, int | None], Any] = {}
        self._planned: dict[int | None, Any] = {}  # by window, for this step

    @staticmethod
    def can_serve(shape: CacheShape, dtype: torch.dtype) -> bool:
        fits = dtype.itemsize == 2 and shape.head_dim in (64, 128, 256) and not shape.latent
        return fits and find_spec("flashinfer") is not None

    def start_step(self) -> None:
        self._planned.clear()

    def attend(self, queries: Tensor, pages: Tensor, levels: Levels, window: int | None) -> Tensor:
        """`queries` are rotated, and this step's keys are in `pages`."""
        if window not in self._planned:
            self._planned[window] = self._plan(levels, window)
        y: Tensor = self._planned[window].run(queries, pages)
        return y

    def _plan(self, levels: Levels, window: int | None) -> Any:
        # The prefixes' level is not causal, so a window would be measured from the wrong place.
        cascade = levels.cascade if window is None else None
        key = (cascade is not None, window)
        if key not in self._wrappers:
            self._wrappers[key] = (
                self._flashinfer.MultiLevelCascadeAttentionWrapper(2, self._workspace, "HND")
                if cascade
                else self._flashinfer.BatchPrefillWithPagedKVCacheWrapper(self._workspace, "HND")
            )
        arrays: list[Any]
        if cascade:
            arrays = [list(map(torch.from_numpy, pair)) for pair in zip(*cascade, strict=True)]
        else:
            arrays = list(map(torch.from_numpy, levels.whole))
        self._wrappers[key].plan(
            *arrays,
            *self._sizes,
            causal=True,
            sm_scale=self._scale,
            window_left=window - 1 if window else -1,
            q_data_type=self._dtype,
        )
        return self._wrappers[key]


def _starts(counts: Ints) -> Ints:
    return np.concatenate([[0], np.cumsum(counts)], dtype=np.int32)


def _runs(starts: Ints, counts: Ints) -> NDArray[np.intp]:
    """Each start and the integers after it, end to end."""
    indices: NDArray[np.intp] = (starts + counts - counts.cumsum()).repeat(counts)
    return indices + np.arange(len(indices))
