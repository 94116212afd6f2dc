"""One weight as bytes, on its way to another process."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rollout_engine.kernels.fp8 import BLOCKS, Operand, Quantised
from rollout_engine.models.tensors import Shape, StoredTensor


@dataclass(frozen=True)
class Label:
    """Says what the bytes are: a tensor, or FP8 codes and then their scales."""

    name: str
    round_vectors: bool
    parts: tuple[tuple[Shape, torch.dtype], ...]

    def empty(self, device: torch.device) -> list[Tensor]:
        return [_bytes(torch.empty(shape, dtype=t, device=device)) for shape, t in self.parts]

    def unpack(self, contents: list[Tensor]) -> Operand:
        pairs = zip(contents, self.parts, strict=True)
        first, *scales = (part.view(dtype).view(shape) for part, (shape, dtype) in pairs)
        return Quantised(first, scales[0], BLOCKS) if scales else first


def pack(
    name: str, stored: StoredTensor, round_vectors: bool, device: torch.device
) -> tuple[Label, list[Tensor]]:
    quantised = stored.read_quantised() if stored.read_quantised else None
    parts = [quantised.codes, quantised.scales] if quantised else [stored.read()]
    label = Label(name, round_vectors, tuple((tuple(part.shape), part.dtype) for part in parts))
    return label, [_bytes(part.to(device)) for part in parts]


def as_stored(name: str, weight: Operand) -> StoredTensor:
    if isinstance(weight, Tensor):
        return StoredTensor.of(name, weight)
    return StoredTensor(tuple(weight.codes.shape), "fp8", weight.dequantise, False, lambda: weight)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)
