"""The sampler against `reference`, whose noise is the documented one."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rollout_engine.arrays import Ints
from rollout_engine.kernels.protocol import Kernels
from rollout_engine.kernels.reference import ReferenceKernels
from rollout_engine.sampling.bitmask import bitmask_of
from rollout_engine.sampling.metadata import (
    DRAW,
    INVALID_TOKEN,
    LogitBias,
    Samples,
    SamplingMetadata,
    SeenTokens,
)
from rollout_engine.selftest.subject import Figures, Subject, error_within, randn, require

_PROMPT = 550
_MOST, _FEW, _NONE = 1, 2, 3  # the tokens that each bitmask allows. The few lie in one chunk
_SPARSE, _WHOLE = 1, 2  # the biases
_PLAIN = {"top_p": 1, "inverse_temperature": 1, "repetition_penalty": 1, "prompt_length": _PROMPT}
_SETTINGS: tuple[dict[str, float], ...] = (
    {},
    {"inverse_temperature": 0, "top_k": 5},
    {"inverse_temperature": 1e30},
    {"inverse_temperature": 0.5, "top_logprobs": 5},
    {"top_k": 1},
    {"top_k": 2},
    {"top_k": 300},
    {"top_p": 1e-9},
    {"top_p": 0.9, "inverse_temperature": 1.4},
    {"top_k": 40, "top_p": 0.7, "min_p": 0.05},
    {"min_p": 0.2, "top_logprobs": 2},
    {"repetition_penalty": 1.5, "presence_penalty": 0.4, "frequency_penalty": -0.1},
    {"bitmask": _MOST},
    {"bitmask": _FEW, "top_k": 40, "top_p": 0.8, "bias": _SPARSE},
    {"bias": _WHOLE, "repetition_penalty": 1.5, "presence_penalty": 0.4},
    {"try_reuse": 1, "reuse_token": 9, "accept_threshold": -np.inf, "inverse_temperature": 0.7},
    {"try_reuse": 1, "reuse_token": 9, "accept_threshold": -1e-3},
    {
        "try_reuse": 1,
        "reuse_token": 9,
        "accept_threshold": -60,
        "top_k": 4000,
        "presence_penalty": 1,
    },
    {"try_reuse": 1, "reuse_token": 4400, "accept_threshold": -60, "top_k": 2},
    {"try_reuse": 1, "reuse_token": 4400, "accept_threshold": -60, "min_p": 0.5},
    {"try_reuse": 1, "reuse_token": 9, "accept_threshold": -60, "inverse_temperature": 0},
    {"try_reuse": 1, "reuse_token": 11, "accept_threshold": -60},
)
_ALONE = (0, 8, 10, 11, 12)  # rows that each take other launches when they are alone
_SCATTERED_BANS = np.array([3, 11], np.int32)


def _draws(vocabulary: int) -> SamplingMetadata:
    rng, count = np.random.default_rng(0), len(_SETTINGS)
    rows = np.zeros(count, DRAW)
    for index, settings in enumerate(_SETTINGS):
        for name, value in (_PLAIN | settings).items():
            rows[name][index] = value
    rows["key"] = rng.integers(2**64, size=count, dtype=np.uint64)
    rows["position"], rows["seen_row"] = rng.integers(600, size=count), rng.permutation(count)
    rows["sampling_mask"] = rows["entropy"] = 1
    tokens, lengths = (
        rng.integers(400, size=(count, 1200), dtype=np.int32),
        _PROMPT + rows["position"],
    )
    histories = {
        row: SeenTokens.of(tokens[row], _PROMPT, counted)
        for row, counted in zip(rows["seen_row"].tolist(), lengths * 3 // 4, strict=True)
    }
    few = np.arange(2100, 2400, 3, dtype=np.int32)
    most = np.flatnonzero(rng.random(vocabulary) < 0.8)
    bitmasks = np.stack([bitmask_of(ids, vocabulary) for ids in (most, few, few[:0])])
    biases = [
        LogitBias(ids, rng.integers(-2, 3, len(ids)).astype(np.float32))
        for ids in (few[::2].copy(), np.arange(vocabulary, dtype=np.int32))
    ]
    return SamplingMetadata(rows, histories, bitmasks, biases)


def _sample(
    kernels: Kernels, logits: Tensor, draws: SamplingMetadata, always_banned: Ints
) -> Samples:
    samples, given = Samples.empty(draws), logits.to(kernels.device, copy=True)
    kernels.sample(given, draws, always_banned, samples)
    intact = torch.equal(given.cpu().view(torch.int32), logits.view(torch.int32))
    require(intact, "the logits are left as they were")
    return samples


def sampler(subject: Subject, tied: bool) -> Figures:
    """With `tied`, logits take few values, so every cutoff falls among equals.

    Without, the ids that are always banned are a vocabulary's padding, and hold the largest logit.
    """
    vocabulary = 4500 if subject.interpreted else 151936
    kernels, draws = subject.kernels(torch.float32), _draws(vocabulary)
    logits = 3 * randn(len(_SETTINGS), vocabulary)
    logits[:, :400] += 3  # so that penalties and bans strike likely tokens
    if tied:
        logits = logits.round().clamp(max=9) - 9
        banned = _SCATTERED_BANS
    else:
        logits[:, -5] = logits.max() + 1
        banned = np.arange(vocabulary - 40, vocabulary, dtype=np.int32)
    got, expected = (_sample(each, logits, draws, banned) for each in (kernels, ReferenceKernels()))
    require(np.array_equal(got.tokens, expected.tokens), f"{got.tokens} are {expected.tokens}")
    require(np.array_equal(got.top_tokens, expected.top_tokens), "the top tokens are equal")
    assert got.masks is not None and expected.masks is not None
    require(all(map(np.array_equal, got.masks, expected.masks)), "the sampling masks are equal")
    error = max(
        error_within(torch.from_numpy(ours), torch.from_numpy(theirs), 1e-5)
        for ours, theirs in (
            (got.logprobs, expected.logprobs),
            (got.top_logprobs, expected.top_logprobs),
            (got.entropies, expected.entropies),
        )
    )
    for row in _ALONE:
        own = replace(draws, rows=draws.rows[row : row + 1])
        alone = _sample(kernels, logits[row : row + 1], own, banned)
        require(alone.packed_logprobs()[0] == got.packed_logprobs()[row], "a row alone is equal")
        require(alone.entropy_of(0) == got.entropy_of(row), "its entropy is equal too")
    return {"error": error}


def invalid_logits(subject: Subject) -> Figures:
    logits, draws = randn(6, 4500), _draws(4500)
    logits[0, 4400], logits[1, 7], logits[2], logits[3] = (
        torch.nan,
        torch.inf,
        -torch.inf,
        torch.nan,
    )
    logits[4, 100:] = -torch.inf
    draws = replace(draws, rows=draws.rows[[0, 1, 8, 9, 0, 9]])
    draws.rows["bitmask"][5] = _NONE
    tokens = _sample(subject.kernels(torch.float32), logits, draws, _SCATTERED_BANS).tokens
    require((tokens[:4] == INVALID_TOKEN).all(), "NaN and infinity give no token")
    require(0 <= tokens[4] < 100, "a row beside them is sampled")
    require(tokens[5] == INVALID_TOKEN, "a bitmask that allows nothing gives no token")
    return {}
