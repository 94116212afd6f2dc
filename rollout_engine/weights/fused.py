"""Phi stacks several projections in one matrix, as do some exporters. We keep them apart."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

from torch import Tensor

from rollout_engine.arrays import ceil_div
from rollout_engine.errors import WeightError
from rollout_engine.kernels.quantised import SIDE, Quantised
from rollout_engine.models.config import ModelConfig
from rollout_engine.weights.lora import Products
from rollout_engine.weights.tensors import LoraProduct, Pieces, StoredTensor

_FUSED = re.compile(r"(.+)\.(qkv_proj|gate_up_proj)\.weight")
_MODULES = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def rows_of_parts(name: str, stored: StoredTensor, model: ModelConfig) -> dict[str, slice]:
    """By the names of the model's matrices that it stacks. Empty if it is not fused."""
    if not (match := _FUSED.fullmatch(name)):
        return {}
    names = [f"{match[1]}.{module}.weight" for module in _MODULES[match[2]]]
    if not all(part in model.shapes for part in names):
        return {}
    edges = [0, *accumulate(model.shapes[part][0] for part in names)]
    if stored.shape != (expected := (edges[-1], model.shapes[names[0]][1])):
        raise WeightError(f"{name} has shape {stored.shape}, but the config says {expected}")
    if stored.dtype == "fp8" and any(edge % SIDE for edge in edges[:-1]):
        raise WeightError(f"{name} has blocks of FP8 that span two of its projections")
    return dict(zip(names, map(slice, edges, edges[1:]), strict=True))


def unfused(tensors: Mapping[str, StoredTensor], model: ModelConfig) -> dict[str, StoredTensor]:
    """FP8 weights must have their scales by now."""
    apart: dict[str, StoredTensor] = {}
    for name, stored in tensors.items():
        parts = rows_of_parts(name, stored, model)
        if twice := parts.keys() & tensors.keys():
            raise WeightError(f"{min(twice)} comes twice, the second time in {name}")
        apart |= _cut(stored, parts) if parts else {name: stored}
    return apart


def unfused_products(products: Products, model: ModelConfig) -> dict[str, Sequence[LoraProduct]]:
    """As the adapters of what `unfused` makes of their weights."""
    apart: dict[str, Sequence[LoraProduct]] = {}
    for name, own in products.items():
        if _FUSED.fullmatch(name) and (
            parts := rows_of_parts(name, StoredTensor(own[0].shape, "float32", own[0].read), model)
        ):
            apart |= {part: _rows_of_products(own, rows) for part, rows in parts.items()}
        else:
            apart[name] = own
    return apart


def _cut(stored: StoredTensor, parts: Mapping[str, slice]) -> dict[str, StoredTensor]:
    pieces = Pieces(lambda: stored.read().split([r.stop - r.start for r in parts.values()]))
    return {
        name: replace(
            stored,
            shape=(rows.stop - rows.start, stored.shape[1]),
            read=partial(pieces.read, index),
            read_quantised=partial(_codes, stored, rows) if stored.read_quantised else None,
            products=_rows_of_products(stored.products, rows),
            unmerged=_rows_of_products(stored.unmerged, rows),
        )
        for index, (name, rows) in enumerate(parts.items())
    }


def _codes(stored: StoredTensor, rows: slice) -> Quantised:
    assert stored.read_quantised
    whole, blocks = stored.read_quantised(), slice(rows.start // SIDE, ceil_div(rows.stop, SIDE))
    return replace(whole, codes=whole.codes[rows], scales=whole.scales[blocks])


def _rows_of_products(products: Sequence[LoraProduct], rows: slice) -> tuple[LoraProduct, ...]:
    def of_factor(b: StoredTensor) -> StoredTensor:
        def read() -> Tensor:
            return b.read()[rows]

        return replace(b, shape=(rows.stop - rows.start, b.shape[1]), read=read)

    return tuple(replace(product, b=of_factor(product.b)) for product in products)
