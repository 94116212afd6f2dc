"""Attention's tiles and FlashInfer's arrays, as plain data, on the scheduler's real layouts."""

from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import scheduled_layouts, slots_read

from rollout_engine.cache.layout import (
    MAX_SHIFTED_READS,
    NO_SHIFT,
    PAGE_SIZE,
    SEGMENT,
    AttentionMetadata,
)
from rollout_engine.kernels.cuda.attention import tile_sizes
from rollout_engine.kernels.cuda.attention_plan import (
    NO_SLOT,
    ROW,
    SPLIT,
    TILE,
    TileSizes,
    plan_attention,
)
from rollout_engine.kernels.protocol import CacheShape
from rollout_engine.selftest.attention_checks import FULL_STEP_ROWS, ints


def sizes(rows=8, wide_from=None, at_once=10**6):
    return TileSizes(rows, 2 * rows, wide_from, at_once)


def tiles_of(plan):
    return plan.work[2 : 2 + sum(plan.tiles) * len(TILE)].view(TILE)


def extents(plan):
    return tiles_of(plan)[["rows", "first_key", "end_key"]].tolist()


def decode_step(groups, n, prompt, own):
    """Each rollout of each group has `own` keys after its prompt, which is whole pages."""
    rows, own = groups * n, np.broadcast_to(own, groups).repeat(n)
    segments = [(0, 0, prompt, group * n, n, NO_SHIFT) for group in range(groups)]
    segments += [(0, prompt, own[row], row, 1, NO_SHIFT) for row in range(rows)]
    return AttentionMetadata(
        ints(prompt + own - 1), ints(range(rows)), ints([0]), np.array(segments, SEGMENT)
    )


def keys_read(plan):
    return int((tiles_of(plan)["end_key"] - tiles_of(plan)["first_key"]).sum())


def partials_of(plan, layout):
    """For each partial result: its row, its range of keys, and their slots in the cache."""
    partials = {}
    for tile in tiles_of(plan):
        keys = np.arange(tile["first_key"], tile["end_key"])
        own = keys >= tile["own_start"]
        offsets = keys - own * tile["own_start"]
        pages = layout.pages[
            np.where(own, tile["own_pages"], tile["prefix_pages"]) + offsets // PAGE_SIZE
        ]
        for row in range(tile["rows"]):
            index = plan.work[tile["partials"] + row]
            assert index not in partials
            partials[index] = (
                tile["first_row"] + row,
                keys,
                pages * PAGE_SIZE + offsets % PAGE_SIZE,
            )
    return partials


@settings(max_examples=40)
@given(
    prompts=st.lists(st.tuples(st.integers(1, 900), st.integers(1, 9)), min_size=1, max_size=4),
    step_tokens=st.sampled_from([40, 200, 2000]),
    chosen=st.builds(sizes, *map(st.sampled_from, ([1, 4, 10], [None, 100, 1000], [1, 3, 100]))),
    spare=st.sampled_from([0, 5, 30, 10000]),
)
def test_each_row_folds_exactly_its_keys_in_splits(prompts, step_tokens, chosen, spare):
    for layout in scheduled_layouts(prompts, step_tokens)[-6:]:
        real = len(layout.positions)
        plan = plan_attention(layout, real + 3, chosen, real + spare)
        partials, table = partials_of(plan, layout), plan.rows.view(ROW)
        assert tuple(plan.work[:2]) == plan.tiles
        narrow, wide = np.split(tiles_of(plan), [plan.tiles.narrow])
        for tiles, most in ((narrow, chosen.narrow_rows), (wide, chosen.wide_rows)):
            assert (tiles["rows"] <= most).all()
            assert (np.diff(tiles["end_key"] - tiles["first_key"]) <= 0).all()
        for tile in tiles_of(plan):
            rows = table[tile["first_row"] :][: tile["rows"]]
            assert (tile["earliest"], tile["latest"]) == (
                min(rows["position"]),
                max(rows["position"]),
            )
            assert (rows["whole"] == tile["whole"]).all()
            assert tile["whole"] == (rows["end_partial"] - rows["first_partial"] == 1).all()

        assert sorted(partials) == list(range(len(partials))) and len(partials) <= real + spare
        for row, expected in enumerate(slots_read(layout)):
            own = [
                partials[i] for i in range(table[row]["first_partial"], table[row]["end_partial"])
            ]
            seen = table[row]["position"] + 1
            assert {reader for reader, _, _ in own} == {row}
            read = np.concatenate([slots for _, _, slots in own])
            assert len(read) >= seen and np.array_equal(read, expected[: len(read)])
            # What makes the bits the same: cuts at multiples of SPLIT, and no later fold of two.
            later = [keys for _, keys, _ in own[1:] if len(keys)]
            assert all(keys[0] % SPLIT == 0 and len(keys) <= SPLIT for keys in later)
        assert (table["slot"][real:] == NO_SLOT).all() and not table["whole"][real:].any()
        assert (table["first_partial"] == table["end_partial"])[real:].all()


