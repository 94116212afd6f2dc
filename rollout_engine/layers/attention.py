"""Self-attention over the paged cache, with grouped queries and rotary positions."""

from rollout_engine.cache.kinds import CacheKind, FullAttention, SlidingWindow
from rollout_engine.kernels.protocol import Attention, HeadNorm, Operations
from rollout_engine.kernels.quantised import Operand
from rollout_engine.kernels.sum_tree import Sums, SumTree
from rollout_engine.layers.parameters import Parameters


class SelfAttention:
    """This rank has the query features `output_tree.terms`, and the KV features `keys`."""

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
    ) -> None:
        self._layer, self._window = layer, window
        self.cache_kind: CacheKind = SlidingWindow(window) if window else FullAttention()
        features = {"q_proj": output_tree.terms, "k_proj": keys, "v_proj": keys}
        modules = {f"{name}.{module}": outputs for module, outputs in features.items()}
        self.qkv = parameters.column_parallel(modules, qkv_tree, qkv_bias)
        self._head_norm = None
        if head_norm_eps is not None:
            self._head_norm = HeadNorm(
                parameters.vector(f"{name}.q_norm", head_dim),
                parameters.vector(f"{name}.k_norm", head_dim),
                head_norm_eps,
            )
        self._output = parameters.row_parallel(
            f"{name}.o_proj", qkv_tree.size, output_tree, output_bias
        )

    def forward(self, kernels: Operations, cache: Attention, x: Operand) -> Sums:
        qkv = kernels.linear_parts(x, self.qkv)
        attended = cache.attention(self._layer, qkv, self._window, self._head_norm)
        return kernels.linear_parts(attended, self._output)
