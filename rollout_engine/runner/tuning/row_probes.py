"""Probes of the kernels that work on one row at a time: the norm, the router and the quantiser."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from rollout_engine.kernels import fp8
from rollout_engine.kernels.fp8 import BLOCKS, GROUPS, Operand, Quantiser
from rollout_engine.kernels.protocol import Kernels
from rollout_engine.kernels.reference import expert_weights, rms_norm
from rollout_engine.models.spec import Experts
from rollout_engine.runner.tuning.probe import Batch, Probe, Sizes
from rollout_engine.runner.tuning.tolerances import APPROXIMATION, Expected


class NormProbe(Probe):
    """With `adds`, a layer's result goes into the residual. An `operand` may come quantised."""

    def __init__(
        self, kernels: Kernels, sizes: Sizes, hidden: int, eps: float, adds: bool, operand: bool
    ) -> None:
        super().__init__(kernels, sizes)
        self._norm = kernels.norm_operand if operand else kernels.add_rms_norm
        self._eps = eps
        # The first row is so small that `eps` matters.
        scales = torch.logspace(-3, 2, sizes.distinct_rows, dtype=torch.float32, device=self.device)
        self._residual = self.randn(sizes.distinct_rows, hidden) * scales[:, None]
        self._x = self.randn(sizes.distinct_rows, hidden) * scales[:, None] if adds else None
        self._weight = self.randn(hidden)

    def batches(self) -> Iterator[Batch]:
        for rows in self.selections():
            yield Batch(f"a batch of {len(rows)}", rows, partial(self._run, rows))

    def _run(self, rows: Tensor) -> Sequence[Operand]:
        residual, x = self._residual[rows], None if self._x is None else self._x[rows]
        return self._norm(x, residual, self._weight, self._eps), residual

    def expected(self, rows: Tensor) -> Sequence[Expected]:
        total = (self._residual if self._x is None else self._residual + self._x)[rows].double()
        normed = rms_norm(total, self._weight, self._eps)
        return Expected(normed, APPROXIMATION * normed.abs()), Expected(total)


class RouterProbe(Probe):
    def __init__(self, kernels: Kernels, sizes: Sizes, experts: Experts) -> None:
        super().__init__(kernels, sizes)
        self._experts = experts
        self._scores = self.randn(sizes.distinct_rows, experts.count)
        self._scores[0] = 0  # ties

    def batches(self) -> Iterator[Batch]:
        for rows in self.selections():
            yield Batch(f"a batch of {len(rows)}", rows, partial(self._run, rows))

    def _run(self, rows: Tensor) -> Sequence[Operand]:
        chosen = rows.new_full((len(rows), self._experts.per_token), -1, dtype=torch.int32)
        return chosen, self.kernels.route(self._scores[rows], self._experts.normalise, chosen)

    def expected(self, rows: Tensor) -> Sequence[Expected]:
        scores = self._scores[rows].double()
        chosen = scores.argsort(dim=1, descending=True, stable=True)[:, : self._experts.per_token]
        weights = expert_weights(chosen, self._experts.normalise, scores)
        return Expected(chosen.double()), Expected(weights, APPROXIMATION * weights)


class QuantiserProbe(Probe):
    """FP8 has one definition, whose very bits the quantisers of weights and activations give."""

    def __init__(self, kernels: Kernels, sizes: Sizes, quantiser: Quantiser, inputs: int) -> None:
        super().__init__(kernels, sizes)
        self._quantiser = quantiser
        rows = sizes.distinct_rows
        self._x = (self.randn(rows, inputs) * self.randn(rows, inputs).mul(3).exp()).bfloat16()

    def batches(self) -> Iterator[Batch]:
        rows = next(self.selections())
        yield Batch("blocks and groups", rows, self._run)

    def _run(self) -> Sequence[Operand]:
        return [self._quantiser(self._x, tiling).dequantise() for tiling in (BLOCKS, GROUPS)]

    def expected(self, rows: Tensor) -> Sequence[Expected]:
        defined = (fp8.quantise(self._x, tiling).dequantise() for tiling in (BLOCKS, GROUPS))
        return [Expected(values[rows].double()) for values in defined]