def test_a_group_reads_its_prompt_once_and_a_prefill_is_not_spread():
    prefill, decode, *_ = scheduled_layouts([(2 * SPLIT + 40, 8)], step_tokens=2000)
    shared = [(8, 0, SPLIT), (8, SPLIT, 2 * SPLIT)]
    own = [(1, 2 * SPLIT, 2 * SPLIT + 41)] * 8
    assert extents(plan_attention(decode, 8, sizes(), capacity=100)) == shared + own
    for wide_from, counts in ((None, (69, 0)), (553, (69, 0)), (552, (0, 35))):
        plan = plan_attention(prefill, 552, sizes(wide_from=wide_from), capacity=10000)
        assert plan.tiles == counts and tiles_of(plan)["whole"].all()


def test_a_step_too_small_for_a_graph_to_launch_wide_tiles_has_none():
    segments = np.array([(0, 0, 100, 0, 100, NO_SHIFT)] * 2, SEGMENT)
    layout = AttentionMetadata(ints(range(100)), ints(range(100)), ints(range(7)), segments)
    assert plan_attention(layout, 100, sizes(wide_from=150), capacity=200).tiles.wide == 0


def test_keys_are_spread_only_while_the_gpu_has_idle_programs():
    for rows, tiles_of_a_row in ((1, 8), (32, 6), (256, 1)):
        plan = plan_attention(decode_step(rows, 1, 1024, 1024), rows, sizes(at_once=33), 10000)
        assert plan.tiles.narrow == rows * tiles_of_a_row


def test_a_prefix_that_some_row_does_not_continue_is_read_on_its_own():
    segments = np.array([(0, 0, 32, 0, 2, NO_SHIFT), (2, 32, 5, 1, 1, NO_SHIFT)], SEGMENT)
    layout = AttentionMetadata(ints([31, 36]), ints([31, 36]), ints([0, 1, 2]), segments)
    tiles = tiles_of(plan_attention(layout, 2, sizes(), capacity=3))
    assert tiles[["first_row", "rows", "origin", "first_key", "end_key"]].tolist() == [
        (0, 2, 0, 0, 32),
        (1, 1, 32, 0, 5),
    ]
    with pytest.raises(ValueError, match="at most 2 segments"):
        plan_attention(layout, 2, sizes(), capacity=2)


def test_a_prefix_stays_shared_when_partial_results_run_short():
    _, decode, *_ = scheduled_layouts([(3 * SPLIT + 40, 8)], step_tokens=2000)
    own = [(1, 3 * SPLIT, 3 * SPLIT + 41)] * 8
    assert extents(plan_attention(decode, 8, sizes(), capacity=16)) == [(8, 0, 3 * SPLIT), *own]


def test_a_large_decode_step_shares_every_prompt_and_loses_little_when_results_run_short():
    own = np.linspace(1, 6144, 128).astype(int)
    layout = decode_step(128, 8, 2048, own)
    least = 128 * 2048 + 8 * own.sum()
    full, half, none = (
        keys_read(plan_attention(layout, 1024, sizes(16, at_once=33), 1024 + spare))
        for spare in (MAX_SHIFTED_READS, 6400, 0)  # every group needs 12,800 in all
    )
    assert full == least and none == least + 128 * 7 * 2048
    assert full < half < full + (none - full) / 3


def test_the_checks_of_a_gpu_take_the_wide_tiles():
    h100 = SimpleNamespace(capability=(9, 0), multiprocessors=132)
    for heads, length in product((1, 8, 64), (70, 1100, 2048)):
        chosen = tile_sizes(h100, CacheShape(1, heads, 1, 128), torch.bfloat16)
        assert chosen.has_wide_tiles(FULL_STEP_ROWS // length * length)
