"""Draws a token from each row of logits, in one pass over them.

A row's chunks run side by side. Each sums exponentials against its own peak, and bounds the score
that its tokens can reach. One program then joins the sums, and computes the exact scores of only
those chunks that could hold the winner.

Each kernel has one variant for a vocabulary, and branches on its own row's draw alone. A launch is
left out only if no row would read what it writes. So a row's bits never depend on its batch.
"""

from functools import partial

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout_engine.arrays import Ints, ceil_div
from rollout_engine.kernels.cuda.draws import (
    ACCEPT_THRESHOLD,
    DRAW_WORDS,
    ENTROPY,
    INVERSE_TEMPERATURE,
    KEY,
    POSITION,
    RESULT_WORDS,
    REUSE_TOKEN,
    TRY_REUSE,
    PackedDraws,
    field,
    unpack_results,
)
from rollout_engine.kernels.cuda.edits import any_edits, load_logits, with_edits, without_edits
from rollout_engine.kernels.cuda.language import (
    INFINITY,
    MAX_REGISTERS,
    Block,
    Pointer,
    Scalar,
    padded,
)
from rollout_engine.kernels.cuda.masks import mask_bits
from rollout_engine.kernels.cuda.noise import LOWEST_NOISE, gumbel, noise_bound, token_words
from rollout_engine.kernels.cuda.target import Target
from rollout_engine.kernels.cuda.truncation import find_cutoffs, top_tokens, truncate
from rollout_engine.kernels.cuda.upload import Upload
from rollout_engine.kernels.masks import fill_masks
from rollout_engine.sampling import metadata as sampling
from rollout_engine.sampling.bitmask import bitmask_words

# Besides fp32 logits: 4 for edits and 8 for candidates, or later 12 for the top tokens; 2 if the
# logits came in 16 bits; and 1 for all that is small, given a vocabulary of 20,000 or more.
SCRATCH_BYTES_PER_LOGIT = 15

_CHUNK = 2048
INVALID_TOKEN = tl.constexpr(sampling.INVALID_TOKEN)
# What each chunk reports: two peaks, three sums of exp(z), the bound on its scores, and for the
# entropy the tempered sum of z * exp(z).
RAW_PEAK, PEAK, RAW, TEMPERED, KEPT, BOUND, MOMENT, REPORTS = map(tl.constexpr, range(8))
LOWEST_Z = tl.constexpr(-128.0)  # exp(z) is 0 below it, where an infinite z would make that NaN


class Sampler:
    """For one step's draws, which may come a few rows of logits at a time."""

    def __init__(
        self, target: Target, packed: PackedDraws, draws: Tensor, lists: Tensor, bitmasks: Tensor
    ) -> None:
        self._target = target
        self._packed = packed
        self._draws = draws.view(-1, DRAW_WORDS.value)
        self._lists, self._bitmasks = lists, bitmasks
        self._top = int(packed.rows["top_logprobs"].max(initial=0))
        self._mask_bits: list[tuple[slice, Tensor]] = []  # of each part, on the host
        self.results = target.empty((len(packed.rows), RESULT_WORDS + 2 * self._top), torch.int32)

    def draw(self, logits: Tensor, part: slice) -> None:
        """It only reads `logits`."""
        if logits.dtype != torch.float32 or not logits.is_contiguous():
            given, logits = logits, self._target.empty(tuple(logits.shape), torch.float32)
            self._target.submit(partial(logits.copy_, given))
        self._draw_tokens(logits, part)
        if self._packed.rows["top_logprobs"][part].any():
            self._add_top_tokens(logits, self.results[part, RESULT_WORDS:])

    def unpack(self, results: Ints, out: sampling.Samples) -> None:
        """Once the target has finished. `results` is the host's copy of `self.results`."""
        rows = self._packed.rows
        unpack_results(results, rows, out)
        for part, bits in self._mask_bits:
            assert out.masks is not None
            fill_masks(out.masks[part], rows["sampling_mask"][part], bits.numpy().view(np.uint32))

    def _draw_tokens(self, logits: Tensor, part: slice) -> None:
        target, host, draws = self._target, self._packed.rows[part], self._draws[part]
        rows, vocabulary = logits.shape
        assert self._packed.bitmasks.shape[1] in (0, bitmask_words(vocabulary))
        chunk = min(padded(vocabulary, least=128), _CHUNK)
        chunks = ceil_div(vocabulary, chunk)
        if any_edits(host, self._packed.lists):
            edited = with_edits(target, logits, draws, self._lists, self._bitmasks)
        else:
            edited = without_edits(logits, draws, self._lists, self._bitmasks)
        reports = target.empty((rows, REPORTS.value, chunks), torch.float32)
        cutoffs = find_cutoffs(target, edited, host, chunk)
        inputs = (*edited, cutoffs, reports)
        shape = {"VOCABULARY": vocabulary, "CHUNKS": chunks, "CHUNK": chunk}
        target.launch(_summarise, (rows, chunks), *inputs, **shape)
        results = self.results[part]
        options = {"CHUNK_BLOCK": padded(chunks), "num_warps": 8, "maxnreg": MAX_REGISTERS}
        target.launch(_choose, (rows,), *inputs, results, results.stride(0), **shape, **options)
        if host["sampling_mask"].any():
            # Each part leaves at once, so that the device's memory does not grow with the draws.
            bits = mask_bits(target, edited, cutoffs, results, chunk)
            self._mask_bits.append((part, bits.to("cpu", non_blocking=True)))

    def _add_top_tokens(self, logits: Tensor, out: Tensor) -> None:
        count = min(self._top, logits.shape[1])
        tokens, top_logits = top_tokens(logits, count), out[:, self._top :].view(torch.float32)
        out[:, :count] = tokens
        top_logits[:, :count] = logits.gather(1, tokens)
        top_logits[:, count:].fill_(-torch.inf)


