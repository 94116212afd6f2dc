"""Probes of the small kernels: partial sums, the norm, the router and the quantiser."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from rollout_engine.kernels import reference
from rollout_engine.kernels.cuda.kernels import CudaKernels
from rollout_engine.kernels.cuda.matrix import quantisers
from rollout_engine.kernels.cuda.partial_sums import add_up
from rollout_engine.kernels.protocol import Kernels
from rollout_engine.kernels.quantised import Operand
from rollout_engine.kernels.reference import rms_norm
from rollout_engine.kernels.routing import SigmoidRouting, best_experts, expert_weights
from rollout_engine.kernels.sum_tree import Sums
from rollout_engine.layers.feed_forward import Experts
from rollout_engine.worker.tuning.probe import Batch, Probe, Sizes, batch_of
from rollout_engine.worker.tuning.sums import RandomSums, SumsShape
from rollout_engine.worker.tuning.tolerances import APPROXIMATION, Expected

_NUDGES = 32  # each has an even chance to swap two experts that nearly tie


class PartialSumsProbe(Probe):
    """Exact mode and tensor-parallel ranks add them in a kernel of its own."""

    def __init__(self, kernels: CudaKernels, sizes: Sizes, shape: SumsShape) -> None:
        super().__init__(kernels, sizes)
        self._target = kernels.target
        self._sums = RandomSums(self, shape, sizes.distinct_rows)

    def batches(self) -> Iterator[Batch]:
        for rows, sums in self._sums.at_every_depth(self.selections()):
            yield batch_of(rows, partial(add_up, self._target, sums))

    def expected(self, rows: Tensor) -> Sequence[Expected]:
        return [Expected(self._sums.totals[rows].double())]


class NormProbe(Probe):
    """A `change` goes into the residual first. An `operand` may come quantised."""

    def __init__(
        self,
        kernels: Kernels,
        sizes: Sizes,
        hidden: int,
        eps: float,
        change: SumsShape | None,
        operand: bool,
    ) -> None:
        super().__init__(kernels, sizes)
        self._norm = kernels.norm_operand if operand else kernels.add_rms_norm
        self._eps, rows = eps, sizes.distinct_rows
        # The first row is so small that `eps` matters.
        scales = torch.logspace(-3, 2, rows, dtype=torch.float32, device=self.device)[:, None]
        self._residual = self.randn(rows, hidden) * scales
        self._change = RandomSums(self, change, rows, scales) if change else None
        self._weight = self.randn(hidden)

    def batches(self) -> Iterator[Batch]:
        alone = ((rows, None) for rows in self.selections())
        for rows, x in self._change.at_every_depth(self.selections()) if self._change else alone:
            yield Batch(
                f"a batch of {len(rows)}", rows, partial(self._run, self._residual, rows, x)
            )
        if self._change:
            rows, total = next(self.selections()), self._residual + self._change.totals
            run = partial(self._run, total, rows, None)
            yield Batch("a sum that torch has added, as in exact mode", rows, run)

    def _run(self, residuals: Tensor, rows: Tensor, x: Sums | None) -> Sequence[Operand]:
        residual = residuals[rows]
        return self._norm(x, residual, self._weight, self._eps), residual

    def expected(self, rows: Tensor) -> Sequence[Expected]:
        total = (self._residual + (self._change.totals if self._change else 0))[rows].double()
        normed = rms_norm(total, self._weight, self._eps)
        return Expected(normed, APPROXIMATION * normed.abs()), Expected(total)


class RouterProbe(Probe):
    def __init__(self, kernels: Kernels, sizes: Sizes, experts: Experts, scores: SumsShape) -> None:
        super().__init__(kernels, sizes)
        self._experts, rows = experts, sizes.distinct_rows
        untied = torch.arange(rows, device=self.device)[:, None] > 0  # the first row is all ties
        self._scores = RandomSums(self, scores, rows, untied.float())
        self._sigmoid = None
        if experts.sigmoid:
            bias = self.randn(experts.count).mul(256).round() / 1024  # sums with 0.5 are exact
            self._sigmoid = SigmoidRouting(bias, *experts.sigmoid)
            self._scores.zero(self._near_ties(self._sigmoid))

    def _near_ties(self, sigmoid: SigmoidRouting) -> Tensor:
        """Marks the rows whose choices a GPU's approximate sigmoid could change."""
        best = partial(best_experts, self._scores.totals.double(), self._experts.per_token)
        nudges = APPROXIMATION * self.randn(_NUDGES, self._experts.count)
        others = torch.stack([best(sigmoid._replace(bias=sigmoid.bias + by)) for by in nudges])
        return (others != best(sigmoid)).any(2).any(0)

    def batches(self) -> Iterator[Batch]:
        for rows, scores in self._scores.at_every_depth(self.selections()):
            yield Batch(f"a batch of {len(rows)}", rows, partial(self._run, rows, scores))

    def _run(self, rows: Tensor, scores: Sums) -> Sequence[Operand]:
        chosen = rows.new_full((len(rows), self._experts.per_token), -1, dtype=torch.int32)
        return chosen, self.kernels.route(scores, self._experts.normalise, chosen, self._sigmoid)

    def expected(self, rows: Tensor) -> Sequence[Expected]:
        scores = self._scores.totals[rows].double() + 0  # a GPU's sort may put -0 below 0
        chosen = best_experts(scores, self._experts.per_token, self._sigmoid)
        weights = expert_weights(chosen, self._experts.normalise, self._sigmoid, scores)
        return Expected(chosen.double()), Expected(weights, APPROXIMATION * weights)


class QuantiserProbe(Probe):
    """Each format has one definition, whose very bits its quantiser gives."""

    def __init__(self, kernels: CudaKernels, sizes: Sizes, inputs: int, dtype: torch.dtype) -> None:
        super().__init__(kernels, sizes)
        self._quantisers = quantisers(kernels.target, dtype)
        self._definitions = reference.QUANTISERS[dtype]
        rows = sizes.distinct_rows
        self._x = (self.randn(rows, inputs) * self.randn(rows, inputs).mul(3).exp()).bfloat16()

    def batches(self) -> Iterator[Batch]:
        rows = next(self.selections())
        yield Batch("weights and activations", rows, self._run)

    def _run(self) -> Sequence[Operand]:
        return [quantise(self._x).dequantise() for quantise in self._quantisers]

    def expected(self, rows: Tensor) -> Sequence[Expected]:
        defined = (quantise(self._x).dequantise() for quantise in self._definitions)
        return [Expected(values[rows].double()) for values in defined]
