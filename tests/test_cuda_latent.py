"""Partial ropes and the latent cache on the Triton kernels, beyond the self-test's checks."""

import math
from dataclasses import replace

import pytest
import torch
from layouts import scheduled_steps
from test_cuda_compile import SHARED_BYTES, built
from test_cuda_plan import keys_read
from test_cuda_training import groups_of_rollouts, listed, mask_of

from rollout_engine import CheckpointError
from rollout_engine.cache.layout import PAGE_SIZE
from rollout_engine.kernels.cuda import latent_attention, latent_backward
from rollout_engine.kernels.cuda.backward_plan import in_whole_blocks, plan_passes, plan_visits
from rollout_engine.kernels.cuda.cache import check_shape, page_shape
from rollout_engine.kernels.cuda.target import Interpreter
from rollout_engine.kernels.protocol import CacheShape
from rollout_engine.kernels.quantised import FP8
from rollout_engine.kernels.reference import ReferenceKernels
from rollout_engine.selftest import attention_checks, training_checks
from rollout_engine.selftest.attention_checks import OneLayer, random_qkv, sequence_layout
from rollout_engine.selftest.attention_speed import decode_layout
from rollout_engine.selftest.attention_variants import latent_shape
from rollout_engine.selftest.subject import Subject, error_within
from rollout_engine.selftest.training_checks import forest

SUBJECT, BF16 = Subject("cuda", "cpu"), torch.bfloat16
REAL, SMALL = latent_shape(16, 64, 512), latent_shape(2, 6, 27)


def test_a_page_holds_one_vector_for_each_token():
    for dtype in (BF16, torch.float32):
        page_bytes = math.prod(page_shape(REAL, dtype)) * dtype.itemsize
        assert page_bytes == PAGE_SIZE * REAL.token_bytes(dtype) == PAGE_SIZE * 576 * dtype.itemsize
    assert math.prod(page_shape(REAL, FP8)) == (PAGE_SIZE + 1) * 576  # one more slot for the scales


def test_a_latent_that_is_too_wide_is_refused():
    check_shape(latent_shape(128, 64, 512))
    with pytest.raises(CheckpointError, match=r"kv_lora_rank of up to 512.* has 513"):
        check_shape(latent_shape(2, 64, 513))


def test_a_groups_prompt_is_read_once():
    cache = OneLayer(SUBJECT.kernels(BF16), REAL, pages=1).cache
    layouts = (decode_layout(1, 4, 1024, shared) for shared in (True, False))
    assert [keys_read(cache.prepare(layout, 4)) for layout in layouts] == [
        1024 + 4 * 33,
        4 * (1024 + 33),
    ]


def test_a_result_that_no_product_reads_is_not_quantised():
    shape = CacheShape(1, 1, 1, 128, 64, quantises_result=False)
    layer = OneLayer(SUBJECT.kernels(FP8), shape)
    assert layer.operand(random_qkv(1, shape), sequence_layout([0], 0, 1)).dtype == BF16


def test_real_latents_fold_their_splits_alike_in_a_tile_and_after_it(monkeypatch):
    """A tile of a prefill keeps both of its splits, and a decoded row gets a tile for each."""
    shape, pages = replace(REAL, heads=1), range(17)
    qkv, ours = random_qkv(262, shape), OneLayer(SUBJECT.kernels(BF16), shape, pages=17)
    with monkeypatch.context() as patch:
        patch.setattr(latent_attention, "attend", lambda *_: None)
        ours.attend(qkv[:197], sequence_layout(pages, 0, 197))
    layouts = [sequence_layout(pages, start, 262) for start in (197, 261)]
    assert [ours.cache.prepare(each, 65).tiles.narrow for each in layouts] == [2, 2]
    chunk, last = ours.attend(qkv[197:], layouts[0]), ours.attend(qkv[261:], layouts[1])
    assert last.equal(chunk[-1:])
    expected = OneLayer(ReferenceKernels(), shape).attend(qkv, sequence_layout(pages, 0, 262))
    error_within(chunk, expected[197:], attention_checks.tolerance(SUBJECT, BF16))


