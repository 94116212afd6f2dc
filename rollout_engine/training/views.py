"""An episode's tokens as rows, and attention over the view that each row really had.

A run is tokens that always stay together: the prompt, a header, a step. Its keys are rotated as if
it began the text, and a query is rotated once for each run.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rollout_engine.kernels.protocol import CacheShape, HeadNorm
from rollout_engine.kernels.reference import rotate, split_heads
from rollout_engine.kernels.rounding import rounded
from rollout_engine.kernels.sum_tree import Sums
from rollout_engine.outputs import COMMON, Pass


@dataclass(frozen=True)
class Views:
    tokens: Tensor  # [rows]
    runs: list[Tensor]  # the rows of each
    reach: Tensor  # [rows, runs]: how far a row stood from the run's start
    seen: Tensor  # [rows, runs]: how many of the run's tokens it saw
    draws: dict[int, list[int]]  # for each writer, the rows that its tokens were drawn from

    @classmethod
    def of(cls, passes: list[Pass]) -> "Views":
        tokens: list[int] = []
        runs: list[list[int]] = []
        blocks: defaultdict[int, list[int]] = defaultdict(list)  # their runs
        draws: defaultdict[int, list[int]] = defaultdict(list)
        sights = []  # a write's rows, a run, the first row's reach, and the run's length then
        for one in passes:
            for block in one.merged:
                blocks[COMMON] += blocks.pop(block, [])
            spans = []
            for write in one.writes:
                if not blocks[write.block]:
                    blocks[write.block].append(len(runs))
                    runs.append([])
                spans.append(range(len(tokens), len(tokens) + len(write.tokens)))
                runs[blocks[write.block][-1]] += spans[-1]
                tokens += write.tokens
                for writer in write.draws:
                    draws[writer].append(len(tokens) - 1)
            for write, span in zip(one.writes, spans, strict=True):
                distance = -len(span)
                for run in reversed([r for b in (*write.view, write.block) for r in blocks[b]]):
                    distance += len(runs[run])
                    sights.append((span, run, distance, len(runs[run])))

        reach, seen = np.zeros((2, len(tokens), len(runs)), np.int64)
        for span, run, distance, length in sights:
            own = reach[span.start : span.stop, run] = np.arange(distance, distance + len(span))
            seen[span.start : span.stop, run] = np.minimum(own + 1, length)
        rows = [torch.tensor(run, device="cpu") for run in runs]
        ids = torch.tensor(tokens, device="cpu")
        return cls(ids, rows, torch.from_numpy(reach), torch.from_numpy(seen), dict(draws))


class ViewAttention:
    def __init__(
        self, views: Views, shape: CacheShape, rotary: Tensor, kv_dtype: torch.dtype
    ) -> None:
        """`rotary` has the tables of all layers, and is on the device to compute on."""
        self._runs = [rows.to(rotary.device) for rows in views.runs]
        self._reach, self._seen = views.reach.to(rotary.device), views.seen.to(rotary.device)
        self._shape, self._rotary, self._kv_dtype = shape, rotary, kv_dtype

    def attention(self, layer: int, qkv: Sums, window: int | None, norm: HeadNorm | None) -> Tensor:
        # Scores grow with the square of the length, so only one layer's exist at a time.
        attend = partial(self._attend, layer, window, norm)
        y: Tensor = checkpoint(attend, qkv, use_reentrant=False, preserve_rng_state=False)
        return y

    def _attend(self, layer: int, window: int | None, norm: HeadNorm | None, qkv: Tensor) -> Tensor:
        shape, rotary = self._shape, self._shape.rotary_of(layer, self._rotary)
        q, k, v = split_heads(qkv, shape, norm)
        scores, values = [], []
        for run, rows in enumerate(self._runs):
            reach, position = self._reach[:, run], torch.arange(len(rows), device=rows.device)
            keys = rounded(rotate(k[rows], rotary[position]), self._kv_dtype)
            values.append(
                keys[..., shape.rotary_dim :] if shape.latent else rounded(v[rows], self._kv_dtype)
            )
            queries = rotate(q, rotary[reach]).unflatten(1, (shape.kv_heads, -1))
            hidden = position >= self._seen[:, run, None]
            if window:
                hidden |= reach[:, None] - position >= window
            scores.append(
                torch.einsum("rhgd,khd->hgrk", queries, keys).masked_fill(hidden, -torch.inf)
            )
        weights = (torch.cat(scores, dim=-1) * shape.softmax_scale).softmax(-1)
        return torch.einsum("hgrk,khd->rhgd", weights, torch.cat(values)).flatten(1)
