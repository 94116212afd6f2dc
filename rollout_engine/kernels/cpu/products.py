"""Launches the products that the kernels and the LoRA pool share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from torch import Tensor

from rollout_engine import _native
from rollout_engine.kernels.cpu.conversions import native_tree
from rollout_engine.kernels.cpu.launcher import Launcher
from rollout_engine.kernels.cpu.matrix import CpuMatrix
from rollout_engine.kernels.formats import Matrix
from rollout_engine.kernels.sum_tree import PartialSums, Sums, SumTree, top_depth


@dataclass(frozen=True)
class RankSums(PartialSums):
    """A tensor-parallel rank's nodes, as a view of the kernel's result."""

    side_by_side: Tensor  # [rows, nodes * features]


def top_nodes(tree: SumTree) -> int:
    """How many results a kernel writes side by side."""
    return tree.nodes(top_depth(tree.fanouts, tree.ranks))


def as_sums(result: Tensor, tree: SumTree) -> Sums:
    if tree.ranks == 1:
        return result
    nodes = result.unflatten(1, (top_nodes(tree), -1)).transpose(0, 1)
    return RankSums(nodes, tree.fanouts[: top_depth(tree.fanouts, tree.ranks)], result)


def natives(matrices: Sequence[Matrix]) -> tuple[_native.Matrix, ...]:
    return tuple(cast(CpuMatrix, matrix).native for matrix in matrices)


def operand(launcher: Launcher, x: Tensor, matrix: Matrix) -> Tensor:
    assert isinstance(matrix, CpuMatrix)
    if not matrix.native.converts_inputs:
        return x
    shape = (len(x), matrix.native.operand_size)
    return launcher.launch(_native.Program.convert_operand, shape, x, matrix.native)


def mix(
    launcher: Launcher,
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    gate_up: Sequence[Matrix],
    down: Sequence[Matrix],
    tree: SumTree,
    adapters: _native.ExpertAdapters | None = None,
) -> Sums:
    first, second = natives(gate_up), natives(down)
    size = chosen.shape[1] * _native.pair_size(first[0], second[0])
    workspace = launcher.buffer((len(x), size))
    experts = (first, second, tree.terms.start, native_tree(tree))
    arguments = (operand(launcher, x, gate_up[0]), chosen, weights, *experts, workspace, adapters)
    shape = (len(x), x.shape[1] * top_nodes(tree))
    return as_sums(launcher.launch(_native.Program.mix, shape, *arguments), tree)
