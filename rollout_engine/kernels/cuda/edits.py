"""Biases, penalties and bans, applied as the logits are loaded. The logits are never written.

A row with edits has a bit in `marks` for each token. Only where that is set does `values` hold
anything: the logit that replaces the model's. A bitmask is read as it came, and takes no launch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout_engine.arrays import Ints, Records, ceil_div
from rollout_engine.kernels.cuda.draws import (
    BANNED_FROM,
    BANNED_UNTIL,
    BIAS,
    BITMASK,
    COUNTED,
    DISTINCT,
    DRAW_WORDS,
    FIRST_OTHER,
    FREQUENCY,
    OTHERS_BANNED,
    POSITION,
    PRESENCE,
    PROMPT_LENGTH,
    REPETITION,
    SEEN,
    field,
)
from rollout_engine.kernels.cuda.language import INFINITY, Block, Pointer, Scalar, bound
from rollout_engine.kernels.cuda.target import Target
from rollout_engine.sampling.metadata import is_penalised

# The first arguments of a kernel that reads edited logits: logits, draws, lists, bitmasks, marks
# and values.
EditedLogits = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]


def any_edits(rows: Records, lists: Ints) -> bool:
    """Whether `_has_edits` holds for one of these draws."""
    return bool(lists[OTHERS_BANNED.value] or rows["bias"].any() or is_penalised(rows).any())


def without_edits(logits: Tensor, draws: Tensor, lists: Tensor, bitmasks: Tensor) -> EditedLogits:
    """No row will read the last two, so any tensors of the right types serve."""
    return logits, draws, lists, bitmasks, lists, logits


def with_edits(
    target: Target, logits: Tensor, draws: Tensor, lists: Tensor, bitmasks: Tensor
) -> EditedLogits:
    rows, vocabulary = logits.shape
    marks = target.empty((rows, ceil_div(vocabulary, 32)), torch.int32)
    values = target.empty((rows, vocabulary), torch.float32)
    target.launch(_edit, (rows,), logits, draws, lists, marks, values, vocabulary, BLOCK=512)
    return logits, draws, lists, bitmasks, marks, values


@triton.jit
def load_logits(
    logits: Pointer,
    draws: Pointer,
    lists: Pointer,
    bitmasks: Pointer,
    marks: Pointer,
    values: Pointer,
    token: Block,
    VOCABULARY: tl.constexpr,
) -> tuple[Block, Block]:
    """Of this program's row, raw and edited. Tokens past the vocabulary have -inf."""
    row, inside = tl.program_id(0).to(tl.int64), token < VOCABULARY
    draw, words = draws + row * DRAW_WORDS, (VOCABULARY + 31) // 32
    raw = tl.load(logits + row * VOCABULARY + token, inside, -INFINITY)
    logit, bitmask = raw, tl.load(draw + BITMASK).to(tl.int64)
    # With the bitmask last, Triton 3.6 would lay out the sampler's sums in another order.
    if bitmask != 0:
        logit = tl.where(_is_set(bitmasks + (bitmask - 1) * words, token, inside), raw, -INFINITY)
    if _has_edits(draw, lists):
        marked = _is_set(marks + row * words, token, logit > -INFINITY)  # no edit lifts a ban
        logit = tl.where(marked, tl.load(values + row * VOCABULARY + token, marked, 0.0), logit)
    banned = (token >= tl.load(lists + BANNED_FROM)) & (token < tl.load(lists + BANNED_UNTIL))
    return raw, tl.where(banned, -INFINITY, logit)


@triton.jit
def _is_set(bits: Pointer, token: Block, wanted: Block) -> Block:
    return (tl.load(bits + (token >> 5), wanted, 0) >> (token & 31)) & 1 != 0


@triton.jit
def _is_penalised(draw: Pointer) -> Scalar:
    presence, frequency = field(draw + PRESENCE, tl.float32), field(draw + FREQUENCY, tl.float32)
    return (field(draw + REPETITION, tl.float32) != 1) | (presence != 0) | (frequency != 0)


@triton.jit
def _has_edits(draw: Pointer, lists: Pointer) -> Scalar:
    return _is_penalised(draw) | (tl.load(draw + BIAS) != 0) | (tl.load(lists + OTHERS_BANNED) != 0)


@triton.jit
def _mark(marks: Pointer, token: Block, inside: Block) -> Block:
    """True for one occurrence of each token that had no mark."""
    bit = tl.full(token.shape, 1, tl.int32) << (token & 31)
    return inside & (tl.atomic_or(marks + (token >> 5), bit, inside, sem="relaxed") & bit == 0)


@triton.jit
def _ban(
    marks: Pointer, values: Pointer, tokens: Pointer, count: Scalar, BLOCK: tl.constexpr
) -> None:
    for start in range(0, bound(count), BLOCK):
        index = start + tl.arange(0, BLOCK)
        token = tl.load(tokens + index, index < count, 0)
        _mark(marks, token, index < count)
        tl.store(values + token, -INFINITY, index < count)


