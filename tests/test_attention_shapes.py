"""Native attention with unrotated dimensions, a scale, several rotary tables or a latent cache."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from test_kernels import attend, attend_range, ints, randn

from rollout_engine.cache.layout import NO_SHIFT, PAGE_SIZE
from rollout_engine.kernels.cpu import CpuKernels
from rollout_engine.kernels.cpu.conversions import native_shape, native_type
from rollout_engine.kernels.formats import named_dtype
from rollout_engine.kernels.protocol import CacheShape, HeadNorm
from rollout_engine.kernels.reference import ReferenceKernels
from rollout_engine.layers.rotary import Rope

SHAPES = {
    "partial": CacheShape(2, 6, 2, 21, unrotated=15, scale=0.3, ropes=(1, 0)),
    "latent": CacheShape(1, 5, 1, 43, unrotated=37, scale=0.11, latent=True),
    "two latents": CacheShape(1, 4, 2, 5, unrotated=3, latent=True),
}
MOONLIGHT = CacheShape(1, 16, 1, 576, unrotated=512, scale=192**-0.5, latent=True)
KV_DTYPES = ["float32", "bfloat16", "float16", "fp8"]
PAGES = np.random.default_rng(0).permutation(40).tolist()
CLOSE = {"atol": 2e-5, "rtol": 1e-5}

each_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


def new_cache(kernels, shape):
    steps = torch.arange(0, shape.rotary_dim, 2) / shape.rotary_dim
    ropes = [Rope(1 / 100**steps, 1.1, 0), Rope(1 / 7**steps, 1.3, 0)]
    return kernels.new_cache(shape, 40, torch.cat([rope.table(640) for rope in ropes], dim=1))


def both_caches(shape, kv_dtype="float32"):
    dtype = named_dtype(kv_dtype)
    return new_cache(CpuKernels(3, dtype), shape), new_cache(ReferenceKernels(dtype), shape)


@each_shape
@pytest.mark.parametrize("kv_dtype", KV_DTYPES)
@pytest.mark.parametrize("window", [None, 23])
def test_however_it_is_cut(instruction_set, shape, kv_dtype, window):
    qkv, (cache, reference) = randn(90, shape.qkv_features), both_caches(shape, kv_dtype)
    # A norm's last bit may differ from torch's, and a narrow cache would round that up.
    norm = HeadNorm(*randn(2, shape.head_dim, seed=1), 1e-6) if kv_dtype == "float32" else None
    options = {"window": window, "norm": norm}
    whole = attend_range(cache, qkv, PAGES, 0, 90, **options)
    torch.testing.assert_close(
        whole, attend_range(reference, qkv, PAGES, 0, 90, **options), **CLOSE
    )

    # What a page's earlier owner left in it must not matter.
    attend_range(cache, qkv * torch.nan, PAGES, 0, 90)
    start = 0
    for end in [1, 2, 15, 16, 17, 50, 51, 64, 65, 90]:
        part = attend_range(cache, qkv, PAGES, start, end, cut=start // 21, **options)
        assert part.equal(whole[start:end])
        start = end


@pytest.mark.parametrize(
    "shape",
    [
        replace(SHAPES["latent"], heads=35),
        CacheShape(1, 34, 2, 6),
        pytest.param(MOONLIGHT, marks=pytest.mark.exhaustive),
    ],
    ids=["latent", "grouped", "moonlight"],
)
def test_the_same_bits_whoever_takes_its_splits_and_its_heads(instruction_set, shape):
    qkv = randn(530, shape.qkv_features)
    whole = attend_range(new_cache(CpuKernels(1), shape), qkv, PAGES, 0, 530)
    exact = attend_range(new_cache(ReferenceKernels(), shape), qkv, PAGES, 0, 530)
    torch.testing.assert_close(whole, exact, **CLOSE)
    cache = new_cache(CpuKernels(12), shape)
    start = 0
    for end in [1, 3, 255, 257, 258, 529, 530]:
        assert attend_range(cache, qkv, PAGES, start, end, cut=start // 50).equal(whole[start:end])
        start = end


@pytest.mark.parametrize(
    ("heads", "threads", "rows", "tasks"), [(16, 1, 8, 1), (16, 8, 8, 8), (128, 16, 1, 16)]
)
def test_a_group_reads_its_latents_once_unless_threads_would_idle(heads, threads, rows, tasks):
    shape, cpu = replace(SHAPES["latent"], heads=heads), CpuKernels(threads)
    cache, qkv = new_cache(cpu, shape), randn(32 + rows, shape.qkv_features)
    attend_range(cache, qkv, range(2), 0, 32)
    own = [(2 + row, 32, 1, row, 1, NO_SHIFT) for row in range(rows)]
    slots, segments = (
        [(2 + row) * PAGE_SIZE for row in range(rows)],
        [(0, 0, 32, 0, rows, -1), *own],
    )
    cpu.native.start_trace()
    together = attend(cache, qkv[32:], [32] * rows, slots, range(10), segments)
    assert cpu.native.end_trace()[-1][0] == tasks
    for row in range(rows):
        sequence = torch.cat([qkv[:32], qkv[32 + row, None]])
        assert attend_range(cache, sequence, range(3), 32, 33).equal(together[row, None])


@each_shape
def test_shifted_segments_equal_keys_laid_end_to_end(instruction_set, shape):
    first, second, queries = (randn(rows, shape.qkv_features, seed=rows) for rows in (21, 35, 2))
    cache, reference = both_caches(shape)
    views = [torch.cat([first, second, queries[:1]]), torch.cat([second, first, queries[1:]])]
    expected = [attend_range(reference, view, range(4), 0, 57)[-1] for view in views]
    attend_range(cache, first, [0, 1], 0, 21)
    attend_range(cache, second, [2, 3, 4], 0, 35)
    own = [(5 + row, 56, 1, row, 1, NO_SHIFT) for row in range(2)]
    segments = [(0, 0, 21, 0, 2, 0), (2, 0, 35, 0, 2, 2), *own]
    y = attend(cache, queries, [56, 56], [80, 96], range(7), segments, shifts=[0, 35, 21, 0])
    torch.testing.assert_close(y, torch.stack(expected), **CLOSE)


@each_shape
@pytest.mark.parametrize("kv_dtype", KV_DTYPES)
def test_moved_keys_and_copied_pages(instruction_set, shape, kv_dtype):
    """A block that was stored from position 0 moves behind another, whose pages are copies."""
    qkv, results = randn(41, shape.qkv_features), []
    for cache in both_caches(shape, kv_dtype):
        attend_range(cache, qkv, [8, 9], 0, 21)
        attend_range(cache, qkv[21:], [5, 6], 0, 19)
        cache.copy_pages(ints([[8, 0], [9, 1]]))
        cache.move_keys(ints([(5 * PAGE_SIZE + key, 21 + key, 21) for key in range(19)]))
        results.append(attend_range(cache, qkv, range(3), 40, 41))
    torch.testing.assert_close(*results, **CLOSE)
    if kv_dtype == "float32":
        torch.testing.assert_close(results[0], attend_range(cache, qkv, range(3), 0, 41)[-1:])


@pytest.mark.parametrize("kv_dtype", KV_DTYPES)
@pytest.mark.parametrize("shape", [SHAPES["latent"], MOONLIGHT])
def test_a_latent_is_stored_once(shape, kv_dtype):
    dtype = named_dtype(kv_dtype)
    token_bytes = shape.head_dim * dtype.itemsize + 4 * (kv_dtype == "fp8")
    assert shape.token_bytes(dtype) == token_bytes
    assert native_shape(shape).page_bytes(native_type(dtype)) == PAGE_SIZE * token_bytes


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"unrotated": 3}, "rotated dimensions must be even"),
        ({"unrotated": 8}, "rotated dimensions"),
        ({"unrotated": -2}, "rotated dimensions"),
        ({"unrotated": 2}, "a column for each"),
        ({"latent": True}, "needs unrotated"),
        ({"head_dim": 1026}, "at most 1024"),
        ({"ropes": (0,)}, "each layer"),
        ({"ropes": (0, 2)}, "does not exist"),
        ({"ropes": (-1, 0)}, "does not exist"),
    ],
)
def test_bad_shapes_are_refused(changes, named):
    with pytest.raises(ValueError, match=named):
        CpuKernels(1).new_cache(replace(CacheShape(2, 2, 1, 8), **changes), 1, randn(4, 16))
