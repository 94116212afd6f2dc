"""The CPU's kernels follow a sum's tree, so ranks give the bits of one. One process plays each."""

from functools import partial

import pytest
import torch

from rollout_engine import _native
from rollout_engine.kernels.cpu import CpuKernels
from rollout_engine.kernels.formats import MatrixSpec
from rollout_engine.kernels.quantised import FP8, INT8
from rollout_engine.kernels.sum_tree import SumTree, add_in_tree
from rollout_engine.selftest.subject import randn

RANKS = (2, 3, 4, 6, 12)  # three and six do not nest in twelve leaves, and send several nodes


def added_up(parts):
    return add_in_tree([node for part in parts for node in part.nodes], parts[0].fanouts)


@pytest.mark.parametrize("rows", [2, 200])
def test_the_sum_is_the_trees(instruction_set, rows):
    """With one term in each leaf, the result is the tree written out in plain additions."""
    cpu, tree, x = CpuKernels(2), SumTree.with_leaves(12, 12, 1), randn(200, 12)
    matrix = cpu.new_matrix(MatrixSpec.of([1], 12, torch.float32, tree=tree))
    matrix.write_rows(0, torch.ones(1, 12))
    a, b, c, d = (x[:, i] + x[:, i + 1] + x[:, i + 2] for i in (0, 3, 6, 9))
    got = torch.cat([cpu.linear(part, matrix) for part in x.split(rows)])
    assert got[:, 0].equal((a + b) + (c + d)) and not (a + b + c + d).equal((a + b) + (c + d))


@pytest.mark.parametrize(
    ("dtype", "size", "unit"),
    [(torch.bfloat16, 301, 5), (torch.float32, 64, 4), (FP8, 1701, 128), (INT8, 1760, 128)],
)
def test_ranks_have_the_bits_of_one_in_a_product(instruction_set, dtype, size, unit):
    cpu, whole = CpuKernels(2), SumTree.with_leaves(12, size, unit)
    weight, bias, x = randn(70, size), randn(70, seed=1), randn(30, size, seed=2)

    def product(tree, rows):
        own = slice(tree.terms.start, tree.terms.stop)
        matrix = cpu.new_matrix(MatrixSpec.of([70], len(tree.terms), dtype, tree=tree))
        matrix.write_rows(0, weight[:, own])
        matrix.write_bias(0, bias * (tree.rank == 0))
        return cpu.linear_parts(x[:rows, own].contiguous(), matrix)

    expected = product(whole, 30)
    torch.testing.assert_close(expected, product(SumTree(size), 30), atol=2e-4, rtol=0)
    for ranks in RANKS:
        for rows in (2, 30):
            parts = [product(whole.shard(rank, ranks), rows) for rank in range(ranks)]
            assert added_up(parts).equal(expected[:rows])


def test_ranks_have_the_bits_of_one_in_a_mixture(instruction_set):
    cpu, whole = CpuKernels(2), SumTree.with_leaves(12, 29, 1)
    x, chosen = randn(40, 20), torch.zeros(40, 8, dtype=torch.int32)
    weights = cpu.route(randn(40, 29, seed=1), True, chosen)

    def expert(parts, inputs, gated, seed):
        matrix = cpu.new_matrix(MatrixSpec.of(parts, inputs, torch.float32, gated))
        matrix.write_rows(0, randn(sum(parts), inputs, seed=seed))
        return matrix

    def mix(tree):
        gate_up = list(map(partial(expert, [9, 9], 20, True), tree.terms))
        down = list(map(partial(expert, [20], 9, False), tree.terms))
        return cpu.mix(x, chosen, weights, gate_up, down, tree)

    assert not mix(whole).equal(mix(SumTree(29)))  # so the order shows
    for ranks in RANKS:
        assert added_up([mix(whole.shard(rank, ranks)) for rank in range(ranks)]).equal(mix(whole))


@pytest.mark.parametrize(
    ("edges", "fanouts"), [([0], []), ([1, 2], []), ([0, 2, 1], [2]), ([0, 1, 2, 3], [2])]
)
def test_the_extension_refuses_a_tree_that_is_none(edges, fanouts):
    with pytest.raises(ValueError, match="leaves"):
        _native.SumTree(edges, fanouts)