@triton.jit
def _add_bias(
    logits: Pointer, bias: Pointer, marks: Pointer, values: Pointer, BLOCK: tl.constexpr
) -> None:
    """To the tokens that have no mark yet."""
    count, tokens = tl.load(bias), bias + 1
    for start in range(0, bound(count), BLOCK):
        index = start + tl.arange(0, BLOCK)
        token = tl.load(tokens + index, index < count, 0)
        added = tl.load(tokens + count + index, index < count, 0).to(tl.float32, bitcast=True)
        first = _mark(marks, token, index < count)
        tl.store(values + token, tl.load(logits + token) + added, first)


@triton.jit
def _bias_of(bias: Pointer, token: Block) -> Block:
    """By a binary search among its tokens. It is 0 for those that it does not list."""
    count, tokens = tl.load(bias), bias + 1
    place, span = tl.full(token.shape, 0, tl.int32), count
    while span > 1:
        half = span // 2
        place = tl.where(tl.load(tokens + place + half) <= token, place + half, place)
        span -= half
    listed = tl.load(tokens + place, place < count, -1) == token
    return tl.load(tokens + count + place, listed, 0).to(tl.float32, bitcast=True)


@triton.jit
def _penalise(
    logits: Pointer,
    draw: Pointer,
    lists: Pointer,
    marks: Pointer,
    values: Pointer,
    BLOCK: tl.constexpr,
) -> None:
    """A token's place in `values` first counts its occurrences in the completion."""
    counts, lane = values.to(tl.pointer_type(tl.int32)), tl.arange(0, BLOCK)
    seen, distinct = lists + tl.load(draw + SEEN), tl.load(draw + DISTINCT)
    rest, prompt = seen + 2 * distinct, tl.load(draw + PROMPT_LENGTH) - tl.load(draw + COUNTED)
    length = prompt + tl.load(draw + POSITION)  # like `prompt`, from the start of the rest
    for start in range(0, bound(length), BLOCK):
        inside = start + lane < length
        tl.store(counts + tl.load(rest + start + lane, inside, 0), 0, inside)
    tl.debug_barrier()
    for start in range(0, bound(distinct), BLOCK):
        inside = start + lane < distinct
        earlier = tl.load(seen + distinct + start + lane, inside, 0)
        tl.store(counts + tl.load(seen + start + lane, inside, 0), earlier, inside)
    tl.debug_barrier()
    for start in range(bound(tl.maximum(prompt, 0)), bound(length), BLOCK):
        inside = start + lane < length
        tl.atomic_add(counts + tl.load(rest + start + lane, inside, 0), 1, inside, sem="relaxed")
    tl.debug_barrier()
    repetition, bias = field(draw + REPETITION, tl.float32), tl.load(draw + BIAS)
    presence, frequency = field(draw + PRESENCE, tl.float32), field(draw + FREQUENCY, tl.float32)
    for start in range(0, bound(distinct + length), BLOCK):
        index, inside = start + lane, start + lane < distinct + length
        token = tl.load(seen + tl.where(index < distinct, index, index + distinct), inside, 0)
        first = _mark(marks, token, inside)  # so no count is read once replaced
        count = tl.load(counts + token, first, 0, cache_modifier=".cg")  # atomics bypass L1
        logit = tl.load(logits + token)
        if bias != 0:
            logit += _bias_of(lists + bias, token)
        logit = tl.where(logit > 0, tl.div_rn(logit, repetition), logit * repetition)
        logit -= tl.where(count > 0, frequency * count.to(tl.float32) + presence, 0.0)
        tl.store(values + token, logit, first)


@triton.jit
def _edit(
    logits: Pointer,
    draws: Pointer,
    lists: Pointer,
    marks: Pointer,
    values: Pointer,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, words = tl.program_id(0).to(tl.int64), (VOCABULARY + 31) // 32
    draw, marks, values = draws + row * DRAW_WORDS, marks + row * words, values + row * VOCABULARY
    if _has_edits(draw, lists) == 0:
        return
    for start in range(0, (VOCABULARY + 31) // 32, BLOCK):
        word = start + tl.arange(0, BLOCK)
        tl.store(marks + word, 0, word < words)
    tl.debug_barrier()
    if _is_penalised(draw):
        _penalise(logits + row * VOCABULARY, draw, lists, marks, values, BLOCK)
    tl.debug_barrier()
    if tl.load(draw + BIAS) != 0:  # the penalised tokens have theirs already
        _add_bias(logits + row * VOCABULARY, lists + tl.load(draw + BIAS), marks, values, 4 * BLOCK)
        tl.debug_barrier()
    _ban(marks, values, lists + FIRST_OTHER, tl.load(lists + OTHERS_BANNED), BLOCK)
