"""A linear layer's weights on the device."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from rollout_engine.arrays import ceil_div
from rollout_engine.kernels.cuda import fp8, int8
from rollout_engine.kernels.cuda.target import Target
from rollout_engine.kernels.formats import Epilogue, MatrixSpec
from rollout_engine.kernels.quantised import BLOCKS, FP8, GROUPS, Operand, Quantisers, plain
from rollout_engine.kernels.sum_tree import SumTree
from rollout_engine.kernels.weight_scales import WeightScales

GATE_RUN = 8


def quantisers(target: Target, dtype: torch.dtype) -> Quantisers:
    if dtype == FP8:
        return Quantisers(*(partial(fp8.quantise, target, tiling=t) for t in (BLOCKS, GROUPS)))
    return Quantisers(*(partial(int8.quantise, target, bounds_pairs=b) for b in (False, True)))


def rounded_to(target: Target, x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.dtype == dtype:
        return x
    rounded = target.empty(tuple(x.shape), dtype)
    target.submit(partial(rounded.copy_, x))
    return rounded


@dataclass
class CudaMatrix:
    """Row-major as in a checkpoint, which cuBLAS reads too.

    A gated matrix alternates eight rows of the gate with the same eight of the up projection. On
    the tensor cores a thread holds rows that are eight apart, so it gets both halves of an output.
    """

    weight: Tensor
    tree: SumTree  # over the inputs
    outputs: int  # of one expert, if it stacks several
    epilogue: Epilogue = Epilogue.NONE
    scales: WeightScales | None = None
    scale_rows: Tensor | None = None  # for each stored row, its row of the scales
    bias: Tensor | None = None  # in the order of the stored rows

    @classmethod
    def allocate(cls, target: Target, spec: MatrixSpec, experts: int = 1) -> "CudaMatrix":
        parts, tree, dtype, gated = spec.parts, spec.tree, spec.weight_format.dtype, spec.gated
        inputs, outputs = len(tree.terms), sum(parts) // (2 if gated else 1)
        height = 2 * (outputs + -outputs % GATE_RUN) if gated else outputs
        weight = target.allocate("weights", (experts * height, inputs), dtype)
        matrix = cls(weight, tree, outputs, spec.epilogue)
        if spec.weight_format.quantised:
            scales = WeightScales(spec, target.device, quantisers(target, dtype).weights, experts)
            matrix.scales, matrix.scale_rows = scales, scales.rows.new_zeros(len(weight))
            matrix._store(matrix.scale_rows, 0, scales.rows)
        return matrix

    @property
    def gated(self) -> bool:
        return self.epilogue is not Epilogue.NONE

    @property
    def scale_pointers(self) -> tuple[Tensor | None, Tensor | None]:
        return self.scales.table if self.scales else None, self.scale_rows

    def operand(self, target: Target, x: Operand) -> Operand:
        """`x` as a product with this matrix takes it."""
        if not isinstance(x, Tensor) or x.dtype == self.weight.dtype:
            return x
        if self.scales:
            return quantisers(target, self.weight.dtype).activations(x)
        return rounded_to(target, x, self.weight.dtype)

    def write_rows(self, first_row: int, rows: Operand) -> None:
        rows = self.scales.keep(first_row, rows) if self.scales else plain(rows)
        self._store(self.weight, first_row, rows)

    @torch.inference_mode(False)  # or it could not be written again outside that mode
    def write_bias(self, first_row: int, bias: Tensor) -> None:
        if self.bias is None:
            self.bias = self.weight.new_zeros(len(self.weight), dtype=torch.float32)
        self._store(self.bias, first_row, bias)

    def _store(self, stored: Tensor, first_row: int, rows: Tensor) -> None:
        if not self.gated:
            stored[first_row : first_row + len(rows)].copy_(rows)
            return
        row = torch.arange(first_row, first_row + len(rows), device=stored.device)
        half, output = row // self.outputs, row % self.outputs
        run = half // 2 * ceil_div(self.outputs, GATE_RUN) + output // GATE_RUN
        places = (2 * run + half % 2) * GATE_RUN + output % GATE_RUN
        bits = torch.uint8 if stored.dtype == FP8 else stored.dtype  # FP8 has no indexing
        stored.view(bits).index_copy_(0, places, rows.to(stored).view(bits))
