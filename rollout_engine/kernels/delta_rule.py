"""The gated delta rule of Gated DeltaNet: its sizes, its weights, and its definition in torch.

Each value head has a matrix S of [key_dim, value_dim]. A token decays it, and then corrects what
it recalls for the token's key:

    S = decay * S
    delta = beta * (value - key @ S)
    S = S + outer(key, delta)
    output = query @ S

The fast back ends update S only once for each page of 16 tokens, counted from position 0. They keep
the key, the delta and the decay of each token in the page, and a token adds those of its page to
what it recalls from S. Prefill, decode and verification are then the same sums in the same order.
A decode step reads S and seldom writes it, and going back within a page costs nothing.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rollout_engine.cache.layout import PAGE_SIZE, pages_for

UNIT_EPS = 1e-6  # under the root, where a query or a key is scaled to length 1


@dataclass(frozen=True)
class RecurrentShape:
    layers: int
    key_heads: int
    value_heads: int  # consecutive ones share a query and a key
    key_dim: int
    value_dim: int
    conv_size: int  # the tokens that the convolution reads, the row's own included

    @property
    def key_features(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def value_features(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """Of the convolution: the queries, the keys and the values."""
        return 2 * self.key_features + self.value_features

    @property
    def floats_per_layer(self) -> int:
        """What a state takes in one layer, with each part padded to a multiple of 16."""
        inputs = (self.conv_size - 1 + PAGE_SIZE) * self.channels // self.key_heads
        per_key_head = _padded(inputs) + PAGE_SIZE * self.key_dim
        per_value_head = (self.key_dim + PAGE_SIZE) * _padded(self.value_dim) + PAGE_SIZE
        return self.key_heads * per_key_head + self.value_heads * per_value_head

    @property
    def state_bytes(self) -> int:
        """Of one sequence in all layers, whatever its length. States are always in fp32."""
        return 4 * self.layers * self.floats_per_layer


class DeltaWeights(NamedTuple):
    """All are in fp32."""

    conv: Tensor  # [conv_size, channels]. The last row multiplies the token's own inputs
    a_log: Tensor  # [value_heads]
    dt_bias: Tensor  # [value_heads]
    norm: Tensor  # [value_dim]
    eps: float


class DeltaInputs(NamedTuple):
    """Each is [rows, value_heads, ...]."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    betas: Tensor
    log_decays: Tensor


def delta_inputs(
    shape: RecurrentShape, weights: DeltaWeights, convolved: Tensor, ba: Tensor
) -> DeltaInputs:
    """From the convolution's sums, as [rows, channels]. `ba` has all the b, and then all the a."""
    sizes = [shape.key_features, shape.key_features, shape.value_features]
    q, k, v = functional.silu(convolved).split(sizes, dim=1)
    q, k = (
        _unit(x.unflatten(1, (shape.key_heads, -1))).repeat_interleave(
            shape.value_heads // shape.key_heads, dim=1
        )
        for x in (q, k)
    )
    b, a = ba.chunk(2, dim=1)
    log_decays = -weights.a_log.exp() * functional.softplus(a + weights.dt_bias)
    values = v.unflatten(1, (shape.value_heads, -1))
    return DeltaInputs(q * shape.key_dim**-0.5, k, values, b.sigmoid(), log_decays)


def convolve(inputs: Tensor, conv: Tensor) -> Tensor:
    """`inputs` starts with the conv_size - 1 rows that precede the first row of the result."""
    return (inputs.unfold(0, len(conv), 1) * conv.T).sum(2)


def recur(inputs: DeltaInputs, state: Tensor) -> tuple[Tensor, Tensor]:
    """A token at a time, from [value_heads, key_dim, value_dim]. Returns the last state too."""
    outputs = []
    for query, key, value, beta, log_decay in zip(*inputs, strict=True):
        state = state * log_decay.exp()[:, None, None]
        delta = beta[:, None] * (value - torch.einsum("hk,hkv->hv", key, state))
        state = state + key[:, :, None] * delta[:, None]
        outputs.append(torch.einsum("hk,hkv->hv", query, state))
    return torch.stack(outputs), state


def gated_norm(outputs: Tensor, z: Tensor, weights: DeltaWeights) -> Tensor:
    """[rows, value_heads, value_dim] -> [rows, value_features]"""
    normed = outputs * torch.rsqrt(outputs.square().mean(2, keepdim=True) + weights.eps)
    return (normed * weights.norm).flatten(1) * functional.silu(z)


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + UNIT_EPS)


def _padded(floats: int) -> int:
    return pages_for(floats) * PAGE_SIZE
