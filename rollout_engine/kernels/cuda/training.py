"""The TrainingKernels on Triton."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from rollout_engine.kernels.cuda import matmul
from rollout_engine.kernels.cuda.attention_backward import TreeAttentionBackward
from rollout_engine.kernels.cuda.kernels import CudaKernels
from rollout_engine.kernels.cuda.latent_backward import LatentAttentionBackward
from rollout_engine.kernels.cuda.matrix import quantisers
from rollout_engine.kernels.cuda.norm_backward import rms_norm_backward
from rollout_engine.kernels.cuda.partial_sums import add_up
from rollout_engine.kernels.cuda.swiglu import swiglu, swiglu_backward
from rollout_engine.kernels.cuda.target import Target
from rollout_engine.kernels.formats import Epilogue, Matrix, MatrixSpec
from rollout_engine.kernels.protocol import CacheShape
from rollout_engine.kernels.quantised import Operand, plain
from rollout_engine.kernels.training import AttentionBackward, TrainingKernels, TreeMask
from rollout_engine.kernels.weight_scales import quantise_weight

_ALIGNMENT = 16  # bytes, which TMA needs


@dataclass(frozen=True)
class BorrowedMatrix:
    """Holds each module's weight and bias by its first row, and copies only to convert them."""

    target: Target
    spec: MatrixSpec
    weights: dict[int, Operand] = field(default_factory=dict)
    biases: dict[int, Tensor] = field(default_factory=dict)

    def write_rows(self, first_row: int, rows: Operand) -> None:
        stored = self.spec.weight_format
        if not stored.quantised:
            rows = _as_read(plain(rows), stored.dtype)
        elif isinstance(rows, Tensor):
            rows = quantise_weight(rows, quantisers(self.target, stored.dtype).weights)
        self.weights[first_row] = rows

    def write_bias(self, first_row: int, bias: Tensor) -> None:
        self.biases[first_row] = _as_read(bias, torch.float32)


@dataclass(frozen=True)
class CudaTrainingKernels(TrainingKernels):
    forward: CudaKernels

    @property
    def backward_dtype(self) -> torch.dtype:
        """bf16 keeps the products on the tensor cores, and has the range that fp16 lacks."""
        return torch.float32 if self.forward.operand_dtype == torch.float32 else torch.bfloat16

    def new_matrix(self, spec: MatrixSpec) -> BorrowedMatrix:
        return BorrowedMatrix(self.forward.target, spec)

    def linear(self, x: Operand, matrix: Matrix) -> Tensor:
        assert isinstance(matrix, BorrowedMatrix)
        target, spec = self.forward.target, matrix.spec
        if spec.weight_format.quantised and isinstance(x, Tensor):
            x = quantisers(target, spec.weight_format.dtype).activations(x)
        modules = [(matrix.weights[row], matrix.biases.get(row)) for row in sorted(matrix.weights)]
        return add_up(target, matmul.linear_by_module(target, x, modules, spec.tree))

    def swiglu(self, halves: Tensor, epilogue: Epilogue = Epilogue.SWIGLU) -> Operand:
        outputs, forward = halves.shape[1] // 2, self.forward
        halves = halves.contiguous()
        return swiglu(forward.target, halves, outputs, outputs, forward.result_dtype, epilogue)

    def swiglu_backward(
        self, halves: Tensor, dy: Tensor, epilogue: Epilogue = Epilogue.SWIGLU
    ) -> Tensor:
        return swiglu_backward(self.forward.target, halves.contiguous(), dy.contiguous(), epilogue)

    def rms_norm_backward(
        self, x: Tensor, weight: Tensor, eps: float, dy: Tensor
    ) -> tuple[Tensor, Tensor]:
        x, weight, dy = (tensor.contiguous() for tensor in (x, weight, dy))
        return rms_norm_backward(self.forward.target, x, weight, eps, dy)

    def plan_attention_backward(
        self, shape: CacheShape, rotary: Tensor, mask: TreeMask
    ) -> AttentionBackward:
        dtypes = self.forward.kv_dtype, self.backward_dtype
        backward = LatentAttentionBackward if shape.latent else TreeAttentionBackward
        return backward(self.forward.target, shape, rotary, mask, *dtypes)


def _as_read(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A parameter that is a view of a flat buffer, as under FSDP, may start anywhere."""
    tensor = tensor.to(dtype).contiguous()
    return tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor
