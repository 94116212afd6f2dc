"""Sampling masks: a bit for each token, set if the draw kept it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout_engine.arrays import ceil_div
from rollout_engine.kernels.cuda.draws import (
    DRAW_WORDS,
    INVERSE_TEMPERATURE,
    SAMPLING_MASK,
    field,
)
from rollout_engine.kernels.cuda.edits import EditedLogits, load_logits
from rollout_engine.kernels.cuda.language import INFINITY, Pointer, Scalar
from rollout_engine.kernels.cuda.target import Target
from rollout_engine.kernels.cuda.truncation import truncate


def mask_bits(
    target: Target, edited: EditedLogits, cutoffs: Tensor, results: Tensor, chunk: int
) -> Tensor:
    """Only the rows whose draws ask for a mask are written. `results` start with their tokens."""
    rows, vocabulary = edited[0].shape
    bits = target.empty((rows, ceil_div(vocabulary, 32)), torch.int32)
    grid, arguments = (rows, ceil_div(vocabulary, chunk)), (cutoffs, results, results.stride(0))
    target.launch(_write_mask, grid, *edited, *arguments, bits, VOCABULARY=vocabulary, CHUNK=chunk)
    return bits


@triton.jit(do_not_specialize=["result_words"], do_not_specialize_on_alignment=["results"])
def _write_mask(
    logits: Pointer,
    draws: Pointer,
    lists: Pointer,
    bitmasks: Pointer,
    marks: Pointer,
    values: Pointer,
    cutoffs: Pointer,
    results: Pointer,
    result_words: Scalar,
    bits: Pointer,
    VOCABULARY: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    row, words = tl.program_id(0).to(tl.int64), (VOCABULARY + 31) // 32
    draw = draws + row * DRAW_WORDS
    if tl.load(draw + SAMPLING_MASK) == 0:
        return
    word = tl.program_id(1) * (CHUNK // 32) + tl.arange(0, CHUNK // 32)
    token = 32 * word[:, None] + tl.arange(0, 32)[None, :]
    _, logit = load_logits(logits, draws, lists, bitmasks, marks, values, token, VOCABULARY)
    kept = truncate(logit, token, draw, cutoffs + row, VOCABULARY) > -INFINITY
    greedy = field(draw + INVERSE_TEMPERATURE, tl.float32) == 0
    kept = tl.where(greedy, token == tl.load(results + row * result_words), kept)
    packed = tl.sum(kept.to(tl.int32) << (token & 31), 1)
    tl.store(bits + row * words + word, packed, word < words)
