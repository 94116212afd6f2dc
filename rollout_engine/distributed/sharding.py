"""A tensor-parallel rank's part of a model.

It has some of the heads, some features of every MLP, some whole experts, and some of the head's
vocabulary. The first three give partial sums, which are whole nodes of the model's sum trees.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch.nn import functional

from rollout_engine.arrays import ceil_div
from rollout_engine.errors import ArgumentError
from rollout_engine.kernels.quantised import QUANTISED, SIDE, Operand, Quantised, plain
from rollout_engine.layers.parameters import Parameter
from rollout_engine.models.config import ModelConfig
from rollout_engine.models.spec import PartOf
from rollout_engine.models.sum_trees import FEW_RANKS, WIDE_LEAF, SumTrees, tensor_parallel_sizes
from rollout_engine.weights.names import EMBEDDING, HEAD


@dataclass(frozen=True)
class Shard:
    whole: ModelConfig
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
    def model_config(self) -> ModelConfig:
        whole, shape = self.whole.spec, self.whole.spec.cache_shape
        trees, kv_heads = SumTrees.of(whole, self.whole.dtype), max(shape.kv_heads // self.ranks, 1)
        spec = replace(
            whole,
            cache_shape=replace(shape, heads=shape.heads // self.ranks, kv_heads=kv_heads),
            intermediate_size=len(trees.down.shard(self.rank, self.ranks).terms),
            part_of=PartOf(whole, self.rank, self.ranks),
        )
        return replace(self.whole, spec=spec, tied=False)

    def parts(self, name: str, whole: Operand) -> dict[str, Operand]:
        """What this rank stores of a whole tensor, by the names in its own config."""
        declared = self.model_config.parameters
        names = [name, HEAD] if name == EMBEDDING and self.whole.tied else [name]
        return {own: self._cut(declared[own], whole) for own in names if own in declared}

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
            return f"would cut through the blocks of {SIDE} weights that share a scale"
        down = SumTrees.of(spec, dtype).down
        if spec.route_shape[0] < shape.layers and ceil_div(down.size, down.unit) < ranks:
            blocks = f" in blocks of {SIDE}" if dtype in QUANTISED else ""
            return f"is too many to share the MLP's {down.size} features{blocks}"
        if spec.experts and spec.experts.count < ranks:
            return f"is more than the model's {spec.experts.count} experts"
        return None

    def _cut(self, parameter: Parameter, whole: Operand) -> Operand:
        if parameter.first_rank_only and self.rank:
            return torch.zeros_like(plain(whole))
        if parameter.split is None:
            return whole
        axis, [run] = parameter.split
        if isinstance(whole, Quantised):
            scales = whole.scales.narrow(axis, run.start // SIDE, ceil_div(len(run), SIDE))
            return replace(
                whole, codes=whole.codes.narrow(axis, run.start, len(run)), scales=scales
            )
        part = whole[run.start : run.stop] if axis == 0 else whole[:, run.start : run.stop]
        # Ranks exchange logits in equal parts, so the last part of the head ends in rows of zeros.
        missing = parameter.shape[0] - len(part)
        return functional.pad(part, (0, 0, 0, missing)) if missing else part