def warm_up(target: Target, vocabulary: int, always_banned: Ints) -> None:
    """Launches every kernel that a draw can need, so that none compiles in the middle of a run.

    `always_banned` comes from `pack_banned`.
    """
    rows = np.zeros(1, sampling.DRAW)
    rows["inverse_temperature"], rows["repetition_penalty"], rows["prompt_length"] = 1, 2, 1
    rows["top_k"], rows["top_p"], rows["top_logprobs"], rows["sampling_mask"] = 2, 0.5, 2, 1
    seen = sampling.SeenTokens.of(np.zeros(1, np.int32))
    draws = sampling.SamplingMetadata(rows, {0: seen})
    packed, upload = PackedDraws.of(draws, always_banned), Upload(target)
    logits = -torch.arange(vocabulary, dtype=torch.float32, device=target.device)[None]
    Sampler(target, packed, *upload.send(packed.arrays)).draw(logits, slice(None))
    target.wait()


@triton.jit
def _temperature(draw: Pointer) -> tuple[Scalar, Scalar]:
    """The scale of logits, and whether the draw is greedy."""
    scale = field(draw + INVERSE_TEMPERATURE, tl.float32)
    return tl.where(scale == 0, 1.0, scale), scale == 0


@triton.jit
def _tokens_of(chunk: Scalar, CHUNK: tl.constexpr) -> tuple[Block, Block]:
    """The noise's counters, and the four tokens of each."""
    counters = chunk * (CHUNK // 4) + tl.arange(0, CHUNK // 4)
    return counters, 4 * counters[:, None] + tl.arange(0, 4)[None, :]


@triton.jit
def _words(draw: Pointer, counters: Block) -> Block:
    return token_words(field(draw + KEY, tl.uint64), tl.load(draw + POSITION), counters)


@triton.jit
def _below_peak(logit: Block) -> tuple[Scalar, Block]:
    """The peak, and the logits less it. A chunk of -inf stays -inf."""
    peak = tl.max(tl.max(logit, 1))
    return peak, logit - tl.where(peak == -INFINITY, 0.0, peak)


@triton.jit
def _summarise(
    logits: Pointer,
    draws: Pointer,
    lists: Pointer,
    bitmasks: Pointer,
    marks: Pointer,
    values: Pointer,
    cutoffs: Pointer,
    reports: Pointer,
    VOCABULARY: tl.constexpr,
    CHUNKS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    draw, report = draws + row * DRAW_WORDS, reports + row * REPORTS * CHUNKS + chunk
    scale, greedy = _temperature(draw)
    counters, token = _tokens_of(chunk, CHUNK)
    raw, logit = load_logits(logits, draws, lists, bitmasks, marks, values, token, VOCABULARY)
    raw_peak, raw = _below_peak(raw)
    peak, z = _below_peak(truncate(logit, token, draw, cutoffs + row, VOCABULARY))
    z *= scale
    tl.store(report + RAW_PEAK * CHUNKS, raw_peak)
    tl.store(report + PEAK * CHUNKS, peak)
    tl.store(report + RAW * CHUNKS, tl.sum(tl.sum(tl.exp(raw), 1)))
    tl.store(report + TEMPERED * CHUNKS, tl.sum(tl.sum(tl.exp(raw * scale), 1)))
    if tl.load(draw + ENTROPY) != 0:
        tempered = tl.maximum(raw * scale, LOWEST_Z)
        tl.store(report + MOMENT * CHUNKS, tl.sum(tl.sum(tempered * tl.exp(tempered), 1)))
    tl.store(report + KEPT * CHUNKS, tl.sum(tl.sum(tl.exp(z), 1)))
    highest = tl.full((), 0, tl.float32)
    if (greedy == 0) & (peak > -INFINITY):
        highest = tl.max(tl.max(z + noise_bound(_words(draw, counters)), 1))
    tl.store(report + BOUND * CHUNKS, highest)


@triton.jit
def _log_total(sums: Pointer, inside: Block, offsets: Block) -> Scalar:
    """Of the chunks' sums, each of which was taken against a peak that is `offsets` too low."""
    terms = tl.load(sums, inside, 0.0).to(tl.float64) * tl.exp(offsets).to(tl.float64)
    return tl.log(tl.sum(terms)).to(tl.float32)


@triton.jit
def _entropy(report: Pointer, inside: Block, offsets: Block, CHUNKS: tl.constexpr) -> Scalar:
    """The log of the total, less the mean z. No z is positive, so nothing cancels."""
    offsets = tl.maximum(offsets, LOWEST_Z)
    weights = tl.exp(offsets).to(tl.float64)
    sums = tl.load(report + TEMPERED * CHUNKS, inside, 0.0).to(tl.float64)
    moments = tl.load(report + MOMENT * CHUNKS, inside, 0.0) + offsets * sums
    total = tl.sum(weights * sums)
    return (tl.log(total) - tl.sum(weights * moments) / total).to(tl.float32)


@triton.jit(do_not_specialize=["result_words"], do_not_specialize_on_alignment=["results"])
def _choose(
    logits: Pointer,
    draws: Pointer,
    lists: Pointer,
    bitmasks: Pointer,
    marks: Pointer,
    values: Pointer,
    cutoffs: Pointer,
    reports: Pointer,
    results: Pointer,
    result_words: Scalar,
    VOCABULARY: tl.constexpr,
    CHUNKS: tl.constexpr,
    CHUNK_BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    row, chunks = tl.program_id(0).to(tl.int64), tl.arange(0, CHUNK_BLOCK)
    draw, report = draws + row * DRAW_WORDS, reports + row * REPORTS * CHUNKS + chunks
    cutoff, inside = cutoffs + row, chunks < CHUNKS
    scale, greedy = _temperature(draw)
    raw_peaks = tl.load(report + RAW_PEAK * CHUNKS, inside, -INFINITY)
    peaks = tl.load(report + PEAK * CHUNKS, inside, -INFINITY)
    raw_peak, peak = tl.max(raw_peaks), tl.max(peaks)
    log_raw = _log_total(report + RAW * CHUNKS, inside, raw_peaks - raw_peak)
    log_tempered = _log_total(report + TEMPERED * CHUNKS, inside, (raw_peaks - raw_peak) * scale)
    log_kept = _log_total(report + KEPT * CHUNKS, inside, (peaks - peak) * scale)
    valid = (log_raw >= 0) & (log_kept >= 0)  # false for NaN; a peak alone adds 1
    entropy = tl.full((), 0, tl.float32)
    if valid & (tl.load(draw + ENTROPY) != 0):
        entropy = _entropy(report, inside, (raw_peaks - raw_peak) * scale, CHUNKS)

    # The peak scores more than the lowest noise. Each round strikes out a chunk, and one round is
    # usually enough. Only a valid row is sure to have no NaN among its bounds.
    bounds = (peaks - peak) * scale + tl.load(report + BOUND * CHUNKS, inside, 0.0)
    bounds = tl.where(valid, bounds, -INFINITY)
    best, token = tl.full((), LOWEST_NOISE, tl.float64), tl.full((), 0, tl.int32)
    highest = tl.max(bounds)
    while highest.to(tl.float64) >= best:
        chunk = tl.min(tl.where(bounds == highest, chunks, CHUNKS - 1))
        counters, tokens = _tokens_of(chunk, CHUNK)
        block = load_logits(logits, draws, lists, bitmasks, marks, values, tokens, VOCABULARY)[1]
        z = (truncate(block, tokens, draw, cutoff, VOCABULARY) - peak) * scale
        scores = z.to(tl.float64) + tl.where(greedy, 0.0, gumbel(_words(draw, counters)))
        score = tl.max(tl.max(scores, 1))
        winner = tl.min(tl.min(tl.where(scores == score, tokens, VOCABULARY - 1), 1))
        wins = (score > best) | ((score == best) & (winner < token))
        best, token = tl.where(wins, score, best), tl.where(wins, winner, token)
        bounds = tl.where(chunks == chunk, -INFINITY, bounds)
        highest = tl.max(bounds)
    raw, logit = load_logits(logits, draws, lists, bitmasks, marks, values, token, VOCABULARY)
    sampled = tl.where(greedy, 0.0, (logit - peak) * scale - log_kept)

    if tl.load(draw + TRY_REUSE) != 0:
        reused = tl.load(draw + REUSE_TOKEN)
        raw_reused, logit = load_logits(
            logits, draws, lists, bitmasks, marks, values, reused, VOCABULARY
        )
        of_reused = (truncate(logit, reused, draw, cutoff, VOCABULARY) - peak) * scale - log_kept
        of_reused = tl.where(greedy, tl.where(reused == token, 0.0, -INFINITY), of_reused)
        if of_reused >= field(draw + ACCEPT_THRESHOLD, tl.float32):
            token, sampled, raw = reused, of_reused, raw_reused

    results += row * result_words
    floats = results.to(tl.pointer_type(tl.float32))
    tl.store(results, tl.where(valid, token, INVALID_TOKEN))
    tl.store(floats + 1, sampled)
    tl.store(floats + 2, (raw - raw_peak) - log_raw)
    tl.store(floats + 3, (raw - raw_peak) * scale - log_tempered)
    tl.store(floats + 4, raw_peak)
    tl.store(floats + 5, log_raw)
    tl.store(floats + 6, entropy)
