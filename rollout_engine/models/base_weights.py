"""Tells whether the base weights in a mapping already include their LoRA adapters.

PEFT's `merge_adapter()` adds each adapter's product to its base weight, and leaves the names and
the factors as they were. So only a comparison with earlier values of that weight can tell.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from rollout_engine.errors import WeightError
from rollout_engine.kernels.dtypes import named_dtype
from rollout_engine.kernels.rounding import rounded
from rollout_engine.models.names import EMBEDDING
from rollout_engine.models.tensors import Grid, LoraProduct, Shape, StoredTensor, Write

_SIDE, _EXPERT_SIDE = 32, 8  # of the grid of entries that is remembered of a matrix
_FAR_CLOSER = 0.1  # a ratio of squared distances that settles which of two predictions is right
_MOST_OF_THE_PRODUCT = 0.75
_CHANCE = 25  # five standard deviations, squared


@dataclass(frozen=True)
class _Record:
    """A grid of a matrix's entries."""

    loaded: Tensor  # its base when the engine was made
    base: Tensor  # its base at the last update
    product: Tensor | float  # what its adapters added then


class BaseWeights:
    """A few entries of each matrix that an engine has been given, without their adapters."""

    def __init__(self) -> None:
        self._records: dict[str, _Record] = {}

    def recording(self, write: Write) -> Write:
        """`write`, which also takes those entries from each matrix as it reads it."""

        def record_and_write(name: str, stored: StoredTensor, round_vectors: bool) -> None:
            if len(stored.shape) == 2 and stored.dtype != "fp8":
                stored = replace(stored, read=partial(self._read_and_record, name, stored))
            write(name, stored, round_vectors)

        return record_and_write

    def already_merged(
        self, tensors: Mapping[str, StoredTensor], products: Mapping[str, Sequence[LoraProduct]]
    ) -> set[str]:
        """The adapted weights that include their products. Refuses where that is in doubt."""
        changes = {
            name: _Change(name, tensors[name], own, self._records[name])
            for name, own in products.items()
            if name in self._records and tensors[name].dtype != "fp8"
        }
        merged = {name for name, change in changes.items() if change.is_merged}
        if merged:  # then so are those whose product is too small to show
            merged = {n for n in products if n not in changes or changes[n].may_be_merged}
        unexplained = [c for name, c in changes.items() if name not in merged and not c.is_frozen]
        if unexplained and any(_follow_their_products(unexplained, since) for since in (0, 1)):
            raise WeightError(
                f"base weights such as {unexplained[0].name} have moved by about their adapters' "
                "product, but not exactly, so it is unclear whether LoRA is already merged into "
                "them. Pass the module, which knows, or merged weights without LoRA's factors"
            )
        return merged

    def _read_and_record(self, name: str, stored: StoredTensor) -> Tensor:
        tensor, grid = stored.read(), _grid(name, stored.shape)
        base, product = _entries(tensor, grid), _entries_of_products(stored.products, grid)
        if stored.products:
            base = rounded(base - product, named_dtype(stored.dtype))
        earlier = self._records.get(name)
        self._records[name] = _Record(earlier.loaded if earlier else base, base, product)
        return tensor


class _Change:
    """Of one adapted weight, from what is on record to what has come now."""

    def __init__(
        self, name: str, stored: StoredTensor, products: Sequence[LoraProduct], record: _Record
    ) -> None:
        grid = _grid(name, stored.shape)
        self._round = partial(rounded, dtype=named_dtype(stored.dtype))
        self._last_product = record.product
        self.name = name
        self.now = _entries(stored.read(), grid)
        self.product = torch.zeros_like(self.now) + _entries_of_products(products, grid)
        self.earlier = self._round(record.base), self._round(record.loaded)
        self.rank_share = sum(product.a.shape[0] for product in products) / min(stored.shape)

    @property
    def is_merged(self) -> bool:
        return any(merged < _FAR_CLOSER * unmerged for merged, unmerged in self._distances())

    @property
    def may_be_merged(self) -> bool:
        return any(merged <= unmerged for merged, unmerged in self._distances()[:2])

    @property
    def is_frozen(self) -> bool:
        """It is the last base, or that with the last adapter folded in for good, as in ReLoRA."""
        base = self.earlier[0]
        unmerged = min(self._distance(base), self._distance(base + self._last_product))
        return unmerged <= _FAR_CLOSER * self._distance(base + self.product)

    def _distances(self) -> list[tuple[float, float]]:
        """From what it would be if it were merged, and if not, given each earlier base."""
        base, loaded = self.earlier
        if_unnoticed = self._round(base - self._last_product)  # the last one came merged too
        return [
            (self._distance(start + self.product), self._distance(unmerged))
            for start, unmerged in ((base, base), (loaded, loaded), (if_unnoticed, base))
        ]

    def _distance(self, prediction: Tensor) -> float:
        return _dot(*[self.now - self._round(prediction)] * 2)


def _follow_their_products(changes: Sequence[_Change], since: int) -> bool:
    """Whether bases that train have also moved by their products, since `earlier[since]`.

    A base and its adapter follow one gradient, so they do move alike. But that accounts only for
    the share of the base's movement that lies within the adapter's few directions.
    """
    moves = [(change, change.now - change.earlier[since]) for change in changes]
    overlap = sum(_dot(move, change.product) for change, move in moves)
    size = sum(_dot(change.product, change.product) for change in changes)
    chance = _CHANCE / sum(change.now.numel() for change in changes)
    expected = sum(
        min(max(1.5 * change.rank_share, chance), 0.5) * _dot(move, move) for change, move in moves
    )
    return overlap > _MOST_OF_THE_PRODUCT * size and overlap**2 > expected * size


def _grid(name: str, shape: Shape) -> Grid:
    rows, columns = shape
    if name == EMBEDDING:  # its adapter changes only the rows of tokens that it was trained on
        return slice(None), _spread(2, columns)
    side = _EXPERT_SIDE if ".experts." in name else _SIDE
    return _spread(side, rows), _spread(side, columns)


def _spread(count: int, size: int) -> slice:
    step = max(1, size // count)
    return slice(0, count * step, step)


def _entries(matrix: Tensor, grid: Grid) -> Tensor:
    return matrix[grid].detach().to("cpu", torch.float32, copy=True)


def _entries_of_products(products: Iterable[LoraProduct], grid: Grid) -> Tensor | float:
    return sum((product.read(grid).detach().cpu() for product in products), 0.0)


def _dot(a: Tensor, b: Tensor) -> float:
    return float((a.double() * b).sum())
