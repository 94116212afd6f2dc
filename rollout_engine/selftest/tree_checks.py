"""A sum tree gives the same bits however programs and ranks share its leaves. One device plays
every rank in turn."""

from functools import partial

import torch
from torch import Tensor

from rollout_engine.kernels.formats import Matrix, MatrixSpec
from rollout_engine.kernels.protocol import Kernels
from rollout_engine.kernels.quantised import FP8, SIDE
from rollout_engine.kernels.reference import ReferenceKernels
from rollout_engine.kernels.sum_tree import PartialSums, SumTree, summed
from rollout_engine.selftest.subject import Figures, Subject, error_within, randn, require

# The twelve leaves of Qwen2.5-1.5B. Six ranks do not nest in them, and exchange leaves.
_LEAVES, _RANKS = 12, (1, 2, 4, 6)


def products(subject: Subject, dtype: torch.dtype, unit: int = SIDE) -> Figures:
    """The leaves have unequal lengths, and the first has a bias."""
    from rollout_engine.kernels.cuda import matmul
    from rollout_engine.kernels.cuda.matrix import CudaMatrix
    from rollout_engine.kernels.cuda.partial_sums import add_up

    kernels = subject.cuda_kernels(dtype)
    outputs, units, batches = (24, 14, (3,)) if subject.interpreted else (1536, 70, (1, 300, 2048))
    whole = SumTree.with_leaves(_LEAVES, units * unit, unit)
    weight, bias = randn(outputs, whole.size) / whole.size**0.5, randn(outputs, seed=1)
    x = randn(max(batches), whole.size, seed=2).to(kernels.operand_dtype)
    filled = partial(_filled, weight=weight, bias=bias, dtype=dtype)
    y = kernels.linear(subject.put(x), filled(kernels, whole))

    def nodes_of(tree: SumTree, matrix: Matrix, rows: int, depth: int) -> Tensor:
        assert isinstance(matrix, CudaMatrix)
        own = subject.put(x[:rows, tree.terms.start : tree.terms.stop].contiguous())
        operand = matrix.operand(kernels.target, own)
        return matmul.linear_parts(kernels.target, operand, matrix, depth).nodes

    for ranks in _RANKS:
        trees = [whole.shard(rank, ranks) for rank in range(ranks)]
        shards = [(tree, filled(kernels, tree)) for tree in trees]
        for rows in batches:
            for depth in matmul.depths_of(trees[0]):
                nodes = torch.cat([nodes_of(*shard, rows, depth) for shard in shards])
                total = add_up(kernels.target, PartialSums(nodes, whole.fanouts[:depth]))
                claim = f"{rows} rows on {ranks} ranks, cut at depth {depth}, have the same bits"
                require(total.equal(y[:rows]), claim)

    reference = ReferenceKernels()
    expected = reference.linear(x.float(), filled(reference, whole))
    # FP8 tensor cores keep only about 14 bits of a block's sum.
    return {"error": error_within(y, expected, 1e-2 if dtype == FP8 and subject.on_gpu else 2e-4)}


def experts(subject: Subject) -> Figures:
    from rollout_engine.kernels.cuda.partial_sums import add_up

    kernels, dtype = subject.cuda_kernels(torch.bfloat16), torch.bfloat16
    count, hidden, inner, rows = (13, 16, 8, 3) if subject.interpreted else (29, 2048, 768, 300)
    whole = SumTree.with_leaves(_LEAVES, count, 1)
    x = subject.put(randn(rows, hidden).to(dtype))
    chosen = x.new_zeros((rows, 4 if subject.interpreted else 8), dtype=torch.int32)
    weights = kernels.route(subject.put(randn(rows, count, seed=1)), True, chosen)
    first, second = randn(count, 2 * inner, hidden) / hidden**0.5, randn(count, hidden, inner)

    def mix(tree: SumTree) -> Tensor | PartialSums:
        gate_up = kernels.new_experts(
            len(tree.terms), MatrixSpec.of([inner, inner], hidden, dtype, True)
        )
        down = kernels.new_experts(len(tree.terms), MatrixSpec.of([hidden], inner, dtype, False))
        for index, expert in enumerate(tree.terms):
            gate_up[index].write_rows(0, first[expert])
            down[index].write_rows(0, second[expert])
        return kernels.mix(x, chosen, weights, gate_up, down, tree)

    y = summed(mix(whole))
    for ranks in (2, 6):
        parts = [mix(whole.shard(rank, ranks)) for rank in range(ranks)]
        sums = [part for part in parts if isinstance(part, PartialSums)]
        nodes = PartialSums(torch.cat([part.nodes for part in sums]), sums[0].fanouts)
        require(add_up(kernels.target, nodes).equal(y), f"{ranks} ranks have the bits of one")
    return {}


def _filled(
    kernels: Kernels, tree: SumTree, weight: Tensor, bias: Tensor, dtype: torch.dtype
) -> Matrix:
    terms = tree.terms
    matrix = kernels.new_matrix(MatrixSpec.of([len(weight)], len(terms), dtype, tree=tree))
    matrix.write_rows(0, weight[:, terms.start : terms.stop])
    matrix.write_bias(0, bias * (tree.rank == 0))
    return matrix
