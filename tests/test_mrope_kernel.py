"""M-RoPE in the native attention and in its backward pass."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from test_training_kernels import random_forest

from rollout_engine.cache.layout import NO_SHIFT, SEGMENT, AttentionMetadata
from rollout_engine.kernels.cpu import CpuKernels
from rollout_engine.kernels.cpu.training import CpuTrainingKernels
from rollout_engine.kernels.protocol import CacheShape, HeadNorm
from rollout_engine.kernels.reference import ReferenceKernels
from rollout_engine.kernels.training import TrainingKernels
from rollout_engine.selftest.subject import randn

pytestmark = pytest.mark.usefixtures("instruction_set")

ROWS, CONTEXT = 45, 130
SECTIONS = CacheShape(2, 6, 2, 12, mrope_axes=(0, 0, 1, 1, 2, 2))
INTERLEAVED = CacheShape(2, 4, 1, 21, unrotated=11, ropes=(0, 1), mrope_axes=(0, 1, 2, 0, 1))


def rotary_of(shape, tables=1):
    angles = [randn(CONTEXT, shape.rotary_dim // 2, seed=table) for table in range(tables)]
    return torch.cat([half for each in angles for half in (each.cos(), each.sin())], dim=1)


def scattered(rows):
    return np.random.default_rng(0).integers(CONTEXT, size=(rows, 3), dtype=np.int32)


def new_cache(kernels, shape):
    return kernels.new_cache(shape, 3, rotary_of(shape, max(len(shape.ropes), 1)))


def attend(cache, shape, rope_positions, start=0, end=ROWS, window=None, shift=None):
    """Some rows of one sequence, in the last layer."""
    at, pages = np.arange(start, end, dtype=np.int32), np.arange(3, dtype=np.int32)
    segments = np.array([(0, 0, end, 0, len(at), NO_SHIFT if shift is None else 0)], SEGMENT)
    own = None if rope_positions is None else rope_positions[start:end]
    cache.plan(AttentionMetadata(at, at, pages, segments, np.full_like(at, shift or 0), own))
    norm = HeadNorm(randn(shape.head_dim, seed=1), randn(shape.head_dim, seed=2), 1e-6)
    return cache.attention(1, randn(ROWS, shape.qkv_features)[start:end], window, norm)


@pytest.mark.parametrize("options", [{}, {"window": 7}, {"shift": 0}])
@pytest.mark.parametrize("shape", [SECTIONS, INTERLEAVED])
def test_rows_turn_by_their_own_angles_in_any_batch(shape, options):
    positions, cache = scattered(ROWS), new_cache(CpuKernels(3), shape)
    whole = attend(cache, shape, positions, **options)
    expected = attend(new_cache(ReferenceKernels(), shape), shape, positions, **options)
    torch.testing.assert_close(whole, expected, atol=2e-5, rtol=1e-5)
    cache = new_cache(CpuKernels(1), shape)
    steps = [(0, 20), (20, 21), (21, ROWS)]
    assert torch.cat([attend(cache, shape, positions, *s, **options) for s in steps]).equal(whole)


@pytest.mark.parametrize("shape", [SECTIONS, INTERLEAVED])
def test_equal_axes_have_the_plain_bits_and_a_plan_lasts_one_step(shape):
    text = replace(shape, mrope_axes=())
    plain = attend(new_cache(CpuKernels(2), text), text, scattered(ROWS))
    cache, equal = new_cache(CpuKernels(2), shape), np.indices((ROWS, 3), np.int32)[0]
    assert attend(cache, shape, equal).equal(plain)
    assert not attend(cache, shape, scattered(ROWS)).allclose(plain, atol=0.1)
    assert attend(cache, shape, None).equal(plain)


@pytest.mark.parametrize(
    ("axes", "positions", "message"),
    [
        (SECTIONS.mrope_axes, np.full((ROWS, 3), CONTEXT, np.int32), "outside the context"),
        (SECTIONS.mrope_axes, np.full((ROWS, 3), -1, np.int32), "outside the context"),
        (SECTIONS.mrope_axes, scattered(ROWS - 1), "each planned row"),
        ((0, 1, 2), scattered(ROWS), "needs one axis"),
        ((0, 0, 1, 1, 2, 3), scattered(ROWS), "axis does not exist"),
    ],
)
def test_positions_that_do_not_fit_are_refused(axes, positions, message):
    shape = replace(SECTIONS, mrope_axes=axes)
    with pytest.raises(ValueError, match=message):
        attend(new_cache(CpuKernels(1), shape), shape, positions)


@pytest.mark.parametrize(("shape", "window"), [(SECTIONS, None), (INTERLEAVED, 9)])
def test_the_backward_pass_turns_them_back(shape, window):
    mask, forward = random_forest(1), CpuKernels(3)
    rows = len(mask.positions)
    qkv, dy = randn(rows, shape.qkv_features), randn(rows, shape.heads * shape.value_dim, seed=1)

    def gradient(kind, rope_positions):
        turned = mask._replace(rope_positions=rope_positions)
        plan = kind(forward).plan_attention_backward(shape, rotary_of(shape), turned)
        return plan(qkv, dy, window)

    ours, plain = gradient(CpuTrainingKernels, scattered(rows)), gradient(CpuTrainingKernels, None)
    expected = gradient(TrainingKernels, scattered(rows))
    torch.testing.assert_close(ours, expected, atol=5e-5, rtol=1e-4)
    assert not ours.allclose(plain, atol=0.1)
    assert gradient(CpuTrainingKernels, mask.positions[:, None].repeat(3, axis=1)).equal(plain)
