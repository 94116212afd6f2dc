"""The derivatives of the engine's operations, for autograd.

Each function only saves its inputs and returns a stand-in, a tensor without memory. `with_value`
then puts the kernel's result in its place. So a result may be quantised, and a checkpointed layer
that runs again stops before its last product, whose result no gradient needs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.autograd.functional import vjp

from rollout_engine.kernels.quantised import Operand, Quantised, plain
from rollout_engine.training.linear_products import LinearProducts, PlainProducts, Saved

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


def select_rows(results: Sequence[Operand], rows: Tensor) -> Operand:
    """Of a kernel's results, laid end to end."""

    def select(parts: list[Tensor]) -> Tensor:
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).index_select(0, rows)

    if not isinstance(first := results[0], Quantised):
        return select(list(map(plain, results)))
    quantised = cast(Sequence[Quantised], results)
    codes = select([part.codes.view(torch.uint8) for part in quantised]).view(first.codes.dtype)
    return Quantised(codes, select([part.scales for part in quantised]), first.tiling)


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
        saved_dtype: torch.dtype | None,
        *inputs: Tensor,
    ) -> Tensor:
        context.derivative = backward
        if saved_dtype and any(context.needs_input_grad):  # or the cast would copy for nothing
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


def record_linear(
    backward: Callable[[Tensor], Sequence[Tensor]], columns: int, *inputs: Tensor
) -> Tensor:
    """For an operation whose `backward` takes only `dy`, so that no input is kept."""
    stand_in: Tensor = Derivative.apply(backward, columns, None, *inputs)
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
    lora_scales: Sequence[float]


class Linear(torch.autograd.Function):
    """Each part has four `parameters`: a weight, a bias, and LoRA's A and B. Some may be None."""

    @staticmethod
    def forward(
        context: Any, stack: Stack, saved: Saved, x: Tensor, *parameters: Tensor | None
    ) -> Tensor:
        context.stack = stack
        context.save_for_backward(*parameters[2::4], *parameters[3::4], *saved)
        return _stand_in(x, sum(stack.parts))

    @staticmethod
    @in_full_precision
    def backward(context: Any, dy: Tensor) -> Gradients:
        stack, tensors, count = context.stack, context.saved_tensors, len(context.stack.parts)
        products, dys, x = stack.products, dy.split(stack.parts, dim=1), tensors[2 * count :]
        needs_dx, *needs = context.needs_input_grad[2:]
        dx = None
        if needs_dx:
            weights = (read() for read in stack.weights)
            dx = reduce(Tensor.add_, map(products.input_gradient, dys, weights))
        inputs = products.restore(x).float() if any(needs[2::4] + needs[3::4]) else None
        gradients: list[Tensor | None] = []
        for part, d in enumerate(dys):
            of_weight, of_bias, of_a, of_b = needs[4 * part : 4 * part + 4]
            a, b, scale = tensors[part], tensors[count + part], stack.lora_scales[part]
            dshrunk = None if b is None else (d @ b.float()).mul_(scale)
            if dx is not None and dshrunk is not None:
                dx.addmm_(dshrunk, a.float())
            gradients += [
                products.weight_gradient(d, x) if of_weight else None,
                d.sum(0) if of_bias else None,
                dshrunk.T @ inputs if dshrunk is not None and of_a else None,
                d.T @ (inputs @ a.float().T).mul_(scale) if of_b else None,
            ]
        return None, None, dx, *gradients


class LinearPerHead(torch.autograd.Function):
    """`weight` is [heads, outputs, inputs], and `read` gives it again on the way back."""

    @staticmethod
    def forward(
        context: Any, products: PlainProducts, read: Callable[[], Tensor], x: Tensor, weight: Tensor
    ) -> Tensor:
        context.products, context.read, context.heads = products, read, len(weight)
        if context.needs_input_grad[3]:
            context.save_for_backward(x.to(products.computed))
        return _stand_in(x, len(weight) * weight.shape[1])

    @staticmethod
    @in_full_precision
    def backward(context: Any, dy: Tensor) -> Gradients:
        products, (needs_dx, needs_dweight) = context.products, context.needs_input_grad[2:]
        dy, *x = (
            tensor.unflatten(1, (context.heads, -1)).transpose(0, 1)
            for tensor in (dy, *context.saved_tensors)
        )
        dx = None
        if needs_dx:
            dx = products.input_gradient(dy, context.read()).transpose(0, 1).flatten(1)
        return None, None, dx, products.weight_gradient(dy, x) if needs_dweight else None
