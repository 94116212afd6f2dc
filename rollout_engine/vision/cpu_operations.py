"""The operations of transformers' towers that run differently on a CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.dlpack import from_dlpack

from rollout_engine.kernels.cpu import CpuKernels
from rollout_engine.kernels.cpu.training import CpuTrainingKernels
from rollout_engine.kernels.formats import MatrixSpec

_ACTIVATIONS = (functional.gelu, functional.silu, torch.sigmoid, torch.tanh)
_GRAIN = 32_768  # torch gives a thread at least so many elements


class CpuOperations(TorchFunctionMode):
    """Keeps the number of threads from changing a feature's bits.

    Products in fp32 take the engine's kernel, which on AMD's processors is also twice as fast.
    """

    def __init__(self) -> None:
        super().__init__()
        self._kernels = CpuTrainingKernels(CpuKernels(torch.get_num_threads()))

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if function in _ACTIVATIONS:
            return _on_whole_vectors(function, *arguments, **keywords)
        if function is functional.linear and arguments[0].dtype == torch.float32:
            return self._linear(*arguments, **keywords)
        return function(*arguments, **keywords)

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        y: Tensor = _Linear.apply(self._kernels, rows, weight, bias)  # type: ignore[no-untyped-call]
        return y.view(*x.shape[:-1], len(weight))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, kernels: CpuTrainingKernels, x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        context.save_for_backward(x if context.needs_input_grad[2] else None, weight)
        matrix = kernels.new_matrix(MatrixSpec.of([len(weight)], x.shape[1], torch.float32))
        matrix.write_rows(0, _alias(weight))
        if bias is not None:
            matrix.write_bias(0, _alias(bias))
        return kernels.linear(x.detach(), matrix)

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = context.saved_tensors
        _, for_x, for_weight, for_bias = context.needs_input_grad
        return (
            None,
            dy @ weight if for_x else None,
            dy.T @ x if for_weight else None,
            dy.sum(0) if for_bias else None,
        )


def _alias(weight: Tensor) -> Tensor:
    """Once NumPy has seen a storage, it cannot be resized, which is how FSDP frees a weight."""
    return from_dlpack(weight.detach())


def _on_whole_vectors(
    activation: Callable[..., Tensor], x: Tensor, *arguments: Any, **keywords: Any
) -> Tensor:
    """Each thread computes the end of its share with scalar code, which rounds otherwise than the
    vector code. So the input is padded until every share is a whole number of vectors."""
    flat = x.reshape(-1)
    if padding := -len(flat) % (_GRAIN * torch.get_num_threads()):
        flat = functional.pad(flat, (0, padding))
    return activation(flat, *arguments, **keywords)[: x.numel()].view(x.shape)
