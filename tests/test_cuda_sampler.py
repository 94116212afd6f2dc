"""The Triton sampler on awkward logits, and what it launches and allocates."""

import math
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from histories import histories_of
from torch.utils._python_dispatch import TorchDispatchMode

from rollout_engine.kernels.cuda import sampler
from rollout_engine.kernels.cuda.draws import PackedDraws, pack_banned
from rollout_engine.kernels.cuda.target import Interpreter
from rollout_engine.kernels.cuda.upload import Upload
from rollout_engine.kernels.reference import ReferenceKernels
from rollout_engine.sampling.bitmask import NO_BITMASKS, bitmask_of
from rollout_engine.sampling.metadata import (
    DRAW,
    INVALID_TOKEN,
    LogitBias,
    Samples,
    SamplingMetadata,
)

EVERYTHING = {"top_k": 5, "top_p": 0.9, "presence_penalty": 1, "top_logprobs": 1024}
EVERYTHING |= {"sampling_mask": 1, "entropy": 1}


class Recorder(Interpreter):
    """Runs nothing. It keeps all that Triton would compile another variant for."""

    def __init__(self):
        super().__init__()
        self.variants = []

    def launch(self, kernel, grid, *arguments, **meta):
        given, options = dict(zip(kernel.arg_names, arguments, strict=False)), kernel.kwargs
        for name in options["do_not_specialize"] or ():
            del given[name]
        for name, value in given.items():
            if isinstance(value, torch.Tensor):
                anywhere = name in (options["do_not_specialize_on_alignment"] or ())
                given[name] = value.dtype, anywhere or value.data_ptr() % 16 == 0
        self.variants.append((kernel.fn.__name__, *(given | meta).items()))


def draws_of(count, history=((0,),), counted_share=0, bitmasks=NO_BITMASKS, biases=(), **fields):
    rows = np.zeros(count, DRAW)
    neutral = {"top_p": 1, "inverse_temperature": 1, "repetition_penalty": 1, "prompt_length": 1}
    for name, value in (neutral | {"key": range(count)} | fields).items():
        rows[name] = value
    return SamplingMetadata(rows, histories_of(rows, history, counted_share), bitmasks, biases)


def bitmasks_of(size, *allowed):
    return np.stack([bitmask_of(ids, size) for ids in allowed])


def bias_of(tokens, values):
    return LogitBias(np.array(tokens, np.int32), np.array(values, np.float32))


def sample(target, logits, draws, always_banned=(), step=256):
    packed = PackedDraws.of(draws, pack_banned(np.array(always_banned, np.int32)))
    drawing = sampler.Sampler(target, packed, *Upload(target).send(packed.arrays))
    for start in range(0, len(logits), step):
        drawing.draw(logits[start : start + step], slice(start, start + step))
    samples = Samples.empty(draws)
    drawing.unpack(drawing.results.cpu().numpy(), samples)
    return samples


def assert_as_the_reference(logits, draws, always_banned=()):
    ours, theirs = sample(Interpreter(), logits, draws, always_banned), Samples.empty(draws)
    ReferenceKernels().sample(logits, draws, np.array(always_banned, np.int32), theirs)
    assert ours.tokens.tolist() == theirs.tokens.tolist()
    assert ours.top_tokens.tolist() == theirs.top_tokens.tolist()
    np.testing.assert_equal(*(s.masks is None or list(s.masks) for s in (ours, theirs)))
    np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=2e-6, rtol=1e-6)
    np.testing.assert_allclose(ours.top_logprobs, theirs.top_logprobs, atol=2e-6, rtol=1e-6)
    if draws.asks_for_entropies:
        np.testing.assert_allclose(ours.entropies, theirs.entropies, atol=2e-6, rtol=1e-6)
    return ours


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(sampler, "_CHUNK", 128)


