"""Top-k, top-p and min-p without a sort: each row gets a cutoff, the least rank that it keeps.

A token's rank is one integer, its logit's bits and then its id, so ties need no special case.
A row's chunks fill a histogram side by side, which shows the bin that holds the cutoff. They then
gather a few candidates, and one program searches those. Masses are integers, so neither the order
of the atomic additions nor that of the candidates changes a result.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout_engine.arrays import Records, ceil_div
from rollout_engine.kernels.cuda.draws import (
    DRAW_WORDS,
    INVERSE_TEMPERATURE,
    MIN_P,
    TOP_K,
    TOP_P,
    field,
)
from rollout_engine.kernels.cuda.edits import EditedLogits, load_logits
from rollout_engine.kernels.cuda.language import (
    INFINITY,
    MAX_REGISTERS,
    Block,
    Pointer,
    Scalar,
    bound,
    padded,
)
from rollout_engine.kernels.cuda.target import Target

ID_BITS = tl.constexpr(20)
MAX_VOCABULARY = 1 << ID_BITS.value
LAST_ID = tl.constexpr(MAX_VOCABULARY - 1)
ABOVE_ALL_RANKS = tl.constexpr(MAX_VOCABULARY << 32)
PEAK_MASS = tl.constexpr(2.0**40)
# Bins divide the distance below the peak: 128 for each doubling, from 2^-8 to 2^8.
BINS, BIN_SHIFT, FIRST_BIN = tl.constexpr(2048), tl.constexpr(16), tl.constexpr((127 - 8) << 7)
GROUP = tl.constexpr(16)  # top-k counts only the best of so many tokens, to save atomic additions
PIVOTS = tl.constexpr(16)
# What a row's search starts from: the cutoff's bin, the mass still needed there, and a count.
BIN, GOAL, CANDIDATES, SEARCH_WORDS = map(tl.constexpr, range(4))


def find_cutoffs(target: Target, edited: EditedLogits, host: Records, chunk: int) -> Tensor:
    """Only the rows for which `_is_truncated` holds get one."""
    (rows, vocabulary), draws = edited[0].shape, edited[1]
    cutoffs = target.empty((rows,), torch.int64)
    searched = host["top_k"].any() or (host["top_p"] < 1).any()
    if not (searched or host["min_p"].any()):
        return cutoffs
    chunks = ceil_div(vocabulary, chunk)
    by_chunk, shape = (rows, chunks), {"VOCABULARY": vocabulary, "CHUNKS": chunks}
    shape["CHUNK_BLOCK"] = padded(chunks)
    peaks = target.empty((rows, chunks), torch.float32)
    histograms = target.empty((rows, BINS.value), torch.int64)
    searches = target.empty((rows, SEARCH_WORDS.value), torch.int64)
    ranks = target.empty((rows, vocabulary), torch.int64)  # if all logits tie, all are candidates
    target.launch(_find_peaks, by_chunk, *edited, peaks, histograms, vocabulary, chunks, chunk)
    if searched:
        target.launch(_fill_histogram, by_chunk, *edited, peaks, histograms, CHUNK=chunk, **shape)
        target.launch(_find_bin, (rows,), draws, histograms, searches, vocabulary)
        target.launch(_gather, by_chunk, *edited, peaks, searches, ranks, CHUNK=chunk, **shape)
    arguments = (draws, peaks, searches, ranks, cutoffs)
    options = {"BLOCK": 512, "num_warps": 8, "maxnreg": MAX_REGISTERS}
    target.launch(_find_cutoff, (rows,), *arguments, **shape, **options)
    return cutoffs


def top_tokens(logits: Tensor, count: int) -> Tensor:
    """Best first, and of equals the lowest id. It takes 12 bytes for each logit."""
    bits = (logits + 0.0).view(torch.int32)  # -0 equals 0
    bits ^= (bits >> 31).bitwise_and_(0x7FFFFFFF)
    ids = torch.arange(logits.shape[1], device=logits.device)
    tokens: Tensor = torch.add(-ids, bits, alpha=MAX_VOCABULARY).topk(count).indices
    return tokens


@triton.jit
def truncate(
    logit: Block, token: Block, draw: Pointer, cutoff: Pointer, VOCABULARY: tl.constexpr
) -> Block:
    """Gives -inf to the tokens that the draw drops."""
    if _is_truncated(draw, VOCABULARY):
        logit = tl.where(_rank_of(logit, token) < tl.load(cutoff), -INFINITY, logit)
    return logit


@triton.jit
def _is_truncated(draw: Pointer, VOCABULARY: tl.constexpr) -> Scalar:
    has_min_p = (field(draw + MIN_P, tl.float64) > 0) & (_scale(draw) != 0)
    return has_min_p | _is_searched(draw, VOCABULARY)


@triton.jit
def _is_searched(draw: Pointer, VOCABULARY: tl.constexpr) -> Scalar:
    has_top_p = field(draw + TOP_P, tl.float64) < 1
    return (_has_top_k(draw, VOCABULARY) | has_top_p) & (_scale(draw) != 0)


@triton.jit
def _has_top_k(draw: Pointer, VOCABULARY: tl.constexpr) -> Scalar:
    top_k = tl.load(draw + TOP_K)
    return (top_k > 0) & (top_k < VOCABULARY)


@triton.jit
def _scale(draw: Pointer) -> Scalar:
    return field(draw + INVERSE_TEMPERATURE, tl.float32)


@triton.jit
def _rank_of(logit: Block, token: Block) -> Block:
    """Higher for a likelier token, or for the lower id of two equals. Never negative."""
    bits = tl.where(logit == 0, 0.0, logit).to(tl.int32, bitcast=True)  # -0 equals 0
    ordered = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(tl.int64) + 2**31
    return (ordered << ID_BITS) + (LAST_ID - token)


@triton.jit
def _logit_of(rank: Block) -> Block:
    ordered = ((rank >> ID_BITS) - 2**31).to(tl.int32)
    return tl.where(ordered < 0, ordered ^ 0x7FFFFFFF, ordered).to(tl.float32, bitcast=True)


@triton.jit
def _mass(logit: Block, peak: Scalar, scale: Scalar) -> Block:
    return (tl.exp((logit - peak) * scale) * PEAK_MASS).to(tl.int64)


@triton.jit
def _mass_to_keep(draw: Pointer, total: Scalar) -> Scalar:
    wanted = tl.ceil(field(draw + TOP_P, tl.float64) * total.to(tl.float64)).to(tl.int64)
    return tl.minimum(wanted, total)  # the conversion to fp64 may have rounded up


@triton.jit
def _bin_of(logit: Block, peak: Scalar) -> Block:
    """Never lower for a lower logit, and within the histogram even for NaN."""
    bits = (peak - logit).to(tl.int32, bitcast=True)
    return tl.minimum(tl.maximum((bits >> BIN_SHIFT) - FIRST_BIN, 0), BINS - 1)


@triton.jit
def _row_peak(peaks: Pointer, CHUNKS: tl.constexpr, CHUNK_BLOCK: tl.constexpr) -> Scalar:
    chunk = tl.arange(0, CHUNK_BLOCK)
    return tl.max(tl.load(peaks + tl.program_id(0) * CHUNKS + chunk, chunk < CHUNKS, -INFINITY))


@triton.jit
def _find_peaks(
    logits: Pointer,
    draws: Pointer,
    lists: Pointer,
    bitmasks: Pointer,
    marks: Pointer,
    values: Pointer,
    peaks: Pointer,
    histograms: Pointer,
    VOCABULARY: tl.constexpr,
    CHUNKS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Each chunk's largest logit. It also clears the histogram."""
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if _is_truncated(draws + row * DRAW_WORDS, VOCABULARY) == 0:
        return
    token = chunk * CHUNK + tl.arange(0, CHUNK)
    _, logit = load_logits(logits, draws, lists, bitmasks, marks, values, token, VOCABULARY)
    tl.store(peaks + row * CHUNKS + chunk, tl.max(logit))
    if chunk == 0:
        tl.store(histograms + row * BINS + tl.arange(0, BINS), 0)


