"""Each native kernel against `reference`, and against itself in other batches."""

import gc
import weakref

import numpy as np
import pytest
import torch

from rollout_engine import ArgumentError, _native
from rollout_engine.cache.layout import NO_SHIFT, PAGE_SIZE, SEGMENT, AttentionMetadata
from rollout_engine.kernels.cpu import CpuKernels
from rollout_engine.kernels.formats import MatrixSpec
from rollout_engine.kernels.protocol import CacheShape, HeadNorm
from rollout_engine.kernels.reference import ReferenceKernels
from rollout_engine.layers.rotary import Rope
from rollout_engine.selftest import attention_checks

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture
def cpu(instruction_set):
    return CpuKernels(threads=3)


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def ints(values):
    return np.array(values, np.int32)


def filled_matrix(kernels, weight, bias=None, gated=False):
    rows, inputs = weight.shape
    matrix = kernels.new_matrix(MatrixSpec.of([rows], inputs, weight.dtype, gated))
    for first in range(0, rows, 13):  # runs that straddle panels
        matrix.write_rows(first, weight[first : first + 13])
    if bias is not None:
        matrix.write_bias(0, bias)
    return matrix


def new_cache(kernels, heads=6, kv_heads=2, head_dim=10, pages=16):
    rope = Rope(1 / 100 ** (torch.arange(0, head_dim, 2) / head_dim), 1.1, 0)
    return kernels.new_cache(CacheShape(1, heads, kv_heads, head_dim), pages, rope.table(256))


def attend(cache, qkv, positions, slots, pages, segments, shifts=(), window=None, norm=None):
    segments = np.array(segments, SEGMENT)
    cache.plan(AttentionMetadata(ints(positions), ints(slots), ints(pages), segments, ints(shifts)))
    return cache.attention(0, qkv, window, norm)


