"""What a back end provides for unmerged LoRA adapters.

A row that takes an adapter gets `x @ W.T + scale * (x @ A.T) @ B.T`. Its bits depend on neither the
other rows, nor the adapter's slot, nor the other adapters' ranks, nor the number of tensor-parallel
ranks. A row without one has the bits of an engine that never had an adapter.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from rollout_engine.arrays import Ints
from rollout_engine.kernels.formats import Matrix, MatrixSpec
from rollout_engine.kernels.quantised import Operand
from rollout_engine.kernels.sum_tree import Sums, SumTree

MAX_RANK = 1024


class Factors(NamedTuple):
    """An adapter's part for one linear module, in any floating type, and on any device."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float


AdapterFactors = Mapping[str, Factors]  # by the name of the weight that each adapts


class LoraSite(NamedTuple):
    """A matrix that adapters may change, or one half of a layer's experts."""

    spec: MatrixSpec
    matrices: Sequence[Matrix]
    weights: Sequence[Sequence[str]]  # for each matrix, the names of its parts
    of_experts: bool = False


class Lora(Protocol):
    """Applies each row's adapter. `x` is what the matrix itself takes, so it may be quantised."""

    def adapts(self, matrix: Matrix) -> bool:
        """Whether these methods must be used for it. For experts, ask about any of a site's."""

    def shrink(self, x: Operand, matrix: Matrix) -> Sums:
        """x @ A.T for each part, side by side, summed in the order of the matrix's tree.

        So tensor-parallel ranks add it up with `all_reduce`, as they do the matrix's own result.
        """

    def expand(self, y: Sums, shrunk: Sums, matrix: Matrix) -> Tensor:
        """y + scale * shrunk @ B.T in fp32, for a matrix that is not gated. It may reuse `y`."""

    def gated(self, x: Operand, matrix: Matrix) -> Operand:
        """As `linear_operand`. The adapters' terms are added before the epilogue."""

    def mix(
        self,
        x: Tensor,
        chosen: Tensor,
        weights: Tensor,
        gate_up: Sequence[Matrix],
        down: Sequence[Matrix],
        tree: SumTree,
    ) -> Sums:
        """As `Operations.mix`, if it adapts either half of the experts."""


class LoraPool(Lora, Protocol):
    """Holds adapters in numbered slots. It takes no memory until one is written, and sleep keeps
    them. A slot that is empty, or has never been written, serves the base model."""

    def write(self, slot: int, factors: AdapterFactors) -> bool:
        """Copies this rank's part of an adapter over the slot's last. No factors empty the slot.

        If it fails, nothing has changed. It returns True if functions that were captured before
        are no longer valid. The factors are their owner's again when it returns.
        """

    def plan(self, slots: Ints) -> None:
        """Sets each row's slot, or NO_ADAPTER: once a step, for all layers."""


@runtime_checkable
class NarrowingLoraPool(LoraPool, Protocol):
    """A host's pool that can follow `HostCache.narrowing`."""

    def select_rows(self, rows: Ints) -> None:
        """After `plan`, as `HostCache.select_rows`."""
