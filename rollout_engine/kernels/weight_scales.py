"""Quantises a matrix's weights as they are written, and keeps their scales."""

from itertools import accumulate

import torch
from torch import Tensor

from rollout_engine.kernels.formats import MatrixSpec
from rollout_engine.kernels.quantised import Operand, Quantised, Quantiser, scales_shape


def quantise_weight(weight: Tensor, quantiser: Quantiser) -> Quantised:
    """By way of bf16, so that a trainer's fp32 weights and their bf16 copy give the same codes."""
    return quantiser(weight.detach().bfloat16())


class WeightScales:
    """Of a matrix that stacks several modules' weights, each quantised alone and written whole.

    It may hold `copies` such stacks, one for each expert.
    """

    def __init__(
        self, spec: MatrixSpec, device: torch.device, quantiser: Quantiser, copies: int = 1
    ) -> None:
        self._quantiser = quantiser
        parts, block = spec.parts * copies, spec.weight_format.block
        assert block
        shapes = [scales_shape((part, spec.inputs), block) for part in parts]
        starts = list(accumulate((height for height, _ in shapes), initial=0))
        self._start_at_row = dict(zip(accumulate(parts, initial=0), starts, strict=True))
        self.table = torch.zeros(starts[-1], shapes[0][1], dtype=torch.float32, device=device)
        rows = (
            start + torch.arange(part, dtype=torch.int32, device="cpu") // block[0]
            for start, part in zip(starts, parts, strict=False)
        )
        self.rows = torch.cat(list(rows)).to(device)
        """For each row of weights, its row of `table`."""

    def keep(self, first_row: int, weight: Operand) -> Tensor:
        """Records one module's scales, and returns its codes."""
        if isinstance(weight, Tensor):
            weight = quantise_weight(weight.to(self.table.device), self._quantiser)
        start = self._start_at_row[first_row]
        self.table[start : start + len(weight.scales)].copy_(weight.scales)
        return weight.codes