def attend_range(cache, qkv, pages, start, end, cut=0, **options):
    """Rows [start, end) of one sequence, with its pages cut into two segments at page `cut`."""
    slots = [pages[p // PAGE_SIZE] * PAGE_SIZE + p % PAGE_SIZE for p in range(start, end)]
    rows, keys = end - start, cut * PAGE_SIZE
    segments = [(0, 0, keys, 0, rows, NO_SHIFT), (cut, keys, end - keys, 0, rows, NO_SHIFT)]
    return attend(cache, qkv[start:end], range(start, end), slots, pages, segments, **options)


def test_python_and_the_extension_agree_on_the_page_size():
    assert _native.PAGE_SIZE == PAGE_SIZE


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("ROLLOUT_ENGINE_ISA", "mmx")
    with pytest.raises(ArgumentError, match=r"mmx.*portable"):
        CpuKernels(1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (7, 3), (32, 64), (77, 61), (130, 1100)])
def test_linear(cpu, dtype, gated, outputs, inputs):
    weight = (randn(outputs * (1 + gated), inputs) / inputs**0.5).to(dtype)
    bias, x = randn(len(weight), seed=1), randn(150, inputs, seed=2)
    matrix, reference = filled_matrix(cpu, weight, bias, gated), ReferenceKernels()
    y = cpu.linear(x, matrix)
    expected = reference.linear(x, filled_matrix(reference, weight, bias, gated))
    torch.testing.assert_close(y, expected, atol=2e-5, rtol=1e-5)
    for rows in [*range(1, 27), 64, 65]:
        assert torch.equal(cpu.linear(x[5 : 5 + rows], matrix), y[5 : 5 + rows])


def test_the_gate_survives_extreme_inputs(cpu):
    x = torch.tensor([[-1e4], [-90.0], [-20.0], [0.0], [20.0], [1e4]])
    y = cpu.linear(x, filled_matrix(cpu, torch.ones(2, 1), gated=True))
    torch.testing.assert_close(y, torch.nn.functional.silu(x) * x, atol=1e-30, rtol=1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_widens_exactly(cpu, dtype):
    table = torch.arange(-(2**15), 2**15).short().view(dtype).view(256, 256)
    rows = cpu.embed(torch.arange(256, dtype=torch.int32), filled_matrix(cpu, table))
    torch.testing.assert_close(rows, table.float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("size", [1, 7, 64, 203])
def test_add_rms_norm(cpu, size):
    x, weight = randn(9, size), randn(size, seed=1)
    ours, theirs = randn(9, size, seed=2), randn(9, size, seed=2)
    expected = ReferenceKernels().add_rms_norm(x, theirs, weight, 1e-5)
    torch.testing.assert_close(cpu.add_rms_norm(x, ours, weight, 1e-5), expected)
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("window", [None, 1, 23])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim"), [(6, 2, 10), (9, 3, 64), (2, 2, 2), (50, 1, 36), (4, 2, 128)]
)
def test_attention_however_it_is_cut(cpu, heads, kv_heads, head_dim, window):
    qkv = randn(150, (heads + 2 * kv_heads) * head_dim)
    pages = [7, 2, 9, 0, 15, 3, 4, 11, 1, 8]
    options = {"window": window, "norm": HeadNorm(*randn(2, head_dim, seed=1), 1e-6)}
    cache, reference = (new_cache(k, heads, kv_heads, head_dim) for k in (cpu, ReferenceKernels()))
    whole = attend_range(cache, qkv, pages, 0, 150, **options)
    expected = attend_range(reference, qkv, pages, 0, 150, **options)
    torch.testing.assert_close(whole, expected, atol=2e-5, rtol=1e-5)

    # What a page's earlier owner left in it must not matter.
    attend_range(cache, qkv * torch.nan, pages, 0, 150)
    start = 0
    for end in [1, 2, 15, 16, 17, 50, 51, 64, 65, 131, 150]:
        part = attend_range(cache, qkv, pages, start, end, cut=start // 21, **options)
        assert torch.equal(part, whole[start:end])
        start = end


@pytest.mark.parametrize("window", [None, 300])
def test_attention_has_the_same_bits_whoever_takes_its_splits(instruction_set, window):
    """One thread takes whole tiles. Many take a split each when a step has few rows."""
    shape, length, pages = CacheShape(1, 6, 2, 20), 1100, range(128)
    qkv = attention_checks.random_qkv(length, shape) * 3  # so that the splits' peaks differ
    whole = attention_checks.sequence_layout(pages, 0, length)
    expected = attention_checks.OneLayer(CpuKernels(1), shape, window).attend(qkv, whole)
    exact = attention_checks.OneLayer(ReferenceKernels(), shape, window).attend(qkv, whole)
    torch.testing.assert_close(expected, exact, atol=2e-4, rtol=0)
    for threads in (3, 10, 64):
        layer = attention_checks.OneLayer(CpuKernels(threads), shape, window)
        assert layer.attend(qkv, whole).equal(expected)
        for start, end, cut in ((1099, 1100, 0), (1024, 1025, 64), (500, 530, 17), (255, 257, 3)):
            layout = attention_checks.sequence_layout(pages, start, end, cut)
            assert layer.attend(qkv[start:end], layout).equal(expected[start:end])


def test_shifted_segments_equal_keys_laid_end_to_end(cpu):
    """Blocks stored from position 0 and read with shifts, in a different order by each row."""
    first, second, queries = randn(21, 100), randn(35, 100, seed=1), randn(2, 100, seed=2)
    views = [torch.cat([first, second, queries[:1]]), torch.cat([second, first, queries[1:]])]
    expected = [attend_range(new_cache(cpu), view, range(4), 0, 57)[-1] for view in views]
    for kernels in (cpu, ReferenceKernels()):
        cache = new_cache(kernels)
        attend_range(cache, first, [0, 1], 0, 21)
        attend_range(cache, second, [2, 3, 4], 0, 35)
        segments = [
            (0, 0, 21, 0, 2, 0),
            (2, 0, 35, 0, 2, 2),
            (5, 56, 1, 0, 1, NO_SHIFT),
            (6, 56, 1, 1, 1, NO_SHIFT),
        ]
        y = attend(cache, queries, [56, 56], [80, 96], range(7), segments, shifts=[0, 35, 21, 0])
        torch.testing.assert_close(y, torch.stack(expected), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"positions": [256]}, "position"),
        ({"positions": [0, 1]}, "one slot"),
        ({"slots": [-1]}, "slot"),
        ({"slots": [16 * PAGE_SIZE]}, "slot"),
        ({"pages": [16]}, "page"),
        ({"segments": [(0, 0, 17, 0, 1, NO_SHIFT)]}, "list of pages"),
        ({"segments": [(0, 0, 1, 0, 2, NO_SHIFT)]}, "rows"),
        ({"segments": [(0, 0, 1, 0, 1, 0)]}, "list of shifts"),
        ({"segments": [(0, 0, 1, 0, 1, 0)], "shifts": [-256]}, "shifted position"),
        ({"qkv": randn(2, 100)}, "number of rows"),
        ({"qkv": randn(1, 99)}, "columns"),
    ],
)
def test_attention_checks_its_indices(changes, named):
    good = {"positions": [0], "slots": [0], "pages": [0], "segments": [(0, 0, 1, 0, 1, NO_SHIFT)]}
    with pytest.raises(ValueError, match=named):
        attend(new_cache(CpuKernels(1)), **{"qkv": randn(1, 100)} | good | changes)


