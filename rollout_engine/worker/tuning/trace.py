"""Finds what a model asks of the kernels, by running its forward pass on shapes alone."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from rollout_engine.kernels.delta_rule import DeltaWeights
from rollout_engine.kernels.formats import Matrix, MatrixSpec
from rollout_engine.kernels.protocol import HeadNorm, Operations, TorchFunction
from rollout_engine.kernels.quantised import FP8, Operand, plain, unquantised_dtype
from rollout_engine.kernels.routing import SigmoidRouting
from rollout_engine.kernels.sum_tree import PartialSums, Sums, SumTree
from rollout_engine.models.decoder import Decoder
from rollout_engine.models.spec import ModelSpec
from rollout_engine.worker.cuda_sampling import LOGIT_ROWS
from rollout_engine.worker.tuning.product_probes import MatrixShape
from rollout_engine.worker.tuning.sums import SumsShape

# What an error calls the product that starts with each module. Others go by the module's name.
_PRODUCTS = {
    "q_proj": "QKV",
    "o_proj": "output",
    "gate_proj": "gate and up",
    "down_proj": "down",
    "gate": "router's",
    "lm_head": "head's",
}


class Norm(NamedTuple):
    size: int
    eps: float
    change: SumsShape | None
    operand: bool


class Gather(NamedTuple):
    sources: tuple[SumsShape, ...]
    columns: tuple[int, ...]


class HeadProducts(NamedTuple):
    heads: int
    spec: MatrixSpec
    input_dtype: torch.dtype


@dataclass
class Calls:
    """The distinct ones. The values of each dictionary name what was read first in that shape."""

    products: dict[MatrixShape, str] = field(default_factory=dict)
    sums: dict[SumsShape, str] = field(default_factory=dict)
    norms: dict[Norm, str] = field(default_factory=dict)
    plain_norms: dict[tuple[SumsShape, float], str] = field(default_factory=dict)
    gathers: dict[Gather, str] = field(default_factory=dict)
    head_products: dict[HeadProducts, str] = field(default_factory=dict)
    gates: dict[int, str] = field(default_factory=dict)
    routers: dict[SumsShape, str] = field(default_factory=dict)
    shared_experts: dict[tuple[SumsShape, ...], str] = field(default_factory=dict)
    attentions: dict[tuple[SumsShape, int | None], str] = field(default_factory=dict)
    recurrences: dict[tuple[SumsShape, SumsShape], str] = field(default_factory=dict)


def trace(spec: ModelSpec, dtype: torch.dtype, batch_invariant: bool) -> Calls:
    tracer = _Tracer(spec, dtype, batch_invariant)
    model = Decoder(spec, tracer, dtype, tied=False)
    for name, parameter in model.parameters.declared.items():
        if name.endswith(".bias") or not (parameter.in_fp32 or parameter.absorbed):
            model.parameters.hand_over(name, name)
    hidden = model.forward(torch.zeros(1), tracer, model.new_routes(1), states=tracer)
    model.logits(hidden)
    return tracer.calls


@dataclass
class _Matrix:
    """It is handed the names of its tensors in place of their values."""

    spec: MatrixSpec
    name: str = ""
    bias: bool = False

    def write_rows(self, first_row: int, rows: object) -> None:
        *parents, module, _ = str(rows).split(".")
        shared = "shared expert's " * any(name.startswith("shared_expert") for name in parents)
        self.name = self.name or shared + _PRODUCTS.get(module, module)

    def write_bias(self, first_row: int, bias: object) -> None:
        self.bias = True


@dataclass(frozen=True)
class _NamedSums(PartialSums):
    name: str
    shape: SumsShape


class _Tracer(Operations):
    """It stands for the cache and the states too. Its results have one row, and no values."""

    device = torch.device("cpu")

    def __init__(self, spec: ModelSpec, dtype: torch.dtype, batch_invariant: bool) -> None:
        self.calls, self._spec, self._invariant = Calls(), spec, batch_invariant
        self._dtype, self._operand_dtype = dtype, unquantised_dtype(dtype)

    def new_matrix(self, spec: MatrixSpec) -> _Matrix:
        return _Matrix(spec)

    def wait(self) -> None:
        """Nothing runs."""

    def call(self, function: TorchFunction, x: Tensor, columns: int) -> Tensor:
        return self._row(columns, x.dtype)

    def embed(self, tokens: Tensor, table: Matrix, scale: float = 1.0) -> Tensor:
        return self._row(self._spec.hidden_size, torch.float32)

    def linear(self, x: Operand, matrix: Matrix) -> Tensor:
        """Only the head takes it."""
        return self._row(sum(self._product(x, matrix, LOGIT_ROWS).parts), torch.float32)

    def linear_operand(self, x: Operand, matrix: Matrix) -> Operand:
        return self._row(self._product(x, matrix).parts[0], self._operand_dtype)

    def linear_parts(self, x: Operand, matrix: Matrix) -> Sums:
        assert isinstance(matrix, _Matrix)
        return self._sums(matrix.name, self._product(x, matrix).sums(self._invariant))

    def linear_per_head(self, x: Tensor, matrices: Sequence[Matrix]) -> Tensor:
        first = matrices[0]
        assert isinstance(first, _Matrix)
        call = HeadProducts(len(matrices), first.spec, x.dtype)
        self.calls.head_products.setdefault(call, f"{first.spec.inputs} inputs")
        return self._row(len(matrices) * sum(first.spec.parts), torch.float32)

    def gather_columns(self, sources: Sequence[Sums], columns: Tensor) -> Tensor:
        call = Gather(tuple(map(_shape, sources)), tuple(columns.tolist()))
        self.calls.gathers.setdefault(call, f"{len(columns)} columns of {_name(sources[0])}")
        return self._row(len(columns), torch.float32)

    def gate_operand(self, x: Tensor, gate: Tensor) -> Operand:
        self.calls.gates.setdefault(x.shape[1], "attention's result")
        return x

    def route(
        self, scores: Sums, normalise: bool, chosen: Tensor, sigmoid: SigmoidRouting | None = None
    ) -> Tensor:
        self.calls.routers.setdefault(_shape(scores), _name(scores))
        return self._row(chosen.shape[1], torch.float32)

    def mix(
        self,
        x: Tensor,
        chosen: Tensor,
        weights: Tensor,
        gate_up: Sequence[Matrix],
        down: Sequence[Matrix],
        tree: SumTree | None = None,
    ) -> Sums:
        fanouts = tree.fanouts if tree else ()
        return self._sums("experts'", SumsShape(x.shape[1], fanouts, torch.float32))

    def add_shared_expert(self, mixed: Sums, shared: Sums, gate: Sums | None) -> Tensor:
        call = tuple(_shape(x) for x in (mixed, shared, gate) if x is not None)
        self.calls.shared_experts.setdefault(call, "the shared expert")
        return self._row(call[0].features, torch.float32)

    def rms_norm(self, x: Sums, weight: Tensor, eps: float) -> Tensor:
        self.calls.plain_norms.setdefault((_shape(x), eps), _name(x))
        return self._row(len(weight), torch.float32)

    def add_rms_norm(self, x: Sums | None, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._norm(x, Norm(len(weight), eps, None, operand=False))

    def norm_operand(self, x: Sums | None, residual: Tensor, weight: Tensor, eps: float) -> Operand:
        # In other types than FP8, the two norms are one kernel.
        return self._norm(x, Norm(len(weight), eps, None, self._dtype == FP8 or x is None))

    def attention(self, layer: int, qkv: Sums, window: int | None, norm: HeadNorm | None) -> Tensor:
        self.calls.attentions.setdefault((_shape(qkv), window), " in a window" if window else "")
        shape = self._spec.cache_shape
        return self._row(shape.heads * shape.value_dim, self._operand_dtype)

    def gated_delta_rule(self, layer: int, qkvz: Sums, ba: Sums, weights: DeltaWeights) -> Tensor:
        self.calls.recurrences.setdefault((_shape(qkvz), _shape(ba)), "the gated delta rule")
        return self._row(len(weights.a_log) * len(weights.norm), self._operand_dtype)

    def _product(self, x: Operand, matrix: Matrix, most_rows: int | None = None) -> MatrixShape:
        assert isinstance(matrix, _Matrix)
        spec, in_fp32 = matrix.spec, plain(x).dtype == torch.float32
        shape = MatrixShape(
            spec.parts, spec.tree, spec.weight_format.dtype, spec.epilogue, matrix.bias, most_rows
        )
        shape = replace(shape, input_in_fp32=in_fp32)
        self.calls.products.setdefault(shape, matrix.name)
        return shape

    def _norm(self, x: Sums | None, call: Norm) -> Tensor:
        if x is None:
            first = call.size == self._spec.hidden_size
            name = "first norm" if first else f"norm of {call.size} columns"
        else:
            call = call._replace(change=_shape(x))
            name = f"{'quantising ' * call.operand}norm of {_name(x)}"
        self.calls.norms.setdefault(call, name)
        return self._row(call.size, self._operand_dtype)

    def _sums(self, name: str, shape: SumsShape) -> Sums:
        self.calls.sums.setdefault(shape, name := f"the {name} sums")
        return _NamedSums(self._row(shape.features, shape.dtype)[None], shape.fanouts, name, shape)

    def _row(self, columns: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(1, columns, dtype=dtype, device="meta")


def _shape(x: Sums) -> SumsShape:
    if isinstance(x, Tensor):
        return SumsShape(x.shape[1], (), x.dtype)
    assert isinstance(x, _NamedSums)
    return x.shape


def _name(x: Sums) -> str:
    return x.name if isinstance(x, _NamedSums) else f"a row of {_shape(x).features}"
