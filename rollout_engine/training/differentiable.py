"""A back end that runs another's kernels on a trainer's tensors, and records them for autograd.

So the decoder, which is written once, is also the trainer's forward pass. Gradients travel in fp32.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from rollout_engine.kernels.formats import Epilogue, MatrixSpec
from rollout_engine.kernels.protocol import Matrix, Operations, TorchFunction
from rollout_engine.kernels.quantised import FP8, Operand, plain, unquantised_dtype
from rollout_engine.kernels.reference import expert_result, results_in_turn
from rollout_engine.kernels.rounding import rounded
from rollout_engine.kernels.routing import SigmoidRouting, expert_weights
from rollout_engine.kernels.sum_tree import Sums, SumTree, summed, weighted_sum
from rollout_engine.kernels.training import TrainingKernels
from rollout_engine.training.fp8_arithmetic import arithmetic_on
from rollout_engine.training.linear_products import Fp8Products, LinearProducts, PlainProducts
from rollout_engine.training.live_weights import LiveWeight
from rollout_engine.training.operations import (
    Linear,
    Stack,
    Tracked,
    derivative_of,
    record,
    with_value,
)
from rollout_engine.training.routing import OWN_CHOICE, LayerRouting


@dataclass(eq=False)
class LiveMatrix:
    """Holds on to the trainer's tensors, by their first rows."""

    spec: MatrixSpec
    weights: dict[int, LiveWeight] = field(default_factory=dict)
    biases: dict[int, Tensor] = field(default_factory=dict)

    def write_rows(self, first_row: int, rows: Operand | LiveWeight) -> None:
        assert isinstance(rows, LiveWeight)
        self.weights[first_row] = rows

    def write_bias(self, first_row: int, bias: Tensor) -> None:
        self.biases[first_row] = bias

    @property
    def parameters(self) -> list[Tensor | None]:
        """As `Linear` takes them."""
        return [
            tensor
            for row, weight in self.weights.items()
            for tensor in (weight.value, self.biases.get(row), weight.lora_a, weight.lora_b)
        ]

    @property
    def learners(self) -> list[Tensor]:
        present = (tensor for tensor in self.parameters if tensor is not None)
        return [tensor for tensor in present if tensor.requires_grad and torch.is_grad_enabled()]

    def for_kernels(self, kernels: TrainingKernels) -> Matrix:
        """Without its epilogue, since the backward pass needs the sums that go into that."""
        matrix = kernels.new_matrix(replace(self.spec, epilogue=Epilogue.NONE))
        for first_row, weight in self.weights.items():
            matrix.write_rows(first_row, weight.value.detach())
        for first_row, bias in self.biases.items():
            matrix.write_bias(first_row, bias.detach())
        return matrix


