"""Exact mode on the Triton kernels in the interpreter. The self-test's checks cover each type."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from test_cuda_engine import SLIDING, binaries, interpreted  # noqa: F401
from tiny import make_model, random_ids

from rollout_engine.kernels.cuda import attention_backward
from rollout_engine.kernels.cuda.attention_backward import _rows_of_head
from rollout_engine.kernels.cuda.backward_plan import in_whole_blocks, plan_visits
from rollout_engine.kernels.cuda.target import Interpreter
from rollout_engine.kernels.formats import MatrixSpec
from rollout_engine.kernels.protocol import CacheShape
from rollout_engine.outputs import to_tensors
from rollout_engine.selftest import training_checks
from rollout_engine.selftest.exact_checks import gradients_of, transformers_logprobs
from rollout_engine.selftest.subject import Subject, randn
from rollout_engine.selftest.training_checks import forest
from rollout_engine.training import exact_logprobs
from rollout_engine.training.prefix_tree import PrefixTree

SUBJECT = Subject("cuda", "cpu")
BF16 = torch.bfloat16


def mask_of(sequences):
    keys = np.concatenate(sequences).astype(np.int32)[:, None]
    return PrefixTree.of(keys, list(map(len, sequences))).mask


def random_forest(seed):
    random = np.random.default_rng(seed)
    lengths = random.integers(1, 12, size=(12, 4))
    return mask_of([np.repeat(random.integers(3, size=4), each) for each in lengths])


def groups_of_rollouts(groups, n=4, prompt=200, completion=150):
    paths = [(group, groups + index) for group in range(groups) for index in range(n)]
    return mask_of([np.repeat(path, (prompt, completion)) for path in paths])


def listed(visits):
    """[blocks, blocks]: how often each block visits each other."""
    counts = np.zeros((len(visits.jobs),) * 2, int)
    for block, first_run, end_run in visits.jobs:
        for first, end in visits.runs[first_run:end_run]:
            counts[block, first:end] += 1
    return counts


def visible(mask, size, window):
    (positions, ends, _), rows = mask, np.arange(len(mask.positions))
    seen = (rows <= rows[:, None]) & (rows[:, None] < ends)
    seen &= positions[:, None] - positions < (window or len(rows))
    return seen.reshape(-1, size, len(rows) // size, size).any((1, 3))


@pytest.mark.parametrize("window", [None, 1, 5, 17])
def test_the_plan_visits_each_visible_pair_of_blocks_once(window):
    for seed in range(30):
        mask = in_whole_blocks(random_forest(seed), 4)
        of_queries, of_keys = map(listed, plan_visits(mask, 4, window))
        needed = visible(mask, 4, window)
        assert (of_queries == of_keys.T).all() and (of_queries >= needed).all()
        assert (of_queries <= visible(mask, 4, None)).all()


def test_a_window_hides_whole_blocks_of_packed_sequences():
    mask = in_whole_blocks(mask_of([np.full(101 + index, index) for index in range(5)]), 8)
    assert (listed(plan_visits(mask, 8, 20)[0]) == visible(mask, 8, 20)).all()


@pytest.mark.parametrize("window", [None, 100])
def test_ten_times_the_batch_is_ten_times_the_work_and_the_plan(window):
    small, large = (
        plan_visits(in_whole_blocks(groups_of_rollouts(groups), 64), 64, window)[1]
        for groups in (4, 40)
    )
    assert listed(large).sum() <= 10.5 * listed(small).sum()
    assert len(large.runs) <= 10.5 * len(small.runs)
    lengths = listed(large).sum(1)[large.jobs[:, 0]]
    assert (np.diff(lengths) <= 0).all()


@pytest.mark.parametrize(
    ("dtype", "kv_dtype", "shape", "mask", "window"),
    [
        (BF16, None, CacheShape(1, 2, 1, 256), forest(9), None),
        (BF16, torch.float8_e4m3fn, CacheShape(1, 2, 1, 10), forest(20), 30),
        (torch.float32, BF16, CacheShape(1, 1, 1, 80), random_forest(0), 7),
        (torch.float32, torch.float16, CacheShape(1, 2, 1, 18), mask_of([[0] * 32]), 31),
    ],
)
def test_other_shapes_and_caches(dtype, kv_dtype, shape, mask, window):
    training_checks.attention_backward(SUBJECT, dtype, shape, mask, window, kv_dtype)


def test_the_tiles_of_ampere(monkeypatch):
    monkeypatch.setattr(Interpreter, "capability", (8, 0))
    training_checks.attention_backward(SUBJECT, BF16, CacheShape(1, 1, 1, 128), forest(20), 40)


def test_the_check_notices_one_row_that_sees_too_much(monkeypatch):
    def one_key_longer(mask, size):
        ends = mask.subtree_ends.copy()
        ends[ends.argmin()] += 1
        return in_whole_blocks(mask._replace(subtree_ends=ends), size)

    monkeypatch.setattr(attention_backward, "in_whole_blocks", one_key_longer)
    with pytest.raises(AssertionError, match="error"):
        training_checks.attention_backward(SUBJECT, BF16, CacheShape(1, 1, 1, 16), forest(7), None)


@triton.jit
def _read_a_row(heads, row, out):
    tl.store(out + tl.arange(0, 16)[None, :], tl.load(_rows_of_head(heads, row, 1, 256, 16)))


def test_a_row_past_32_bits():
    heads, out = torch.empty(2**19 + 2, 256, 16, dtype=torch.int8), torch.zeros(16).char()
    heads[-1, 0] = torch.arange(16)
    _read_a_row[(1,)](heads, len(heads) - 1, out)
    assert out.tolist() == list(range(16))


def test_no_backward_kernel_compiles_again_for_another_batch(binaries):  # noqa: F811
    kernels, shape, counts = SUBJECT.training_kernels(BF16), CacheShape(1, 2, 1, 16), []
    for rows, window in ((40, 7), (64, 16), (65, 1), (1, 1), (4001, 300)):
        mask, x = mask_of([[0] * rows]), torch.zeros(rows, 64)
        backward = kernels.plan_attention_backward(shape, torch.zeros(rows, 16), mask)
        for its_window in (None, window):
            backward(x, x[:, :32], its_window)
        kernels.swiglu(x), kernels.swiglu_backward(x, x[:, :32])
        kernels.rms_norm_backward(x, x[0], 1e-6, x)
        counts.append(len(binaries))
    assert set(counts) == {7}  # one for each kernel


def test_a_weight_is_read_in_place_unless_it_must_be_converted(monkeypatch):
    kernels, x = SUBJECT.training_kernels(BF16), randn(2, 64).bfloat16()
    monkeypatch.delattr(Interpreter, "allocate")  # whose memory would outlast the matrix
    unaligned = randn(8 * 64 + 1).bfloat16()[1:].view(8, 64)
    weights = [randn(8, 64).bfloat16(), randn(8, 64), randn(64, 8).bfloat16().T, unaligned]
    matrix = kernels.new_matrix(MatrixSpec.of([8] * 4, 64, BF16))
    for index, weight in enumerate(weights):
        matrix.write_rows(8 * index, weight)
    held = zip(matrix.weights.values(), weights, strict=True)
    assert [a.data_ptr() == b.data_ptr() for a, b in held] == [True, False, False, False]
    expected = x.float() @ torch.cat([weight.bfloat16().float() for weight in weights]).T
    torch.testing.assert_close(kernels.linear(x, matrix), expected)


def rollouts(model, **options):
    """Two prompts part inside a page, and a third shares nothing."""
    start = random_ids(19)
    prompts = [start + random_ids(3, seed=1), start + random_ids(14, seed=2), random_ids(2, seed=3)]
    with interpreted(model, speculation="off", **options) as engine:
        return engine.generate_groups(prompts, n=2, max_new_tokens=2, temperature=2.0, seed=0)


@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        ("llama", {"num_hidden_layers": 1, "attention_bias": True, "mlp_bias": True}),
        ("qwen3", SLIDING),
    ],
)
def test_shared_prompts_have_the_engines_bits_and_transformers_gradient(kind, overrides):
    model = make_model(kind, num_attention_heads=2, num_key_value_heads=1, **overrides)
    groups = rollouts(model)
    batch = to_tensors(groups)
    logprobs = exact_logprobs(model, batch, backend="cuda")
    assert logprobs.equal(batch.tempered_logprobs)
    expected = torch.cat([transformers_logprobs(model, group, 2.0) for group in groups])
    ours, theirs = (gradients_of(model, values) for values in (logprobs, expected))
    for name, gradient in theirs.items():
        assert (ours[name] - gradient).norm() <= 1e-4 * gradient.norm(), name


@pytest.mark.parametrize("dtype", ["float16", "fp8"])
def test_experts_have_the_engines_bits(dtype):
    sizes = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_experts_per_tok": 2}
    model = make_model("qwen3_moe", num_hidden_layers=1, num_experts=3, **sizes)
    batch = to_tensors(rollouts(model, dtype=dtype))
    assert exact_logprobs(model, batch, backend="cuda").equal(batch.tempered_logprobs)


def test_branches_may_repeat_more_rows_than_the_pass_has():
    model = make_model(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    ids = torch.tensor([[*range(12), last, 0] for last in range(3)])
    alone = torch.cat([exact_logprobs(model, row[None], backend="cuda") for row in ids])
    assert exact_logprobs(model, ids, backend="cuda").equal(alone)
