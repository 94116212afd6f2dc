"""A tensor-parallel rank's part of a model.

It has some of the heads, some features of every MLP, some whole experts, and some of the head's
vocabulary. The first three give partial sums, which are whole nodes of the model's sum trees.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from rollout_engine.errors import ArgumentError
from rollout_engine.kernels.fp8 import FP8, SIDE, Operand, Quantised
from rollout_engine.kernels.layout import ceil_div
from rollout_engine.models.blueprint import Blueprint
from rollout_engine.models.names import EMBEDDING, HEAD
from rollout_engine.models.spec import PartOf
from rollout_engine.models.sum_trees import FEW_RANKS, WIDE_LEAF, SumTrees, tensor_parallel_sizes


@dataclass(frozen=True)
class Shard:
    whole: Blueprint
    rank: int
    ranks: int

    def __post_init__(self) -> None:
        if obstacle := self._obstacle(self.ranks):
            sizes = tensor_parallel_sizes(self.whole.spec, self.whole.dtype)
            allowed = ", ".join(str(size) for size in sizes if not self._obstacle(size))
            raise ArgumentError(
                f"tensor_parallel_size={self.ranks} {obstacle}; this model allows {allowed}"
            )

    @cached_property
    def blueprint(self) -> Blueprint:
        spec = self.whole.spec
        size = spec.cache_shape.head_dim
        heads = {"heads": len(self._queries) // size, "kv_heads": len(self._keys) // size}
        spec = replace(
            spec,
            cache_shape=replace(spec.cache_shape, **heads),
            intermediate_size=len(self._features),
            part_of=PartOf(spec, self.rank, self.ranks),
        )
        return replace(self.whole, spec=spec, tied=False)

    def parts(self, name: str, whole: Operand) -> dict[str, Operand]:
        """What this rank stores of a whole tensor, by the names in its own blueprint."""
        if name == HEAD:
            return {HEAD: self._of_head(whole)}
        if name == EMBEDDING and self.whole.tied:
            return {EMBEDDING: whole, HEAD: self._of_head(whole)}
        if ".experts." in name:
            return {name: whole} if name in self.blueprint.shapes else {}
        return {name: self._cut(name, whole)}

    def _obstacle(self, ranks: int) -> str | None:
        spec, dtype = self.whole.spec, self.whole.dtype
        shape = spec.cache_shape
        if shape.heads % ranks or (shape.kv_heads % ranks and ranks % shape.kv_heads):
            return (
                f"must divide the model's {shape.heads} heads, and divide its {shape.kv_heads} "
                "key-value heads or be a multiple of them"
            )
        if ranks not in tensor_parallel_sizes(spec, torch.bfloat16):
            return f"is over {FEW_RANKS}, which needs {WIDE_LEAF} query features for each rank"
        if ranks not in tensor_parallel_sizes(spec, dtype):
            return f"would cut through FP8's blocks of {SIDE} weights"
        down = SumTrees.of(spec, dtype).down
        if spec.route_shape[0] < shape.layers and ceil_div(down.size, down.unit) < ranks:
            blocks = f" in FP8's blocks of {SIDE}" if dtype == FP8 else ""
            return f"is too many to share the MLP's {down.size} features{blocks}"
        if spec.experts and spec.experts.count < ranks:
            return f"is more than the model's {spec.experts.count} experts"
        return None

    def _cut(self, name: str, whole: Operand) -> Operand:
        module, kind = name.split(".")[-2:]
        rows = {"q_proj": self._queries, "k_proj": self._keys, "v_proj": self._keys}
        rows |= {"gate_proj": self._features, "up_proj": self._features}
        columns = {"o_proj": self._queries, "down_proj": self._features}
        if module in rows:
            return _narrowed(whole, 0, rows[module])
        if module in columns and kind == "weight":
            return _narrowed(whole, 1, columns[module])
        if module in columns and self.rank and isinstance(whole, Tensor):
            return torch.zeros_like(whole)  # a bias goes into the sum once
        return whole

    def _of_head(self, whole: Operand) -> Tensor:
        """Ranks exchange logits in equal parts, so the last part ends in rows of zeros."""
        rows = self.blueprint.spec.head_rows
        table = whole if isinstance(whole, Tensor) else whole.dequantise()
        own = table[self.rank * rows : (self.rank + 1) * rows]
        return own if len(own) == rows else functional.pad(own, (0, 0, 0, rows - len(own)))

    @cached_property
    def _trees(self) -> SumTrees:
        return SumTrees.of(self.whole.spec, self.whole.dtype)

    @cached_property
    def _queries(self) -> range:
        return self._trees.output.shard(self.rank, self.ranks).terms

    @cached_property
    def _features(self) -> range:
        return self._trees.down.shard(self.rank, self.ranks).terms

    @cached_property
    def _keys(self) -> range:
        """Ranks that outnumber the key-value heads each hold a copy of one."""
        shape = self.whole.spec.cache_shape
        first, count = shape.kv_heads * self.rank // self.ranks, shape.kv_heads // self.ranks
        return range(first * shape.head_dim, (first + max(count, 1)) * shape.head_dim)


def _narrowed(whole: Operand, axis: int, run: range) -> Operand:
    if isinstance(whole, Quantised):
        scales = whole.scales.narrow(axis, run.start // SIDE, ceil_div(len(run), SIDE))
        return replace(whole, codes=whole.codes.narrow(axis, run.start, len(run)), scales=scales)
    return whole.narrow(axis, run.start, len(run))
