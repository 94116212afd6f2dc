"""x @ W.T, with each output summed along K in one order whatever the number of rows.

In FP8, each block of 128 inputs is summed on the tensor cores, then scaled and added in fp32.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from rollout_engine.kernels import fp8
from rollout_engine.kernels.cuda.fp8 import new_operand, pointers, quantise, quantise_results
from rollout_engine.kernels.cuda.language import (
    Block,
    Pointer,
    Scalar,
    bound,
    dot,
    narrow,
    padded,
    widen,
)
from rollout_engine.kernels.cuda.target import Target
from rollout_engine.kernels.fp8 import FP8, Operand, Quantised, WeightScales, plain
from rollout_engine.kernels.layout import ceil_div

_ROW_TILES_TOGETHER = 16  # their inputs stay in L2 while the weights stream past
_GATE_BLOCK = 1024


@dataclass
class CudaMatrix:
    """Row-major as in a checkpoint, which cuBLAS reads too."""

    weight: Tensor
    gated: bool = False
    scales: WeightScales | None = None
    bias: Tensor | None = None

    @classmethod
    def allocate(
        cls, target: Target, parts: Sequence[int], inputs: int, dtype: torch.dtype, gated: bool
    ) -> "CudaMatrix":
        matrix = cls(target.allocate("weights", (sum(parts), inputs), dtype), gated)
        if dtype == FP8:
            matrix.scales = WeightScales(parts, inputs, target.device, partial(quantise, target))
        return matrix

    @property
    def outputs(self) -> int:
        return len(self.weight) // (2 if self.gated else 1)

    def write_rows(self, first_row: int, rows: Operand) -> None:
        rows = self.scales.keep(first_row, rows) if self.scales else plain(rows)
        self.weight[first_row : first_row + len(rows)].copy_(rows)

    @torch.inference_mode(False)  # or it could not be written again outside that mode
    def write_bias(self, first_row: int, bias: Tensor) -> None:
        if self.bias is None:
            self.bias = self.weight.new_zeros(len(self.weight), dtype=torch.float32)
        self.bias[first_row : first_row + len(bias)].copy_(bias)


@dataclass(frozen=True)
class Pairs:
    """For a matrix that stacks experts: the results that each makes, and from which rows."""

    lists: Tensor  # [experts, room], of indices into the results
    lengths: Tensor  # [experts]
    for_each_row: int  # consecutive results that have the same input


@dataclass(frozen=True)
class Tiles:
    rows: int
    outputs: int
    inputs: int  # follows from the type alone, since it sets the order of the sum
    warps: int
    stages: int

    @classmethod
    def choose(
        cls, rows: int, outputs: int, itemsize: int, sides: int, target: Target, quantises: bool
    ) -> "Tiles":
        on_tensor_cores = itemsize <= 2
        inputs = fp8.SIDE if on_tensor_cores else 32
        most_rows = 64 if quantises else 128 if on_tensor_cores else 32
        tile_rows = min(padded(rows, least=16), most_rows)
        # Few rows are bound by memory. Narrow tiles give them the most programs, and where those
        # are still fewer than the multiprocessors, each keeps more loads in flight.
        # FP8 holds a block's sums beside the totals, and would spill from a wide tile.
        width = 128 // sides if rows > 256 and itemsize == 2 else 64
        if quantises:
            width = fp8.SIDE  # a whole group of results
        crowded = tile_rows <= 32 and ceil_div(outputs, width) > target.multiprocessors
        room = target.shared_bytes // (2 if crowded else 1)
        stages = room // ((tile_rows + sides * width) * inputs * itemsize)
        warps = 8 if quantises or tile_rows * width * sides > 64 * 128 else 4
        return cls(tile_rows, width, inputs, warps, min(max(stages, 2), 8))


def linear(
    target: Target, x: Operand, matrix: CudaMatrix, dtype: torch.dtype, pairs: Pairs | None = None
) -> Operand:
    """`x` is quantised if the matrix is. So is the result, if `dtype` is FP8."""
    scales, rows = (matrix.scales.table, matrix.scales.rows) if matrix.scales else (None, None)
    return _multiply(
        target, x, matrix.weight, scales, rows, matrix.bias, matrix.gated, dtype, pairs
    )


def fp8_product(target: Target, a: Quantised, b: Quantised) -> Tensor:
    """a @ b.T in fp32, for a trainer. `a` is in groups, and `b` in groups or blocks."""
    left, right = (_aligned(x.codes) for x in (a, b))
    rows = torch.arange(len(right), dtype=torch.int32, device=right.device) // b.tiling[0]
    x = Quantised(left, a.scales.contiguous(), a.tiling)
    return plain(
        _multiply(target, x, right, b.scales.contiguous(), rows, None, False, torch.float32)
    )


def _aligned(codes: Tensor) -> Tensor:
    """Loads are pipelined only from rows of whole 16-byte words, and tokens come in any number."""
    if spare := -codes.shape[1] % 16:
        codes = functional.pad(codes.view(torch.uint8), (0, spare)).view(FP8)
    return codes.contiguous()


def _multiply(
    target: Target,
    x: Operand,
    weight: Tensor,
    scales: Tensor | None,
    scale_rows: Tensor | None,
    bias: Tensor | None,
    gated: bool,
    dtype: torch.dtype,
    pairs: Pairs | None = None,
) -> Operand:
    rows, inputs = pointers(x)[0].shape
    experts, room = pairs.lists.shape if pairs else (1, rows)
    rows, sides = rows * (pairs.for_each_row if pairs else 1), 2 if gated else 1
    outputs = len(weight) // experts // sides
    y = new_operand(target, (rows, outputs), dtype)
    if not rows:
        return y
    # Popular experts have more than the mean, and a second tile would read their weights again.
    expected = min(room, ceil_div(2 * rows, experts))
    tiles = Tiles.choose(expected, outputs, weight.itemsize, sides, target, dtype == FP8)
    row_tiles = ceil_div(rows, tiles.rows) + min(experts, rows) - 1  # each may end in a partial one
    passes = ceil_div(row_tiles, _ROW_TILES_TOGETHER)
    target.launch(
        _linear,
        (ceil_div(row_tiles, passes), ceil_div(outputs, tiles.outputs), passes),
        *(*pointers(x), weight, scales, scale_rows, bias, *pointers(y)),
        *((pairs.lists, pairs.lengths) if pairs else (None, None)),
        *(room, outputs, inputs),
        EXPERTS=experts,
        PADDED_EXPERTS=padded(experts),
        FOR_EACH_ROW=pairs.for_each_row if pairs else 1,
        GATED=gated,
        WHOLE_INPUT_TILES=inputs % tiles.inputs == 0,
        ROWS=tiles.rows,
        OUTPUTS=tiles.outputs,
        INPUTS=tiles.inputs,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
    return y


def library_linear(target: Target, x: Tensor, matrix: CudaMatrix) -> Tensor:
    """With cuBLAS, which picks its order by the shape. In the type of `x`."""
    rows, outputs = len(x), matrix.outputs
    product = target.empty((rows, len(matrix.weight)), x.dtype)
    target.submit(partial(torch.mm, x, matrix.weight.T, out=product))
    if matrix.bias is not None:
        target.submit(partial(product.add_, matrix.bias))
    if not matrix.gated:
        return product
    y = target.empty((rows, outputs), x.dtype)
    target.launch(_gate, (rows, ceil_div(outputs, _GATE_BLOCK)), product, y, outputs, _GATE_BLOCK)
    return y


@triton.jit
def _gated(gate: Block, up: Block) -> Block:
    return gate / (1 + tl.exp(-gate)) * up


@triton.jit
def _find_expert(
    lengths: Pointer, row: Scalar, EXPERTS: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr
) -> tuple[Scalar, Scalar, Scalar]:
    """Of a row in the experts' lists, laid end to end in whole tiles: its expert, its place in
    that list, and the list's length. Beyond the last, the length is 0."""
    expert = tl.arange(0, BLOCK)
    length = tl.load(lengths + expert, expert < EXPERTS, 0)
    room = (length + ROWS - 1) // ROWS * ROWS
    before = tl.cumsum(room, 0) <= row
    found = tl.sum(before.to(tl.int32))
    place = row - tl.sum(tl.where(before, room, 0))
    return found, place, tl.sum(tl.where(expert == found, length, 0))


