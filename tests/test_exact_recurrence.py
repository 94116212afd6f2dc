"""The chunked backward pass of the gated delta rule, against autograd through its definition."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import random_ids
from torch.nn import functional

from rollout_engine.kernels import delta_rule
from rollout_engine.kernels.delta_rule import DeltaWeights, RecurrentShape
from rollout_engine.training import delta_backward
from rollout_engine.training.delta_backward import DeltaRuleBackward
from rollout_engine.training.prefix_tree import PrefixTree

SHAPE = RecurrentShape(layers=1, key_heads=2, value_heads=4, key_dim=5, value_dim=7, conv_size=4)
TEXT = random_ids(140)
# Forks within the convolution's reach of the root and of each other, and around a chunk's edge.
FOREST = [TEXT, [300], *(TEXT[:n] + [300 + n] * 3 for n in (1, 2, 63, 64, 65)), TEXT[:9]]


def tree_of(sequences):
    tokens = np.concatenate(sequences).astype(np.int32)
    return PrefixTree.of(tokens[:, None], [len(ids) for ids in sequences])


def random_inputs(shape, tree):
    """qkvz, ba, the four weights, and dy."""
    rows, heads, generator = len(tree.token_of), shape.value_heads, torch.manual_seed(0)
    sizes = [
        (rows, shape.channels + shape.value_features),
        (rows, 2 * heads),
        (shape.conv_size, shape.channels),
        (heads,),
        (heads,),
        (shape.value_dim,),
        (rows, shape.value_features),
    ]
    inputs = [torch.randn(size, generator=generator).double() for size in sizes]
    inputs[3] = torch.linspace(-6, 1, heads).double()
    return inputs


def by_definition(shape, tree, *inputs):
    """Every path from its root, a token at a time."""
    qkvz, ba, *tensors = leaves = [tensor.clone().requires_grad_() for tensor in inputs[:-1]]
    weights, loss = DeltaWeights(*tensors, 1e-6), 0
    for shared, path in tree.branches:
        qkv, z = qkvz[path].split([shape.channels, shape.value_features], dim=1)
        padded = functional.pad(qkv, (0, 0, shape.conv_size - 1, 0))
        convolved = delta_rule.convolve(padded, weights.conv)
        zeros = qkv.new_zeros(shape.value_heads, shape.key_dim, shape.value_dim)
        y, _ = delta_rule.recur(delta_rule.delta_inputs(shape, weights, convolved, ba[path]), zeros)
        loss += (delta_rule.gated_norm(y, z, weights) * inputs[-1][path])[shared:].sum()
    return torch.autograd.grad(loss, leaves)


def assert_gradients(shape, tree, inputs, dtype, tolerance):
    qkvz, ba, *weights, dy = (tensor.to(dtype) for tensor in inputs)
    backward = DeltaRuleBackward(shape, tree, qkvz.device)
    ours = backward.run(qkvz, ba, DeltaWeights(*weights, 1e-6), dy)
    for got, expected in zip(ours, by_definition(shape, tree, *inputs), strict=True):
        assert (got - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("chunks_at_once", [1, 3, 100])
def test_a_forest_in_batches_of_any_size(chunks_at_once, monkeypatch):
    values = chunks_at_once * delta_backward.CHUNK_SIZE * SHAPE.value_features
    monkeypatch.setitem(delta_backward.VALUES_AT_ONCE, "cpu", values)
    tree = tree_of(FOREST)
    assert_gradients(SHAPE, tree, random_inputs(SHAPE, tree), torch.float64, 1e-11)


@pytest.mark.parametrize("sequences", [[[1]], [[1, 2], [1, 3]]])
@pytest.mark.parametrize("conv_size", [1, 4])
def test_the_smallest_trees(sequences, conv_size):
    shape, tree = RecurrentShape(1, 1, 1, 3, 2, conv_size), tree_of(sequences)
    assert_gradients(shape, tree, random_inputs(shape, tree), torch.float64, 1e-11)


def test_weak_decays_keep_their_precision_among_strong_ones():
    tree = tree_of([TEXT])
    inputs = random_inputs(SHAPE, tree)
    inputs[1][::9, SHAPE.value_heads :] = 1e6
    assert_gradients(SHAPE, tree, inputs, torch.float32, 2e-5)


def test_a_token_that_repeats_and_is_never_forgotten():
    """Equal keys with a beta near 1 are the hardest case for the triangular system."""
    tree = tree_of([TEXT])
    inputs = random_inputs(SHAPE, tree)
    inputs[0][:], inputs[1][:, : SHAPE.value_heads], inputs[3][:] = inputs[0][0].clone(), 5, -6
    assert_gradients(SHAPE, tree, inputs, torch.float64, 1e-10)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=9), min_size=1),
    st.sampled_from([(1, 3), (2, None), (4, None)]),
)
def test_runs_cover_the_tree_and_wait_only_for_the_level_above(sequences, cuts):
    tree, (alignment, longest) = tree_of(sequences), cuts
    above, covered = {None}, []
    for runs in tree.in_runs(alignment, longest):
        for run in runs:
            assert run.parent in above and run.start % alignment == 0
            assert 0 < len(run.rows) <= (longest or 9)
            covered += run.rows.tolist()
        above = {run.last for run in runs}
    assert set(covered) == set(range(len(tree.token_of)))
    assert len(covered) - len(set(covered)) <= (alignment - 1) * (len(sequences) - 1)
