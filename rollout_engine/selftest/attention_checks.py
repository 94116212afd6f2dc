"""Attention and the cache: against `reference`, and however a sequence is cut or shared."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rollout_engine.arrays import Ints, ceil_div
from rollout_engine.cache.layout import NO_SHIFT, PAGE_SIZE, SEGMENT, AttentionMetadata, pages_for
from rollout_engine.kernels.protocol import CacheShape, HeadNorm, Kernels
from rollout_engine.kernels.quantised import FP8, Operand, Quantised, plain
from rollout_engine.kernels.reference import ReferenceKernels
from rollout_engine.kernels.sum_tree import PartialSums
from rollout_engine.layers.rotary import Rope
from rollout_engine.selftest.subject import Figures, Subject, error_within, randn, require

Segment = tuple[int, int, int, int, int, int]

# On a GPU, that many rows of prefill take the wide tiles, and of decode give a program several.
FULL_STEP_ROWS = 4096
_SMALL_HEADS = CacheShape(1, 6, 3, 18)


def ints(values: Iterable[int]) -> Ints:
    return np.array(list(values), np.int32)


def sequence_layout(pages: Sequence[int], start: int, end: int, cut: int = 0) -> AttentionMetadata:
    """Rows [start, end) of one sequence, whose first `cut` pages are a segment of their own."""
    slots = (pages[p // PAGE_SIZE] * PAGE_SIZE + p % PAGE_SIZE for p in range(start, end))
    rows, keys = end - start, cut * PAGE_SIZE
    segments = [(0, 0, keys, 0, rows, NO_SHIFT), (cut, keys, end - keys, 0, rows, NO_SHIFT)]
    return AttentionMetadata(
        ints(range(start, end)), ints(slots), ints(pages), np.array(segments, SEGMENT)
    )


def _repeated(layout: AttentionMetadata, copies: int) -> AttentionMetadata:
    """A step in which that many sequences do the same, on the same pages."""
    segments = np.tile(layout.segments, copies)
    segments["first_row"] += np.arange(copies).repeat(len(layout.segments)) * len(layout.positions)
    positions, slots = np.tile(layout.positions, copies), np.tile(layout.slots, copies)
    return AttentionMetadata(positions, slots, layout.pages, segments)


def rotary_table(rotary_dim: int, index: int = 0) -> Tensor:
    """Each index has its own frequencies and scale."""
    steps = torch.arange(0, rotary_dim, 2) / rotary_dim
    return Rope(1 / (1000 / 10**index) ** steps, 1.1 + index / 10, 0).table(2048)


def rotary_tables(shape: CacheShape) -> Tensor:
    indices = range(max(shape.ropes, default=0) + 1)
    return torch.cat([rotary_table(shape.rotary_dim, index) for index in indices], dim=1)


class OneLayer:
    """The last of a cache."""

    def __init__(
        self, kernels: Kernels, shape: CacheShape, window: int | None = None, pages: int = 128
    ) -> None:
        self.cache = kernels.new_cache(shape, pages, rotary_tables(shape))
        self._device, self._layer, self._window = kernels.device, shape.layers - 1, window
        weights = (1 + randn(shape.head_dim, seed=seed) / 10 for seed in (1, 2))
        query, key = (weight.to(self._device) for weight in weights)
        self._norm = HeadNorm(query, key, 1e-6) if window is None else None

    def attend(self, qkv: Tensor, layout: AttentionMetadata) -> Tensor:
        return plain(self.operand(qkv, layout)).cpu()

    def operand(self, qkv: Tensor, layout: AttentionMetadata) -> Operand:
        self.cache.plan(layout)
        qkv = qkv.to(self._device, copy=True)
        return self.cache.attention(self._layer, qkv, self._window, self._norm)


def tolerance(subject: Subject, dtype: torch.dtype) -> float:
    """Queries, keys, values, weights and the result are each rounded once."""
    return 3e-5 + 3 * torch.finfo(subject.arithmetic(dtype)).eps


def random_qkv(rows: int, shape: CacheShape, seed: int = 0) -> Tensor:
    return randn(rows, shape.qkv_features, seed=seed)


def on_three_axes(positions: Ints) -> Ints:
    """For M-RoPE. None is beyond its row's own position."""
    return np.stack([positions // 6, positions // 3 % 4, positions % 3], axis=1)


def mrope(subject: Subject, dtype: torch.dtype, shape: CacheShape) -> Figures:
    length = 21 if subject.interpreted else 600
    qkv, pages = random_qkv(length, shape), range(pages_for(length))
    ours, reference = (OneLayer(k, shape) for k in (subject.kernels(dtype), ReferenceKernels()))
    text = sequence_layout(pages, 0, length)
    expected = OneLayer(subject.kernels(dtype), replace(shape, mrope_axes=())).attend(qkv, text)
    for positions in (None, text.positions[:, None].repeat(3, axis=1)):
        got = ours.attend(qkv, replace(text, rope_positions=positions))
        require(got.equal(expected), "equal axes give the bits of the plain rope")

    picture = replace(text, rope_positions=on_three_axes(text.positions))
    whole = ours.attend(qkv, picture)
    last = sequence_layout(pages, length - 1, length)
    alone = ours.attend(qkv[-1:], replace(last, rope_positions=on_three_axes(last.positions)))
    require(alone.equal(whole[-1:]), "a decoded row has the bits of a prefill's")
    return {"error": error_within(whole, reference.attend(qkv, picture), tolerance(subject, dtype))}


def however_cut(
    subject: Subject,
    dtype: torch.dtype,
    shape: CacheShape,
    length: int,
    window: int | None,
    kv_dtype: torch.dtype | None = None,
) -> Figures:
    """One prefill, then its rows in full steps, as chunks, as decode and on a shared prefix."""
    ours = OneLayer(subject.kernels(dtype, kv_dtype), shape, window)
    qkv = random_qkv(length, shape)
    *pages, spare = np.random.default_rng(0).permutation(128)[: pages_for(length) + 1].tolist()
    whole = ours.attend(qkv, sequence_layout(pages, 0, length))
    reference = OneLayer(ReferenceKernels(kv_dtype or torch.float32), shape, window)
    expected = reference.attend(qkv, sequence_layout(pages, 0, length))
    error = error_within(whole, expected, tolerance(subject, dtype))

    for start in (0, length - 1):
        if (copies := (FULL_STEP_ROWS if subject.on_gpu else 3) // (length - start)) > 1:
            layout = _repeated(sequence_layout(pages, start, length), copies)
            many = ours.attend(qkv[start:].repeat(copies, 1), layout)
            require(many.equal(whole[start:].repeat(copies, 1)), f"{copies} sequences are equal")

    # What lies in a page past a sequence's end must not matter.
    ours.attend(qkv[-3:] * torch.nan, sequence_layout(pages, length - 3, length))
    chunk = 40 if subject.interpreted else 66  # in narrow tiles that fold several splits
    cuts = [
        (0, 1),
        (15, 17),
        (length - 4 - chunk, length - 4),
        (length - 4, length - 3),
        (length - 3, length),
    ]
    for start, end in cuts:
        for cut in {0, start // 37, start // PAGE_SIZE}:
            part = ours.attend(qkv[start:end], sequence_layout(pages, start, end, cut))
            require(part.equal(whole[start:end]), f"rows {start}-{end} after {cut} pages are equal")

    # Two rollouts whose prefix ends in the last page: one has it, and the other a copy.
    prefix, last = len(pages) - 1, length - 1
    ours.cache.copy_pages(ints([pages[-1], spare]).reshape(1, 2))
    keys = prefix * PAGE_SIZE
    segments: list[Segment] = [(0, 0, keys, 0, 2, NO_SHIFT)]
    segments += [(prefix + row, keys, length - keys, row, 1, NO_SHIFT) for row in (0, 1)]
    slots = ints(page * PAGE_SIZE + last % PAGE_SIZE for page in (pages[-1], spare))
    layout = AttentionMetadata(
        ints([last, last]), slots, ints([*pages, spare]), np.array(segments, SEGMENT)
    )
    shared = ours.attend(torch.cat([random_qkv(1, shape, seed=1), qkv[last:]]), layout)
    require(shared[1].equal(whole[last]), "a row on a shared prefix has the bits it has alone")
    return {"error": error}


def however_sharded(subject: Subject, dtype: torch.dtype, shape: CacheShape) -> Figures:
    """A rank that holds one key head, with all or half of its query heads, has the whole's bits."""
    length = 70 if subject.interpreted else 600
    qkv, pages = (
        random_qkv(length, shape).view(length, -1, shape.head_dim),
        range(pages_for(length)),
    )

    def prefill_and_decode(queries: range, keys: range) -> Tensor:
        sides = range(0, shape.vectors_per_token, shape.kv_heads)
        stored = [shape.heads + side + head for side in sides for head in keys]
        own = qkv[:, [*queries, *stored]].flatten(1)
        own_shape = replace(shape, heads=len(queries), kv_heads=len(keys))
        layer = OneLayer(subject.kernels(dtype), own_shape)
        steps = [
            layer.attend(own[at:], sequence_layout(pages, at, length)) for at in (0, length - 1)
        ]
        return torch.cat(steps).view(-1, len(queries), shape.value_dim)

    heads, kv_heads, group = (
        range(shape.heads),
        range(shape.kv_heads),
        shape.heads // shape.kv_heads,
    )
    whole, groups = prefill_and_decode(heads, kv_heads), sorted({group, ceil_div(group, 2)})
    for count in groups:
        part = prefill_and_decode(heads[-count:], kv_heads[-1:])
        require(part.equal(whole[:, -count:]), f"{count} heads have the bits they have among all")
    return {"groups": groups}


def summed_as_loaded(subject: Subject, dtype: torch.dtype, shape: CacheShape) -> Figures:
    """QKV that comes as the nodes of a tree gives the bits of their sum."""
    cache, rows = subject.cuda_kernels(dtype).new_cache(shape, 1, rotary_tables(shape)), 5
    nodes = subject.put(torch.stack([random_qkv(rows, shape, seed) for seed in range(6)]))
    total = (nodes[0] + nodes[1] + nodes[2]) + (nodes[3] + nodes[4] + nodes[5])
    query, key = (subject.put(randn(shape.head_dim, seed=seed)) for seed in (1, 2))
    norm = HeadNorm(query, key, 1e-6)
    cache.plan(sequence_layout([0], 0, rows))
    summed = plain(cache.attention(0, PartialSums(nodes, (2, 3)), None, norm))
    expected = plain(cache.attention(0, total, None, norm))
    require(summed.equal(expected), "the nodes are added in the tree's order")
    return {"nodes": len(nodes)}


def however_quantised(subject: Subject) -> Figures:
    """An FP8 result has the same codes from a tile of prefill as from the fold of a decode."""
    shape = CacheShape(1, 2, 1, 256) if subject.interpreted else CacheShape(1, 8, 2, 128)
    length = 260 if subject.interpreted else 1100
    layer, qkv = OneLayer(subject.kernels(FP8), shape), random_qkv(length, shape)
    copies = FULL_STEP_ROWS // length if subject.on_gpu else 1
    prefill, decode = (
        sequence_layout(range(pages_for(length)), at, length) for at in (0, length - 1)
    )
    whole = layer.operand(qkv.repeat(copies, 1), _repeated(prefill, copies))
    last = layer.operand(qkv[-1:], decode)
    assert isinstance(whole, Quantised) and isinstance(last, Quantised)
    require(last.dequantise().equal(whole.dequantise()[-1:]), "the last row's codes are equal")
    return {"rows": copies * length}


def shifted_segments(subject: Subject, dtype: torch.dtype, shape: CacheShape) -> Figures:
    """Two blocks stored from position 0, which each of two rows reads in its own order."""
    segments: list[Segment] = [
        (0, 0, 21, 0, 2, 0),
        (2, 0, 35, 0, 2, 2),
        (5, 56, 1, 0, 1, NO_SHIFT),
        (6, 56, 1, 1, 1, NO_SHIFT),
    ]
    shifts = ints([0, 35, 21, 0])
    layout = AttentionMetadata(
        ints([56, 56]), ints([80, 96]), ints(range(7)), np.array(segments, SEGMENT), shifts
    )
    results = []
    for kernels in (subject.kernels(dtype), ReferenceKernels()):
        layer = OneLayer(kernels, shape)
        layer.attend(random_qkv(21, shape), sequence_layout([0, 1], 0, 21))
        layer.attend(random_qkv(35, shape, seed=1), sequence_layout([2, 3, 4], 0, 35))
        results.append(layer.attend(random_qkv(2, shape, seed=2), layout))
    return {"error": error_within(results[0], results[1], tolerance(subject, dtype))}


def moved_keys(subject: Subject, dtype: torch.dtype, shape: CacheShape = _SMALL_HEADS) -> Figures:
    """A block that is moved behind another reads as if it had been written there."""
    qkv, results = random_qkv(41, shape), []
    for kernels, moved in (
        (subject.kernels(torch.float32, dtype), True),
        (ReferenceKernels(), False),
    ):
        layer = OneLayer(kernels, shape)
        layer.attend(qkv[: 21 if moved else 40], sequence_layout([5, 1, 3], 0, 21 if moved else 40))
        if moved:
            layer.attend(qkv[21:40], sequence_layout([7, 8], 0, 19))
            targets = sequence_layout([5, 1, 3], 21, 40).slots
            layer.cache.move_keys(
                ints(np.ravel([(112 + i, slot, 21) for i, slot in enumerate(targets)])).reshape(
                    -1, 3
                )
            )
        results.append(layer.attend(qkv[40:], sequence_layout([5, 1, 3], 40, 41)))
    rounding = torch.finfo(dtype).eps * (1 if dtype.itemsize == 1 else 3)
    return {"error": error_within(results[0], results[1], 3e-5 + rounding)}


def other_shapes(subject: Subject) -> Figures:
    """No grouping with a padded head, a group that fills most of a tile, and the largest head."""
    shapes = (CacheShape(1, 4, 4, 80), CacheShape(1, 48, 1, 64), CacheShape(1, 2, 1, 256))
    check = (
        shifted_segments if subject.interpreted else partial(however_cut, length=600, window=None)
    )
    return {"error": max(check(subject, torch.bfloat16, shape)["error"] for shape in shapes)}


def past_32_bits(subject: Subject) -> Figures:
    """The last pages of a layer with more than 2^31 elements behave as the first do."""
    shape, dtype = CacheShape(1, 4, 2, 128), torch.bfloat16
    pages = 2**31 // (shape.elements_per_token * PAGE_SIZE) + 3
    layer, qkv = OneLayer(subject.kernels(dtype), shape, pages=pages), random_qkv(21, shape)
    low = layer.attend(qkv, sequence_layout([0, 1], 0, 21))
    high = layer.attend(qkv[:20], sequence_layout([pages - 1, pages - 2], 0, 20))
    layer.cache.copy_pages(ints([pages - 2, pages - 3]).reshape(1, 2))
    copied = layer.attend(qkv[20:], sequence_layout([pages - 1, pages - 3], 20, 21))
    require(torch.cat([high, copied]).equal(low), "high pages give the bits of low ones")
    return {"elements": pages * PAGE_SIZE * shape.elements_per_token}
