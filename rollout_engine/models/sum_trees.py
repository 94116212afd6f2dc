"""The trees of a model's long sums, which follow from the whole model and never from its ranks."""

import math
from collections.abc import Iterator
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
_LATENT_LEAF = 256  # Kimi K2 has 64 heads of 128 values, and can need the memory of 32 GPUs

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
    sizes = range(1, spec.cache_shape.heads + 1)
    return [ranks for ranks in sizes if not obstacle_in_heads(spec, dtype, ranks)]


def obstacle_in_heads(spec: ModelSpec, dtype: torch.dtype, ranks: int) -> str | None:
    """Why so many ranks cannot share the heads, as the rest of a sentence about their number."""
    shape, recurrent = spec.cache_shape, spec.recurrent_shape
    if shape.heads % ranks or (shape.kv_heads % ranks and ranks % shape.kv_heads):
        keys = f", and divide its {shape.kv_heads} key-value heads or be a multiple of them"
        return f"must divide the model's {shape.heads} heads{'' if shape.latent else keys}"
    if recurrent and recurrent.key_heads % ranks:
        return f"must divide the {recurrent.key_heads} key heads of the model's recurrent layers"
    least, kind = (_LATENT_LEAF, "value") if shape.latent else (WIDE_LEAF, "query")
    if ranks > FEW_RANKS and shape.heads // ranks * spec.attended_dim < least:
        return f"is over {FEW_RANKS}, which needs {least} {kind} features for each rank"
    if ranks > 1 and dtype in QUANTISED and any(n % SIDE for n in _cut_features(spec, ranks)):
        return f"would cut through the blocks of {SIDE} weights that share a scale"
    return None


def _cut_features(spec: ModelSpec, ranks: int) -> Iterator[int]:
    """How many a rank has of each kind of feature that is cut by heads in a quantised matrix."""
    shape, heads = spec.cache_shape, spec.cache_shape.heads // ranks
    yield heads * spec.attended_dim
    if spec.latent_heads:
        yield heads * (spec.latent_heads.nope_dim + shape.rotary_dim)
    if shape.kv_heads > 1:
        yield max(shape.kv_heads // ranks, 1) * shape.head_dim
    if recurrent := spec.recurrent_shape:
        yield recurrent.key_features // ranks
        yield recurrent.value_features // ranks


def _split_for_few_rows(tree: SumTree, outputs: int) -> SumTree:
    """Split-K: a matrix with few outputs needs more leaves to give every multiprocessor work."""
    pieces, blocks = 1, ceil_div(outputs, _BLOCK) * tree.all_leaves
    while (
        blocks * pieces < _ENOUGH_BLOCKS and tree.size >= 2 * pieces * tree.all_leaves * WIDE_LEAF
    ):
        pieces *= 2
    return replace(tree, fanouts=(*tree.fanouts, pieces)) if pieces > 1 else tree
