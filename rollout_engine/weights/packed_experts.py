"""transformers 5 packs a layer's experts in two tensors. Checkpoints, and we, keep them apart."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from rollout_engine.arrays import ceil_div
from rollout_engine.errors import WeightError
from rollout_engine.kernels.quantised import BLOCKS
from rollout_engine.models.spec import ModelSpec
from rollout_engine.weights.tensors import Pieces, StoredTensor

_PACKED = re.compile(r"(.+\.experts)\.(gate_up|down)_proj(_scale_inv)?")


def outputs_first(name: str, stored: StoredTensor, spec: ModelSpec) -> StoredTensor:
    """Qwen3-VL's files pack [experts, inputs, outputs]. As in transformers, the shape tells."""
    match = _PACKED.fullmatch(name)
    if not (match and spec.experts and spec.model_type == "qwen3_vl_moe_text"):
        return stored
    sizes = spec.experts.intermediate_size, spec.hidden_size
    inner, hidden = map(ceil_div, sizes, BLOCKS) if match[3] else sizes
    rows, columns = (2 * inner, hidden) if match[2] == "gate_up" else (hidden, inner)
    if rows == columns or stored.shape[1:] != (columns, rows):
        return stored
    shape = stored.shape[0], rows, columns
    return replace(stored, shape=shape, read=lambda: stored.read().transpose(1, 2))


def unpacked(name: str, stored: StoredTensor) -> Iterator[tuple[str, StoredTensor]]:
    """Each expert's tensors; or this one, if it is not packed."""
    if not (match := _PACKED.fullmatch(name)):
        yield name, stored
        return
    experts, stacked, suffix = match.groups("")
    modules = stacked.split("_")
    if len(stored.shape) != 3 or stored.shape[1] % len(modules):
        raise WeightError(
            f"{name} has shape {stored.shape}, but packed experts are [experts, outputs, inputs], "
            "with a gate's outputs and an up projection's in equal halves"
        )
    count, rows, columns = stored.shape
    shape = rows // len(modules), columns
    pieces = Pieces(lambda: stored.read().flatten(0, 1).split(shape[0]))
    for index in range(count * len(modules)):
        expert, part = divmod(index, len(modules))
        piece = replace(stored, shape=shape, read=partial(pieces.read, index))
        yield f"{experts}.{expert}.{modules[part]}_proj.weight{suffix}", piece
