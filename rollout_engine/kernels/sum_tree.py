"""The fixed order of a long sum, so that its bits do not depend on who computes which part.

The terms are cut into runs, which are the tree's leaves, and each leaf is summed from zero. Every
other node adds its children from left to right. A program or a tensor-parallel rank may compute any
whole node, and whoever adds the nodes above it arrives at the same bits.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import TypeAlias

import torch
from torch import Tensor

from rollout_engine.arrays import ceil_div


@dataclass(frozen=True)
class SumTree:
    """A tree over `size` terms, or the leaves of it that one of `ranks` ranks holds."""

    size: int
    unit: int = 1  # a leaf starts at a multiple of this
    fanouts: tuple[int, ...] = ()  # the children of a node at each depth, starting at the root
    rank: int = 0
    ranks: int = 1

    @classmethod
    def with_leaves(cls, leaves: int, size: int, unit: int) -> "SumTree":
        """The smallest factors are nearest the root, where the common numbers of ranks cut it."""
        fanouts: list[int] = []
        for factor in range(2, leaves + 1):
            while leaves % (math.prod(fanouts) * factor) == 0:
                fanouts.append(factor)
        return cls(size, unit, tuple(fanouts))

    def shard(self, rank: int, ranks: int) -> "SumTree":
        assert self.all_leaves % ranks == 0
        return replace(self, rank=rank, ranks=ranks)

    @property
    def all_leaves(self) -> int:
        return math.prod(self.fanouts)

    @property
    def leaves(self) -> int:
        """Those that this rank holds."""
        return self.all_leaves // self.ranks

    @property
    def edges(self) -> list[int]:
        """Where each of this rank's leaves starts among all the terms, and where the last ends."""
        units, first = ceil_div(self.size, self.unit), self.rank * self.leaves
        leaves = range(first, first + self.leaves + 1)
        return [min(leaf * units // self.all_leaves * self.unit, self.size) for leaf in leaves]

    @property
    def terms(self) -> range:
        """Those that this rank holds."""
        edges = self.edges
        return range(edges[0], edges[-1])

    def nodes(self, depth: int) -> int:
        """How many nodes this rank holds at a depth that is not above its `top_depth`."""
        return math.prod(self.fanouts[:depth]) // self.ranks


@dataclass(frozen=True)
class PartialSums:
    """The nodes at one depth of a tree. The kernel that reads them next adds them up as it does."""

    nodes: Tensor  # [nodes, rows, features], in fp32
    fanouts: tuple[int, ...]  # of the depths above them


Sums: TypeAlias = Tensor | PartialSums


def summed(x: Sums) -> Tensor:
    """On a back end whose products finish their own sums."""
    assert isinstance(x, Tensor)
    return x


def top_depth(fanouts: tuple[int, ...], ranks: int) -> int:
    """The depth nearest the root at which every rank holds only whole nodes."""
    return next(d for d in range(len(fanouts) + 1) if math.prod(fanouts[:d]) % ranks == 0)


def add_levels(nodes: Sequence[Tensor], fanouts: tuple[int, ...]) -> Sequence[Tensor]:
    """Takes the nodes at the depth below `fanouts`, and returns those at the depth above them."""
    for fanout in reversed(fanouts):
        nodes = [reduce(Tensor.add, nodes[i : i + fanout]) for i in range(0, len(nodes), fanout)]
    return nodes


def add_in_tree(nodes: Sequence[Tensor], fanouts: tuple[int, ...]) -> Tensor:
    [root] = add_levels(nodes, fanouts)
    return root


def weighted_sum_in_tree(results: Tensor, weights: Tensor, terms: Tensor, tree: SumTree) -> Tensor:
    """Of [rows, choices, features]. `terms` has each choice's place among the tree's terms."""
    rows, _, features = results.shape
    ends = torch.tensor(tree.edges[1:], dtype=terms.dtype, device=terms.device)
    places = torch.bucketize(terms, ends, right=True)
    leaves, row = results.new_zeros(tree.leaves, rows, features), torch.arange(rows).to(places)
    for place, term in zip(places.unbind(1), (weights[..., None] * results).unbind(1), strict=True):
        leaves[place, row] += term
    return add_in_tree(leaves.unbind(), tree.fanouts)


def weighted_sum(results: Tensor, weights: Tensor) -> Tensor:
    """Of [rows, terms, features], from left to right as within one leaf."""
    return reduce(Tensor.add, (weights[..., None] * results).unbind(1))
