"""What a layer gets in place of a back end's matrices: references to a trainer's tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from rollout_engine.kernels.formats import Epilogue, Matrix, MatrixSpec
from rollout_engine.kernels.lora import LoraSite
from rollout_engine.kernels.quantised import Operand
from rollout_engine.kernels.training import TrainingKernels
from rollout_engine.layers.parameters import Parameters
from rollout_engine.training.live_weights import LiveWeight


@dataclass(eq=False)
class LiveMatrix:
    """Holds on to the trainer's tensors, by their first rows."""

    spec: MatrixSpec
    weights: dict[int, LiveWeight] = field(default_factory=dict)
    biases: dict[int, Tensor] = field(default_factory=dict)

    def write_rows(self, first_row: int, rows: Operand | LiveWeight) -> None:
        assert isinstance(rows, LiveWeight)
        self.weights[first_row] = rows

    def write_bias(self, first_row: int, bias: Tensor) -> None:
        self.biases[first_row] = bias

    @property
    def parameters(self) -> list[Tensor | None]:
        """As `Linear` takes them."""
        return [
            tensor
            for row, weight in self.weights.items()
            for tensor in (weight.value, self.biases.get(row), *(weight.lora or (None, None))[:2])
        ]

    @property
    def learners(self) -> list[Tensor]:
        present = (tensor for tensor in self.parameters if tensor is not None)
        return [tensor for tensor in present if tensor.requires_grad and torch.is_grad_enabled()]

    def multiply(self, kernels: TrainingKernels, x: Operand) -> Tensor:
        """Without its epilogue, since the backward pass needs the sums that go into that."""
        spec = replace(self.spec, epilogue=Epilogue.NONE)
        matrix = kernels.new_matrix(spec)
        for first_row, weight in self.weights.items():
            matrix.write_rows(first_row, weight.value.detach())
        for first_row, bias in self.biases.items():
            matrix.write_bias(first_row, bias.detach())
        y = kernels.linear(x, matrix)
        parts = {str(first_row): self.weights[first_row].lora for first_row in sorted(self.weights)}
        if not (factors := {name: own for name, own in parts.items() if own}):
            return y
        pool = kernels.forward.new_lora_pool([LoraSite(spec, [matrix], [list(parts)])], len(y))
        pool.write(0, factors)
        pool.plan(np.zeros(len(y), np.int32))
        return pool.expand(y, pool.shrink(x, matrix), matrix)


class LiveParameters(Parameters):
    def absorbed(
        self, module: str, heads: range, key_dim: int, value_dim: int, latent: int
    ) -> tuple[Sequence[Matrix], Sequence[Matrix]]:
        """The first head's matrix gets a view of all heads, so they are one node of the graph."""
        keys, values = super().absorbed(module, heads, key_dim, value_dim, latent)
        by_head = len(heads), key_dim + value_dim, latent

        def write(weight: LiveWeight) -> None:
            for matrices, cut in (
                (keys, lambda whole: whole.reshape(by_head)[:, :key_dim].mT),
                (values, lambda whole: whole.reshape(by_head)[:, key_dim:]),
            ):
                cast(LiveMatrix, matrices[0]).write_rows(0, _view(weight, cut))

        self._writers[f"{module}.weight"] = write
        return keys, values


def _view(weight: LiveWeight, cut: Callable[[Tensor], Tensor]) -> LiveWeight:
    read = weight.for_backward  # the graph keeps this, and must not keep the value
    return LiveWeight(cut(weight.value), lambda: cut(read()))
