"""The Triton products in the interpreter: their tiles, and the order of their sums."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from rollout_engine.kernels.cuda import matmul
from rollout_engine.kernels.cuda.partial_sums import add_up
from rollout_engine.kernels.cuda.residual import rms_norm
from rollout_engine.kernels.cuda.target import Interpreter
from rollout_engine.kernels.formats import MatrixSpec
from rollout_engine.kernels.sum_tree import PartialSums, SumTree
from rollout_engine.selftest import dense_checks, tree_checks
from rollout_engine.selftest.catalogue import checks
from rollout_engine.selftest.dense_checks import filled_matrix
from rollout_engine.selftest.subject import Subject, randn

SUBJECT = Subject("cuda", "cpu")


def test_leaves_may_end_inside_a_step():
    assert tree_checks.products(SUBJECT, torch.float32, unit=5)["error"] < 2e-4


def test_the_sum_is_the_trees():
    """With one term in each leaf, the result is the tree written out in plain additions."""
    kernels, tree = SUBJECT.kernels(torch.float32), SumTree.with_leaves(12, 12, 1)
    matrix, x = kernels.new_matrix(MatrixSpec.of([1], 12, torch.float32, tree=tree)), randn(200, 12)
    matrix.write_rows(0, torch.ones(1, 12))
    a, b, c, d = (x[:, i] + x[:, i + 1] + x[:, i + 2] for i in (0, 3, 6, 9))
    assert kernels.linear(x, matrix)[:, 0].equal((a + b) + (c + d))
    assert not (a + b + c + d).equal((a + b) + (c + d))


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)])
def test_every_candidate_has_the_same_bits_with_and_without_tma(monkeypatch, capability):
    monkeypatch.setattr(Interpreter, "capability", capability)
    kernels, tree = SUBJECT.kernels(torch.float16), SumTree.with_leaves(4, 512, 128)
    weight, x = randn(70, 512).half(), randn(130, 512, seed=1).half()
    matrix = kernels.new_matrix(MatrixSpec.of([70], 512, torch.float16, tree=tree))
    matrix.write_rows(0, weight)
    results = []
    for index in range(3):
        monkeypatch.setattr(
            Interpreter, "choose", lambda _, case, among, i=index: among[i % len(among)]
        )
        results.append(matmul.linear_parts(kernels.target, x, matrix, depth=0).nodes[0])
        assert kernels.linear(x[:3], matrix).equal(results[-1][:3])
    assert all(result.equal(results[0]) for result in results)
    torch.testing.assert_close(results[0], x.float() @ weight.float().T, rtol=0, atol=1e-4)


def test_a_program_takes_many_tiles_in_several_bands_of_rows():
    kernels, weight, x = SUBJECT.kernels(torch.float32), randn(70, 5), randn(32 * 9 + 3, 5, seed=1)
    y = kernels.linear(x, filled_matrix(kernels, weight, None, False))
    torch.testing.assert_close(y, x @ weight.T)


def test_a_gated_matrix_whose_halves_end_inside_a_run_of_eight():
    kernels, weight, x = SUBJECT.kernels(torch.float32), randn(2 * 13, 5), randn(3, 5, seed=1)
    gate, up = (x @ weight.T).chunk(2, dim=1)
    y = kernels.linear(x, filled_matrix(kernels, weight, None, True))
    torch.testing.assert_close(y, torch.nn.functional.silu(gate) * up)


def test_the_checks_notice_an_order_that_depends_on_the_batch(monkeypatch):
    linear_parts = matmul.linear_parts

    def by_batch(target, x, matrix):
        tree = SumTree.with_leaves(2 if len(x) == 1 else 1, matrix.tree.size, 32)
        return linear_parts(target, x, replace(matrix, tree=tree))

    monkeypatch.setattr(matmul, "linear_parts", by_batch)
    with pytest.raises(AssertionError, match="1 rows have the bits"):
        dense_checks.linear(SUBJECT, torch.float16)


def test_leaves_cover_the_terms_and_ranks_share_them():
    tree = SumTree.with_leaves(12, 8960, 64)
    assert tree.fanouts == (2, 2, 3) and (tree.edges[0], tree.edges[-1]) == (0, 8960)
    assert {end - start for start, end in pairwise(tree.edges)} == {704, 768}
    assert [tree.shard(rank, 4).terms for rank in range(4)] == [
        range(rank * 2240, (rank + 1) * 2240) for rank in range(4)
    ]


@pytest.mark.parametrize("name", [name for name in checks(SUBJECT) if "/tree/" in name])
def test_the_self_tests_checks_of_the_tree(name):
    assert isinstance(checks(SUBJECT)[name](SUBJECT), dict)  # a check raises if it fails


def test_a_norm_adds_up_many_wide_nodes_with_the_bits_of_their_sum():
    target, sums = Interpreter(), PartialSums(randn(16, 2, 7168), (2, 2, 2, 2))
    norms = [rms_norm(target, x, randn(7168), 1e-6) for x in (sums, add_up(target, sums))]
    assert norms[0].equal(norms[1])
