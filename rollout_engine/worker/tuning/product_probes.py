"""Probes of what reads a matrix: a product, the embedding and a mixture of experts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from rollout_engine.kernels import int8
from rollout_engine.kernels.formats import Epilogue, MatrixSpec, WeightFormat
from rollout_engine.kernels.protocol import Kernels
from rollout_engine.kernels.quantised import FP8, INT8, QUANTISED, SIDE, Operand
from rollout_engine.kernels.quantised import spread as spread_scales
from rollout_engine.kernels.sum_tree import SumTree
from rollout_engine.kernels.training import TrainingKernels
from rollout_engine.layers.feed_forward import Experts
from rollout_engine.worker.tuning.probe import Batch, Probe, Sizes, batch_of
from rollout_engine.worker.tuning.random_matrix import RandomMatrix
from rollout_engine.worker.tuning.sums import SumsShape, added_up
from rollout_engine.worker.tuning.tolerances import Expected, storage_error, sum_error

_TF32_UNIT = 2.0**-10


@dataclass(frozen=True)
class MatrixShape:
    parts: tuple[int, ...]
    tree: SumTree  # over its inputs
    dtype: torch.dtype
    epilogue: Epilogue = Epilogue.NONE
    bias: bool = False
    most_rows: int | None = None  # that it is ever given at once
    input_in_fp32: bool = False

    @property
    def gated(self) -> bool:
        return self.epilogue is not Epilogue.NONE

    @property
    def spec(self) -> MatrixSpec:
        return MatrixSpec(self.parts, self.tree, WeightFormat.of(self.dtype), self.epilogue)

    def goes_to_cublas(self, batch_invariant: bool) -> bool:
        return not batch_invariant and self.dtype not in QUANTISED

    def sums(self, batch_invariant: bool) -> SumsShape:
        if self.goes_to_cublas(batch_invariant):
            return SumsShape(sum(self.parts), (), self.dtype)
        return SumsShape(sum(self.parts), self.tree.fanouts, torch.float32)


class ProductProbe(Probe):
    def __init__(
        self, kernels: Kernels, sizes: Sizes, shape: MatrixShape, batch_invariant: bool
    ) -> None:
        super().__init__(kernels, sizes)
        self._shape, self._by_cublas = shape, shape.goes_to_cublas(batch_invariant)
        inputs = len(shape.tree.terms)
        self._weights = RandomMatrix(shape.parts, inputs, shape.dtype, self.device)
        self._matrix = kernels.new_matrix(shape.spec)
        self._weights.write(self._matrix)
        self._bias = None
        if shape.bias:  # it goes into a sum once, so the ranks after the first hold zeros
            self._bias = self.randn(sum(shape.parts)) * (shape.tree.rank == 0)
            self._matrix.write_bias(0, self._bias)
        x = _activations(self, inputs)
        self._x = x.float() if shape.input_in_fp32 else x

    def batches(self) -> Iterator[Batch]:
        for rows in self.selections(self._shape.most_rows):
            yield batch_of(rows, partial(self._run, self._x[rows]))

    def _run(self, x: Tensor) -> Operand:
        if self._shape.gated:
            return self.kernels.linear_operand(x, self._matrix)
        return added_up(self.kernels.linear_parts(x, self._matrix), self._shape.tree.ranks)

    def expected(self, rows: Tensor) -> Sequence[Expected]:
        sums = self._sums(rows)
        return [sums.gated(self._shape.epilogue) if self._shape.gated else sums]

    def _sums(self, rows: Tensor) -> Expected:
        # cuBLAS may round its partial sums to the weights' type, or use TF32.
        unit = max(torch.finfo(self._shape.dtype).eps, _TF32_UNIT) if self._by_cublas else 0
        return self._weights.product(self._x[rows], self._bias, 4 * unit)


class ExactProductProbe(ProductProbe):
    """The first batch is the engine's. Exact mode's kernels must then give its bits."""

    def __init__(self, kernels: TrainingKernels, sizes: Sizes, shape: MatrixShape) -> None:
        super().__init__(kernels.forward, sizes, shape, batch_invariant=True)
        spec = MatrixSpec.of(shape.parts, len(shape.tree.terms), shape.dtype, tree=shape.tree)
        self._training, self._modules = kernels, kernels.new_matrix(spec)
        for (first_row, weight), rows in zip(self._weights.whole_parts(), shape.parts, strict=True):
            self._modules.write_rows(first_row, weight)
            if self._bias is not None:
                self._modules.write_bias(first_row, self._bias[first_row : first_row + rows])

    def batches(self) -> Iterator[Batch]:
        yield next(super().batches())
        for rows in self.selections(self._shape.most_rows):
            batch = batch_of(rows, partial(self._run_modules, self._x[rows]))
            yield replace(batch, description=f"{batch.description} in exact mode")

    def _run_modules(self, x: Tensor) -> Operand:
        sums = self._training.linear(x, self._modules)
        return self._training.swiglu(sums, self._shape.epilogue) if self._shape.gated else sums


class HeadProductsProbe(Probe):
    def __init__(
        self, kernels: Kernels, sizes: Sizes, heads: int, spec: MatrixSpec, input_dtype: torch.dtype
    ) -> None:
        super().__init__(kernels, sizes)
        self._matrices, dtype = kernels.new_experts(heads, spec), spec.weight_format.dtype
        self._weights = [
            RandomMatrix(spec.parts, spec.inputs, dtype, self.device, seed=1 + head)
            for head in range(heads)
        ]
        for weights, matrix in zip(self._weights, self._matrices, strict=True):
            weights.write(matrix)
        self._x = self.randn(sizes.distinct_rows, heads * spec.inputs).to(input_dtype)

    def batches(self) -> Iterator[Batch]:
        for rows in self.selections():
            run = partial(self.kernels.linear_per_head, self._x[rows], self._matrices)
            yield batch_of(rows, run)

    def expected(self, rows: Tensor) -> Sequence[Expected]:
        heads = self._x[rows].to(self.kernels.operand_dtype).chunk(len(self._weights), dim=1)
        products = list(map(RandomMatrix.multiply, self._weights, heads))
        values, spread = (torch.cat(each, dim=1) for each in zip(*products, strict=True))
        return [Expected(values, sum_error(self._weights[0].inputs) * (spread + values.abs()))]


class EmbeddingProbe(Probe):
    def __init__(
        self, kernels: Kernels, sizes: Sizes, vocabulary: int, hidden: int, scale: float
    ) -> None:
        super().__init__(kernels, sizes)
        self._scale = scale
        self._weights = RandomMatrix([vocabulary], hidden, kernels.operand_dtype, self.device)
        self._table = kernels.new_matrix(MatrixSpec.of([vocabulary], hidden, kernels.operand_dtype))
        self._weights.write(self._table)
        self._tokens = self.randint(vocabulary, sizes.distinct_rows)
        self._tokens[0], self._tokens[-1] = 0, vocabulary - 1

    def batches(self) -> Iterator[Batch]:
        for rows in self.selections():
            tokens = self._tokens[rows].int()
            yield batch_of(rows, partial(self.kernels.embed, tokens, self._table, self._scale))

    def expected(self, rows: Tensor) -> Sequence[Expected]:
        return [Expected((self._weights.rows(self._tokens[rows]).float() * self._scale).double())]


class ExpertsProbe(Probe):
    """Rows choose among all experts, and those in `tree.terms` are here."""

    def __init__(
        self,
        kernels: Kernels,
        sizes: Sizes,
        experts: Experts,
        tree: SumTree,
        hidden: int,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(kernels, sizes)
        self._tree, self._dtype = tree, dtype
        count, inner = len(tree.terms), experts.intermediate_size
        self._gate_up = kernels.new_experts(
            count, MatrixSpec.of([inner, inner], hidden, dtype, True)
        )
        self._down = kernels.new_experts(count, MatrixSpec.of([hidden], inner, dtype, False))
        self._weights = {}
        for index, gate_up, down in zip(tree.terms, self._gate_up, self._down, strict=True):
            first = RandomMatrix([inner, inner], hidden, dtype, self.device, seed=1 + 2 * index)
            second = RandomMatrix([hidden], inner, dtype, self.device, seed=2 + 2 * index)
            first.write(gate_up)
            second.write(down)
            self._weights[index] = first, second
        self._x = _activations(self, hidden)
        best = self.randn(sizes.distinct_rows, experts.count).topk(experts.per_token)
        self._chosen, self._shares = best.indices.int(), best.values.softmax(1)
        self._all_expected: Expected | None = None

    def batches(self) -> Iterator[Batch]:
        for rows in self.selections():
            routed = self._x[rows], self._chosen[rows], self._shares[rows]
            yield batch_of(rows, partial(self._run, *routed))

    def _run(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        sums = self.kernels.mix(x, chosen, shares, self._gate_up, self._down, self._tree)
        return added_up(sums, self._tree.ranks)

    def expected(self, rows: Tensor) -> Sequence[Expected]:
        every = self._all_expected = self._all_expected or self._mixed()
        assert every.tolerance is not None
        return [Expected(every.values[rows], every.tolerance[rows])]

    def _mixed(self) -> Expected:
        values, variances = (torch.zeros_like(self._x, dtype=torch.float64) for _ in range(2))
        for index in self._weights:
            share = (self._shares * (self._chosen == index)).sum(1, keepdim=True)
            result = self._second_sums(index, self._first_sums(index).gated())
            assert result.tolerance is not None
            error = result.tolerance + storage_error(result.values, self.kernels.operand_dtype)
            values += share * result.values
            variances += (share * error).square()
        return Expected(values, variances.sqrt())

    def _first_sums(self, index: int) -> Expected:
        return self._weights[index][0].product(self._x)

    def _second_sums(self, index: int, inner: Expected) -> Expected:
        assert inner.tolerance is not None
        second = self._weights[index][1]
        operand, error = _as_multiplied(inner.values, inner.tolerance, self._dtype)
        result, spread = second.multiply(operand)
        own = sum_error(second.inputs, self._dtype == FP8) * (spread + result.abs())
        # The errors of the inner values meet weights of random signs, so they add as squares.
        # Twice the root is over seven standard deviations.
        _, inherited = second.multiply(error)
        return Expected(result, own + 2 * inherited)


def _as_multiplied(values: Tensor, tolerance: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """What weights of `dtype` meet of a kernel's results, and the tolerance of that."""
    if dtype != INT8:
        return values, tolerance + storage_error(values, dtype)
    # The rotation spreads each error over its run, and a code may then be the next one.
    rotated, error = (
        int8.quantise_activations(values),
        tolerance + storage_error(values, torch.bfloat16),
    )
    of_runs = error.square().unflatten(1, (-1, int8.RUN)).mean(2).sqrt()
    step = spread_scales(rotated.scales, rotated.tiling, values.shape)
    return rotated.dequantise(), of_runs.repeat_interleave(int8.RUN, 1) + step


def _activations(probe: Probe, inputs: int) -> Tensor:
    """Their sizes differ between rows and between FP8's groups, so that a wrong scale shows."""
    rows = probe.sizes.distinct_rows
    sizes = probe.randn(rows, inputs // SIDE + 1).mul(0.5).exp().repeat_interleave(SIDE, 1)
    return (probe.randn(rows, inputs) * sizes[:, :inputs]).to(probe.kernels.operand_dtype)