class Differentiable(Operations):
    def __init__(
        self,
        kernels: TrainingKernels,
        routing: LayerRouting | None = None,
        padding_id: int | None = None,
    ) -> None:
        self._kernels, self._forward = kernels, kernels.forward
        self.device = kernels.forward.device
        self._routing, self._padding_id = routing or LayerRouting(), padding_id

    def new_matrix(self, spec: MatrixSpec) -> LiveMatrix:
        return LiveMatrix(spec)

    def wait(self) -> None:
        """Nothing has been copied."""

    def call(self, function: TorchFunction, x: Tensor, columns: int) -> Tensor:
        return self._forward.call(function, x, columns)

    def embed(self, tokens: Tensor, table: Matrix, scale: float = 1.0) -> Tensor:
        """A lookup has no arithmetic, so torch's has the engine's bits."""
        assert isinstance(table, LiveMatrix)
        rows = functional.embedding(tokens, table.weights[0].value, self._padding_id)
        return rounded(rows, table.spec.weight_format.dtype).float()

    def linear(self, x: Operand, matrix: Matrix) -> Tensor:
        return plain(self.linear_operand(x, matrix))

    def linear_operand(self, x: Operand, matrix: Matrix) -> Operand:
        assert isinstance(matrix, LiveMatrix)
        sums = self._multiply(x, matrix)
        return self._swiglu(sums) if matrix.spec.gated else sums

    def route(
        self, scores: Sums, normalise: bool, chosen: Tensor, sigmoid: SigmoidRouting | None = None
    ) -> Tensor:
        scores, replayed = summed(scores), self._routing.replayed
        weights = self._forward.route(scores.detach(), normalise, chosen)
        self._routing.measure_load(scores, chosen)
        definition = partial(expert_weights, chosen, normalise, sigmoid)
        if replayed is not None:  # where it agrees with the router, the kernel's bits stay
            differs = ((replayed != chosen) & (replayed != OWN_CHOICE)).any(1, keepdim=True)
            chosen.copy_(replayed.where(differs, chosen))
            weights = definition(scores.detach()).where(differs, weights)
        stand_in = record(derivative_of(definition), chosen.shape[1], scores)
        return plain(with_value(stand_in, weights))

    def mix(
        self,
        x: Tensor,
        chosen: Tensor,
        weights: Tensor,
        gate_up: Sequence[Matrix],
        down: Sequence[Matrix],
        tree: SumTree | None = None,
    ) -> Tensor:
        tree = tree or SumTree(len(down))
        results = results_in_turn(partial(expert_result, self, gate_up, down), x, chosen)
        stand_in = record(derivative_of(weighted_sum), x.shape[1], results, weights)
        total = self._forward.add_expert_results(results.detach(), weights.detach(), chosen, tree)
        # An exact zero puts idle experts in the graph: every rank must reduce the same gradients.
        idle = set(range(len(down))) - set(chosen.unique().tolist())
        matrices = (cast(LiveMatrix, half[e]) for e in sorted(idle) for half in (gate_up, down))
        zero = sum(tensor[:0].sum() for matrix in matrices for tensor in matrix.learners)
        return plain(with_value(stand_in, total)) - zero

    def add_rms_norm(self, x: Sums | None, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return plain(self._norm(self._forward.add_rms_norm, x, residual, weight, eps))

    def norm_operand(self, x: Sums | None, residual: Tensor, weight: Tensor, eps: float) -> Operand:
        return self._norm(self._forward.norm_operand, x, residual, weight, eps)

    def _norm(
        self,
        kernel: Callable[..., Operand],
        x: Sums | None,
        residual: Tensor,
        weight: Tensor,
        eps: float,
    ) -> Operand:
        """One addition has the same bits in torch as in the kernel."""
        if x is not None:
            residual.add_(summed(x))
        total, backward = residual.clone(), self._kernels.rms_norm_backward
        stand_in = record(lambda x, w, dy: backward(x, w, eps, dy), len(weight), total, weight)
        return with_value(stand_in, kernel(None, total.detach(), weight.detach(), eps))

    def _swiglu(self, halves: Tensor) -> Operand:
        kernels, columns = self._kernels, halves.shape[1] // 2
        stand_in = record(
            lambda saved, dy: [kernels.swiglu_backward(saved, dy)],
            columns,
            halves,
            saved_dtype=kernels.backward_dtype,
        )
        return with_value(stand_in, kernels.swiglu(halves.detach()))

    def _multiply(self, x: Operand, matrix: LiveMatrix) -> Tensor:
        kernels, dtype = self._kernels, matrix.spec.weight_format.dtype
        # In int8, gradients pass straight through the quantisers, and meet the weights in bf16.
        products: LinearProducts = PlainProducts(unquantised_dtype(dtype), kernels.backward_dtype)
        if dtype == FP8:
            products = Fp8Products(arithmetic_on(self.device))
        node = x.stand_in if isinstance(x, Tracked) else plain(x)
        values = x if isinstance(x, Tracked) else node.detach().to(self._forward.operand_dtype)
        saved = products.save(values) if matrix.learners else ()
        stack = Stack(
            products, matrix.spec.parts, [w.for_backward for w in matrix.weights.values()]
        )
        stand_in = Linear.apply(stack, saved, node, *matrix.parameters)
        return plain(with_value(stand_in, kernels.linear(values, matrix.for_kernels(kernels))))
