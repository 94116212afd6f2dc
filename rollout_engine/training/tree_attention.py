"""The engine's attention over a prefix tree, with its backward pass."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from rollout_engine.kernels.protocol import CacheShape, HeadNorm
from rollout_engine.kernels.quantised import Operand
from rollout_engine.kernels.reference import split_heads
from rollout_engine.kernels.sum_tree import Sums, summed
from rollout_engine.kernels.training import AttentionBackward, TrainingKernels
from rollout_engine.models.spec import ModelSpec
from rollout_engine.training.operations import record, select_rows, with_value
from rollout_engine.training.prefix_tree import PrefixTree


class TreeAttention:
    """For one pass. All layers with the same rope take turns in one layer's pages."""

    def __init__(self, spec: ModelSpec, tree: PrefixTree, kernels: TrainingKernels) -> None:
        shape, paged, device = spec.cache_shape, tree.in_pages(), kernels.forward.device
        self._ropes = shape.ropes or (0,) * shape.layers
        ropes = tuple(range(1 + len(spec.other_ropes)))
        shape = replace(shape, layers=len(ropes), ropes=ropes if spec.other_ropes else ())
        reached = (
            own.max() for own in (tree.mask.positions, tree.mask.rope_positions) if own is not None
        )
        rotary = spec.rotary_tables(int(max(reached)) + 1)
        self._cache = kernels.forward.new_cache(shape, paged.page_count, rotary)
        self._cache.plan(paged.layout)
        tables = (shape.rotary_of(rope, rotary).contiguous() for rope in ropes)
        plans = (kernels.plan_attention_backward(shape, table, tree.mask) for table in tables)
        self._backward = [partial(_gradients, kernels, shape, plan) for plan in plans]
        self._columns = shape.heads * shape.value_dim
        self._repeats_rows = len(paged.sources) > len(paged.originals)
        self._sources = torch.from_numpy(paged.sources).to(device)
        self._originals = torch.from_numpy(paged.originals).to(device)

    def attention(
        self, layer: int, qkv: Sums, window: int | None, norm: HeadNorm | None
    ) -> Operand:
        qkv, weights = summed(qkv), (norm.query, norm.key) if norm else ()
        rope = self._ropes[layer]
        backward = partial(self._backward[rope], window, norm.eps if norm else 0.0)
        stand_in = record(backward, self._columns, qkv, *weights)
        with torch.no_grad():
            value = self._attend(rope, qkv.detach(), window, norm)
        return with_value(stand_in, value)

    def _attend(self, rope: int, qkv: Tensor, window: int | None, norm: HeadNorm | None) -> Operand:
        if not self._repeats_rows:
            return self._cache.attention(rope, qkv, window, norm)
        y = self._cache.attention(rope, qkv.index_select(0, self._sources), window, norm)
        return select_rows([y], self._originals)


def _gradients(
    kernels: TrainingKernels,
    shape: CacheShape,
    backward: AttentionBackward,
    window: int | None,
    eps: float,
    qkv: Tensor,
    *norms_and_dy: Tensor,
) -> list[Tensor]:
    *norms, dy = norms_and_dy
    if not norms:
        return [backward(qkv, dy, window)]
    normed = torch.cat(split_heads(qkv, shape, HeadNorm(norms[0], norms[1], eps)), dim=1)
    gradients = [backward(normed.flatten(1), dy, window)]
    before, after = split_heads(qkv, shape, None), split_heads(gradients[0], shape, None)
    for x, gradient, weight in zip(before, after, norms, strict=False):
        dx, dweight = kernels.rms_norm_backward(
            x.flatten(0, 1), weight, eps, gradient.flatten(0, 1)
        )
        gradient.copy_(dx.view_as(gradient))
        gradients.append(dweight)
    return gradients