@triton.jit
def _fill_histogram(
    logits: Pointer,
    draws: Pointer,
    lists: Pointer,
    bitmasks: Pointer,
    marks: Pointer,
    values: Pointer,
    peaks: Pointer,
    histograms: Pointer,
    VOCABULARY: tl.constexpr,
    CHUNKS: tl.constexpr,
    CHUNK_BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """With counts under top-k, and otherwise with masses."""
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    draw, histogram = draws + row * DRAW_WORDS, histograms + row * BINS
    if _is_searched(draw, VOCABULARY) == 0:
        return
    groups = chunk * (CHUNK // GROUP) + tl.arange(0, CHUNK // GROUP)
    token = GROUP * groups[:, None] + tl.arange(0, GROUP)[None, :]
    _, logit = load_logits(logits, draws, lists, bitmasks, marks, values, token, VOCABULARY)
    peak = _row_peak(peaks, CHUNKS, CHUNK_BLOCK)
    if _has_top_k(draw, VOCABULARY):
        best = tl.max(logit, 1)
        tl.atomic_add(histogram + _bin_of(best, peak), 1, best > -INFINITY, sem="relaxed")
    else:
        # Tokens with under (1 - p) / VOCABULARY of the peak's mass cannot be needed even together.
        # They are most of a real model's, and go to the last bin in one addition.
        dropped = 1 - field(draw + TOP_P, tl.float64)
        mass = _mass(logit, peak, _scale(draw))
        matters = mass > (dropped * (0.5 * PEAK_MASS / VOCABULARY)).to(tl.int64)
        tl.atomic_add(histogram + _bin_of(logit, peak), mass, matters, sem="relaxed")
        rest = tl.sum(tl.sum(tl.where(matters, 0, mass), 1))
        tl.atomic_add(histogram + (BINS - 1), rest, sem="relaxed")


@triton.jit
def _find_bin(
    draws: Pointer, histograms: Pointer, searches: Pointer, VOCABULARY: tl.constexpr
) -> None:
    """The first bin at which the histogram reaches the goal, or else the last."""
    row, bins = tl.program_id(0).to(tl.int64), tl.arange(0, BINS)
    draw, search = draws + row * DRAW_WORDS, searches + row * SEARCH_WORDS
    if _is_searched(draw, VOCABULARY) == 0:
        return
    histogram = tl.load(histograms + row * BINS + bins)
    top_k = tl.load(draw + TOP_K).to(tl.int64)
    goal = tl.where(_has_top_k(draw, VOCABULARY), top_k, _mass_to_keep(draw, tl.sum(histogram)))
    found = tl.min(tl.where(tl.cumsum(histogram, 0) >= goal, bins, BINS - 1))
    tl.store(search + BIN, found)
    tl.store(search + GOAL, goal - tl.sum(tl.where(bins < found, histogram, 0)))
    tl.store(search + CANDIDATES, 0)


@triton.jit
def _gather(
    logits: Pointer,
    draws: Pointer,
    lists: Pointer,
    bitmasks: Pointer,
    marks: Pointer,
    values: Pointer,
    peaks: Pointer,
    searches: Pointer,
    ranks: Pointer,
    VOCABULARY: tl.constexpr,
    CHUNKS: tl.constexpr,
    CHUNK_BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """The ranks in the cutoff's bin, and under top-k those in the bins before it too."""
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    draw, search = draws + row * DRAW_WORDS, searches + row * SEARCH_WORDS
    if _is_searched(draw, VOCABULARY) == 0:
        return
    peak, last = _row_peak(peaks, CHUNKS, CHUNK_BLOCK), tl.load(search + BIN).to(tl.int32)
    if _bin_of(tl.load(peaks + row * CHUNKS + chunk), peak) > last:
        return
    token = chunk * CHUNK + tl.arange(0, CHUNK)
    _, logit = load_logits(logits, draws, lists, bitmasks, marks, values, token, VOCABULARY)
    bins, first = _bin_of(logit, peak), tl.where(_has_top_k(draw, VOCABULARY), 0, last)
    taken = (logit > -INFINITY) & (bins >= first) & (bins <= last)
    count = tl.sum(taken.to(tl.int32)).to(tl.int64)
    start = tl.atomic_add(search + CANDIDATES, count, sem="relaxed")
    place = start + tl.cumsum(taken.to(tl.int32), 0) - 1
    tl.store(ranks + row * VOCABULARY + place, _rank_of(logit, token), taken)


@triton.jit
def _span(
    ranks: Pointer, count: Scalar, low: Scalar, high: Scalar, BLOCK: tl.constexpr
) -> tuple[Scalar, Scalar]:
    """The least of the ranks that are at least `low`, and the greatest that is at most `high`."""
    least = tl.full((BLOCK,), ABOVE_ALL_RANKS, tl.int64)
    greatest = tl.full((BLOCK,), -1, tl.int64)
    for start in range(0, bound(count), BLOCK):
        index = start + tl.arange(0, BLOCK)
        rank = tl.load(ranks + index, index < count, -1)
        least = tl.where(rank >= low, tl.minimum(least, rank), least)
        greatest = tl.where(rank <= high, tl.maximum(greatest, rank), greatest)
    return tl.min(least), tl.max(greatest)


@triton.jit
def _search(
    ranks: Pointer,
    count: Scalar,
    goal: Scalar,
    peak: Scalar,
    scale: Scalar,
    BY_MASS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> Scalar:
    """The highest rank at or above which the number or the mass reaches `goal`, or else the least.

    Each round keeps one part in PIVOTS of the span that holds it, so a thousand take about four.
    """
    zero = tl.full((), 0, tl.int64)
    low, high = _span(ranks, count, zero, zero + ABOVE_ALL_RANKS, BLOCK)
    while low < high:
        step = (high - low) // PIVOTS + 1
        pivots = low + step * tl.arange(0, PIVOTS).to(tl.int64)
        reached = tl.full((PIVOTS, BLOCK), 0, tl.int64)
        for start in range(0, bound(count), BLOCK):
            index = start + tl.arange(0, BLOCK)
            rank = tl.load(ranks + index, index < count, -1)[None, :]
            weight = _mass(_logit_of(rank), peak, scale) if BY_MASS else 1
            reached += tl.where(rank >= pivots[:, None], weight, 0)
        low = tl.max(tl.where(tl.sum(reached, 1) >= goal, pivots, low))
        low, high = _span(ranks, count, low, low + step - 1, BLOCK)
    return low


@triton.jit
def _min_p_cutoff(min_p: Scalar, peak: Scalar, scale: Scalar) -> Scalar:
    least = peak.to(tl.float64) + tl.log(min_p) / scale.to(tl.float64)
    rounded = least.to(tl.float32)
    return _rank_of(rounded, LAST_ID) + ((rounded.to(tl.float64) < least).to(tl.int64) << ID_BITS)


@triton.jit
def _find_cutoff(
    draws: Pointer,
    peaks: Pointer,
    searches: Pointer,
    ranks: Pointer,
    cutoffs: Pointer,
    VOCABULARY: tl.constexpr,
    CHUNKS: tl.constexpr,
    CHUNK_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    draw, search = draws + row * DRAW_WORDS, searches + row * SEARCH_WORDS
    if _is_truncated(draw, VOCABULARY) == 0:
        return
    peak, scale = _row_peak(peaks, CHUNKS, CHUNK_BLOCK), _scale(draw)
    cutoff = tl.full((), 0, tl.int64)
    if _is_searched(draw, VOCABULARY):
        candidates, count = ranks + row * VOCABULARY, tl.load(search + CANDIDATES).to(tl.int32)
        goal = tl.load(search + GOAL)
        if _has_top_k(draw, VOCABULARY):
            cutoff = _search(candidates, count, tl.load(draw + TOP_K), peak, scale, False, BLOCK)
            masses = tl.full((BLOCK,), 0, tl.int64)
            for start in range(0, bound(count), BLOCK):
                index = start + tl.arange(0, BLOCK)
                rank = tl.load(candidates + index, index < count, -1)
                masses += tl.where(rank >= cutoff, _mass(_logit_of(rank), peak, scale), 0)
            goal = _mass_to_keep(draw, tl.sum(masses))
        if field(draw + TOP_P, tl.float64) < 1:
            cutoff = tl.maximum(cutoff, _search(candidates, count, goal, peak, scale, True, BLOCK))
    min_p = field(draw + MIN_P, tl.float64)
    if min_p > 0:
        cutoff = tl.maximum(cutoff, _min_p_cutoff(min_p, peak, scale))
    tl.store(cutoffs + row, cutoff)
