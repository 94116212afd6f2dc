"""Draws a token from each row of logits. A row's chunks run side by side, then are summed."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout_engine.kernels import sampling
from rollout_engine.kernels.cuda.draws import (
    BAR,
    DRAW_WORDS,
    INVERSE_TEMPERATURE,
    KEY,
    MIN_P,
    OFFERED,
    OFFERED_TOKEN,
    POSITION,
    RESULT_WORDS,
    PackedDraws,
    field,
)
from rollout_engine.kernels.cuda.language import INFINITY, Block, Pointer, Scalar, padded
from rollout_engine.kernels.cuda.noise import LOWEST_NOISE, gumbel, noise_bound, token_words
from rollout_engine.kernels.cuda.penalties import edit_logits
from rollout_engine.kernels.cuda.target import Target
from rollout_engine.kernels.cuda.truncation import find_cutoffs, rank_of, top_tokens
from rollout_engine.kernels.cuda.upload import Upload
from rollout_engine.kernels.layout import Ints, ceil_div

# Besides the logits: their edited copy, then counts, ranks, or what the top tokens take.
SCRATCH_BYTES_PER_LOGIT = 36

_CHUNK = 2048
INVALID_TOKEN = tl.constexpr(sampling.INVALID_TOKEN)
# What each chunk reports. The first three are sums of exponentials.
KEPT, RAW, TEMPERED, SCORE, WINNER, REPORTS = map(tl.constexpr, range(6))


class Sampler:
    """For one step's draws, which may come a few rows of logits at a time."""

    def __init__(self, target: Target, packed: PackedDraws, draws: Tensor, lists: Tensor) -> None:
        self._target = target
        self._packed = packed
        self._draws = draws.view(-1, DRAW_WORDS.value)
        self._lists = lists
        self._top = int(packed.rows["top_logprobs"].max(initial=0))
        self.results = target.empty((len(packed.rows), RESULT_WORDS + 2 * self._top), torch.int32)

    def draw(self, logits: Tensor, part: slice) -> None:
        target, host, draws = self._target, self._packed.rows[part], self._draws[part]
        logits, results = logits.float(), self.results[part]
        rows, vocabulary = logits.shape
        chunk = min(padded(vocabulary, least=128), _CHUNK)
        chunks = ceil_div(vocabulary, chunk)
        width = padded(chunks)
        shape = {"VOCABULARY": vocabulary, "CHUNKS": chunks, "CHUNK_BLOCK": width}

        # A pass is left out only if it would change no row, so rows never affect each other.
        edited, always_banned = logits, self._packed.always_banned
        if always_banned or host["banned_count"].any() or sampling.is_penalised(host).any():
            edited = edit_logits(target, logits, draws, self._lists, always_banned)
        peaks = target.empty((rows, 2, width), torch.float32)
        cutoffs = target.empty((rows,), torch.int64)
        target.launch(
            _survey, (rows, chunks), logits, edited, peaks, cutoffs, vocabulary, width, chunk
        )
        if host["top_k"].any() or (host["top_p"] < 1).any():
            find_cutoffs(target, edited, draws, cutoffs)
        reports = target.empty((rows, REPORTS.value, width), torch.float64)
        common = (logits, edited, draws, peaks, reports, cutoffs)
        target.launch(_draw, (rows, chunks), *common, CHUNK=chunk, **shape, num_warps=8)
        target.launch(_choose, (rows,), *common, results, results.stride(0), **shape)
        if host["top_logprobs"].any():
            self._add_top_tokens(logits, results[:, RESULT_WORDS:])

    def _add_top_tokens(self, logits: Tensor, out: Tensor) -> None:
        count = min(self._top, logits.shape[1])
        tokens, top_logits = top_tokens(logits, count), out[:, self._top :].view(torch.float32)
        out[:, :count] = tokens
        top_logits[:, :count] = logits.gather(1, tokens)
        top_logits[:, count:].fill_(-torch.inf)


