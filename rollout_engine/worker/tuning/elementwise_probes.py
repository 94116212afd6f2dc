"""Probes of the kernels that take some sums of a row and return one row."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from rollout_engine.kernels.protocol import Kernels
from rollout_engine.kernels.quantised import Operand
from rollout_engine.kernels.reference import rms_norm
from rollout_engine.kernels.sum_tree import Sums, summed
from rollout_engine.worker.tuning.probe import Batch, Probe, Sizes, batch_of
from rollout_engine.worker.tuning.sums import RandomSums, SumsShape, together
from rollout_engine.worker.tuning.tolerances import APPROXIMATION, Expected


class SumsProbe(Probe):
    def __init__(self, kernels: Kernels, sizes: Sizes, shapes: Sequence[SumsShape]) -> None:
        super().__init__(kernels, sizes)
        self._inputs = [RandomSums(self, shape, sizes.distinct_rows) for shape in shapes]

    @abstractmethod
    def run(self, inputs: Sequence[Sums]) -> Operand: ...

    @abstractmethod
    def define(self, inputs: Sequence[Tensor]) -> Expected:
        """The inputs are in fp64."""

    def batches(self) -> Iterator[Batch]:
        for rows, inputs in together(self._inputs, self.selections()):
            yield batch_of(rows, partial(self.run, inputs))

    def expected(self, rows: Tensor) -> Sequence[Expected]:
        return [self.define([each.totals[rows].double() for each in self._inputs])]


class GatherProbe(SumsProbe):
    def __init__(
        self, kernels: Kernels, sizes: Sizes, sources: Sequence[SumsShape], columns: Sequence[int]
    ) -> None:
        super().__init__(kernels, sizes, sources)
        self._columns = torch.tensor(columns, dtype=torch.int32, device=self.device)

    def run(self, inputs: Sequence[Sums]) -> Operand:
        return self.kernels.gather_columns(inputs, self._columns)

    def define(self, inputs: Sequence[Tensor]) -> Expected:
        return Expected(torch.cat(list(inputs), dim=1)[:, self._columns])


class GateProbe(SumsProbe):
    def __init__(self, kernels: Kernels, sizes: Sizes, size: int) -> None:
        dtypes = kernels.operand_dtype, torch.float32
        super().__init__(kernels, sizes, [SumsShape(size, (), dtype) for dtype in dtypes])

    def run(self, inputs: Sequence[Sums]) -> Operand:
        return self.kernels.gate_operand(*map(summed, inputs))

    def define(self, inputs: Sequence[Tensor]) -> Expected:
        gated = inputs[0] * inputs[1].sigmoid()
        return Expected(gated, APPROXIMATION * gated.abs())


class SharedExpertProbe(SumsProbe):
    """Its shapes are those of the mixture, the shared expert, and the gate if there is one."""

    def run(self, inputs: Sequence[Sums]) -> Operand:
        mixed, shared, *gate = inputs
        return self.kernels.add_shared_expert(mixed, shared, gate[0] if gate else None)

    def define(self, inputs: Sequence[Tensor]) -> Expected:
        mixed, shared, *gate = inputs
        shared = shared * gate[0].sigmoid() if gate else shared
        return Expected(mixed + shared, APPROXIMATION * shared.abs())


class PlainNormProbe(SumsProbe):
    def __init__(self, kernels: Kernels, sizes: Sizes, shape: SumsShape, eps: float) -> None:
        super().__init__(kernels, sizes, [shape])
        self._weight, self._eps = self.randn(shape.features), eps

    def run(self, inputs: Sequence[Sums]) -> Operand:
        return self.kernels.rms_norm(inputs[0], self._weight, self._eps)

    def define(self, inputs: Sequence[Tensor]) -> Expected:
        normed = rms_norm(inputs[0], self._weight, self._eps)
        return Expected(normed, APPROXIMATION * normed.abs())
