"""A tensor-parallel rank's part of a model: some heads, and some features of every MLP.

The products that read those parts give partial sums, which the ranks add up.
"""

from dataclasses import dataclass, replace

import torch

from rollout_engine.errors import ArgumentError
from rollout_engine.kernels.fp8 import FP8, SIDE, Operand, Quantised
from rollout_engine.kernels.layout import ceil_div
from rollout_engine.models.blueprint import Blueprint
from rollout_engine.models.names import HEAD


@dataclass(frozen=True)
class Shard:
    whole: Blueprint
    rank: int
    ranks: int

    def __post_init__(self) -> None:
        shape, ranks = self.whole.spec.cache_shape, self.ranks
        if shape.heads % ranks or (shape.kv_heads % ranks and ranks % shape.kv_heads):
            raise ArgumentError(
                f"tensor_parallel_size={ranks} must divide the model's {shape.heads} heads, and "
                f"divide its {shape.kv_heads} key-value heads or be a multiple of them"
            )
        spec = self.whole.spec
        runs = [self._queries, self._keys]
        if spec.route_shape[0] < shape.layers:
            runs.append(self._features(spec.intermediate_size))
        if spec.experts:
            runs.append(self._features(spec.experts.intermediate_size))
        if self.whole.dtype == FP8 and any(run.start % SIDE for run in runs):
            raise ArgumentError(
                f"tensor_parallel_size={ranks} would cut through FP8's blocks of {SIDE} weights; "
                "use fewer ranks, or another dtype"
            )

    @property
    def blueprint(self) -> Blueprint:
        spec = self.whole.spec
        size = spec.cache_shape.head_dim
        heads = {"heads": len(self._queries) // size, "kv_heads": len(self._keys) // size}
        if experts := spec.experts:
            features = self._features(experts.intermediate_size)
            experts = replace(experts, intermediate_size=len(features))
        spec = replace(
            spec,
            cache_shape=replace(spec.cache_shape, **heads),
            intermediate_size=len(self._features(spec.intermediate_size)),
            experts=experts,
        )
        # Only the first rank samples, so the others need no head.
        return replace(self.whole, spec=spec, tied=self.whole.tied or self.rank > 0)

    def parts(self, name: str, whole: Operand) -> dict[str, Operand]:
        """What this rank stores of a whole tensor, by the names in its own blueprint."""
        return {} if name == HEAD and self.rank else {name: self._cut(name, whole)}

    def _cut(self, name: str, whole: Operand) -> Operand:
        module, kind = name.split(".")[-2:]
        rows = {"q_proj": self._queries, "k_proj": self._keys, "v_proj": self._keys}
        columns = {"o_proj": self._queries}
        if module in ("gate_proj", "up_proj"):
            rows[module] = self._features(self.whole.shapes[name][0])
        if module == "down_proj":
            columns[module] = self._features(self.whole.shapes[name][-1])
        if module in rows:
            return _narrowed(whole, 0, rows[module])
        if module in columns and kind == "weight":
            return _narrowed(whole, 1, columns[module])
        if module in columns and self.rank and isinstance(whole, torch.Tensor):
            return torch.zeros_like(whole)  # a bias goes into the sum once
        return whole

    @property
    def _queries(self) -> range:
        shape = self.whole.spec.cache_shape
        return self._share(shape.heads * shape.head_dim, shape.head_dim)

    @property
    def _keys(self) -> range:
        """Ranks that outnumber the key-value heads each hold a copy of one."""
        shape = self.whole.spec.cache_shape
        run = self._share(shape.kv_heads * shape.head_dim, shape.head_dim)
        return range(run.start, max(run.stop, run.start + shape.head_dim))

    def _features(self, size: int) -> range:
        return self._share(size, SIDE if size > SIDE * (self.ranks - 1) else 1)

    def _share(self, size: int, unit: int) -> range:
        units = ceil_div(size, unit)
        start, stop = (units * rank // self.ranks * unit for rank in (self.rank, self.rank + 1))
        return range(start, min(stop, size))


def _narrowed(whole: Operand, axis: int, run: range) -> Operand:
    if isinstance(whole, Quantised):
        scales = whole.scales.narrow(axis, run.start // SIDE, ceil_div(len(run), SIDE))
        return replace(whole, codes=whole.codes.narrow(axis, run.start, len(run)), scales=scales)
    return whole.narrow(axis, run.start, len(run))