def random_case(size, rows, seed):
    rng = np.random.default_rng(seed)
    logits = rng.normal(size=(rows, size)) * rng.choice([1e-4, 0.1, 2, 8, 200], (rows, 1))
    logits[::3] = logits[::3].round()  # ties, and both zeros
    logits[1::4, 128:256] = -np.inf
    draws = draws_of(
        rows,
        history=rng.integers(size, size=(rows, 50)),
        seen_row=rng.permutation(rows),
        prompt_length=rng.integers(1, 20, rows),
        position=rng.integers(30, size=rows),
        key=rng.integers(2**64, size=rows, dtype=np.uint64),
        bitmasks=bitmasks_of(size, range(0, size, 3), [0, size // 2], range(size)),
        bitmask=rng.choice([0, 0, 1, 2, 3], rows),
        biases=[bias_of(ids, rng.normal(size=len(ids))) for ids in ([0], range(0, size, 2))],
        bias=rng.choice([0, 0, 1, 2], rows),
        entropy=np.arange(rows) % 4 != 2,
        inverse_temperature=rng.choice([0, 0.004, 0.3, 1, 1, 2.5], rows),
        top_k=rng.choice([0, 0, 0, 1, 5, 200, 10**6], rows),
        top_p=rng.choice([1, 1, 1e-9, 0.4321, 0.9321], rows),
        min_p=rng.choice([0, 0, 0, 0.02, 1], rows),
        repetition_penalty=rng.choice([1, 1, 1.3], rows),
        presence_penalty=rng.choice([0, 0, 0.5], rows),
        frequency_penalty=rng.choice([0, 0, -0.25], rows),
        top_logprobs=rng.choice([0, 3, 40], rows),
        counted_share=np.resize([0.8, 0, 0.2, 1], rows),
        sampling_mask=np.arange(rows) % 5 != 4,
    )
    return torch.from_numpy(logits).float(), draws


@pytest.mark.parametrize(
    ("size", "rows", "always_banned"), [(1, 2, []), (37, 6, [2, 3, 9, 36]), (301, 14, [299, 300])]
)
def test_random_draws_equal_the_reference(small_chunks, size, rows, always_banned):
    assert_as_the_reference(*random_case(size, rows, seed=size), always_banned)


def test_counted_tokens_are_penalised_as_those_that_come_one_by_one():
    """The longest lists take more than one block of the kernel."""
    rng = np.random.default_rng(0)
    logits = torch.from_numpy(rng.normal(size=(1, 3000))).float().repeat(4, 1)
    fields = {"history": rng.integers(3000, size=(1, 4000)).repeat(4, 0), "seen_row": range(4)}
    fields |= {"prompt_length": 900, "position": 3000, "key": 1, "repetition_penalty": 1.4}
    fields |= {"presence_penalty": 0.5, "frequency_penalty": -0.7}
    samples = assert_as_the_reference(logits, draws_of(4, counted_share=[0, 0.1, 0.6, 1], **fields))
    assert len(set(samples.packed_logprobs())) == 1


def test_the_chunk_with_the_highest_bound_need_not_win(small_chunks):
    """Under these keys, the bounds rank the three tokens otherwise than their scores do."""
    logits = torch.full((3, 384), -math.inf)
    logits[:, ::128] = torch.tensor([0.0, 0.3, -0.2])
    assert_as_the_reference(logits, draws_of(3, key=[44, 55, 58]))


def test_of_tied_chunks_a_greedy_draw_takes_the_first(small_chunks):
    logits = torch.zeros(1, 384)
    logits[0, [200, 210, 300]] = 1
    assert sample(Interpreter(), logits, draws_of(1, inverse_temperature=0)).tokens == [200]


@pytest.mark.parametrize("fields", [{"top_k": 3}, {"top_p": 0.5}, {"min_p": 0.5}], ids=str)
def test_a_truncated_row_with_nan_gives_no_token(small_chunks, fields):
    logits = torch.zeros(1, 200)
    logits[0, 150] = -math.nan
    assert sample(Interpreter(), logits, draws_of(1, **fields)).tokens == [INVALID_TOKEN]


TRUNCATIONS = {
    "inverse_temperature": [1, 0, 1, 1, 1, 2],
    "top_k": [0, 0, 3, 0, 0, 200],
    "top_p": [1, 1, 1, 0.6, 1, 0.9],
    "min_p": [0, 0, 0, 0, 0.3, 0.01],
}


def random_logits(rows, size):
    return 2 * torch.randn(rows, size, generator=torch.Generator().manual_seed(0))


def test_chunks_that_a_bitmask_bans_wholly_hold_the_peak_and_the_token_to_reuse(small_chunks):
    logits, allowed = random_logits(6, 300), range(130, 250, 9)
    logits[:, [5, 299]] = 150
    fields = {"try_reuse": 1, "reuse_token": 5, "accept_threshold": -1e30, "sampling_mask": 1}
    draws = draws_of(6, bitmasks=bitmasks_of(300, allowed), bitmask=1, **fields, **TRUNCATIONS)
    assert set(assert_as_the_reference(logits, draws).tokens) <= set(allowed)


def test_a_bitmask_that_allows_nothing_gives_no_token(small_chunks):
    """The second allows only an id that is always banned, and one past the vocabulary."""
    fields = {"bitmasks": bitmasks_of(130, [], [129, 131]), "bitmask": [1, 2] * 3, **TRUNCATIONS}
    draws = draws_of(6, try_reuse=1, accept_threshold=-math.inf, sampling_mask=1, **fields)
    samples = sample(Interpreter(), random_logits(6, 130), draws, [129])
    assert set(samples.tokens) == {INVALID_TOKEN}


def test_a_bias_comes_before_the_penalties_and_lifts_no_ban():
    """The longest takes more than one block of the kernel, and changes the signs of logits."""
    size, rng = 2100, np.random.default_rng(0)
    lists = (range(size), range(7, 90, 3), [40])
    biases = [bias_of(ids, 3 + 3 * rng.normal(size=len(ids))) for ids in lists]
    biases.append(bias_of([3, 4, size - 1], [1e6] * 3))
    fields = {"history": [np.arange(100).repeat(2)], "prompt_length": 50, "position": 150}
    fields |= {"repetition_penalty": [1, 3, 3, 3, 3], "frequency_penalty": [0, -2, -2, -2, 0]}
    fields |= {"bitmasks": ~bitmasks_of(size, [4]), "bitmask": 1, "bias": [1, 1, 2, 3, 4]}
    draws = draws_of(5, counted_share=0.5, biases=biases, **fields)
    assert_as_the_reference(random_logits(5, size), draws, [3, size - 1])


def test_a_bias_is_packed_once_and_bitmasks_are_not_copied():
    fields = {"biases": [bias_of(range(1000), [1] * 1000)], "bitmasks": bitmasks_of(1000, [1])}
    draws = draws_of(64, bias=1, bitmask=1, **fields)
    packed = PackedDraws.of(draws, pack_banned(np.zeros(0, np.int32)))
    assert len(packed.lists) < 2010 and np.shares_memory(packed.bitmasks, draws.bitmasks)


def test_entropies_at_the_extremes(small_chunks):
    logits = torch.zeros(4, 300)
    logits[1, :200], logits[2, 170], logits[3, 170] = -math.inf, 1e10, 1e-3
    draws = draws_of(4, entropy=1, inverse_temperature=[0, 0.5, 1e30, 1e6], top_k=2)
    entropies = sample(Interpreter(), logits, draws).entropies
    assert entropies.tolist() == pytest.approx([math.log(300), math.log(100), 0, 0], abs=1e-6)


def test_what_bans_and_adds_nothing_changes_no_bit(small_chunks):
    fields = {"bitmasks": bitmasks_of(300, range(300)), "biases": [bias_of([1, 200], [0, 0])]}
    fields |= {"bitmask": [0, 1, 0, 0, 1], "bias": [0, 0, 1, 0, 1], "entropy": [0, 0, 0, 1, 1]}
    draws = draws_of(5, key=3, inverse_temperature=0.7, top_p=0.9, **fields)
    logits = random_logits(1, 300)
    together = sample(Interpreter(), logits.repeat(5, 1), draws, step=3)
    alone = sample(Interpreter(), logits, replace(draws, rows=draws.rows[:1]))
    assert set(together.tokens) == set(alone.tokens)
    assert set(together.packed_logprobs()) == set(alone.packed_logprobs())
    assert together.entropies[3] == together.entropies[4] > 0


@pytest.mark.parametrize("steered", [0, 1])
def test_temperature_a_bitmask_and_the_entropy_take_two_launches_with_a_padded_vocabulary(steered):
    target = Recorder()
    draws = draws_of(3, bitmasks=bitmasks_of(151936, [1]), bitmask=steered, entropy=steered)
    sample(target, torch.zeros(3, 151936), draws, range(151665, 151936))
    assert [name for name, *_ in target.variants] == ["_summarise", "_choose"]


@pytest.mark.parametrize("vocabulary", [32001, 151936])
def test_the_warm_up_launches_every_variant(vocabulary):
    warm, later = Recorder(), Recorder()
    sampler.warm_up(warm, vocabulary, pack_banned(np.zeros(0, np.int32)))
    bitmask = {"bitmasks": bitmasks_of(vocabulary, [1]), "bitmask": 1}
    bias = {"biases": [bias_of([1], [1])], "bias": 1}
    for fields in ({}, {"min_p": 0.1}, bitmask, bias, EVERYTHING):
        for rows, dtype in ((1, torch.float32), (16, torch.bfloat16)):
            logits = torch.zeros(rows, vocabulary, dtype=dtype)
            sample(later, logits, draws_of(rows, **fields), [7, 9], step=rows)
    sample(later, torch.zeros(3, vocabulary, dtype=torch.bfloat16), draws_of(3), step=1)
    assert set(later.variants) == set(warm.variants)


class PeakBytes(TorchDispatchMode):
    """The most that tensors made under it have held at once."""

    def __init__(self):
        super().__init__()
        self.held, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        if isinstance(result, torch.Tensor) and not function.is_view:
            storage = result.untyped_storage()
            self.held[storage.data_ptr()] = storage.nbytes()
            weakref.finalize(storage, self.held.pop, storage.data_ptr(), None)
            self.peak = max(self.peak, sum(self.held.values()))
        return result


def test_the_scratch_is_within_its_bound():
    with PeakBytes() as memory:
        logits = torch.zeros(32, 32000, dtype=torch.bfloat16)
        sample(Recorder(), logits, draws_of(32, **EVERYTHING))
    scratch = memory.peak / logits.numel() - 4
    assert sampler.SCRATCH_BYTES_PER_LOGIT - 2 < scratch <= sampler.SCRATCH_BYTES_PER_LOGIT
