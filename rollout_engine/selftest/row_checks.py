"""The small operations that only some families have, against `reference`.

Each row must also have the same bits alone as in a batch.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from rollout_engine.kernels.formats import Epilogue, MatrixSpec, WeightFormat
from rollout_engine.kernels.protocol import Kernels
from rollout_engine.kernels.quantised import Operand, plain
from rollout_engine.kernels.reference import ReferenceKernels
from rollout_engine.kernels.routing import SigmoidRouting
from rollout_engine.kernels.sum_tree import SumTree
from rollout_engine.selftest.dense_checks import filled_matrix
from rollout_engine.selftest.subject import Figures, Subject, error_within, randn, require


def _compare(subject: Subject, kernels: Kernels, run: Callable[..., Operand], *xs: Tensor) -> float:
    """`run` takes a back end's kernels, and then the rows."""
    y = plain(run(kernels, *map(subject.put, xs))).clone()
    alone = plain(run(kernels, *(subject.put(x[-1:]) for x in xs)))
    require(alone.equal(y[-1:]), "a row alone has the bits it has in a batch")
    expected = plain(run(ReferenceKernels(), *(x.float() for x in xs)))
    return error_within(y, expected, 2e-5 + torch.finfo(y.dtype).eps)


def elementwise(subject: Subject, dtype: torch.dtype) -> Figures:
    kernels, (rows, size) = subject.kernels(dtype), (3, 1100) if subject.interpreted else (70, 4100)
    compare, (x, other) = partial(_compare, subject, kernels), randn(2, rows, size)
    sources = [x, randn(rows, 1, seed=1), randn(rows, 37, seed=2), other]
    columns, weight = randn(2 * size + 38).argsort()[::2].int(), randn(size, seed=3)
    table, tokens = x.to(dtype), torch.tensor([2, 0], dtype=torch.int32)
    scaled = kernels.embed(
        subject.put(tokens), filled_matrix(kernels, table.repeat(2, 1), None, False), 7.7
    )
    require(scaled.cpu().equal(table[tokens].float() * 7.7), "embeddings are scaled in fp32")
    gathered = kernels.gather_columns(list(map(subject.put, sources)), subject.put(columns))
    require(gathered.cpu().equal(torch.cat(sources, 1)[:, columns]), "columns are copied exactly")
    errors = [
        compare(lambda k, *xs: k.gate_operand(*xs), x.to(kernels.operand_dtype), 4 * other),
        compare(lambda k, *xs: k.add_shared_expert(*xs), x, other, sources[1]),
        compare(lambda k, a, b: k.add_shared_expert(a, b, None), x, other),
        compare(lambda k, a: k.rms_norm(a, weight.to(k.device), 1e-2), x),
    ]
    return {"error": max(errors)}


def products(subject: Subject, dtype: torch.dtype) -> Figures:
    """For each head, with GELU, and with one output. The last takes an input in fp32."""
    kernels, stored = subject.kernels(dtype), WeightFormat(dtype)
    rows, heads, outputs, inputs = (18, 2, 70, 75) if subject.interpreted else (300, 16, 512, 192)
    weights = (randn(heads, outputs, inputs) / inputs**0.5).to(dtype)
    x = randn(rows, heads * inputs, seed=1).to(subject.arithmetic(dtype))

    def per_head(kernels: Kernels, x: Tensor) -> Tensor:
        matrices = kernels.new_experts(heads, MatrixSpec((outputs,), SumTree(inputs), stored))
        for matrix, weight in zip(matrices, weights, strict=True):
            matrix.write_rows(0, weight)
        return kernels.linear_per_head(x, matrices)

    def linear(parts: tuple[int, ...], epilogue: Epilogue, kernels: Kernels, x: Tensor) -> Tensor:
        matrix = kernels.new_matrix(MatrixSpec(parts, SumTree(inputs), stored, epilogue))
        matrix.write_rows(0, weights[0, : sum(parts)])
        return kernels.linear(x, matrix)

    compare, head = partial(_compare, subject, kernels), x[:, :inputs].contiguous()
    errors = [
        compare(per_head, x),
        compare(per_head, x.float()),
        compare(partial(linear, (outputs // 2,) * 2, Epilogue.GEGLU), 2 * head),
        compare(partial(linear, (1,), Epilogue.NONE), head.float()),
    ]
    return {"error": max(errors)}


def sigmoid_routing(subject: Subject) -> Figures:
    kernels, errors = subject.kernels(torch.float32), []
    for experts, groups, best_groups, count, normalise in (
        (15, 3, 2, 7, False),
        (160, 1, 1, 8, True),
        (512, 8, 4, 10, True),
    ):
        # The first row has exact ties. In the others, rounding cannot change a choice.
        scores = randn(20, experts)[: 3 if subject.interpreted else None]
        scores[0], bias = 0, randn(experts, seed=1).round() / 4 - 1
        results = []
        for each in (kernels, ReferenceKernels()):
            sigmoid = SigmoidRouting(bias.to(each.device), groups, best_groups, 2.5)
            chosen = torch.zeros(len(scores), count, dtype=torch.int32, device=each.device)
            weights = each.route(scores.to(each.device), normalise, chosen, sigmoid)
            results.append((chosen.cpu(), weights))
        (got, weights), (expected, expected_weights) = results
        require(got.equal(expected), "the best experts of the best groups are chosen")
        errors.append(error_within(weights, expected_weights, 1e-6))

        scores[0, -1], scores[1], chosen = torch.nan, torch.nan, subject.put(got[:2])
        sigmoid = sigmoid._replace(bias=subject.put(bias))
        spoilt = kernels.route(subject.put(scores[:2]), normalise, chosen, sigmoid)
        real = all(len(set(row) & set(range(experts))) == count for row in chosen.tolist())
        require(spoilt.isnan().all() and real, "NaN reaches the weights alone")
    return {"error": max(errors)}
