"""A back end that runs another's kernels on a trainer's tensors, and records them for autograd.

So the decoder, which is written once, is also the trainer's forward pass. Gradients travel in fp32.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

from torch import Tensor
from torch.nn import functional

from rollout_engine.kernels.formats import Epilogue, Matrix, MatrixSpec
from rollout_engine.kernels.protocol import Operations, TorchFunction
from rollout_engine.kernels.quantised import FP8, Operand, plain, unquantised_dtype
from rollout_engine.kernels.reference import expert_result, results_in_turn
from rollout_engine.kernels.rounding import rounded
from rollout_engine.kernels.routing import SigmoidRouting, expert_weights
from rollout_engine.kernels.sum_tree import Sums, SumTree, summed, weighted_sum
from rollout_engine.kernels.training import TrainingKernels
from rollout_engine.training.fp8_arithmetic import arithmetic_on
from rollout_engine.training.linear_products import Fp8Products, LinearProducts, PlainProducts
from rollout_engine.training.live_matrices import LiveMatrix
from rollout_engine.training.operations import (
    Linear,
    LinearPerHead,
    Stack,
    Tracked,
    derivative_of,
    record,
    record_linear,
    with_value,
)
from rollout_engine.training.routing import OWN_CHOICE, LayerRouting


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
        """A lookup and one multiplication have the same bits in torch as in the kernel."""
        assert isinstance(table, LiveMatrix)
        rows = functional.embedding(tokens, table.weights[0].value, self._padding_id)
        return rounded(rows, table.spec.weight_format.dtype).float() * scale

    def linear(self, x: Operand, matrix: Matrix) -> Tensor:
        return plain(self.linear_operand(x, matrix))

    def linear_operand(self, x: Operand, matrix: Matrix) -> Operand:
        assert isinstance(matrix, LiveMatrix)
        sums = self._multiply(x, matrix)
        return self._swiglu(sums, matrix.spec.epilogue) if matrix.spec.gated else sums

    def linear_per_head(self, x: Tensor, matrices: Sequence[Matrix]) -> Tensor:
        """The first matrix has the weights of all heads, as `LiveParameters` writes them."""
        first = cast(LiveMatrix, matrices[0])
        weight, spec = first.weights[0], first.spec
        products = PlainProducts(spec.weight_format.dtype, self._kernels.backward_dtype)
        stand_in = LinearPerHead.apply(products, weight.for_backward, x, weight.value)
        heads = self._forward.new_experts(len(matrices), spec)
        for head, rows in zip(heads, weight.value.detach(), strict=True):
            head.write_rows(0, rows)
        return plain(with_value(stand_in, self._forward.linear_per_head(x.detach(), heads)))

    def gather_columns(self, sources: Sequence[Sums], columns: Tensor) -> Tensor:
        tensors = list(map(summed, sources))
        widths = [tensor.shape[1] for tensor in tensors]
        stand_in = record_linear(partial(_scatter_columns, columns, widths), len(columns), *tensors)
        value = self._forward.gather_columns([tensor.detach() for tensor in tensors], columns)
        return plain(with_value(stand_in, value))

    def gate_operand(self, x: Tensor, gate: Tensor) -> Operand:
        stand_in = record(derivative_of(_gated), x.shape[1], x, gate)
        return with_value(stand_in, self._forward.gate_operand(x.detach(), gate.detach()))

    def route(
        self, scores: Sums, normalise: bool, chosen: Tensor, sigmoid: SigmoidRouting | None = None
    ) -> Tensor:
        scores, replayed = summed(scores), self._routing.replayed
        weights = self._forward.route(scores.detach(), normalise, chosen, sigmoid)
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

    def add_shared_expert(self, mixed: Sums, shared: Sums, gate: Sums | None) -> Tensor:
        mixed, shared = summed(mixed), summed(shared)
        columns, term = mixed.shape[1], shared
        if gate is not None:
            term = record(derivative_of(_gated), columns, shared, summed(gate))
            gate = summed(gate).detach()
        stand_in = record_linear(lambda dy: [dy, dy], columns, mixed, term)
        value = self._forward.add_shared_expert(mixed.detach(), shared.detach(), gate)
        return plain(with_value(stand_in, value))

    def rms_norm(self, x: Sums, weight: Tensor, eps: float) -> Tensor:
        return plain(self._norm(self._forward.rms_norm, summed(x), weight, eps))

    def add_rms_norm(self, x: Sums | None, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        kernel = partial(self._forward.add_rms_norm, None)
        return plain(self._norm(kernel, _added(x, residual), weight, eps))

    def norm_operand(self, x: Sums | None, residual: Tensor, weight: Tensor, eps: float) -> Operand:
        kernel = partial(self._forward.norm_operand, None)
        return self._norm(kernel, _added(x, residual), weight, eps)

    def _norm(
        self, kernel: Callable[..., Operand], x: Tensor, weight: Tensor, eps: float
    ) -> Operand:
        backward = self._kernels.rms_norm_backward
        stand_in = record(lambda x, w, dy: backward(x, w, eps, dy), len(weight), x, weight)
        return with_value(stand_in, kernel(x.detach(), weight.detach(), eps))

    def _swiglu(self, halves: Tensor, epilogue: Epilogue) -> Operand:
        kernels, columns = self._kernels, halves.shape[1] // 2
        stand_in = record(
            lambda saved, dy: [kernels.swiglu_backward(saved, dy, epilogue)],
            columns,
            halves,
            saved_dtype=kernels.backward_dtype,
        )
        return with_value(stand_in, kernels.swiglu(halves.detach(), epilogue))

    def _multiply(self, x: Operand, matrix: LiveMatrix) -> Tensor:
        kernels, dtype = self._kernels, matrix.spec.weight_format.dtype
        # In int8, gradients pass straight through the quantisers, and meet the weights in bf16.
        products: LinearProducts = PlainProducts(unquantised_dtype(dtype), kernels.backward_dtype)
        if dtype == FP8:
            products = Fp8Products(arithmetic_on(self.device))
        node = x.stand_in if isinstance(x, Tracked) else plain(x)
        values = kept = x if isinstance(x, Tracked) else node.detach()
        if dtype != FP8:
            kept = plain(values).to(self._forward.operand_dtype)
        if not matrix.spec.weight_format.quantised:  # a quantiser takes its input unrounded
            values = kept
        saved = products.save(kept) if matrix.learners else ()
        weights = matrix.weights.values()
        stack = Stack(
            products,
            matrix.spec.parts,
            [weight.for_backward for weight in weights],
            [weight.lora.scale if weight.lora else 0.0 for weight in weights],
        )
        stand_in = Linear.apply(stack, saved, node, *matrix.parameters)
        return plain(with_value(stand_in, matrix.multiply(kernels, values)))


def _added(x: Sums | None, residual: Tensor) -> Tensor:
    """One addition has the same bits in torch as in the kernel. The graph keeps the copy."""
    if x is not None:
        residual.add_(summed(x))
    return residual.clone()


def _gated(x: Tensor, gate: Tensor) -> Tensor:
    return x * gate.sigmoid()


def _scatter_columns(columns: Tensor, widths: list[int], dy: Tensor) -> Sequence[Tensor]:
    joined = dy.new_zeros((len(dy), sum(widths)))
    return joined.scatter_add_(1, columns.long().expand_as(dy), dy).split_with_sizes(widths, dim=1)
