"""The layer that most decoders repeat: two sublayers, each behind a norm."""

from typing import Protocol

from torch import Tensor

from rollout_engine.cache.kinds import CacheKind
from rollout_engine.kernels.quantised import Operand
from rollout_engine.kernels.sum_tree import Sums
from rollout_engine.layers.context import ForwardContext
from rollout_engine.layers.parameters import Parameters


class Sublayer(Protocol):
    takes_quantised: bool
    """False if a matrix that is never quantised, such as a router, reads its input."""

    def forward(self, step: ForwardContext, x: Operand) -> Sums:
        """Its change to the residual, summed over the ranks."""


class TokenMixer(Sublayer, Protocol):
    """The sublayer that reads earlier tokens: attention, or a recurrence."""

    cache_kind: CacheKind | None  # None if it keeps no pages
    may_drop_rows: bool  # as in `DecoderLayer`


class PreNormBlock:
    """h += attention(norm(h)), and then h += mlp(norm(h))."""

    def __init__(
        self,
        parameters: Parameters,
        name: str,
        hidden: int,
        eps: float,
        attention: TokenMixer,
        mlp: Sublayer,
    ) -> None:
        self.attention, self.mlp, self._eps = attention, mlp, eps
        self.cache_kind, self.may_drop_rows = attention.cache_kind, attention.may_drop_rows
        self._norms = [
            parameters.norm(f"{name}.{module}", hidden)
            for module in ("input_layernorm", "post_attention_layernorm")
        ]

    def forward(self, step: ForwardContext, residual: Tensor, change: Sums | None) -> Sums:
        change = self._run(self.attention, self._norms[0], step, residual, change)
        return self._run(self.mlp, self._norms[1], step, residual, change)

    def _run(
        self,
        sublayer: Sublayer,
        weight: Tensor,
        step: ForwardContext,
        residual: Tensor,
        change: Sums | None,
    ) -> Sums:
        norm = step.kernels.norm_operand if sublayer.takes_quantised else step.kernels.add_rms_norm
        return sublayer.forward(step, norm(change, residual, weight, self._eps))
