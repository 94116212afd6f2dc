"""What the sum trees cost in arithmetic and in bytes sent: `python -m bench.tree_cost`.

The bytes are counted from the calls that the back end makes. Nothing runs, so they are not times.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from bench.shapes import SHAPES
from rollout_engine.arrays import ceil_div
from rollout_engine.kernels.cuda.all_reduce import all_reduce
from rollout_engine.kernels.cuda.matmul import depth_for
from rollout_engine.kernels.cuda.matmul_configs import step_of
from rollout_engine.kernels.cuda.target import Interpreter
from rollout_engine.kernels.sum_tree import PartialSums, SumTree
from rollout_engine.models.sum_trees import SumTrees

MODELS = {"qwen3-8b": (2, 4, 8), "qwen2.5-1.5b": (2, 4, 6), "smollm2-135m": (3,)}
ROWS = (1, 256, 8192)


class _Counter(Interpreter):
    """Both the device and the peers of one rank."""

    def __init__(self, ranks: int) -> None:
        super().__init__()
        self.ranks, self.sent, self.collectives = ranks, 0, 0

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **meta: Any) -> None:
        """No kernel's result is needed."""

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    def submit(self, work: Callable[[], object]) -> None:
        work()

    def all_gather(self, gathered: Tensor, x: Tensor) -> None:
        self.sent += x.nbytes * (self.ranks - 1)
        self.collectives += 1

    def all_to_all(self, received: Tensor, sent: Tensor) -> None:
        self.sent += sent.nbytes * (self.ranks - 1) // self.ranks
        self.collectives += 1


def traffic(tree: SumTree, rows: int, outputs: int) -> tuple[float, int]:
    """A rank's bytes over those of a ring all-reduce in bf16, and its collectives."""
    counter, depth = _Counter(tree.ranks), depth_for(tree, rows, outputs)
    nodes = counter.empty((tree.nodes(depth), rows, outputs), torch.float32)
    all_reduce(counter, PartialSums(nodes, tree.fanouts[:depth]), counter)
    ring = 2 * (tree.ranks - 1) / tree.ranks * rows * outputs * torch.bfloat16.itemsize
    return counter.sent / ring, counter.collectives


def arithmetic(tree: SumTree, outputs: int) -> str:
    step = step_of(torch.bfloat16)
    steps = max(ceil_div(end - start, step) for start, end in pairwise(tree.edges)) * tree.leaves
    stored = tree.nodes(depth_for(tree, ROWS[-1], outputs))
    return (
        f"{'x'.join(map(str, tree.fanouts))} leaves, {(tree.leaves - 1) / tree.size:.2%} more "
        f"additions, {steps * step / tree.size - 1:.1%} more steps, and {stored} fp32 "
        f"result{'s' * (stored > 1)} stored at {ROWS[-1]} rows"
    )


def main() -> None:
    for name, sizes in MODELS.items():
        spec = SHAPES[name]
        trees = SumTrees.of(spec, torch.bfloat16)
        print(f"{name}\n  output: {arithmetic(trees.output, spec.hidden_size)}")
        print(f"  down: {arithmetic(trees.down, spec.hidden_size)}")
        for ranks in sizes:
            costs = (traffic(trees.down.shard(0, ranks), rows, spec.hidden_size) for rows in ROWS)
            cells = (f"{r} rows {c[0]:.1f}x in {c[1]}" for r, c in zip(ROWS, costs, strict=True))
            print(
                f"  {ranks} ranks, bytes over a bf16 all-reduce, in collectives: {', '.join(cells)}"
            )


if __name__ == "__main__":
    main()
