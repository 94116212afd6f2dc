"""Gated DeltaNet: a recurrent sublayer, whose memory does not grow with a sequence's length."""

import numpy as np

from rollout_engine.cache.kinds import CacheKind
from rollout_engine.kernels.delta_rule import DeltaWeights, RecurrentShape
from rollout_engine.kernels.quantised import Operand
from rollout_engine.kernels.sum_tree import Sums, SumTree
from rollout_engine.layers.context import ForwardContext
from rollout_engine.layers.parameters import Parameters, scaled


class GatedDeltaNet:
    """`shape` has this rank's heads, whose values are `output_tree.terms`.

    If `interleaved`, as in Qwen3-Next, two modules hold the input projections, and their outputs
    come key head by key head. Otherwise four modules hold them, one kind of output after another.
    """

    takes_quantised = may_drop_rows = False
    cache_kind: CacheKind | None = None

    def __init__(
        self,
        parameters: Parameters,
        name: str,
        layer: int,
        shape: RecurrentShape,
        *,
        input_tree: SumTree,
        gate_tree: SumTree,
        output_tree: SumTree,
        eps: float,
        interleaved: bool,
    ) -> None:
        self._layer, ratio = layer, shape.value_heads // shape.key_heads
        values, rank, ranks = output_tree.terms, output_tree.rank, output_tree.ranks
        key_heads = range(rank * shape.key_heads, (rank + 1) * shape.key_heads)
        value_heads, keys = scaled(key_heads, ratio), scaled(key_heads, shape.key_dim)
        all_keys = shape.key_features * ranks
        channels = (keys, _shifted(keys, all_keys), _shifted(values, 2 * all_keys))

        self._columns = None
        if interleaved:
            widths = [shape.key_dim] * 2 + [ratio * shape.value_dim] * 2
            qkvz = {f"{name}.in_proj_qkvz": scaled(key_heads, sum(widths))}
            self._qkvz = parameters.column_parallel(qkvz, input_tree)
            ba = {f"{name}.in_proj_ba": scaled(value_heads, 2)}
            self._columns = [
                parameters.columns(*_parts_of_heads(shape.key_heads, each))
                for each in (widths, [ratio, ratio])
            ]
        else:
            self._qkvz = parameters.column_parallel(
                {f"{name}.in_proj_qkv": channels, f"{name}.in_proj_z": values}, input_tree
            )
            ba = {f"{name}.in_proj_b": value_heads, f"{name}.in_proj_a": value_heads}
        self._ba = parameters.column_parallel(ba, gate_tree, quantisable=False)
        self._weights = DeltaWeights(
            conv=parameters.convolution(f"{name}.conv1d", channels, shape.conv_size),
            a_log=parameters.precise_vector(f"{name}.A_log", value_heads),
            dt_bias=parameters.precise_vector(f"{name}.dt_bias", value_heads),
            norm=parameters.vector(f"{name}.norm", shape.value_dim),
            eps=eps,
        )
        self._output = parameters.row_parallel(f"{name}.out_proj", input_tree.size, output_tree)

    def forward(self, step: ForwardContext, x: Operand) -> Sums:
        assert step.states
        kernels = step.kernels
        qkvz, ba = step.linear(x, self._qkvz), step.linear(x, self._ba)
        if self._columns:
            qkvz = kernels.gather_columns([qkvz], self._columns[0])
            ba = kernels.gather_columns([ba], self._columns[1])
        y = step.states.gated_delta_rule(self._layer, qkvz, ba, self._weights)
        return step.row_parallel(y, self._output)


def _shifted(features: range, distance: int) -> range:
    return range(features.start + distance, features.stop + distance)


def _parts_of_heads(heads: int, widths: list[int]) -> list[np.ndarray]:
    """For each part, its columns in all the heads."""
    columns = np.arange(heads * sum(widths)).reshape(heads, -1)
    return np.split(columns, np.cumsum(widths[:-1]), axis=1)
