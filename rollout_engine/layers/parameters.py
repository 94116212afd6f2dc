"""Allocates a model's weights. Each declares its shape, its quantisation and its shard."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from rollout_engine.errors import ArgumentError
from rollout_engine.kernels import int8
from rollout_engine.kernels.formats import Epilogue, MatrixSpec, WeightFormat
from rollout_engine.kernels.protocol import Matrix, Operations
from rollout_engine.kernels.quantised import FP8, INT8, Operand, Quantised, plain, unquantised_dtype
from rollout_engine.kernels.rounding import rounded
from rollout_engine.kernels.sum_tree import SumTree

Shape = tuple[int, ...]


class TensorSource(Protocol):
    """A tensor of a checkpoint or an update, which is read only when it is needed."""

    @property
    def read(self) -> Callable[[], Tensor]: ...

    @property
    def read_quantised(self) -> Callable[[], Quantised] | None: ...


class Split(NamedTuple):
    """The part of a checkpoint's tensor that a tensor-parallel rank holds."""

    axis: int
    indices: range


@dataclass(frozen=True)
class Parameter:
    """What a layer declares about one tensor of the checkpoint."""

    shape: Shape
    """Of the part that this rank holds."""
    split: Split | None = None
    """None if every rank holds the whole tensor."""
    quantisable: bool = False
    """Whether a quantised model stores it quantised."""
    first_rank_only: bool = False
    """True for a bias on results that the ranks add up, since it must be counted once."""

    def read(self, source: TensorSource, dtype: torch.dtype) -> Operand:
        """Quantised codes stay codes only if a model of `dtype` stores them so."""
        if self.quantisable and source.read_quantised and dtype == FP8:
            return source.read_quantised()
        return source.read()


class Parameters:
    """A model's tensors, by their names in a checkpoint."""

    def __init__(self, kernels: Operations, dtype: torch.dtype) -> None:
        self._kernels = kernels
        self._dtype = dtype
        self._format = WeightFormat.of(dtype)
        self.matrices: list[Matrix] = []
        self.declared: dict[str, Parameter] = {}
        self._writers: dict[str, Callable[[Any], object]] = {}

    def vector(self, module: str, size: int) -> Tensor:
        vector = torch.zeros(size, dtype=torch.float32, device=self._kernels.device)
        self._declare(f"{module}.weight", Parameter((size,)), vector.copy_)
        return vector

    def table(self, module: str, rows: range, tree: SumTree) -> Matrix:
        """These rows of a matrix that is never quantised: the embedding or a router."""
        return self._table(module, rows, tree, WeightFormat(unquantised_dtype(self._dtype)))

    def head(self, module: str, rows: range, tree: SumTree) -> Matrix:
        return self._table(module, rows, tree, WeightFormat.of(head_dtype(self._dtype)))

    def tied_head(self, module: str, embedding: Matrix, tree: SumTree) -> Matrix:
        """The embedding that `module` names, or a quantised copy that is written with it."""
        if head_dtype(self._dtype) == unquantised_dtype(self._dtype):
            return embedding
        name = f"{module}.weight"
        head = self._new_matrix(MatrixSpec(self.declared[name].shape[:1], tree, self._format))

        def write_both(rows: Operand) -> None:
            embedding.write_rows(0, rows)
            head.write_rows(0, rows)

        self._writers[name] = write_both
        self.matrices.append(head)
        return head

    def column_parallel(
        self,
        modules: Mapping[str, range],
        tree: SumTree,
        bias: bool = False,
        epilogue: Epilogue = Epilogue.NONE,
    ) -> Matrix:
        """One matrix for this rank's outputs of several linear modules with the same input."""
        spec = MatrixSpec(tuple(map(len, modules.values())), tree, self._format, epilogue)
        splits = {module: Split(0, outputs) for module, outputs in modules.items()}
        return self._register(self._new_matrix(spec), spec, splits, bias)

    def row_parallel(self, module: str, outputs: int, tree: SumTree, bias: bool = False) -> Matrix:
        """A linear module whose inputs `tree.terms` are this rank's. Ranks add their results."""
        spec = MatrixSpec((outputs,), tree, self._format)
        return self._register(self._new_matrix(spec), spec, {module: Split(1, tree.terms)}, bias)

    def experts(
        self,
        name: str,
        held: range,
        modules: Mapping[str, int],
        inputs: int,
        epilogue: Epilogue = Epilogue.NONE,
    ) -> Sequence[Matrix]:
        """One matrix for each expert that this rank holds. Experts are never split."""
        spec = MatrixSpec(tuple(modules.values()), SumTree(inputs), self._format, epilogue)
        experts = self._kernels.new_experts(len(held), _checked(spec))
        for index, expert in zip(held, experts, strict=True):
            self._register(expert, spec, {f"{name}.{index}.{m}": None for m in modules}, bias=False)
        return experts

    def write(self, name: str, source: TensorSource, round_vectors: bool) -> None:
        """Norms and biases are stored in fp32. They are rounded if asked, or if quantising."""
        parameter = self.declared[name]
        weight = parameter.read(source, self._dtype)
        if len(parameter.shape) == 1 and (round_vectors or self._format.quantised):
            weight = rounded(plain(weight), unquantised_dtype(self._dtype))
        self._writers[name](weight)
        self._kernels.wait()  # its owner may change it next, on another stream

    def hand_over(self, name: str, rows: object) -> None:
        """Gives `rows` to a matrix as they are, for a back end that takes more than tensors."""
        self._writers[name](rows)

    def _table(self, module: str, rows: range, tree: SumTree, stored_as: WeightFormat) -> Matrix:
        table = self._new_matrix(MatrixSpec((len(rows),), tree, stored_as))
        self.matrices.append(table)
        parameter = Parameter((len(rows), tree.size), Split(0, rows), stored_as.quantised)
        self._declare(f"{module}.weight", parameter, partial(table.write_rows, 0))
        return table

    def _new_matrix(self, spec: MatrixSpec) -> Matrix:
        return self._kernels.new_matrix(_checked(spec))

    def _register(
        self, matrix: Matrix, spec: MatrixSpec, splits: Mapping[str, Split | None], bias: bool
    ) -> Matrix:
        self.matrices.append(matrix)
        first_row = 0
        for (module, split), rows in zip(splits.items(), spec.parts, strict=True):
            weight = Parameter((rows, spec.inputs), split, quantisable=True)
            self._declare(f"{module}.weight", weight, partial(matrix.write_rows, first_row))
            if bias:
                summed = split is not None and split.axis == 1
                vector = Parameter((rows,), None if summed else split, first_rank_only=summed)
                self._declare(f"{module}.bias", vector, partial(matrix.write_bias, first_row))
            first_row += rows
        return matrix

    def _declare(self, name: str, parameter: Parameter, write: Callable[[Any], object]) -> None:
        self.declared[name], self._writers[name] = parameter, write


def head_dtype(dtype: torch.dtype) -> torch.dtype:
    """FP8 leaves the head in bf16, as its published checkpoints do. int8 is precise enough."""
    return dtype if dtype == INT8 else unquantised_dtype(dtype)


def _checked(spec: MatrixSpec) -> MatrixSpec:
    if spec.weight_format.dtype == INT8 and spec.inputs % int8.RUN:
        raise ArgumentError(
            f"dtype='int8' needs a multiple of {int8.RUN} inputs in every linear layer, but this "
            f"model has one with {spec.inputs}"
        )
    return spec