def warm_up(target: Target, vocabulary: int, always_banned: Ints) -> None:
    """Launches every kernel that a draw can need, so that none compiles in the middle of a run."""
    rows = np.zeros(1, sampling.DRAW)
    rows["inverse_temperature"], rows["repetition_penalty"], rows["prompt_length"] = 1, 2, 1
    rows["top_k"], rows["top_p"], rows["top_logprobs"] = 2, 0.5, 1
    draws = sampling.Draws(rows, np.zeros((1, 1), np.int32), np.zeros(0, np.int32))
    packed, upload = PackedDraws.of(draws, always_banned), Upload(target)
    logits = torch.zeros((1, vocabulary), dtype=torch.float32, device=target.device)
    Sampler(target, packed, *upload.send(packed.arrays)).draw(logits, slice(None))
    target.wait()


@triton.jit
def _survey(
    logits: Pointer,
    edited: Pointer,
    peaks: Pointer,
    cutoffs: Pointer,
    VOCABULARY: tl.constexpr,
    CHUNK_BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Each chunk's largest logit, raw and edited; and a cutoff that keeps every token."""
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    token = chunk * CHUNK + tl.arange(0, CHUNK)
    at, inside = row * VOCABULARY + token, token < VOCABULARY
    peaks += 2 * row * CHUNK_BLOCK + chunk
    tl.store(peaks, tl.max(tl.load(logits + at, inside, -INFINITY)))
    tl.store(peaks + CHUNK_BLOCK, tl.max(tl.load(edited + at, inside, -INFINITY)))
    tl.store(cutoffs + row, 0, chunk == 0)


@triton.jit
def _softmaxes(
    draw: Pointer, peaks: Pointer, CHUNKS: tl.constexpr, CHUNK_BLOCK: tl.constexpr
) -> tuple[Scalar, Scalar, Scalar, Scalar]:
    """The raw peak, the edited peak, the scale of logits, and whether the draw is greedy."""
    chunk = tl.arange(0, CHUNK_BLOCK)
    raw_peak = tl.max(tl.load(peaks + chunk, chunk < CHUNKS, -INFINITY))
    peak = tl.max(tl.load(peaks + CHUNK_BLOCK + chunk, chunk < CHUNKS, -INFINITY))
    scale = field(draw + INVERSE_TEMPERATURE, tl.float32)
    return raw_peak, peak, tl.where(scale == 0, 1.0, scale), scale == 0


@triton.jit
def _truncated(
    logit: Block, token: Block, peak: Scalar, scale: Scalar, draw: Pointer, cutoff: Scalar
) -> Block:
    """Tempered logits with a peak of 0, and -inf where top-k, top-p or min-p drops a token."""
    z = (logit - peak) * scale
    dropped = rank_of(logit, token) < cutoff
    dropped |= tl.exp(z) < field(draw + MIN_P, tl.float64).to(tl.float32)
    return tl.where(dropped, -INFINITY, z)


@triton.jit
def _draw(
    logits: Pointer,
    edited: Pointer,
    draws: Pointer,
    peaks: Pointer,
    reports: Pointer,
    cutoffs: Pointer,
    VOCABULARY: tl.constexpr,
    CHUNKS: tl.constexpr,
    CHUNK_BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    draw, report = draws + row * DRAW_WORDS, reports + row * REPORTS * CHUNK_BLOCK + chunk
    peaks += 2 * row * CHUNK_BLOCK
    raw_peak, peak, scale, greedy = _softmaxes(draw, peaks, CHUNKS, CHUNK_BLOCK)
    counters = chunk * (CHUNK // 4) + tl.arange(0, CHUNK // 4)
    token = 4 * counters[:, None] + tl.arange(0, 4)[None, :]
    at, inside = row * VOCABULARY + token, token < VOCABULARY

    raw = tl.load(logits + at, inside, -INFINITY) - raw_peak
    logit = tl.load(edited + at, inside, -INFINITY)
    z = _truncated(logit, token, peak, scale, draw, tl.load(cutoffs + row))
    z = tl.where(logit < tl.where(greedy, peak, -INFINITY), -INFINITY, z)
    tl.store(report + KEPT * CHUNK_BLOCK, tl.sum(tl.sum(tl.exp(z), 1)))
    tl.store(report + RAW * CHUNK_BLOCK, tl.sum(tl.sum(tl.exp(raw), 1)))
    tl.store(report + TEMPERED * CHUNK_BLOCK, tl.sum(tl.sum(tl.exp(raw * scale), 1)))

    # The peak scores more than the lowest noise, so most chunks have no need of fp64.
    words = token_words(field(draw + KEY, tl.uint64), tl.load(draw + POSITION), counters)
    best, winner = tl.full((), -INFINITY, tl.float64), tl.full((), 0, tl.int32)
    if tl.max(z + noise_bound(words)) > LOWEST_NOISE:
        score = z.to(tl.float64) + tl.where(greedy, 0.0, gumbel(words))
        best = tl.max(score)
        winner = tl.min(tl.where(score == best, token, VOCABULARY - 1))
    tl.store(report + SCORE * CHUNK_BLOCK, best)
    tl.store(report + WINNER * CHUNK_BLOCK, winner)


@triton.jit(do_not_specialize=["result_words"])
def _choose(
    logits: Pointer,
    edited: Pointer,
    draws: Pointer,
    peaks: Pointer,
    reports: Pointer,
    cutoffs: Pointer,
    results: Pointer,
    result_words: Scalar,
    VOCABULARY: tl.constexpr,
    CHUNKS: tl.constexpr,
    CHUNK_BLOCK: tl.constexpr,
) -> None:
    row, chunk = tl.program_id(0).to(tl.int64), tl.arange(0, CHUNK_BLOCK)
    draw, report = draws + row * DRAW_WORDS, reports + row * REPORTS * CHUNK_BLOCK + chunk
    peaks += 2 * row * CHUNK_BLOCK
    raw_peak, peak, scale, greedy = _softmaxes(draw, peaks, CHUNKS, CHUNK_BLOCK)
    inside = chunk < CHUNKS
    log_kept = tl.log(tl.sum(tl.load(report + KEPT * CHUNK_BLOCK, inside, 0.0))).to(tl.float32)
    log_raw = tl.log(tl.sum(tl.load(report + RAW * CHUNK_BLOCK, inside, 0.0))).to(tl.float32)
    log_tempered = tl.log(tl.sum(tl.load(report + TEMPERED * CHUNK_BLOCK, inside, 0.0))).to(
        tl.float32
    )
    scores = tl.load(report + SCORE * CHUNK_BLOCK, inside, -INFINITY)
    winners = tl.load(report + WINNER * CHUNK_BLOCK, inside, 0.0).to(tl.int32)
    token = tl.min(tl.where(inside & (scores == tl.max(scores)), winners, VOCABULARY - 1))
    edited += row * VOCABULARY
    sampled = tl.where(greedy, 0.0, (tl.load(edited + token) - peak) * scale - log_kept)

    offer = tl.load(draw + OFFERED_TOKEN)
    z = _truncated(tl.load(edited + offer), offer, peak, scale, draw, tl.load(cutoffs + row))
    of_offer = tl.where(greedy, tl.where(offer == token, 0.0, -INFINITY), z - log_kept)
    taken = (tl.load(draw + OFFERED) != 0) & (of_offer >= field(draw + BAR, tl.float32))
    token, sampled = tl.where(taken, offer, token), tl.where(taken, of_offer, sampled)

    raw = tl.load(logits + row * VOCABULARY + token) - raw_peak
    valid = (log_raw >= 0) & (log_kept >= 0)  # false for NaN; a peak alone adds 1

    results += row * result_words
    floats = results.to(tl.pointer_type(tl.float32))
    tl.store(results, tl.where(valid, token, INVALID_TOKEN))
    tl.store(floats + 1, sampled)
    tl.store(floats + 2, raw - log_raw)
    tl.store(floats + 3, raw * scale - log_tempered)
    tl.store(floats + 4, raw_peak)
    tl.store(floats + 5, log_raw)
