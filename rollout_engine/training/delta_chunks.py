"""The gated delta rule as matrix products over chunks of tokens, for autograd to go back through.

Within a chunk that starts from the state S, the deltas solve one triangular system:

    deltas = inverse @ (betas * (values - decayed keys @ S))

Only that product with S, and the next S, must wait for the chunk before. The sums are in another
order than the engine's, so this form gives gradients and never results.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rollout_engine.kernels.delta_rule import DeltaInputs


class Transitions(NamedTuple):
    """What chunks do to the states that they start from. Each is [chunks, heads, ...]."""

    deltas: Tensor  # [..., tokens, value_dim], for a state of zeros
    recalls: Tensor  # [..., tokens, key_dim]: times the state, it is what the deltas lose
    keys: Tensor  # [..., tokens, key_dim], decayed to the chunk's end
    decay: Tensor  # [..., 1, 1], of the whole chunk

    def apply(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """The deltas, and the states after the chunks."""
        deltas = self.deltas - self.recalls @ states
        return deltas, torch.addcmul(self.keys.mT @ deltas, self.decay, states)


class Chunks:
    def __init__(self, inputs: DeltaInputs) -> None:
        """`inputs` are [chunks, heads, tokens, ...]. Padding has a beta and a log decay of 0."""
        self._inputs, log_decays = inputs, inputs.log_decays[..., None]
        self._from_start = _decay(log_decays.cumsum(-2))
        # From token j to token i. Each has a sum of its own, since a difference of two running sums
        # would lose every weak decay that follows a strong one.
        steps = log_decays.expand(*log_decays.shape[:-1], log_decays.shape[-2]).tril(-1)
        self._between = _decay(steps.cumsum(-2)).tril()

    def transitions(self) -> Transitions:
        _, keys, values, betas, _ = self._inputs
        # Decays cancel along every chain of tokens, so the system is solved without them.
        overlaps = keys @ keys.mT * betas[..., None]
        inverse = torch.linalg.solve_triangular(
            overlaps, torch.diag_embed(betas), upper=False, unitriangular=True
        )
        return Transitions(
            deltas=(inverse * self._between) @ values,
            recalls=(inverse * self._from_start) @ keys,
            keys=keys * self._between[..., -1, :, None],
            decay=self._from_start[..., -1:, :],
        )

    def outputs(self, states: Tensor, deltas: Tensor) -> Tensor:
        """[chunks, heads, tokens, value_dim], from the states that the chunks start from."""
        queries, keys = self._inputs.queries, self._inputs.keys
        within = (queries @ keys.mT * self._between) @ deltas
        return torch.addcmul(within, self._from_start, queries @ states)


def _decay(logs: Tensor) -> Tensor:
    """Far below the type's precision it is 0, because a CPU multiplies denormals very slowly."""
    negligible = math.log(torch.finfo(logs.dtype).tiny) / 3
    return functional.threshold(logs, negligible, -math.inf).exp()
