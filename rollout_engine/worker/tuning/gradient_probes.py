"""Probes of exact mode's backward kernels, against their definitions in `TrainingKernels`."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rollout_engine.kernels.formats import Epilogue
from rollout_engine.kernels.reference import split_heads
from rollout_engine.kernels.training import TrainingKernels, TreeMask
from rollout_engine.models.spec import ModelSpec
from rollout_engine.worker.tuning.attention_probe import input_scale
from rollout_engine.worker.tuning.probe import Batch, Probe, Sizes
from rollout_engine.worker.tuning.tolerances import APPROXIMATION, Expected, sum_error

_MOST_TREE_ROWS = 450  # the definition holds every pair of them, in fp64


class GradientProbe(Probe):
    """A row's gradient depends on the other rows, so there is one batch, which runs twice."""

    inputs: tuple[Tensor, ...]
    error: float  # relative to the sizes of a value, of its row, and of all rows

    def __init__(self, kernels: TrainingKernels, sizes: Sizes) -> None:
        super().__init__(kernels.forward, sizes)
        self._training = kernels

    @abstractmethod
    def gradients(self, kernels: TrainingKernels, *inputs: Tensor) -> Sequence[Tensor]: ...

    def batches(self) -> Iterator[Batch]:
        rows = torch.arange(len(self.inputs[0]), device=self.device)
        run = partial(self.gradients, self._training, *self.inputs)
        yield Batch(f"a batch of {len(rows)}", rows, run)
        yield Batch("a repeat", rows, run)

    def expected(self, rows: Tensor) -> Sequence[Expected]:
        expected = []
        for values in self.gradients(
            TrainingKernels(self.kernels), *map(Tensor.double, self.inputs)
        ):
            of_rows = values.square().mean(1, keepdim=True).sqrt()
            tolerance = self.error * (values.abs() + of_rows + of_rows.mean())
            expected.append(Expected(values[rows], tolerance[rows]))
        return expected


class SwigluBackwardProbe(GradientProbe):
    def __init__(
        self, kernels: TrainingKernels, sizes: Sizes, outputs: int, epilogue: Epilogue
    ) -> None:
        super().__init__(kernels, sizes)
        self._epilogue = epilogue
        halves = self.randn(sizes.distinct_rows, 2 * outputs).mul(3).to(kernels.backward_dtype)
        self.inputs, self.error = (halves, self.randn(len(halves), outputs)), APPROXIMATION

    def gradients(self, kernels: TrainingKernels, *inputs: Tensor) -> Sequence[Tensor]:
        halves, dy = inputs
        return [kernels.swiglu_backward(halves, dy, self._epilogue)]


class NormBackwardProbe(GradientProbe):
    def __init__(self, kernels: TrainingKernels, sizes: Sizes, size: int, eps: float) -> None:
        super().__init__(kernels, sizes)
        rows, self._eps = sizes.context // 2, eps  # on a GPU, enough for programs to take several
        self.inputs = self.randn(rows, size), self.randn(size), self.randn(rows, size)
        self.error = APPROXIMATION + sum_error(rows)

    def gradients(self, kernels: TrainingKernels, *inputs: Tensor) -> Sequence[Tensor]:
        x, weight, dy = inputs
        dx, dweight = kernels.rms_norm_backward(x, weight, self._eps, dy)
        return dx, dweight.expand_as(dx)


class AttentionBackwardProbe(GradientProbe):
    """On a prompt with two completions, and a sequence of its own."""

    def __init__(
        self, kernels: TrainingKernels, sizes: Sizes, spec: ModelSpec, window: int | None
    ) -> None:
        super().__init__(kernels, sizes)
        shape, length = spec.cache_shape, min(sizes.context, _MOST_TREE_ROWS) // 4
        self._shape, self._window = shape, window and min(window, length)
        positions = np.arange(length) + length * np.array([[0], [1], [1], [0]])
        ends = np.repeat(length * np.array([3, 2, 3, 4]), length)
        self._mask = TreeMask(positions.ravel().astype(np.int32), ends.astype(np.int32))
        # Products of fp16 values are exact in fp32, so a key rounds as it does in the reference.
        self._rotary = spec.rope.table(2 * length).half().float()
        qkv = self.randn(len(ends), shape.qkv_features).mul_(input_scale(shape)).half().float()
        self.inputs = qkv, self.randn(len(ends), shape.heads * shape.value_dim)
        self.error = 8 * torch.finfo(kernels.backward_dtype).eps + sum_error(len(ends))

    def gradients(self, kernels: TrainingKernels, *inputs: Tensor) -> Sequence[Tensor]:
        qkv, dy = inputs
        backward = kernels.plan_attention_backward(self._shape, self._rotary, self._mask)
        parts = split_heads(backward(qkv, dy, self._window), self._shape, None)
        return [part.flatten(1) for part in parts if part.numel()]  # latents have no values
