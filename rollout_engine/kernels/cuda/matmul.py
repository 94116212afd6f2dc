"""x @ W.T, with each output summed in the order of the matrix's tree whatever the number of rows.

A small batch has too few tiles to fill the GPU, so each node of the tree gets programs of its own.
A large one adds the lower nodes in registers. Programs are persistent: each takes many tiles, and
loads the start of the next while it stores the last.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional
from triton.tools.tensor_descriptor import TensorDescriptor

from rollout_engine.arrays import ceil_div
from rollout_engine.kernels.cuda.fp8 import new_operand, pointers
from rollout_engine.kernels.cuda.language import MAX_REGISTERS, Pointer, Scalar, bound
from rollout_engine.kernels.cuda.matmul_configs import Product, row_class, step_of
from rollout_engine.kernels.cuda.matmul_tile import (
    apply_gate,
    multiply_step,
    rows_from,
    store_tile,
)
from rollout_engine.kernels.cuda.matrix import CudaMatrix
from rollout_engine.kernels.cuda.target import Target
from rollout_engine.kernels.formats import Epilogue
from rollout_engine.kernels.quantised import FP8, Operand, Quantised
from rollout_engine.kernels.sum_tree import PartialSums, SumTree, top_depth

_ENOUGH_PROGRAMS = 96  # to draw a large GPU's whole bandwidth
_LEVELS_IN_REGISTERS = 2  # each takes one more accumulator
ROW_TILES_TOGETHER = tl.constexpr(8)  # their inputs stay in L2 while the weights stream past


def linear(target: Target, x: Operand, matrix: CudaMatrix, dtype: torch.dtype) -> Operand:
    """For a tree of one leaf. `x` is quantised if the matrix is, and the result if `dtype` is."""
    y = new_operand(target, (len(pointers(x)[0]), matrix.outputs), dtype)
    _multiply(target, x, matrix, *matrix.scale_pointers, y, depth=0)
    return y


def linear_parts(
    target: Target, x: Operand, matrix: CudaMatrix, depth: int | None = None
) -> PartialSums:
    """The nodes at `depth`, which by default suits the batch."""
    rows, tree = len(pointers(x)[0]), matrix.tree
    depth = depth_for(tree, rows, matrix.outputs) if depth is None else depth
    nodes = target.empty((tree.nodes(depth), rows, matrix.outputs), torch.float32)
    _multiply(target, x, matrix, *matrix.scale_pointers, nodes, depth)
    return PartialSums(nodes, tree.fanouts[:depth])


def linear_by_module(
    target: Target, x: Operand, modules: Sequence[tuple[Operand, Tensor | None]], tree: SumTree
) -> PartialSums:
    """As `linear_parts`, for weights and biases that lie apart. Each fills its own columns."""
    rows, outputs = len(pointers(x)[0]), [len(pointers(weight)[0]) for weight, _ in modules]
    depth = depth_for(tree, rows, sum(outputs))
    nodes = target.empty((tree.nodes(depth), rows, sum(outputs)), torch.float32)
    for (weight, bias), columns in zip(modules, nodes.split(outputs, dim=2), strict=True):
        _multiply_by_weight(target, x, weight, bias, tree, columns, depth)
    return PartialSums(nodes, tree.fanouts[:depth])


def depths_of(tree: SumTree) -> range:
    """Those whose nodes a program can compute."""
    leaves = len(tree.fanouts)
    return range(
        max(top_depth(tree.fanouts, tree.ranks), leaves - _LEVELS_IN_REGISTERS), leaves + 1
    )


def depth_for(tree: SumTree, rows: int, outputs: int) -> int:
    """The first that gives enough programs. It is never tuned, since all ranks must agree on it."""
    side = 64 if rows <= 64 else 128
    tiles, depths = ceil_div(row_class(rows), side) * ceil_div(outputs, side), depths_of(tree)
    return next((d for d in depths if tiles * tree.nodes(d) >= _ENOUGH_PROGRAMS), depths[-1])


def fp8_product(target: Target, a: Quantised, b: Quantised) -> Tensor:
    """a @ b.T in fp32, for a trainer. `a` is in groups, and `b` in groups or blocks."""
    left, right = (_aligned(x.codes) for x in (a, b))
    x = Quantised(left, a.scales.contiguous(), a.tiling)
    weight = Quantised(right, b.scales.contiguous(), b.tiling)
    y = target.empty((len(left), len(right)), torch.float32)
    _multiply_by_weight(target, x, weight, None, SumTree(right.shape[1]), y, depth=0)
    return y


def _aligned(codes: Tensor) -> Tensor:
    """Tokens come in any number, and loads are fastest in whole steps."""
    if spare := -codes.shape[1] % step_of(FP8):
        codes = functional.pad(codes.view(torch.uint8), (0, spare)).view(FP8)
    return codes.contiguous()


def _multiply_by_weight(
    target: Target,
    x: Operand,
    weight: Operand,
    bias: Tensor | None,
    tree: SumTree,
    y: Tensor,
    depth: int,
) -> None:
    (values, scales), scale_rows = pointers(weight), None
    if isinstance(weight, Quantised):
        rows = torch.arange(len(values), dtype=torch.int32, device=values.device)
        scale_rows = rows // weight.tiling[0]
    matrix = CudaMatrix(values, tree, len(values), bias=bias)
    _multiply(target, matrix.operand(target, x), matrix, scales, scale_rows, y, depth)


def _multiply(
    target: Target,
    x: Operand,
    matrix: CudaMatrix,
    scales: Tensor | None,
    scale_rows: Tensor | None,
    y: Operand,
    depth: int,
) -> None:
    (values, x_scales), weight, tree = pointers(x), matrix.weight, matrix.tree
    (rows, inputs), outputs = values.shape, matrix.outputs
    if not rows:
        return
    edges, nodes, below = tree.edges, tree.nodes(depth), tree.fanouts[depth:]
    product = Product(
        *(row_class(rows), len(weight), inputs, weight.dtype, pointers(y)[0].dtype, matrix.gated),
        alignment=math.gcd(128, *edges),
        copies=nodes,
        levels=len(below),
    )
    config = product.config("linear", target)
    step = config.step
    tiles = ceil_div(rows, config.rows) * ceil_div(len(weight), config.width)
    programs = min(tiles, max(1, target.multiprocessors * config.programs // nodes))
    target.launch(
        _linear,
        (programs, nodes),
        TensorDescriptor.from_tensor(values, [config.rows, step]) if config.tma else values,
        x_scales,
        TensorDescriptor.from_tensor(weight, [config.width, step]) if config.tma else weight,
        *(scales, scale_rows, matrix.bias, *pointers(y), pointers(y)[0].stride(-2)),
        *(rows, len(weight), outputs, inputs),
        *(ceil_div(tree.size, tree.unit), tree.unit, tree.all_leaves, tree.rank * tree.leaves),
        max(1, *(ceil_div(end - start, step) for start, end in pairwise(edges))),
        LEAVES=math.prod(below),
        SIBLINGS=below[-1] if below else 1,
        GATED=matrix.gated,
        GELU=matrix.epilogue is Epilogue.GEGLU,
        ROWS=config.rows,
        WIDTH=config.width,
        STEP=step,
        ALIGNMENT=min(product.alignment, step),
        TMA=config.tma,
        STAGES=config.stages,
        num_warps=config.warps,
        maxnreg=MAX_REGISTERS,
    )


@triton.jit
def _place(tile: Scalar, row_tiles: Scalar, output_tiles: Scalar) -> tuple[Scalar, Scalar]:
    band, within = (
        tile // (ROW_TILES_TOGETHER * output_tiles),
        tile % (ROW_TILES_TOGETHER * output_tiles),
    )
    height = tl.minimum(row_tiles - band * ROW_TILES_TOGETHER, ROW_TILES_TOGETHER)
    return band * ROW_TILES_TOGETHER + within % height, within // height


@triton.jit(do_not_specialize=["rows", "units", "unit", "all_leaves", "first_leaf", "steps"])
def _linear(
    x: Pointer,
    x_scales: Pointer,
    weight: Pointer,
    scales: Pointer,
    scale_rows: Pointer,
    bias: Pointer,
    y: Pointer,
    y_scales: Pointer,
    y_stride: Scalar,  # between its rows
    rows: Scalar,
    height: Scalar,  # the rows of `weight`
    outputs: Scalar,
    inputs: Scalar,
    units: Scalar,  # these four place the leaves, as in `SumTree.edges`
    unit: Scalar,
    all_leaves: Scalar,
    first_leaf: Scalar,
    steps: Scalar,  # of the longest leaf
    LEAVES: tl.constexpr,  # of the node that a program computes
    SIBLINGS: tl.constexpr,  # leaves with one parent
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,  # rows of `weight` in a tile
    STEP: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    TMA: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    program, programs, node = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    row_tiles, output_tiles = (rows + ROWS - 1) // ROWS, (height + WIDTH - 1) // WIDTH
    own_tiles = (row_tiles * output_tiles - program + programs - 1) // programs
    origin = first_leaf * units // all_leaves * unit
    y += node.to(tl.int64) * rows * y_stride

    # A job is one leaf of one tile. All the jobs' steps share one loop, so that the loads never
    # pause between them, and a shorter leaf ends in steps that add nothing.
    job, step, row_tile, output_tile, start, end = -1, -1, 0, 0, 0, 0
    total = tl.full((WIDTH, ROWS), 0, tl.float32)
    zeros = tl.full((WIDTH // 2 if GATED else WIDTH, ROWS), 0, tl.float32)
    parent, grandparent = zeros, zeros
    for _ in tl.range(bound(own_tiles * LEAVES * steps), num_stages=STAGES):
        step = tl.where(step == steps - 1, 0, step + 1)
        if step == 0:
            job += 1
            tile = program + job // LEAVES * programs
            row_tile, output_tile = _place(tile, row_tiles, output_tiles)
            leaf = first_leaf + node * LEAVES + job % LEAVES
            start = leaf * units // all_leaves * unit - origin
            end = tl.minimum((leaf + 1) * units // all_leaves * unit - origin, inputs)
        first_row, first_weight_row = row_tile * ROWS, output_tile * WIDTH
        weight_row = rows_from(first_weight_row, height, WIDTH)
        total = multiply_step(
            *(total, x, x_scales, first_row, rows_from(first_row, rows, ROWS)),
            *(weight, scales, scale_rows, first_weight_row, weight_row),
            *(inputs, start + step * STEP, end),
            STEP,
            ALIGNMENT,
            TMA,
        )
        if step == steps - 1:
            result = total
            if bias is not None:  # it belongs to the first leaf
                is_first = first_leaf + node + job % LEAVES == 0
                result += tl.where(is_first, tl.load(bias + weight_row), 0.0)[:, None]
            if GATED:
                result = apply_gate(result, GELU)
            if LEAVES > 1:
                result += parent
            if (job + 1) % LEAVES == 0:
                if LEAVES > SIBLINGS:
                    result += grandparent
                row = first_row + tl.arange(0, ROWS)
                store_tile(result, y, y_scales, row, row < rows, output_tile, outputs, y_stride)
                parent, grandparent = zeros, zeros
            elif LEAVES > SIBLINGS and (job + 1) % SIBLINGS == 0:
                parent, grandparent = zeros, grandparent + result
            else:
                parent = result
            total = tl.full((WIDTH, ROWS), 0, tl.float32)
