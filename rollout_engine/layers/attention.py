"""Self-attention over the paged cache, with grouped queries and rotary positions."""

import numpy as np

from rollout_engine.cache.kinds import CacheKind, FullAttention, SlidingWindow
from rollout_engine.kernels.protocol import HeadNorm
from rollout_engine.kernels.quantised import Operand, plain
from rollout_engine.kernels.sum_tree import Sums, SumTree
from rollout_engine.layers.context import ForwardContext
from rollout_engine.layers.parameters import Parameters, scaled


class SelfAttention:
    """This rank has the query features `output_tree.terms`, and the KV features `keys`.

    If it is `gated`, each head's query is followed in `q_proj` by as many gates for its result.
    """

    takes_quantised = True

    def __init__(
        self,
        parameters: Parameters,
        name: str,
        layer: int,
        *,
        head_dim: int,
        keys: range,
        qkv_tree: SumTree,
        output_tree: SumTree,
        window: int | None,
        qkv_bias: bool,
        output_bias: bool,
        head_norm_eps: float | None,
        gated: bool = False,
    ) -> None:
        self._layer, self._window = layer, window
        self.cache_kind: CacheKind | None = SlidingWindow(window) if window else FullAttention()
        self.may_drop_rows = not gated
        queries = scaled(output_tree.terms, 2 if gated else 1)
        features = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        modules = {f"{name}.{module}": outputs for module, outputs in features.items()}
        self.qkv = parameters.column_parallel(modules, qkv_tree, qkv_bias)
        self._gate_columns = None
        if gated:
            pairs = np.arange(len(queries)).reshape(-1, 2, head_dim)
            keys_and_values = len(queries) + np.arange(2 * len(keys))
            self._qkv_columns = parameters.columns(pairs[:, 0], keys_and_values)
            self._gate_columns = parameters.columns(pairs[:, 1])
        self._head_norm = None
        if head_norm_eps is not None:
            self._head_norm = HeadNorm(
                parameters.norm(f"{name}.q_norm", head_dim),
                parameters.norm(f"{name}.k_norm", head_dim),
                head_norm_eps,
            )
        self._output = parameters.row_parallel(
            f"{name}.o_proj", qkv_tree.size, output_tree, output_bias
        )

    def forward(self, step: ForwardContext, x: Operand) -> Sums:
        kernels, gate = step.kernels, None
        qkv = step.linear(x, self.qkv)
        if self._gate_columns is not None:
            gate = kernels.gather_columns([qkv], self._gate_columns)
            qkv = kernels.gather_columns([qkv], self._qkv_columns)
        attended = step.cache.attention(self._layer, qkv, self._window, self._head_norm)
        if gate is not None:
            attended = kernels.gate_operand(plain(attended), gate)
        return step.row_parallel(attended, self._output)
