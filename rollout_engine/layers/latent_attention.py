"""Multi-head latent attention (MLA), always in its absorbed form.

`kv_b_proj` would expand a token's latent into a key and a value for every head. Its key half is
applied to the queries instead, and its value half to attention's result. All heads then read one
cached vector for each token: the key's rotary part, followed by the latent. The expanded form is
cheaper in a long prefill, but it rounds differently, so a token's bits would depend on its step.
"""

from dataclasses import dataclass

import numpy as np

from rollout_engine.cache.kinds import CacheKind, FullAttention
from rollout_engine.kernels.protocol import CacheShape
from rollout_engine.kernels.quantised import Operand, plain
from rollout_engine.kernels.sum_tree import Sums, SumTree
from rollout_engine.layers.context import ForwardContext
from rollout_engine.layers.parameters import Parameters, scaled

_NORM_EPS = 1e-6  # transformers does not take it from the config


@dataclass(frozen=True)
class LatentHeads:
    """The sizes that the cache does not see."""

    query_rank: int | None  # None if the queries are projected in one step
    nope_dim: int  # of the part of a query that is not rotated
    value_dim: int
    interleaved: bool  # rope pairs neighbouring dimensions


class LatentAttention:
    """This rank has the heads whose values are `output_tree.terms`, and every token's latent."""

    takes_quantised = may_drop_rows = True

    def __init__(
        self,
        parameters: Parameters,
        name: str,
        layer: int,
        shape: CacheShape,
        sizes: LatentHeads,
        input_tree: SumTree,
        output_tree: SumTree,
    ) -> None:
        self._layer = layer
        self.cache_kind: CacheKind | None = FullAttention()
        rank, rope, nope = shape.value_dim, shape.rotary_dim, sizes.nope_dim
        first_head = output_tree.terms.start // sizes.value_dim
        heads = range(first_head, first_head + shape.heads)
        queries = scaled(heads, nope + rope)

        first = {f"{name}.q_proj": queries}
        self._query_up = None
        if query_rank := sizes.query_rank:
            first = {f"{name}.q_a_proj": range(query_rank)}
            self._query_columns = parameters.columns(np.arange(query_rank))
            self._query_norm = parameters.norm(f"{name}.q_a_layernorm", query_rank)
            self._query_up = parameters.column_parallel(
                {f"{name}.q_b_proj": queries}, SumTree(query_rank)
            )
        self._down = parameters.column_parallel(
            first | {f"{name}.kv_a_proj_with_mqa": range(rank + rope)}, input_tree
        )
        self._latent_norm = parameters.norm(f"{name}.kv_a_layernorm", rank)
        self._key_up, self._value_up = parameters.absorbed(
            f"{name}.kv_b_proj", heads, nope, sizes.value_dim, rank
        )
        self._output = parameters.row_parallel(f"{name}.o_proj", input_tree.size, output_tree)

        # The columns of what `forward` joins: `down`, the latent, the absorbed queries, and the
        # queries if they are not the start of `down`.
        latent_at = query_rank or len(queries)
        joined = np.arange(latent_at + rank + rope + rank + len(heads) * rank + len(queries))
        _, key_rope, latent, absorbed, last = np.split(
            joined, np.cumsum([latent_at + rank, rope, rank, len(heads) * rank])
        )
        own_queries = np.arange(len(queries)).reshape(len(heads), -1)
        query_rope = own_queries[:, nope:] + (last[0] if query_rank else 0)
        halves = np.arange(rope).reshape(-1, 2).T.ravel() if sizes.interleaved else np.arange(rope)
        self._latent_columns = parameters.columns(latent_at + np.arange(rank))
        self._nope_columns = parameters.columns(own_queries[:, :nope])
        self._qkv_columns = parameters.columns(
            np.hstack([query_rope[:, halves], absorbed.reshape(len(heads), -1)]),
            key_rope[halves],
            latent,
        )

    def forward(self, step: ForwardContext, x: Operand) -> Sums:
        kernels, gather = step.kernels, step.kernels.gather_columns
        queries = down = step.linear(x, self._down)
        if self._query_up:
            compressed = gather([down], self._query_columns)
            x = kernels.norm_operand(None, compressed, self._query_norm, _NORM_EPS)
            queries = step.linear(x, self._query_up)
        latent = gather([down], self._latent_columns)
        latent = kernels.rms_norm(latent, self._latent_norm, _NORM_EPS)
        absorbed = kernels.linear_per_head(gather([queries], self._nope_columns), self._key_up)
        parts = [down, latent, absorbed, queries] if self._query_up else [down, latent, absorbed]
        attended = step.cache.attention(self._layer, gather(parts, self._qkv_columns), None, None)
        values = kernels.linear_per_head(plain(attended), self._value_up)
        return step.row_parallel(values, self._output)
