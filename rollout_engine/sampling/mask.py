"""The ids that each token of a rollout was drawn from."""

from collections.abc import Iterable, Sequence
from typing import overload

import numpy as np

from rollout_engine.arrays import Ints


class SamplingMask(Sequence[list[int]]):
    """Reads as a list that has, for each token, a list of ids in ascending order.

    A token's list is made when it is read, since it can be as long as the vocabulary.
    `list(mask)` makes them all.
    """

    def __init__(self, runs: Iterable[Ints]) -> None:
        self._runs = list(runs)

    def __len__(self) -> int:
        return len(self._runs)

    @overload
    def __getitem__(self, index: int) -> list[int]: ...

    @overload
    def __getitem__(self, index: slice) -> "SamplingMask": ...

    def __getitem__(self, index: int | slice) -> "list[int] | SamplingMask":
        if isinstance(index, slice):
            return SamplingMask(self._runs[index])
        return _kept_ids(self._runs[index])

    def __add__(self, other: "SamplingMask") -> "SamplingMask":
        if not isinstance(other, SamplingMask):
            return NotImplemented
        return SamplingMask(self._runs + other._runs)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, SamplingMask):
            return len(self) == len(other) and all(map(np.array_equal, self._runs, other._runs))
        if isinstance(other, list):
            return len(self) == len(other) and all(a == b for a, b in zip(self, other, strict=True))
        return NotImplemented

    def __repr__(self) -> str:
        return f"<SamplingMask of {len(self)} tokens>"


def _kept_ids(runs: Ints) -> list[int]:
    """kernels/masks.py describes the runs."""
    ends, lengths = runs[1::2], runs[1::2] - runs[::2]
    ids: list[int] = (np.arange(lengths.sum()) + (ends - lengths.cumsum()).repeat(lengths)).tolist()
    return ids
