"""Tells whether the base weights in a mapping already include their LoRA adapters.

PEFT's `merge_adapter()` adds each adapter's product to its base weight, and leaves the names and
the factors as they were. So only a comparison with earlier values of that weight can tell.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from rollout_engine.errors import WeightError
from rollout_engine.kernels.formats import named_dtype
from rollout_engine.kernels.rounding import rounded
from rollout_engine.layers.parameters import Shape
from rollout_engine.weights.names import EMBEDDING, is_router_bias
from rollout_engine.weights.tensors import Grid, LoraProduct, StoredTensor, Write

_SIDE, _EXPERT_SIDE = 32, 8  # of the grid of entries that is remembered of a matrix
_FAR_CLOSER = 0.1  # a ratio of squared distances that settles which of two predictions is right
_LEAST_ROUNDING = 2**-16  # relative; merging and unmerging in fp32 leaves far less


@dataclass(frozen=True)
class _Record:
    """A grid of a matrix's entries."""

    loaded: Tensor  # its base when the engine was made
    base: Tensor  # its base at the last update
    product: Tensor | float  # what its adapters added then
    rounding: float  # relative, of the coarsest type that it has come in


class BaseWeights:
    """A few entries of each matrix that an engine has been given, without their adapters.

    It has the routers' biases whole, since an update may leave them out. The model's own copies do
    not outlast a change of type, or a sleep that drops the weights.
    """

    def __init__(self) -> None:
        self.router_biases: dict[str, StoredTensor] = {}
        self._records: dict[str, _Record] = {}

    def recording(self, write: Write) -> Write:
        """`write`, which also takes those entries from each matrix as it reads it."""

        def record_and_write(name: str, stored: StoredTensor, round_vectors: bool) -> None:
            if len(stored.shape) == 2 and stored.dtype != "fp8":
                stored = replace(stored, read=partial(self._read_and_record, name, stored))
            elif is_router_bias(name):
                copy = stored.read().detach().to("cpu", copy=True)
                stored = self.router_biases[name] = StoredTensor.of(name, copy)
            write(name, stored, round_vectors)

        return record_and_write

    def came_with_adapter(self, name: str) -> bool:
        return name in self._records and not isinstance(self._records[name].product, float)

    def already_merged(
        self,
        tensors: Mapping[str, StoredTensor],
        products: Mapping[str, Sequence[LoraProduct]],
        taken_from_base: bool,
    ) -> set[str]:
        """The adapted weights that include their products. Refuses where that is in doubt.

        `taken_from_base` is for adapters such as PiSSA's, which start as a part of their base.
        Merged, such a base looks like an unmerged one, until it has been seen with its adapter.
        """
        changes = {}
        for name, own in products.items():
            stored, record = tensors[name], self._records.get(name)
            if stored.dtype == "fp8":  # PEFT cannot merge into it
                continue
            if record and (self.came_with_adapter(name) or not taken_from_base):
                changes[name] = _Change(name, stored, own, record)
            if name in changes and changes[name].is_explained:
                continue
            if torch.as_tensor(_entries_of_products(own, _grid(name, stored.shape))).any():
                raise WeightError(
                    f"it is unclear whether LoRA is already merged into {name}, since that is not "
                    "a base weight that the engine has had, with or without its adapter's product. "
                    "Pass lora_merged=False or True, or the module, which knows"
                )
        if not any(change.is_merged for change in changes.values()):
            return set()
        # Then so are those whose product is too small to show.
        return {name for name, c in changes.items() if c.is_merged or c.may_be_merged}

    def _read_and_record(self, name: str, stored: StoredTensor) -> Tensor:
        tensor, grid = stored.read(), _grid(name, stored.shape)
        base, product = _entries(tensor, grid), _entries_of_products(stored.products, grid)
        if stored.products:
            base = rounded(base - product, named_dtype(stored.dtype))
        elif stored.unmerged:
            product = _entries_of_products(stored.unmerged, grid)
        earlier = self._records.get(name)
        rounding = max(earlier.rounding if earlier else _LEAST_ROUNDING, _rounding(stored))
        self._records[name] = _Record(earlier.loaded if earlier else base, base, product, rounding)
        return tensor


class _Change:
    """Of one adapted weight, from what is on record to what has come now."""

    def __init__(
        self, name: str, stored: StoredTensor, products: Sequence[LoraProduct], record: _Record
    ) -> None:
        grid = _grid(name, stored.shape)
        self._round = partial(rounded, dtype=named_dtype(stored.dtype))
        self._last_product = record.product
        self.now = _entries(stored.read(), grid)
        self.product = torch.zeros_like(self.now) + _entries_of_products(products, grid)
        self.earlier = self._round(record.base), self._round(record.loaded)
        self._rounding = max(record.rounding, _rounding(stored))

    @property
    def is_merged(self) -> bool:
        return any(merged < _FAR_CLOSER * unmerged for merged, unmerged in self._distances)

    @property
    def may_be_merged(self) -> bool:
        return any(merged <= unmerged for merged, unmerged in self._distances[:2])

    @property
    def is_explained(self) -> bool:
        """Up to rounding, it is an earlier base, merged or not, or ReLoRA has folded one in."""
        folded = self._distance(self.earlier[0] + self._last_product)
        size = self.now.abs() + self.product.abs()
        return min(folded, *map(min, self._distances)) <= self._rounding**2 * _dot(size, size)

    @cached_property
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


def _rounding(stored: StoredTensor) -> float:
    return torch.finfo(named_dtype(stored.dtype)).eps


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
