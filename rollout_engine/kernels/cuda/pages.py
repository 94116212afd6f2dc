"""Copies whole pages within a device."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout_engine.arrays import Ints, ceil_div
from rollout_engine.kernels.cuda.language import Pointer, Scalar
from rollout_engine.kernels.cuda.target import Target

_BLOCK_WORDS = 4096


def check_pairs(pairs: Ints, source_pages: int, destination_pages: int) -> None:
    if ((pairs < 0) | (pairs >= (source_pages, destination_pages))).any():
        raise ValueError("a page lies outside the cache")


def copy_pages(target: Target, source: Tensor, destination: Tensor, pairs: Tensor) -> None:
    """Both are [layers, pages, ...], with any strides in those two dimensions.

    `pairs` holds a source page and a destination page each. No page is both read and written.
    """
    if not pairs.numel():
        return
    source, destination = (pool.flatten(2).view(torch.int32) for pool in (source, destination))
    layers, _, words = source.shape
    target.launch(
        _copy_pages,
        (pairs.numel() // 2, layers, ceil_div(words, _BLOCK_WORDS)),
        *(pairs, source, *source.stride()[:2], destination, *destination.stride()[:2]),
        WORDS=words,
        BLOCK=_BLOCK_WORDS,
        num_warps=8,
    )


@triton.jit
def _copy_pages(
    pairs: Pointer,
    source: Pointer,
    source_layer_stride: Scalar,
    source_page_stride: Scalar,
    destination: Pointer,
    destination_layer_stride: Scalar,
    destination_page_stride: Scalar,
    WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pairs += 2 * tl.program_id(0)
    layer = tl.program_id(1).to(tl.int64)
    source += layer * source_layer_stride + tl.load(pairs).to(tl.int64) * source_page_stride
    destination += layer * destination_layer_stride
    destination += tl.load(pairs + 1).to(tl.int64) * destination_page_stride
    word = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    tl.store(destination + word, tl.load(source + word, word < WORDS), word < WORDS)
