"""Random weights that are made again from their seed, so that a probe holds only the kernel's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from rollout_engine.kernels.formats import Matrix
from rollout_engine.kernels.quantised import (
    FP8,
    QUANTISED,
    SIDE,
    Operand,
    Quantised,
    plain,
)
from rollout_engine.kernels.reference import QUANTISERS
from rollout_engine.worker.tuning.tolerances import Expected, sum_error

_ELEMENTS_AT_ONCE = 1 << 23


@dataclass(frozen=True)
class RandomMatrix:
    parts: Sequence[int]
    inputs: int
    dtype: torch.dtype
    device: torch.device
    seed: int = 1

    def write(self, matrix: Matrix) -> None:
        """A quantised matrix takes a whole part at a time. Runs need less memory."""
        runs = ((start, weight) for start, _, weight in self._runs())
        for start, weight in self.whole_parts() if self.dtype in QUANTISED else runs:
            matrix.write_rows(start, weight)

    def whole_parts(self) -> Iterator[tuple[int, Operand]]:
        """Each with its first row."""
        edges, held = list(accumulate(self.parts, initial=0)), []
        for _, end, weight in self._runs():
            held.append(weight)
            if end in edges:
                yield edges[edges.index(end) - 1], _joined(held)
                held.clear()

    def product(self, x: Tensor, bias: Tensor | None = None, more_error: float = 0) -> Expected:
        """x @ W.T + bias. As in the kernels, `x` is quantised if the weights are."""
        if self.dtype in QUANTISED:
            x = QUANTISERS[self.dtype].activations(x).dequantise()
        values, spread = self.multiply(x)
        error = sum_error(self.inputs, self.dtype == FP8) + more_error
        if bias is not None:
            values, spread = values + bias, spread + bias.abs()
        return Expected(values, error * (spread + values.abs()))

    def multiply(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """In fp64: each sum, and the root of the sum of its terms' squares."""
        x, sums, squares = x.double(), [], []
        for _, _, run in self._runs():
            weight = (run if isinstance(run, Tensor) else run.dequantise()).double()
            sums.append(x @ weight.T)
            squares.append(x.square() @ weight.square_().T)
        return torch.cat(sums, 1), torch.cat(squares, 1).sqrt()

    def rows(self, indices: Tensor) -> Tensor:
        """Of a matrix that is not quantised."""
        found = torch.zeros(len(indices), self.inputs, dtype=self.dtype, device=self.device)
        for start, end, weight in self._runs():
            assert isinstance(weight, Tensor)
            inside = ((start <= indices) & (indices < end))[:, None]
            found = weight[(indices - start).clamp(0, len(weight) - 1)].where(inside, found)
        return found

    def _runs(self) -> Iterator[tuple[int, int, Operand]]:
        """Of rows, with their starts and ends. None crosses the edge of a part or of a block."""
        generator = torch.Generator(self.device).manual_seed(self.seed)
        height = max(1, _ELEMENTS_AT_ONCE // self.inputs // SIDE) * SIDE
        for first, rows in zip(accumulate(self.parts, initial=0), self.parts, strict=False):
            for start in range(first, first + rows, height):
                end = min(start + height, first + rows)
                weight = torch.empty(
                    end - start, self.inputs, dtype=torch.float32, device=self.device
                ).normal_(std=self.inputs**-0.5, generator=generator)
                yield start, end, self._stored(weight, generator)

    def _stored(self, weight: Tensor, generator: torch.Generator) -> Operand:
        if self.dtype not in QUANTISED:
            return weight.to(self.dtype)
        blocks = QUANTISERS[self.dtype].weights(weight)
        # The scales of random blocks are nearly equal, and would hide the use of a wrong one.
        factors = torch.empty_like(blocks.scales).uniform_(0.5, 1.5, generator=generator)
        return replace(blocks, scales=blocks.scales * factors)


def _joined(runs: Sequence[Operand]) -> Operand:
    quantised = [run for run in runs if isinstance(run, Quantised)]
    if not quantised:
        return torch.cat(list(map(plain, runs)))
    codes = torch.cat([run.codes.view(torch.uint8) for run in quantised])
    scales = torch.cat([run.scales for run in quantised])
    return replace(quantised[0], codes=codes.view(quantised[0].codes.dtype), scales=scales)
