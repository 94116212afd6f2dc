"""The native kernels around the products: against `reference`, and a row alone against a batch."""

import gc
from dataclasses import replace

import pytest
import torch
from test_kernels import filled_matrix, randn

from rollout_engine.kernels.cpu import CpuKernels
from rollout_engine.kernels.formats import Epilogue, MatrixSpec, named_dtype
from rollout_engine.kernels.reference import ReferenceKernels, gated
from rollout_engine.kernels.routing import SigmoidRouting


def columns_of(*indices):
    return torch.tensor(indices, dtype=torch.int32)


def check_row_wise(operation, *inputs, rounds_inputs=False, **tolerance):
    """`operation(kernels, *inputs)` is close to the reference's, with the same bits in any step."""
    whole = operation(CpuKernels(1, rounds_inputs=rounds_inputs), *inputs)
    expected = operation(ReferenceKernels(rounds_inputs=rounds_inputs), *inputs)
    torch.testing.assert_close(whole, expected, **tolerance)
    threaded = CpuKernels(5, rounds_inputs=rounds_inputs)
    for rows in (slice(None), slice(3, 4), slice(2, 9)):
        assert operation(threaded, *(x[rows] for x in inputs)).equal(whole[rows])


def head_matrices(kernels, weights):
    heads, outputs, inputs = weights.shape
    matrices = kernels.new_experts(heads, MatrixSpec.of([outputs], inputs, weights.dtype))
    for matrix, weight in zip(matrices, weights, strict=True):
        matrix.write_rows(0, weight)
    return matrices


def routed(kernels, scores, count, normalise, routing):
    """Each row's experts, and then their weights."""
    chosen = torch.empty(len(scores), count, dtype=torch.int32)
    weights = kernels.route(scores, normalise, chosen, routing)
    return torch.cat([chosen, weights], dim=1)


def test_the_embedding_is_scaled_after_it_is_widened(instruction_set):
    table, tokens, cpu = randn(45, 19).bfloat16(), columns_of(44, 0, 17, 17), CpuKernels(2)
    assert cpu.embed(tokens, filled_matrix(cpu, table), 4.36).equal(table[tokens].float() * 4.36)


@pytest.mark.parametrize("size", [1, 7, 203])
def test_the_norm_and_the_gates(instruction_set, size):
    x, other, weight = randn(11, size), 6 * randn(11, size, seed=1), randn(size, seed=2)
    other[0], other[1] = 1e4, -1e4
    gate = other[:, :1].contiguous()
    check_row_wise(lambda kernels, x: kernels.rms_norm(x, weight, 1e-3), x)
    check_row_wise(lambda kernels, *xs: kernels.gate_operand(*xs), x, other)
    check_row_wise(lambda kernels, *xs: kernels.add_shared_expert(*xs, None), x, other)
    check_row_wise(lambda kernels, *xs: kernels.add_shared_expert(*xs), x, other, gate)


@pytest.mark.parametrize(
    "columns",
    [
        [5],
        range(31),
        range(30, -1, -1),
        [*range(0, 31, 2), *range(1, 31, 2)],
        [3, 3, 3, 4, 6, 9, 10, 11, 0, 30],
        torch.randperm(31, generator=torch.Generator().manual_seed(0)).tolist(),
    ],
)
def test_gather_columns(columns):
    sources = [randn(11, width, seed=width) for width in (7, 1, 20, 3)]
    check_row_wise(
        lambda kernels, *xs: kernels.gather_columns(xs, columns_of(*columns)),
        *sources,
        atol=0,
        rtol=0,
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "rounded", "float16"])
@pytest.mark.parametrize(("heads", "outputs", "inputs"), [(1, 150, 37), (3, 5, 70), (7, 33, 2)])
def test_linear_per_head(isa, dtype, heads, outputs, inputs):
    stored, rounds = named_dtype(dtype.replace("rounded", "bfloat16")), dtype == "rounded"
    weights, x = (
        (randn(heads, outputs, inputs) / inputs**0.5).to(stored),
        randn(101, heads * inputs),
    )

    def product(kernels, x):
        return kernels.linear_per_head(x, head_matrices(kernels, weights))

    check_row_wise(product, x, rounds_inputs=rounds, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "rounded", "float16", "fp8", "int8"])
def test_geglu_gates_the_sums_of_the_plain_product(isa, dtype):
    cpu = CpuKernels(3, rounds_inputs=dtype == "rounded")
    spec = MatrixSpec.of([77, 77], 160, named_dtype(dtype.replace("rounded", "bfloat16")))
    plain, geglu = cpu.new_matrix(spec), cpu.new_matrix(replace(spec, epilogue=Epilogue.GEGLU))
    for matrix in (plain, geglu):
        for first in (0, 77):
            matrix.write_rows(first, randn(77, 160, seed=first) / 6)
    x = randn(30, 160, seed=1)
    y = cpu.linear(x, geglu)
    torch.testing.assert_close(y, gated(cpu.linear(x, plain).double(), Epilogue.GEGLU).float())
    assert cpu.linear(x[7:8], geglu).equal(y[7:8])


