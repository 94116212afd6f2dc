"""The paged KV cache, on the native extension."""

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from rollout_engine import _native
from rollout_engine.arrays import Ints
from rollout_engine.cache.layout import AttentionMetadata
from rollout_engine.kernels.cpu.launcher import Launcher
from rollout_engine.kernels.protocol import CacheShape, HeadNorm
from rollout_engine.kernels.sum_tree import Sums, summed


@dataclass(frozen=True)
class CpuCache:
    native: _native.KvCache
    shape: CacheShape
    launcher: Launcher
    narrowed_residual: Tensor | None = None

    def plan(self, layout: AttentionMetadata) -> None:
        self.native.plan(
            layout.positions, layout.slots, layout.pages, layout.segments, layout.shifts
        )
        if self.shape.mrope_axes and layout.rope_positions is not None:
            positions = np.ascontiguousarray(layout.rope_positions)
            self.native.plan_mrope(positions, self.shape.mrope_axes)

    def select_rows(self, rows: Ints) -> None:
        self.native.select_rows(rows)

    def narrowing(self, residual: Tensor) -> "CpuCache":
        return replace(self, narrowed_residual=residual)

    def attention(self, layer: int, qkv: Sums, window: int | None, norm: HeadNorm | None) -> Tensor:
        qkv = summed(qkv)
        norms = (norm.query, norm.key, norm.eps) if norm else (None, None, 0.0)
        arguments = (qkv, self.native, layer, window or 0, *norms, self.narrowed_residual)
        shape = (len(qkv), self.shape.heads * self.shape.value_dim)
        return self.launcher.launch(_native.Program.attention, shape, *arguments)

    def copy_pages(self, copies: Ints) -> None:
        self.native.copy_pages(copies)

    def move_keys(self, moves: Ints) -> None:
        self.native.move_keys(moves)
