"""Partial sums in plain torch. Its additions are a kernel's, so the two must give equal bits."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from rollout_engine.kernels.sum_tree import PartialSums, Sums, add_levels, top_depth
from rollout_engine.worker.tuning.probe import Probe

_MOST_SPLIT_ROWS = 256  # a larger batch would need much memory for all the leaves


def added_up(x: Sums, ranks: int) -> Tensor:
    """What one of `ranks` ranks holds of a sum, with the same bits from whatever depth it comes."""
    if isinstance(x, Tensor):
        return x
    return reduce(torch.add, _nodes_at(x, top_depth(x.fanouts, ranks)).unbind())


@dataclass(frozen=True)
class SumsShape:
    """Of a product's result, as the next kernel gets it."""

    features: int
    fanouts: tuple[int, ...]
    dtype: torch.dtype  # cuBLAS gives a narrower type than fp32, and no tree


class RandomSums:
    """The same totals, as the nodes at any depth of a tree."""

    def __init__(
        self, probe: Probe, shape: SumsShape, rows: int, scale: Tensor | float = 1
    ) -> None:
        count = math.prod(shape.fanouts)
        leaves = probe.randn(count, rows, shape.features).mul_(scale / count**0.5)
        self._leaves = PartialSums(leaves.to(shape.dtype), shape.fanouts)
        self._depth, self.depths = 0, len(shape.fanouts) + 1
        self.totals = _nodes_at(self._leaves, 0)[0]

    def take(self, rows: Tensor) -> Sums:
        """Each small batch comes from another depth than the last."""
        nodes, fanouts = self._leaves.nodes, self._leaves.fanouts
        if len(rows) > _MOST_SPLIT_ROWS or not fanouts:
            return self.totals[rows]
        depth, self._depth = self._depth, (self._depth + 1) % self.depths
        return PartialSums(_nodes_at(PartialSums(nodes[:, rows], fanouts), depth), fanouts[:depth])

    def at_every_depth(self, selections: Iterable[Tensor]) -> Iterator[tuple[Tensor, Sums]]:
        """The first selection comes once for each depth, and the others once."""
        return ((rows, sums) for rows, [sums] in together([self], selections))

    def zero(self, rows: Tensor) -> None:
        self._leaves.nodes[:, rows] = self.totals[rows] = 0


def together(
    inputs: Sequence[RandomSums], selections: Iterable[Tensor]
) -> Iterator[tuple[Tensor, list[Sums]]]:
    """As `at_every_depth`, for a kernel that reads several."""
    first, *others = selections
    for rows in [first] * max(each.depths for each in inputs) + others:
        yield rows, [each.take(rows) for each in inputs]


def _nodes_at(x: PartialSums, depth: int) -> Tensor:
    return torch.stack(list(add_levels(x.nodes.unbind(), x.fanouts[depth:])))
