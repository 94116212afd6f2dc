"""A gated epilogue as a kernel of its own, for sums that a product has stored, and its gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout_engine.arrays import ceil_div
from rollout_engine.kernels.cuda.fp8 import new_operand, pointers, store_quantised
from rollout_engine.kernels.cuda.language import Pointer, narrow, widen
from rollout_engine.kernels.cuda.matmul_tile import GELU_CUBIC, GELU_SLOPE, act_and_mul, gate_logit
from rollout_engine.kernels.cuda.target import Target
from rollout_engine.kernels.formats import Epilogue
from rollout_engine.kernels.quantised import Operand

_BLOCK = 1024  # whole groups of FP8


def swiglu(
    target: Target,
    sums: Tensor,
    outputs: int,
    run: int,
    dtype: torch.dtype,
    epilogue: Epilogue = Epilogue.SWIGLU,
) -> Operand:
    """With the bits of a product's epilogue. A row has `run` gates, their ups, and so on."""
    rows, columns = sums.shape
    y = new_operand(target, (rows, outputs), dtype)
    grid = (rows, ceil_div(outputs, _BLOCK))
    target.launch(
        _swiglu, grid, sums, *pointers(y), columns, outputs, run, epilogue is Epilogue.GEGLU, _BLOCK
    )
    return y


def swiglu_backward(
    target: Target, halves: Tensor, dy: Tensor, epilogue: Epilogue = Epilogue.SWIGLU
) -> Tensor:
    rows, outputs = dy.shape
    gradient = target.empty((rows, 2 * outputs), torch.float32)
    grid = (rows, ceil_div(outputs, _BLOCK))
    target.launch(
        _swiglu_backward, grid, halves, dy, gradient, outputs, epilogue is Epilogue.GEGLU, _BLOCK
    )
    return gradient


@triton.jit
def _swiglu(
    sums: Pointer,
    y: Pointer,
    y_scales: Pointer,
    COLUMNS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    RUN: tl.constexpr,
    GELU: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    output = first + tl.arange(0, BLOCK)
    at, inside = sums + row * COLUMNS + output // RUN * 2 * RUN + output % RUN, output < OUTPUTS
    gated = act_and_mul(widen(tl.load(at, inside)), widen(tl.load(at + RUN, inside)), GELU)
    if y_scales is None:
        tl.store(y + row * OUTPUTS + output, narrow(gated, y.dtype.element_ty), inside)
    else:
        store_quantised(gated, y, y_scales, row, first, OUTPUTS)


@triton.jit
def _swiglu_backward(
    halves: Pointer,
    dy: Pointer,
    gradient: Pointer,
    OUTPUTS: tl.constexpr,
    GELU: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, output = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, inside = row * 2 * OUTPUTS + output, output < OUTPUTS
    gate, up = widen(tl.load(halves + at, inside)), widen(tl.load(halves + at + OUTPUTS, inside))
    d = tl.load(dy + row * OUTPUTS + output, inside)
    opening = 1 / (1 + tl.exp(-gate_logit(gate, GELU)))
    activated = gate * opening
    through_logit = activated * (1 - opening)
    if GELU:
        through_logit *= (1 + 3 * gate * gate * GELU_CUBIC) * GELU_SLOPE
    tl.store(gradient + at, d * up * (opening + through_logit), inside)
    tl.store(gradient + at + OUTPUTS, d * activated, inside)
