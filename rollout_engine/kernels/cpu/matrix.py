"""A matrix in the panels that the native products read."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout_engine import _native
from rollout_engine.kernels.cpu.conversions import native_type
from rollout_engine.kernels.quantised import INT8, Operand, plain
from rollout_engine.kernels.sum_tree import SumTree
from rollout_engine.kernels.weight_scales import WeightScales

NativeRows = tuple[NDArray[np.uint8], _native.ElementType]


@dataclass(frozen=True)
class CpuMatrix:
    native: _native.Matrix
    outputs: int
    tree: SumTree  # over the inputs
    dtype: torch.dtype
    scales: WeightScales | None
    storage: NDArray[np.uint8]

    def write_rows(self, first_row: int, rows: Operand) -> None:
        self.native.write_rows(first_row, *self.native_rows(first_row, rows))

    def native_rows(self, first_row: int, rows: Operand) -> NativeRows:
        """In a type that can be packed. If that means quantising them, their scales are kept."""
        rows = self.scales.keep(first_row, rows) if self.scales else plain(rows)
        dtype = torch.bfloat16 if self.dtype == INT8 else self.dtype  # packing quantises it
        converts = {rows.dtype, dtype} <= {torch.float32, torch.bfloat16}
        rows = rows.to("cpu", rows.dtype if converts else dtype).contiguous()
        return rows.view(torch.uint8).numpy(), native_type(rows.dtype)

    def write_bias(self, first_row: int, bias: Tensor) -> None:
        self.native.write_bias(first_row, bias.to("cpu", torch.float32).contiguous().numpy())
