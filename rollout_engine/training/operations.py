"""The engine's operations for autograd: a kernel forwards, and torch backwards from its inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.autograd.functional import vjp
from torch.nn import functional

from rollout_engine.kernels.reference import rms_norm
from rollout_engine.training.linear_products import LinearProducts, Saved

Gradients = tuple[Tensor | None, ...]


def _in_full_precision(backward: Callable[..., Gradients]) -> Any:
    """A trainer may call `backward()` with autocast still on."""

    def without_autocast(context: Any, *gradients: Tensor) -> Gradients:
        with torch.autocast(gradients[0].device.type, enabled=False):
            return backward(context, *gradients)

    return once_differentiable(without_autocast)


class KernelWithReferenceGrad(torch.autograd.Function):
    """`kernel(*inputs)`, whose derivative is that of `definition` at the same inputs."""

    @staticmethod
    def forward(
        context: Any,
        kernel: Callable[..., Tensor],
        definition: Callable[..., Tensor],
        *inputs: Tensor,
    ) -> Tensor:
        context.definition = definition
        context.save_for_backward(*inputs)
        return kernel(*inputs)

    @staticmethod
    @_in_full_precision
    def backward(context: Any, dy: Tensor) -> Gradients:
        return None, None, *vjp(context.definition, context.saved_tensors, dy)[1]


class AddNorm(torch.autograd.Function):
    """The norm of `x + residual`, and that sum, which `kernel` makes in place."""

    @staticmethod
    def forward(
        context: Any,
        kernel: Callable[[Tensor | None, Tensor, Tensor], Tensor],
        eps: float,
        x: Tensor | None,
        residual: Tensor,
        weight: Tensor,
    ) -> tuple[Tensor, Tensor]:
        total = residual.clone()
        normed = kernel(x, total, weight)
        context.eps = eps
        context.save_for_backward(total, weight)
        return normed, total

    @staticmethod
    @_in_full_precision
    def backward(context: Any, dy: Tensor, onwards: Tensor) -> Gradients:
        _, (dx, dw) = vjp(lambda x, w: rms_norm(x, w, context.eps), context.saved_tensors, dy)
        dx = dx + onwards
        return None, None, dx if context.needs_input_grad[2] else None, dx, dw


@dataclass(frozen=True)
class Stack:
    """Linear modules with one input, which a kernel multiplies at once."""

    products: LinearProducts
    parts: Sequence[int]
    gated: bool


class Linear(torch.autograd.Function):
    """`parameters` are each part's weight, and then any biases."""

    @staticmethod
    def forward(
        context: Any,
        kernel: Callable[[], Tensor],
        stack: Stack,
        saved: Saved,
        x: Tensor,
        *parameters: Tensor,
    ) -> Tensor:
        context.stack, context.parameters = stack, len(parameters)
        context.save_for_backward(*parameters, *saved)
        return kernel()

    @staticmethod
    @_in_full_precision
    def backward(context: Any, dy: Tensor) -> Gradients:
        stack, tensors, count = context.stack, context.saved_tensors, len(context.stack.parts)
        products, weights, biases = (
            stack.products,
            tensors[:count],
            tensors[count : context.parameters],
        )
        x, (needs_dx, *needs_dw) = tensors[context.parameters :], context.needs_input_grad[3:]
        if stack.gated:  # the kernel keeps its two halves in registers
            halves = [products.result(x, weight) for weight in weights]
            for half, bias in zip(halves, biases, strict=False):
                half += bias
            dys = vjp(lambda gate, up: functional.silu(gate) * up, tuple(halves), dy)[1]
        else:
            dys = dy.split(stack.parts, dim=1)
        dx = reduce(torch.add, map(products.input_gradient, dys, weights)) if needs_dx else None
        dws = (
            products.weight_gradient(d, x) if needed else None
            for d, needed in zip(dys, needs_dw, strict=False)
        )
        return None, None, None, dx, *dws, *(d.sum(0) for d in dys[: len(biases)])


class Logprobs(torch.autograd.Function):
    """Of one token in each row, under softmax(logits * scale)."""

    @staticmethod
    def forward(
        context: Any,
        kernel: Callable[[Tensor], Tensor],
        logits: Tensor,
        tokens: Tensor,
        scale: float,
    ) -> Tensor:
        context.scale = scale
        context.save_for_backward(logits, tokens)
        return kernel(logits)

    @staticmethod
    @_in_full_precision
    def backward(context: Any, dy: Tensor) -> Gradients:
        (logits, tokens), scale = context.saved_tensors, context.scale
        weights = dy[:, None] * scale
        spread = (logits * scale).softmax(1).mul_(-weights)
        return None, spread.scatter_add_(1, tokens[:, None], weights), None, None
