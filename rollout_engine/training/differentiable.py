"""A back end that runs another's kernels on a trainer's tensors, and records them for autograd.

So the decoder, which is written once, is also the trainer's forward pass. Gradients travel in fp32.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from rollout_engine.cache.layout import AttentionMetadata
from rollout_engine.kernels.formats import MatrixSpec
from rollout_engine.kernels.protocol import (
    CacheShape,
    HeadNorm,
    Kernels,
    Matrix,
    Operations,
    TorchFunction,
)
from rollout_engine.kernels.quantised import FP8, Operand, Quantised, plain, unquantised_dtype
from rollout_engine.kernels.reference import (
    expert_result,
    expert_weights,
    results_in_turn,
    rotate,
    split_heads,
)
from rollout_engine.kernels.rounding import rounded
from rollout_engine.kernels.sum_tree import Sums, SumTree, weighted_sum
from rollout_engine.training.fp8_arithmetic import arithmetic_on
from rollout_engine.training.linear_products import Fp8Products, LinearProducts, PlainProducts
from rollout_engine.training.operations import AddNorm, KernelWithReferenceGrad, Linear, Stack


@dataclass(frozen=True)
class _Tracked(Quantised):
    """Codes have no gradient, so a tensor without memory stands for them in the graph."""

    stand_in: Tensor


@dataclass(eq=False)
class LiveMatrix:
    """Holds on to the trainer's tensors, by their first rows. They are packed as they are used."""

    spec: MatrixSpec
    weights: dict[int, Tensor] = field(default_factory=dict)
    biases: dict[int, Tensor] = field(default_factory=dict)

    def write_rows(self, first_row: int, rows: Operand) -> None:
        self.weights[first_row] = plain(rows)

    def write_bias(self, first_row: int, bias: Tensor) -> None:
        self.biases[first_row] = bias

    @property
    def parameters(self) -> list[Tensor]:
        return [tensors[row] for tensors in (self.weights, self.biases) for row in sorted(tensors)]


