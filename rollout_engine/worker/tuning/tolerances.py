"""Compares a kernel's results: by their bits, or with a reference that is computed in fp64.

No setting of torch's, such as TF32 or autocast, changes fp64 arithmetic. A false alarm would keep
the engine off a GPU, so each tolerance is at least twice what the hardware's rounding can explain.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rollout_engine.kernels import reference
from rollout_engine.kernels.formats import Epilogue
from rollout_engine.kernels.quantised import FP8, SIDE, Operand, Quantised

FP32_UNIT = 2.0**-23  # the last bit of an fp32 sum, relative to the sum
FP8_SUM_UNIT = 2.0**-13  # the same in the FP8 tensor cores of Ada and Hopper
APPROXIMATION = 2.0**-16  # fast exp, rsqrt and division are within a few units of fp32's last bit

_STEEPEST_ACTIVATION = 1.13  # that of GELU. SiLU reaches 1.1


@dataclass(frozen=True)
class Expected:
    """Values, and the error that arithmetic may leave in them before they are stored."""

    values: Tensor
    tolerance: Tensor | None = None  # None asks for the very same values

    def gated(self, epilogue: Epilogue = Epilogue.SWIGLU) -> "Expected":
        """Of the two halves of the columns."""
        assert self.tolerance is not None
        (gate, up), (of_gate, of_up) = self.values.chunk(2, 1), self.tolerance.chunk(2, 1)
        activated = reference.gated(torch.cat([gate, torch.ones_like(up)], dim=1), epilogue)
        tolerance = _STEEPEST_ACTIVATION * of_gate * (up.abs() + of_up) + activated.abs() * of_up
        return Expected(activated * up, tolerance + APPROXIMATION * (activated * up).abs())

    def share_of_tolerance(self, result: Operand) -> float:
        """That the worst value uses. It is infinite for NaN."""
        got = (result.dequantise() if isinstance(result, Quantised) else result).double()
        if got.shape != self.values.shape:
            return torch.inf
        error = (got - self.values).abs().where(got != self.values, 0)  # infinities may be right
        if self.tolerance is None:
            return torch.inf if error.any() else 0.0
        dtype = result.codes.dtype if isinstance(result, Quantised) else result.dtype
        shares = (error / (self.tolerance + storage_error(self.values, dtype))).where(error != 0, 0)
        return float(shares.nan_to_num(torch.inf, torch.inf).max())


def storage_error(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Twice the most that rounding to `dtype` does, to subnormal numbers too."""
    limits, size = torch.finfo(dtype), values.abs()
    least = limits.smallest_normal
    if dtype.itemsize == 1:  # FP8's scales put the largest value of a group at the largest code
        return limits.eps * (size + least / limits.max * size.amax(1, keepdim=True))
    return limits.eps * (size + least)


def sum_error(terms: int, in_fp8: bool = False) -> float:
    """Of a long sum, relative to its size plus the root of the sum of its terms' squares.

    Tensor cores align each term with the running sum and cut off the bits that are left over, so
    a term may lose a unit of that sum's last bit. On average it loses half, and at worst all the
    losses have one sign. Random terms keep the running sum below the size that is named above.
    FP8 sums move to fp32 after each block, and the blocks' errors are independent.
    """
    return (terms + 64) * FP32_UNIT + in_fp8 * 2 * SIDE * FP8_SUM_UNIT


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
