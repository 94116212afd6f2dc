"""The trees of a model's long sums, which follow from the whole model and never from its ranks."""

import math
from dataclasses import dataclass, replace

import torch

from rollout_engine.arrays import ceil_div
from rollout_engine.kernels.quantised import QUANTISED, SIDE
from rollout_engine.kernels.sum_tree import SumTree
from rollout_engine.models.spec import ModelSpec

# Every leaf costs one device a little time, so the trees serve more ranks than a host has GPUs only
# where that needs few leaves, or leaves them wide.
FEW_RANKS = 12
WIDE_LEAF = 512

_BLOCK = 64  # a GPU multiplies 64 rows of weights and 64 inputs at a time
_ENOUGH_BLOCKS = 64  # of rows, times the leaves, for one token to keep a GPU's memory busy


@dataclass(frozen=True)
class SumTrees:
    qkv: SumTree
    router: SumTree
    recurrent_input: SumTree
    # Tensor parallelism cuts the rest, so each is one rank's part.
    recurrent_output: SumTree
    output: SumTree
    down: SumTree
    experts: SumTree

    @classmethod
    def of(cls, spec: ModelSpec, dtype: torch.dtype) -> "SumTrees":
        whole, rank, ranks = spec.part_of or (spec, 0, 1)
        shape, hidden, inner = whole.cache_shape, whole.hidden_size, whole.intermediate_size
        leaves, block = math.lcm(*tensor_parallel_sizes(whole, dtype)), _BLOCK
        head = whole.attended_dim
        if dtype in QUANTISED:
            block, head = SIDE, math.lcm(head, SIDE)
        feature = block if dtype in QUANTISED or inner >= block * leaves else 1
        experts = whole.experts.count if whole.experts else 0

        recurrent_inputs = recurrent_outputs = 0
        key_head = 1  # the outputs that come from one key head of a recurrent layer
        if recurrent := whole.recurrent_shape:
            recurrent_outputs = recurrent.value_features
            recurrent_inputs = recurrent.channels + recurrent_outputs
            key_head = recurrent_outputs // recurrent.key_heads
        if dtype in QUANTISED:
            key_head = math.lcm(key_head, SIDE)

        qkv_rows = shape.head_dim if whole.latent_heads else shape.qkv_features
        output = SumTree.with_leaves(leaves, shape.heads * whole.attended_dim, head)
        recurrent_output = SumTree.with_leaves(leaves, recurrent_outputs, key_head)
        down = SumTree.with_leaves(leaves, inner, feature)
        return cls(
            qkv=_split_for_few_rows(SumTree(hidden, block), qkv_rows),
            router=_split_for_few_rows(SumTree(hidden, _BLOCK), experts),
            recurrent_input=_split_for_few_rows(SumTree(hidden, block), recurrent_inputs),
            recurrent_output=_split_for_few_rows(recurrent_output, hidden).shard(rank, ranks),
            output=_split_for_few_rows(output, hidden).shard(rank, ranks),
            down=_split_for_few_rows(down, hidden).shard(rank, ranks),
            experts=SumTree.with_leaves(leaves, experts, 1).shard(rank, ranks),
        )


def tensor_parallel_sizes(spec: ModelSpec, dtype: torch.dtype) -> list[int]:
    """Those that cut the heads evenly, and quantised blocks not at all."""
    shape, sizes = spec.cache_shape, [1]
    for ranks in range(2, shape.heads + 1):
        if shape.heads % ranks or (shape.kv_heads % ranks and ranks % shape.kv_heads):
            continue
        if spec.recurrent_shape and spec.recurrent_shape.key_heads % ranks:
            continue
        queries = shape.heads // ranks * shape.head_dim
        keys = shape.kv_heads // min(ranks, shape.kv_heads) * shape.head_dim
        cuts_a_block = queries % SIDE or (keys % SIDE and shape.kv_heads > 1)
        if (ranks <= FEW_RANKS or queries >= WIDE_LEAF) and not (
            dtype in QUANTISED and cuts_a_block
        ):
            sizes.append(ranks)
    return sizes


def _split_for_few_rows(tree: SumTree, outputs: int) -> SumTree:
    """Split-K: a matrix with few outputs needs more leaves to give every multiprocessor work."""
    pieces, blocks = 1, ceil_div(outputs, _BLOCK) * tree.all_leaves
    while (
        blocks * pieces < _ENOUGH_BLOCKS and tree.size >= 2 * pieces * tree.all_leaves * WIDE_LEAF
    ):
        pieces *= 2
    return replace(tree, fanouts=(*tree.fanouts, pieces)) if pieces > 1 else tree