@triton.jit(do_not_specialize=["rows"])
def _linear(
    x: Pointer,
    x_scales: Pointer,
    weight: Pointer,
    scales: Pointer,
    scale_rows: Pointer,
    bias: Pointer,
    y: Pointer,
    y_scales: Pointer,
    lists: Pointer,
    lengths: Pointer,
    rows: Scalar,
    outputs: Scalar,
    inputs: Scalar,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    FOR_EACH_ROW: tl.constexpr,
    GATED: tl.constexpr,
    WHOLE_INPUT_TILES: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    # The weights are the left operand. It must have 64 rows for Hopper's wgmma, so this way one
    # token and a thousand go through the same instruction.
    first_row = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * ROWS
    first_output = tl.program_id(1) * OUTPUTS
    if lists is not None:
        expert, first_row, length = _find_expert(lengths, first_row, EXPERTS, PADDED_EXPERTS, ROWS)
        lists += expert.to(tl.int64) * rows + first_row
        rows, expert_row = length, expert.to(tl.int64) * outputs * (2 if GATED else 1)
        weight += expert_row * inputs
        if scales is not None:
            scale_rows += expert_row
    if first_row >= rows:
        return
    row, output, k = tl.arange(0, ROWS), tl.arange(0, OUTPUTS), tl.arange(0, INPUTS)
    # Only a tile's origin needs 64 bits. Past an edge, it reads the last row again.
    gate_weight = weight + first_output.to(tl.int64) * inputs
    up_weight = weight + (first_output.to(tl.int64) + outputs) * inputs
    read_row = tl.minimum(row, rows - first_row - 1)[None, :]
    if lists is None:
        origin, written_row = first_row.to(tl.int64), row[None, :]
    else:
        origin, written_row = 0, tl.load(lists + read_row).to(tl.int64)
        read_row = written_row // FOR_EACH_ROW
    x += origin * inputs
    read_output = tl.minimum(output, outputs - first_output - 1)[:, None]
    in_x, in_weight = read_row * inputs + k[:, None], read_output * inputs + k[None, :]
    if scales is not None:
        groups = (inputs + INPUTS - 1) // INPUTS
        x_scales += origin * groups + read_row * groups
        gate_scales = scales + tl.load(scale_rows + first_output + read_output) * groups
        if GATED:
            up_scales = scales + tl.load(scale_rows + outputs + first_output + read_output) * groups

    zeros = tl.full((OUTPUTS, ROWS), 0, tl.float32)
    total, up = zeros, zeros
    for start in range(0, bound(tl.cast(inputs, tl.int32)), INPUTS):
        inside = k < (INPUTS if WHOLE_INPUT_TILES else inputs - start)
        tokens = tl.load(x + start + in_x, inside[:, None], 0.0)
        gate_tile = tl.load(gate_weight + start + in_weight, inside[None, :], 0.0)
        if scales is None:
            total = dot(gate_tile, tokens, total)
        else:
            group = start // INPUTS
            x_scale = tl.load(x_scales + group)
            total += dot(gate_tile, tokens, zeros) * (tl.load(gate_scales + group) * x_scale)
        if GATED:
            up_tile = tl.load(up_weight + start + in_weight, inside[None, :], 0.0)
            if scales is None:
                up = dot(up_tile, tokens, up)
            else:
                up += dot(up_tile, tokens, zeros) * (tl.load(up_scales + group) * x_scale)

    output += first_output
    if bias is not None:
        total += tl.load(bias + output, output < outputs)[:, None]
        if GATED:
            up += tl.load(bias + outputs + output, output < outputs)[:, None]
    if GATED:
        total = _gated(total, up)
    real_row, real_output = (row < rows - first_row)[None, :], (output < outputs)[:, None]
    if y_scales is None:
        results = narrow(total, y.dtype.element_ty)
    else:
        results, scale = quantise_results(total, real_output, 0)
        scale_at = (origin + written_row) * tl.num_programs(1) + tl.program_id(1)
        tl.store(y_scales + scale_at, scale, real_row)
    at = y + origin * outputs + (written_row * outputs + output[:, None])
    tl.store(at, results, real_row & real_output)


@triton.jit
def _gate(product: Pointer, y: Pointer, outputs: Scalar, BLOCK: tl.constexpr) -> None:
    start = tl.program_id(0).to(tl.int64) * outputs
    output = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = widen(tl.load(product + 2 * start + output, output < outputs))
    up = widen(tl.load(product + 2 * start + outputs + output, output < outputs))
    tl.store(y + start + output, narrow(_gated(gate, up), y.dtype.element_ty), output < outputs)