class Differentiable(Operations):
    def __init__(self, kernels: Kernels, dtype: torch.dtype, padding_id: int | None) -> None:
        self.kernels = kernels
        self.device = kernels.device
        self._padding_id = padding_id
        # bf16 keeps a GPU's backward pass on its tensor cores, and has the range that fp16 lacks.
        narrow = self.device.type == "cuda" and dtype != torch.float32
        self.backward_dtype = torch.bfloat16 if narrow else torch.float32
        self._packed: dict[object, tuple[Matrix, LiveMatrix]] = {}

    def new_matrix(self, spec: MatrixSpec) -> LiveMatrix:
        return LiveMatrix(spec)

    def wait(self) -> None:
        """Nothing has been copied."""

    def call(self, function: TorchFunction, x: Tensor, columns: int) -> Tensor:
        return self.kernels.call(function, x, columns)

    def free_buffers(self) -> None:
        self._packed.clear()

    def embed(self, tokens: Tensor, table: Matrix) -> Tensor:
        """A lookup has no arithmetic, so torch's has the engine's bits."""
        assert isinstance(table, LiveMatrix)
        rows = functional.embedding(tokens, table.weights[0], self._padding_id)
        return rounded(rows, table.spec.weight_format.dtype).float()

    def linear(self, x: Operand, matrix: Matrix) -> Tensor:
        return plain(self._multiply(self.kernels.linear, x, matrix))

    def linear_operand(self, x: Operand, matrix: Matrix) -> Operand:
        return self._multiply(self.kernels.linear_operand, x, matrix)

    def route(self, scores: Sums, normalise: bool, chosen: Tensor) -> Tensor:
        kernel = partial(self.kernels.route, normalise=normalise, chosen=chosen)
        weights: Tensor = KernelWithReferenceGrad.apply(
            kernel, partial(expert_weights, chosen, normalise), scores
        )
        return weights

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
        add_up = partial(self.kernels.add_expert_results, chosen=chosen, tree=tree)
        y: Tensor = KernelWithReferenceGrad.apply(add_up, weighted_sum, results, weights)
        # An exact zero puts idle experts in the graph: every rank must reduce the same gradients.
        idle = set(range(len(down))) - set(chosen.unique().tolist())
        matrices = (cast(LiveMatrix, half[e]) for e in sorted(idle) for half in (gate_up, down))
        return y - sum(weight[:0].sum() for matrix in matrices for weight in matrix.parameters)

    def add_rms_norm(self, x: Sums | None, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return plain(self._norm(self.kernels.add_rms_norm, x, residual, weight, eps))

    def norm_operand(self, x: Sums | None, residual: Tensor, weight: Tensor, eps: float) -> Operand:
        return self._norm(self.kernels.norm_operand, x, residual, weight, eps)

    def _norm(
        self,
        kernel: Callable[..., Operand],
        x: Sums | None,
        residual: Tensor,
        weight: Tensor,
        eps: float,
    ) -> Operand:
        call = _Call(partial(kernel, eps=eps))
        normed, total = AddNorm.apply(call, eps, x, residual, weight)
        residual.copy_(total)
        return call.tracked(normed)

    def _multiply(self, kernel: Callable[..., Operand], x: Operand, matrix: Matrix) -> Operand:
        assert isinstance(matrix, LiveMatrix)
        parts, dtype, gated = matrix.spec.parts, matrix.spec.weight_format.dtype, matrix.spec.gated
        # In int8, gradients pass straight through the quantisers, and meet the weights in bf16.
        products: LinearProducts = PlainProducts(unquantised_dtype(dtype), self.backward_dtype)
        if dtype == FP8:
            products = Fp8Products(arithmetic_on(self.device))
        node = x.stand_in if isinstance(x, _Tracked) else plain(x)
        values = x if isinstance(x, _Tracked) else node.detach().to(self.kernels.operand_dtype)
        call = _Call(lambda: kernel(values, self._pack(matrix)))
        stack = Stack(products, parts, gated)
        learns = any(weight.requires_grad for weight in matrix.weights.values())
        saved = products.save(values) if torch.is_grad_enabled() and (learns or gated) else ()
        return call.tracked(Linear.apply(call, stack, saved, node, *matrix.parameters))

    def _pack(self, live: LiveMatrix) -> Matrix:
        """Matrices of one shape take turns in one buffer, so the model is never copied whole."""
        key = (live.spec, bool(live.biases))
        matrix, packed_for = self._packed.get(key) or (self.kernels.new_matrix(live.spec), None)
        if packed_for is not live:
            for first_row, weight in live.weights.items():
                matrix.write_rows(first_row, weight.detach())
            for first_row, bias in live.biases.items():
                matrix.write_bias(first_row, bias.detach())
            self._packed[key] = matrix, live
        return matrix


class DifferentiableCache:
    """For one pass over whole sequences, laid end to end. All layers share one layer's pages."""

    def __init__(
        self, kernels: Differentiable, shape: CacheShape, rotary: Tensor, layout: AttentionMetadata
    ) -> None:
        self._cache = kernels.kernels.new_cache(replace(shape, layers=1), len(layout.pages), rotary)
        self._cache.plan(layout)
        self._definition = _Attention(
            shape,
            rotary[layout.positions].to(kernels.device),
            layout.segments["rows"].tolist(),
            kernels.kernels.kv_dtype,
            kernels.backward_dtype,
        )

    def attention(
        self, layer: int, qkv: Sums, window: int | None, norm: HeadNorm | None
    ) -> Operand:
        call = _Call(lambda *_: self._cache.attention(0, qkv, window, norm))
        definition = partial(self._definition, window, norm.eps if norm else 0.0)
        weights = (norm.query, norm.key) if norm else ()
        return call.tracked(KernelWithReferenceGrad.apply(call, definition, qkv, *weights))


@dataclass(frozen=True)
class _Attention:
    shape: CacheShape
    angles: Tensor
    lengths: list[int]
    stored: torch.dtype
    computed: torch.dtype

    def __call__(self, window: int | None, eps: float, qkv: Tensor, *norms: Tensor) -> Tensor:
        shape = self.shape
        q, k, v = split_heads(qkv, shape, HeadNorm(norms[0], norms[1], eps) if norms else None)
        k, v = (
            rounded(x, self.stored).repeat_interleave(shape.heads // shape.kv_heads, dim=1)
            for x in (rotate(k, self.angles), v)
        )
        pieces = (
            x.to(self.computed).transpose(0, 1)[None].split(self.lengths, dim=2)
            for x in (rotate(q, self.angles), k, v)
        )
        outputs = [_attend(q, k, v, window) for q, k, v in zip(*pieces, strict=True)]
        return torch.cat(outputs, dim=2)[0].transpose(0, 1).flatten(1).float()


def _attend(q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
    length = q.shape[2]
    if window is None or window >= length:
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    visible = q.new_ones((length, length), dtype=torch.bool).tril().triu(1 - window)
    return functional.scaled_dot_product_attention(q, k, v, visible)


class _Call:
    """One call of a kernel, whose result autograd sees in fp32."""

    def __init__(self, kernel: Callable[..., Operand]) -> None:
        self._kernel = kernel
        self._quantised: Quantised | None = None

    def __call__(self, *arguments: Any) -> Tensor:
        result = self._kernel(*arguments)
        if isinstance(result, Tensor):
            return result.float()
        self._quantised = result
        return result.scales.new_zeros(()).expand(result.codes.shape)

    def tracked(self, node: Tensor) -> Operand:
        result = self._quantised
        return _Tracked(result.codes, result.scales, result.tiling, node) if result else node