def test_other_kernels_check_their_arguments():
    cpu = CpuKernels(1)
    matrix = filled_matrix(cpu, randn(5, 4))
    with pytest.raises(ValueError, match="vocabulary"):
        cpu.embed(torch.tensor([5], dtype=torch.int32), matrix)
    with pytest.raises(ValueError, match="outside the matrix"):
        matrix.write_rows(4, randn(2, 4))
    with pytest.raises(ValueError, match="another device"):
        CpuKernels(1).linear(randn(1, 4), matrix)
    with pytest.raises(ValueError, match="outside the cache"):
        new_cache(cpu).copy_pages(ints([[0, 16]]))
    for x in (randn(4, 2).T, randn(2, 4).double()):
        with pytest.raises(TypeError):
            cpu.linear(x, matrix)


def test_a_capture_equals_eager_calls_and_reuses_its_buffers(cpu):
    matrix, addresses = filled_matrix(cpu, randn(24, 24) / 5), set()

    def chain(x):
        kept = x = cpu.linear(x, matrix)
        for _ in range(10):
            x = cpu.linear(x, matrix)
            addresses.add(x.data_ptr())
        return cpu.add_rms_norm(x, kept, torch.ones(24), 1e-6)

    replay = cpu.capture(chain, torch.zeros(40, 24))
    assert len(addresses) == 2
    for rows in (40, 1, 7):
        x = randn(rows, 24, seed=rows)
        assert torch.equal(torch.from_numpy(replay(x.numpy())), chain(x))


@pytest.mark.parametrize("selected", [[0], [69], [3, 4, 40, 68]])
def test_after_narrowing_only_the_selected_rows_go_on(cpu, selected):
    cache, qkv, matrix = new_cache(cpu), randn(70, 100), filled_matrix(cpu, randn(100, 60))
    attended = attend_range(cache, qkv, range(5), 0, 70)
    expected = cpu.add_rms_norm(cpu.linear(attended, matrix), qkv.clone(), torch.ones(100), 1e-6)

    def layer(residual):
        attended = cache.narrowing(residual).attention(0, residual, None, None)
        doubled = cpu.call(lambda y, x: torch.mul(x, 2, out=y), cpu.linear(attended, matrix), 100)
        halved = cpu.call(lambda y, x: torch.div(x, 2, out=y), doubled, 100)
        return cpu.add_rms_norm(halved, residual, torch.ones(100), 1e-6)

    replay = cpu.capture(layer, torch.zeros(70, 100))
    attend_range(cache, -qkv, range(5), 0, 70)  # so every row's key must be stored again
    cache.select_rows(ints(selected))
    assert torch.from_numpy(replay(qkv.numpy())).equal(expected[selected])
    for wrong in ([], [-1], [70], [4, 4], [5, 4]):
        with pytest.raises(ValueError, match="selected rows"):
            cache.select_rows(ints(wrong))


def test_a_capture_holds_its_weights_exactly_as_long_as_it_lives():
    cpu = CpuKernels(1)
    matrices = [filled_matrix(cpu, randn(3, 3))]
    alive = weakref.ref(matrices[0].native)
    replay = cpu.capture(lambda x: cpu.linear(x, matrices.pop()), torch.zeros(2, 3))
    gc.collect()
    assert alive() is not None
    del replay
    assert alive() is None


@pytest.mark.parametrize("source", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("target", [torch.float32, torch.bfloat16, torch.float16])
def test_packing_casts_as_torch_does(cpu, source, target):
    # Every bfloat16, and the floats just under, at and just over each tie between two of them.
    high = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    bits = high[:, None] | torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001], dtype=torch.int32)
    weight = bits.view(torch.float32).flatten()[: 8856 * 37].view(-1, 37).to(source)
    matrix = cpu.new_matrix(MatrixSpec.of([len(weight)], weight.shape[1], target))
    matrix.write_rows(0, weight)
    stored = cpu.embed(torch.arange(len(weight), dtype=torch.int32), matrix)
    torch.testing.assert_close(stored, weight.to(target).float(), rtol=0, atol=0, equal_nan=True)
