"""A linear layer's products in a trainer, at one precision."""

from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from rollout_engine.kernels.quantised import BLOCKS, GROUPS, TOKEN_GROUPS, Operand, Quantised
from rollout_engine.kernels.weight_scales import quantise_weight
from rollout_engine.training.fp8_arithmetic import Arithmetic

Saved = tuple[Tensor, ...]  # a layer's input, as the backward pass needs it


class LinearProducts(Protocol):
    """Rows are tokens, `weight` is the master weight, and `dy` the gradient of the result."""

    def save(self, x: Operand) -> Saved: ...

    def restore(self, x: Saved) -> Tensor: ...

    def input_gradient(self, dy: Tensor, weight: Tensor) -> Tensor: ...

    def weight_gradient(self, dy: Tensor, x: Saved) -> Tensor: ...


@dataclass(frozen=True)
class Fp8Products:
    """Jet-RL's: every operand is quantised along the axis that is summed."""

    arithmetic: Arithmetic

    def save(self, x: Operand) -> Saved:
        quantised = self.arithmetic.quantise(x, GROUPS) if isinstance(x, Tensor) else x
        return quantised.codes, quantised.scales

    def restore(self, x: Saved) -> Tensor:
        return self.arithmetic.dequantise(_in_groups(x))

    def result(self, x: Saved, weight: Tensor) -> Tensor:
        return self.arithmetic.product(_in_groups(x), self._in_blocks(weight))

    def input_gradient(self, dy: Tensor, weight: Tensor) -> Tensor:
        blocks = self._in_blocks(weight).transposed()
        return self.arithmetic.product(self.arithmetic.quantise(dy, GROUPS), blocks)

    def weight_gradient(self, dy: Tensor, x: Saved) -> Tensor:
        inputs = self.restore(x)
        a, b = (self.arithmetic.quantise(t, TOKEN_GROUPS).transposed() for t in (dy, inputs))
        return self.arithmetic.product(a, b)

    def _in_blocks(self, weight: Tensor) -> Quantised:
        """Anew each time: a kept copy would undo FSDP's sharding, and could go stale."""
        return quantise_weight(weight, partial(self.arithmetic.quantise, tiling=BLOCKS))


@dataclass(frozen=True)
class PlainProducts:
    """Each operand may have one more axis in front, for heads."""

    stored: torch.dtype  # what the weights are rounded to
    computed: torch.dtype

    def save(self, x: Operand) -> Saved:
        assert isinstance(x, Tensor)
        return (x,)

    def restore(self, x: Saved) -> Tensor:
        return x[0]

    def input_gradient(self, dy: Tensor, weight: Tensor) -> Tensor:
        return (dy.to(self.computed) @ self._rounded(weight)).float()

    def weight_gradient(self, dy: Tensor, x: Saved) -> Tensor:
        return dy.to(self.computed).mT @ x[0].to(self.computed)

    def add_weight_gradient(self, total: Tensor | None, dy: Tensor, x: Tensor) -> Tensor:
        """In fp32, and in place if there is a `total` already."""
        if total is not None and self.computed == torch.float32:
            return total.addmm_(dy.T, x.float())
        part = self.weight_gradient(dy, (x,))
        return part.float() if total is None else total.add_(part)

    def _rounded(self, weight: Tensor) -> Tensor:
        return weight.to(self.stored).to(self.computed)


def _in_groups(x: Saved) -> Quantised:
    return Quantised(x[0], x[1], GROUPS)
