"""The derivatives of the engine's operations, for autograd.

Each function only saves its inputs and returns a stand-in, a tensor without memory. `with_value`
then puts the kernel's result in its place. So a result may be quantised, and a checkpointed layer
that runs again stops before its last product, whose result no gradient needs.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.autograd.functional import vjp

from rollout_engine.kernels.quantised import Operand, Quantised
from rollout_engine.training.linear_products import LinearProducts, Saved

Gradients = tuple[Tensor | None, ...]


@dataclass(frozen=True)
class Tracked(Quantised):
    """Codes have no gradient, so the stand-in is their place in the graph."""

    stand_in: Tensor


def with_value(stand_in: Tensor, value: Operand) -> Operand:
    if isinstance(value, Quantised):
        return Tracked(value.codes, value.scales, value.tiling, stand_in)
    result: Tensor = _Value.apply(value.float, stand_in)
    return result


def in_full_precision(backward: Callable[..., Gradients]) -> Any:
    """A trainer may call `backward()` with autocast still on."""

    def without_autocast(context: Any, *gradients: Tensor) -> Gradients:
        device = next(gradient for gradient in gradients if gradient is not None).device
        with torch.autocast(device.type, enabled=False):
            return backward(context, *gradients)

    return once_differentiable(without_autocast)


def _stand_in(like: Tensor, columns: int) -> Tensor:
    return like.new_zeros((), dtype=torch.float32).expand(len(like), columns)


class _Value(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, value: Callable[[], Tensor], stand_in: Tensor) -> Tensor:
        return value()

    @staticmethod
    def backward(context: Any, dy: Tensor) -> Gradients:
        return None, dy


class Derivative(torch.autograd.Function):
    """Of a result with `columns`. `backward(*inputs, dy)` gives the gradients of all inputs."""

    @staticmethod
    def forward(
        context: Any,
        backward: Callable[..., Sequence[Tensor]],
        columns: int,
        saved_dtype: torch.dtype,
        *inputs: Tensor,
    ) -> Tensor:
        context.derivative = backward
        context.save_for_backward(*(tensor.to(saved_dtype) for tensor in inputs))
        return _stand_in(inputs[0], columns)

    @staticmethod
    @in_full_precision
    def backward(context: Any, dy: Tensor) -> Gradients:
        return None, None, None, *context.derivative(*context.saved_tensors, dy)


def record(
    backward: Callable[..., Sequence[Tensor]],
    columns: int,
    *inputs: Tensor,
    saved_dtype: torch.dtype = torch.float32,
) -> Tensor:
    stand_in: Tensor = Derivative.apply(backward, columns, saved_dtype, *inputs)
    return stand_in


def derivative_of(definition: Callable[..., Tensor]) -> Callable[..., Sequence[Tensor]]:
    """For `record`, where an operation is too small to need a backward kernel."""
    return lambda *tensors: vjp(definition, tensors[:-1], tensors[-1])[1]


@dataclass(frozen=True)
class Stack:
    """Linear modules with one input, which a kernel multiplies at once."""

    products: LinearProducts
    parts: Sequence[int]  # the outputs of each
    weights: Sequence[Callable[[], Tensor]]
    low_rank: Sequence[bool]  # whether LoRA's two factors learn in place of the weight


class Linear(torch.autograd.Function):
    """`learners` are each part's weight or its two factors, and then any biases."""

    @staticmethod
    def forward(context: Any, stack: Stack, saved: Saved, x: Tensor, *learners: Tensor) -> Tensor:
        parts = _by_part(stack, iter(learners))
        factors = [tensor for part in parts if len(part) == 2 for tensor in part]
        context.stack, context.factor_count = stack, len(factors)
        context.save_for_backward(*factors, *saved)
        return _stand_in(x, sum(stack.parts))

    @staticmethod
    @in_full_precision
    def backward(context: Any, dy: Tensor) -> Gradients:
        stack, tensors = context.stack, context.saved_tensors
        factors, x = iter(tensors[: context.factor_count]), tensors[context.factor_count :]
        products, dys = stack.products, dy.split(stack.parts, dim=1)
        needs = iter(context.needs_input_grad[2:])
        dx = None
        if next(needs):
            weights = (read() for read in stack.weights)
            dx = reduce(Tensor.add_, map(products.input_gradient, dys, weights))
        gradients: list[Tensor | None] = []
        for d, needed in zip(dys, _by_part(stack, needs), strict=True):
            if len(needed) == 2:
                a, b = islice(factors, 2)
                gradients += (
                    _low_rank(products.restore(x), a, b, d) if any(needed) else (None, None)
                )
            else:
                gradients.append(products.weight_gradient(d, x) if needed[0] else None)
        biases = (d.sum(0) if needed else None for d, needed in zip(dys, needs, strict=False))
        return None, None, dx, *gradients, *biases


def _by_part(stack: Stack, learners: Iterator[Any]) -> list[list[Any]]:
    return [list(islice(learners, 1 + low_rank)) for low_rank in stack.low_rank]


def _low_rank(x: Tensor, a: Tensor, b: Tensor, dy: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of `a` and `b` in a weight that includes `b @ a`."""
    x = x.float()
    return (dy @ b.float()).T @ x, dy.T @ (x @ a.float().T)
