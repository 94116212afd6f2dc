"""Compares and hashes a kernel's results by their bits, on their device."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from rollout_engine.kernels.fp8 import FP8, Operand, Quantised

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def rows_of(results: Sequence[Operand], rows: Tensor) -> list[Operand]:
    return [
        Quantised(
            result.codes.view(torch.uint8)[rows].view(FP8), result.scales[rows], result.tiling
        )
        if isinstance(result, Quantised)
        else result[rows]
        for result in results
    ]


def same_bits(ours: Sequence[Operand], theirs: Sequence[Operand]) -> bool:
    return all(a.equal(b) for a, b in zip(_words(ours), _words(theirs), strict=True))


def checksums(results: Sequence[Operand]) -> bytes:
    """The wrapping sum of each row and of each column, since whole results are slow to hash."""
    sums = (words.sum(axis, dtype=words.dtype) for words in _words(results) for axis in (0, 1))
    return b"".join(total.cpu().numpy().tobytes() for total in sums)


def _words(results: Sequence[Operand]) -> Iterator[Tensor]:
    for result in results:
        for part in (result.codes, result.scales) if isinstance(result, Quantised) else (result,):
            yield part.view(_INTEGERS[part.element_size()])
