"""PEFT adapts packed experts with one pair of factors for them all. We need each expert's own."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from rollout_engine.errors import WeightError
from rollout_engine.models.spec import ModelSpec
from rollout_engine.weights.lora import Adapter, Scales
from rollout_engine.weights.tensors import LoraProduct, Pieces, StoredTensor

_WRAPPER = re.compile(r"(.+\.experts)\.wrapper\d+")  # as `checkpoint_name` has it


def is_packed(adapter: Adapter) -> bool:
    return bool(_WRAPPER.fullmatch(adapter.layer))


def products_by_shape(
    adapter: Adapter, a: StoredTensor, b: StoredTensor, scales: Scales, spec: ModelSpec
) -> Iterator[tuple[str, LoraProduct]]:
    """For saved factors, whose names do not say which of the two packed tensors they adapt."""
    experts, hidden = adapter.layer.rpartition(".")[0], spec.hidden_size
    inner, count = (spec.experts.intermediate_size, spec.experts.count) if spec.experts else (0, 1)
    packed = {(2 * inner, hidden): "gate_up_proj", (hidden, inner): "down_proj"}
    if not (name := packed.get((b.shape[0], a.shape[1]))) or a.shape[0] % count:
        raise WeightError(
            f"LoRA's factors of {experts} have shapes {a.shape} and {b.shape}, which do not fit "
            "this model's experts. If an older PEFT made them, pass the module itself"
        )
    scale = scales(adapter._replace(layer=f"{experts}.{name}"), a.shape[0] // count)
    return expert_products(f"{experts}.{name}", count, a, b, scale)


def expert_products(
    packed: str, count: int, a: StoredTensor, b: StoredTensor, scale: float, swapped: bool = False
) -> Iterator[tuple[str, LoraProduct]]:
    """By the names of the experts' weights. A's rows go expert by expert, and B's columns in turn.

    If `swapped`, as in older versions of PEFT, B @ A is the transpose of what an expert gains.
    """
    experts, _, stacked = packed.rpartition(".")
    modules, rank = stacked.removesuffix("_proj").split("_"), a.shape[0] // count

    def a_by_expert() -> Tensor:
        return torch.unflatten(a.read(), 0, (count, rank))

    def b_by_expert() -> Tensor:
        return torch.unflatten(b.read(), 1, (rank, count)).permute(2, 0, 1)

    def shrinking() -> Sequence[Tensor]:
        stack = b_by_expert().mT if swapped else a_by_expert()
        return [own for own in stack for _ in modules]

    def expanding() -> Sequence[Tensor]:
        stack = a_by_expert().mT if swapped else b_by_expert()
        return [part for own in stack for part in own.chunk(len(modules))]

    inputs, outputs = (b.shape[0], a.shape[1]) if swapped else (a.shape[1], b.shape[0])
    first, second = (b, a) if swapped else (a, b)
    firsts, seconds = Pieces(shrinking), Pieces(expanding)
    for index in range(count * len(modules)):
        expert, part = divmod(index, len(modules))
        own_a = replace(first, shape=(rank, inputs), read=partial(firsts.read, index))
        shape = outputs // len(modules), rank
        own_b = replace(second, shape=shape, read=partial(seconds.read, index))
        name = f"{experts}.{expert}.{modules[part]}_proj.weight"
        yield name, LoraProduct(own_a, own_b, scale, transposed=False)
