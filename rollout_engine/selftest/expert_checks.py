"""Routing and the fused experts: against `reference`, against plain products, in other batches."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from rollout_engine.kernels.formats import Matrix, MatrixSpec
from rollout_engine.kernels.protocol import Kernels
from rollout_engine.kernels.quantised import INT8, QUANTISED
from rollout_engine.kernels.reference import ReferenceKernels, expert_result, results_in_turn
from rollout_engine.kernels.sum_tree import SumTree, summed
from rollout_engine.selftest.subject import Figures, Subject, error_within, randn, require


def experts(subject: Subject, dtype: torch.dtype) -> Figures:
    count, per_token, hidden, inner, rows = (
        (3, 2, 60, 133, 40) if subject.interpreted else (30, 8, 2048, 768, 300)
    )
    if dtype == INT8:  # it takes whole runs of 32
        hidden, inner = hidden + -hidden % 32, inner + -inner % 32
    kernels, reference = subject.kernels(dtype), ReferenceKernels()
    x, scores = randn(rows, hidden).to(kernels.operand_dtype), randn(rows, count, seed=1)
    scores[0], scores[1:, 1] = 0, -9  # ties, and an expert with one row
    for normalise in (False, True):
        chosen, weights = _routed(kernels, subject.put(scores), per_token, normalise)
        expected = _routed(reference, scores, per_token, normalise)
        require(chosen.cpu().equal(expected[0]), "the best experts are chosen, ties to the lowest")
        error_within(weights, expected[1], 1e-6)
    scores[:2, -1], scores[1] = torch.nan, torch.nan
    spoilt = _routed(kernels, subject.put(scores[:2]), per_token, True)
    require(spoilt[1].isnan().all() and spoilt[0].max() < count, "NaN reaches the weights alone")

    first = [[randn(inner, hidden, seed=s) / hidden**0.5 for s in (e, ~e)] for e in range(count)]
    second = [[randn(hidden, inner, seed=count + e) / inner**0.5] for e in range(count)]
    gate_up, down = (_filled(kernels, w, dtype, fused=True) for w in (first, second))
    on_device = subject.put(x)
    tree = SumTree.with_leaves(6, count, 1)
    y = summed(kernels.mix(on_device, chosen, weights, gate_up, down, tree))
    for part in (slice(0, 1), slice(7, 24)):
        alone = kernels.mix(on_device[part], chosen[part], weights[part], gate_up, down, tree)
        require(summed(alone).equal(y[part]), "rows have the bits that they have in a larger batch")

    gate_up, down = (_filled(kernels, w, dtype, fused=False) for w in (first, second))
    results = results_in_turn(partial(expert_result, kernels, gate_up, down), on_device, chosen)
    in_turn = kernels.add_expert_results(results, weights, chosen, tree)
    require(in_turn.equal(y), "fusing changes no bit, which exact mode relies on")
    gate_up, down = (_filled(reference, w, dtype, fused=True) for w in (first, second))
    # The inner activations are rounded, and if they are quantised a rare one takes the next code.
    tolerance = 0.05 if dtype in QUANTISED else 2e-4 + 2 * torch.finfo(x.dtype).eps
    return {"error": error_within(y, reference.mix(x.float(), *expected, gate_up, down), tolerance)}


def _routed(kernels: Kernels, scores: Tensor, count: int, normalise: bool) -> tuple[Tensor, Tensor]:
    chosen = scores.new_zeros((len(scores), count), dtype=torch.int32)
    return chosen, kernels.route(scores, normalise, chosen)


def _filled(
    kernels: Kernels, weights: list[list[Tensor]], dtype: torch.dtype, fused: bool
) -> Sequence[Matrix]:
    rows, inputs = weights[0][0].shape
    spec = MatrixSpec.of([rows] * len(weights[0]), inputs, dtype, len(weights[0]) == 2)
    matrices = (
        kernels.new_experts(len(weights), spec)
        if fused
        else [kernels.new_matrix(spec) for _ in weights]
    )
    for matrix, parts in zip(matrices, weights, strict=True):
        for index, part in enumerate(parts):
            matrix.write_rows(index * rows, part)
    return matrices
