"""The head, fused with its softmax: a run of rows goes to logits and on to its few results.

Logits outweigh all else in a pass. Only one run's exist at a time, and the backward pass turns them
into their own gradient in place.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollout_engine.errors import NumericalError
from rollout_engine.kernels.formats import Matrix, MatrixSpec
from rollout_engine.kernels.quantised import unquantised_dtype
from rollout_engine.kernels.training import LOGITS_AT_ONCE, TrainingKernels
from rollout_engine.sampling.metadata import DRAW, INVALID_TOKEN, Samples, SamplingMetadata
from rollout_engine.training.linear_products import PlainProducts
from rollout_engine.training.operations import Gradients, in_full_precision

_BLOCKS_IN_A_RUN = 64  # torch's temporaries are a block's size, and stay in the cache
_LOG_OF_ZERO = -110.0  # its exponential is 0 in fp32


@dataclass(frozen=True)
class Head:
    kernels: TrainingKernels
    spec: MatrixSpec
    inverse_temperature: float  # 0 for greedy rollouts, which report theirs at 1
    with_entropies: bool

    def score(
        self, weight: Tensor, hidden: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Each target's log-probability, and its row's entropy. `targets` is on the host."""
        logprobs, entropies = _FusedHead.apply(self, targets, hidden, weight)
        return logprobs, entropies if self.with_entropies else None

    @property
    def scale(self) -> float:
        return self.inverse_temperature or 1.0

    def runs(self, rows: int, share: int = 1) -> list[slice]:
        """Each has at most one `share` of the logits that may exist at once."""
        logits = LOGITS_AT_ONCE[self.kernels.forward.device.type] // share
        size = max(1, logits // sum(self.spec.parts))
        return [slice(first, first + size) for first in range(0, rows, size)]

    def matrix(self, weight: Tensor) -> Matrix:
        matrix = self.kernels.new_matrix(self.spec)
        matrix.write_rows(0, weight.detach())
        return matrix

    def logprobs(self, logits: Tensor, targets: Tensor) -> Tensor:
        """As the engine scores: the sampler is forced to take each target."""
        rows, nothing = np.zeros(len(targets), DRAW), np.zeros(0, np.int32)
        rows["inverse_temperature"] = self.inverse_temperature
        rows["top_p"] = rows["repetition_penalty"] = rows["try_reuse"] = 1
        rows["reuse_token"], rows["accept_threshold"] = targets.numpy(), -np.inf
        draws = SamplingMetadata(rows, {})
        samples = Samples.empty(draws)
        self.kernels.forward.sample(logits, draws, nothing, samples)
        if (samples.tokens == INVALID_TOKEN).any():
            raise NumericalError("the model's logits hold NaN or infinity; check its weights")
        return torch.tensor(samples.logprobs[:, 2], device=logits.device)

    def entropies(self, logits: Tensor) -> Tensor:
        blocks = (self._tempered(logits[rows]) for rows in self.runs(len(logits), _BLOCKS_IN_A_RUN))
        return -torch.cat([block.exp().mul_(block).sum(1) for block in blocks])

    def to_gradient(
        self, logits: Tensor, targets: Tensor, dlogprobs: Tensor, of_entropies: tuple[Tensor, ...]
    ) -> Tensor:
        """In place. `of_entropies` is their values and their gradients, if a loss used them."""
        scale = self.scale
        for rows in self.runs(len(logits), _BLOCKS_IN_A_RUN):
            tempered, factor = self._tempered(logits[rows]), dlogprobs[rows, None] * -scale
            probabilities = torch.exp(tempered, out=logits[rows])
            if of_entropies:
                entropies, dentropies = (tensor[rows, None] for tensor in of_entropies)
                factor = tempered.add_(entropies).mul_(dentropies * -scale).add_(factor)
            probabilities.mul_(factor)
        return logits.scatter_add_(1, targets[:, None], dlogprobs[:, None] * scale)

    def _tempered(self, logits: Tensor) -> Tensor:
        """Log-probabilities that stay finite at any temperature, so that 0 times one is 0."""
        if self.scale != 1:
            logits = (logits - logits.amax(1, keepdim=True)).mul_(self.scale)
        return logits.log_softmax(1).clamp_(min=_LOG_OF_ZERO)


class _FusedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, head: Head, targets: Tensor, hidden: Tensor, weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        x, matrix = hidden.detach().to(head.kernels.forward.operand_dtype), head.matrix(weight)
        logprobs, entropies = hidden.new_zeros(len(x)), hidden.new_zeros(len(x))
        # The first run is the largest. It goes last, and its logits are kept for the way back.
        context.runs = head.runs(len(x))
        for rows in reversed(context.runs):
            context.logits = None
            context.logits = head.kernels.linear(x[rows], matrix)
            logprobs[rows] = head.logprobs(context.logits, targets[rows])
            if head.with_entropies:
                entropies[rows] = head.entropies(context.logits)
        context.head, context.targets = head, targets.to(x.device)
        context.set_materialize_grads(False)
        context.save_for_backward(x, weight, entropies)
        return logprobs, entropies

    @staticmethod
    @in_full_precision
    def backward(context: Any, dlogprobs: Tensor | None, dentropies: Tensor | None) -> Gradients:
        head, (x, weight, entropies) = context.head, context.saved_tensors
        stored = unquantised_dtype(head.spec.weight_format.dtype)
        products = PlainProducts(stored, head.kernels.backward_dtype)
        if dlogprobs is None:
            dlogprobs = torch.zeros_like(entropies)
        logits, context.logits, matrix = context.logits, None, None
        needs_dx, needs_dweight = context.needs_input_grad[2:]
        dx, dweight = entropies.new_empty(x.shape) if needs_dx else None, None
        for rows in context.runs:
            if logits is None:
                matrix = matrix or head.matrix(weight)
                logits = head.kernels.linear(x[rows], matrix)
            of_entropies = () if dentropies is None else (entropies[rows], dentropies[rows])
            head.to_gradient(logits, context.targets[rows], dlogprobs[rows], of_entropies)
            if dx is not None:
                dx[rows] = products.input_gradient(logits, weight)
            if needs_dweight:
                dweight = products.add_weight_gradient(dweight, logits, x[rows])
            logits = None
        return None, None, dx, dweight