def test_geglu_survives_extreme_inputs(instruction_set):
    cpu, spec = CpuKernels(1), MatrixSpec.of([1, 1], 1, torch.float32)
    matrix = cpu.new_matrix(replace(spec, epilogue=Epilogue.GEGLU))
    matrix.write_rows(0, torch.ones(2, 1))
    x = torch.tensor([[-1e15], [-1e4], [-20.0], [0.0], [20.0], [1e4], [1e15]])
    assert cpu.linear(x, matrix).equal(x.relu() * x)


@pytest.mark.parametrize("normalise", [False, True])
@pytest.mark.parametrize(
    ("experts", "count", "groups", "best_groups"),
    [(1, 1, 1, 1), (7, 3, 1, 1), (15, 4, 5, 2), (6, 4, 3, 2), (6, 3, 3, 3), (256, 8, 8, 4)],
)
def test_sigmoid_routing(experts, count, groups, best_groups, normalise):
    routing = SigmoidRouting(randn(experts, seed=1) / 4, groups, best_groups, 2.5)
    scores = 2 * randn(40, experts)
    scores[0], scores[1] = -200, 200  # the bias alone decides, and the first row's sum is 0
    check_row_wise(lambda kernels, x: routed(kernels, x, count, normalise, routing), scores)


def test_ties_go_to_the_lowest_group_and_the_lowest_expert():
    routing = SigmoidRouting(torch.zeros(12), 4, 2, 1.0)
    scores = torch.tensor([[0.0, 0, 0, 1, 0, 1, 1, 1, 0, 0, 1, 1]])
    assert routed(CpuKernels(1), scores, 5, True, routing)[0, :5].tolist() == [3, 5, 6, 7, 4]


@pytest.mark.parametrize("normalise", [False, True])
def test_a_nan_in_any_score_reaches_the_weights(normalise):
    scores = randn(12, 12).fill_diagonal_(torch.nan)
    routing = SigmoidRouting(randn(12), 4, 2, 1.0)
    chosen, weights = routed(CpuKernels(1), scores, 3, normalise, routing).chunk(2, dim=1)
    assert weights.isnan().all()
    assert all(len(set(row) & set(range(12))) == 3 for row in chosen.tolist())


def test_a_capture_keeps_what_it_reads_and_equals_eager_calls():
    cpu = CpuKernels(3)

    def chain(x):
        """Nothing else holds its constants."""
        normed = cpu.rms_norm(x, randn(24), 1e-6)
        heads = cpu.linear_per_head(normed, head_matrices(cpu, randn(3, 8, 8)))
        routing = SigmoidRouting(randn(24), 4, 2, 1.5)
        gate = cpu.route(heads, False, torch.zeros(len(x), 1, dtype=torch.int32), routing)
        gathered = cpu.gather_columns([x, heads, normed], columns_of(*range(0, 72, 3)))
        return cpu.add_shared_expert(cpu.gate_operand(gathered, heads), normed, gate)

    replay = cpu.capture(chain, torch.zeros(40, 24))
    gc.collect(0)
    for rows in (40, 1, 7):
        x = randn(rows, 24, seed=rows)
        expected = chain(x)
        assert torch.from_numpy(replay(x.numpy())).equal(expected)


def test_bad_arguments_are_refused():
    cpu, x = CpuKernels(1), randn(2, 6)
    for column in (-1, 12):
        with pytest.raises(ValueError, match="outside the sources"):
            cpu.gather_columns([x, x], columns_of(0, column))
    with pytest.raises(ValueError, match="fewer rows"):
        cpu.gather_columns([x, x[:1]], columns_of(0))
    with pytest.raises(ValueError, match="columns"):
        cpu.gate_operand(x, randn(2, 5))
    with pytest.raises(ValueError, match="columns"):
        cpu.add_shared_expert(x, x, x)
    with pytest.raises(ValueError, match="columns"):
        cpu.linear_per_head(x, head_matrices(cpu, randn(2, 4, 4)))
    with pytest.raises(ValueError, match="do not fit each other"):
        cpu.linear_per_head(x, [filled_matrix(cpu, randn(outputs, 3)) for outputs in (4, 5)])
    with pytest.raises(ValueError, match="neither gated nor quantised"):
        cpu.linear_per_head(x, [filled_matrix(cpu, randn(4, 6), gated=True)])
    for biases, groups, best, named in (
        (5, 1, 1, "one bias"),
        (6, 2, 3, "best_groups"),
        (6, 0, 0, "best_groups"),
        (6, 4, 2, "equal groups"),
        (6, 6, 2, "two or more"),
    ):
        with pytest.raises(ValueError, match=named):
            routed(cpu, x, 2, True, SigmoidRouting(randn(biases), groups, best, 1.0))