@pytest.mark.exhaustive
@pytest.mark.parametrize("heads", [20, 70])
def test_the_programs_of_other_gpus_on_a_schedulers_steps(monkeypatch, heads):
    """A program has 16 queries there, and may start in the middle of a row."""
    monkeypatch.setattr(Interpreter, "capability", (8, 0))
    shape = replace(SMALL, heads=heads)
    layers = [
        OneLayer(each, shape) for each in (SUBJECT.kernels(torch.float16), ReferenceKernels())
    ]
    for step, (batch, layout) in enumerate(scheduled_steps([(18, 3), (5, 2)], step_tokens=30)):
        qkv = random_qkv(len(batch.tokens), shape, seed=step)
        for layer in layers if batch.moves else ():
            layer.cache.copy_pages(batch.moves.copies)
        results = (layer.attend(qkv, layout) for layer in layers)
        error_within(*results, attention_checks.tolerance(SUBJECT, torch.float16))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "shape",
    [
        replace(REAL, heads=3),
        CacheShape(1, 2, 1, 256, 192),
        CacheShape(1, 12, 1, 128, 64),
        CacheShape(2, 2, 1, 256, scale=0.05, ropes=(0, 1)),
    ],
)
def test_real_heads_shift_move_and_have_their_gradients(shape):
    attention_checks.shifted_segments(SUBJECT, BF16, shape)
    attention_checks.moved_keys(SUBJECT, FP8, shape)
    training_checks.attention_backward(SUBJECT, torch.float32, shape, forest(3), 5, FP8)


@pytest.mark.parametrize("window", [None, 100])
def test_passes_list_each_pair_once_under_both_its_blocks(window):
    visits, _ = plan_visits(in_whole_blocks(groups_of_rollouts(3), 64), 64, window)
    counts = 0 * listed(visits)
    for each in plan_passes(visits, most_pairs=20):
        assert len(each.by_query) <= 20 and (each.by_query[each.by_key[:, 2]] == each.by_key).all()
        for side, (pairs, owners) in enumerate((each[:2], each[2:])):
            for block, first, end in owners:
                assert (pairs[first:end, side] == block).all()
                counts[pairs[first:end, 0], pairs[first:end, 1]] += 1
    assert (counts == 2 * listed(visits)).all()


def test_passes_add_up_to_the_gradient(monkeypatch):
    monkeypatch.setattr(latent_backward, "_WORKSPACE_BYTES", 0)
    shape = latent_shape(1, 6, 130)
    training_checks.attention_backward(SUBJECT, BF16, shape, forest(20), None)


def test_the_backward_pass_takes_memory_in_proportion_to_the_rows(monkeypatch):
    def empty(_, shape, dtype):
        sizes.append(math.prod(shape) * dtype.itemsize)
        return torch.empty(shape, dtype=dtype, device="cpu" if dtype == torch.int32 else "meta")

    monkeypatch.setattr(Interpreter, "launch", lambda *_, **__: None)
    monkeypatch.setattr(Interpreter, "empty", empty)
    kernels, totals = SUBJECT.training_kernels(BF16), []
    for rows in (8192, 32768):
        sizes, mask = [], mask_of([[0] * rows])
        backward = kernels.plan_attention_backward(REAL, torch.zeros(len(mask.positions), 64), mask)
        backward(torch.zeros(rows, 0), torch.zeros(rows, 0), None)
        totals.append(sum(sizes))
    assert totals[1] < 4 * totals[0]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("arch", "family"), [(80, "mma"), (89, "mma"), (90, "wgmma"), (100, "mma")]
)
def test_any_number_of_heads_compiles_to_one_order_of_sums(arch, family):
    cases = ("deepseek-v3:bfloat16:2", "deepseek-v3:bfloat16:32", "moonlight-16b:bfloat16:exact")
    ours = [launch for launch in built(arch, *cases) if "latent" in launch["kernel"]]
    for launch in ours:
        assert launch["shared"] <= SHARED_BYTES[arch] and launch["resident"], launch
        assert launch["pipelined"] and launch["multiplies"], launch
        assert not (launch["loop"] and launch["loop"]["spills"]), launch
    forward = [launch for launch in ours if launch["kernel"] == "_attend_latents"]
    assert {launch["HEADS"] for launch in forward} == {64, 4}
    [(instruction, *_)] = {(*launch["multiplies"], *launch["sums"]) for launch in forward}
    assert instruction.startswith(f"{family}.")
