"""What every probe is: a few random rows, and the batches in which a kernel is run on them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rollout_engine.kernels.protocol import Kernels
from rollout_engine.kernels.quantised import Operand
from rollout_engine.worker.tuning.tolerances import Expected


@dataclass(frozen=True)
class Sizes:
    distinct_rows: int  # every batch is made of copies of these
    batches: tuple[int, ...]  # their numbers of rows
    context: int  # of the sequence that attention reads
    sequences: int  # that have pages of their own

    @classmethod
    def for_device(cls, device: torch.device) -> "Sizes":
        if device.type == "cpu":  # the interpreter
            return cls(distinct_rows=3, batches=(1, 17), context=37, sequences=2)
        # Launchers class their batches by powers of two. Each class gets a ragged and a full one.
        full = [1 << power for power in range(4, 13)]
        batches = sorted([1, *full, *(rows * 3 // 4 - 1 for rows in full)])
        # The context is long enough for a prefill to take attention's widest tiles.
        return cls(distinct_rows=61, batches=tuple(batches), context=2400, sequences=16)


@dataclass(frozen=True)
class Batch:
    description: str
    rows: Tensor  # which of the probe's rows it holds
    run: Callable[[], Sequence[Operand]]  # can be repeated. A result has a row for each of `rows`
    invariant: bool = True  # whether they should get the bits that they had in the first batch


def batch_of(rows: Tensor, kernel: Callable[[], Operand]) -> Batch:
    """For a kernel with one result."""
    return Batch(f"a batch of {len(rows)}", rows, lambda: [kernel()])


class Probe(ABC):
    """It holds its weights and inputs on the device for as long as it lives."""

    def __init__(self, kernels: Kernels, sizes: Sizes) -> None:
        self.kernels, self.sizes, self.device = kernels, sizes, kernels.device
        self._generator = torch.Generator(self.device).manual_seed(0)

    @abstractmethod
    def batches(self) -> Iterator[Batch]:
        """The first has every row once, in order. Each is run before the next is asked for."""

    @abstractmethod
    def expected(self, rows: Tensor) -> Sequence[Expected]:
        """For each result of a batch."""

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(
            shape, generator=self._generator, dtype=torch.float32, device=self.device
        )

    def randint(self, end: int, count: int) -> Tensor:
        return torch.randint(end, (count,), generator=self._generator, device=self.device)

    def selections(self, most_rows: int | None = None) -> Iterator[Tensor]:
        """The rows of each batch, for a kernel whose rows do not depend on each other."""
        distinct = self.sizes.distinct_rows
        yield torch.arange(distinct, device=self.device)
        for count in self.sizes.batches:
            if most_rows is None or count <= most_rows:
                yield self.randint(distinct, count)
