"""The ways in which trainers lay tensors out in broadcasts."""

import math
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import TypeAlias

import torch
from torch import Tensor

_ALIGNMENT = 16

Receive: TypeAlias = Callable[[tuple[int, ...], torch.dtype], Awaitable[Tensor]]
Tensors: TypeAlias = AsyncIterator[tuple[str, Tensor]]


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def from_bytes(self, data: Tensor) -> tuple[str, Tensor]:
        if data.storage_offset() % self.dtype.itemsize:
            data = data.clone()
        return self.name, data.view(self.dtype).view(self.shape)


Layout: TypeAlias = Callable[[Sequence[TensorSpec], Receive], Tensors]


async def one_by_one(specs: Sequence[TensorSpec], receive: Receive) -> Tensors:
    for spec in specs:
        yield spec.name, await receive(spec.shape, spec.dtype)


async def concatenated(
    specs: Sequence[TensorSpec], receive: Receive, buffer_bytes: float = math.inf
) -> Tensors:
    """Whole tensors end to end. A broadcast ends with the one that takes it past `buffer_bytes`.

    This is vLLM's packing up to 0.34, and without a limit it is SGLang's flattened bucket.
    """
    bucket, size = [], 0
    for count, spec in enumerate(specs, 1):
        bucket.append(spec)
        size += spec.nbytes
        if size > buffer_bytes or count == len(specs):
            data = await receive((size,), torch.uint8)
            for member, part in zip(bucket, data.split([s.nbytes for s in bucket]), strict=True):
                yield member.from_bytes(part)
            bucket, size = [], 0


async def chunked(specs: Sequence[TensorSpec], receive: Receive, buffer_bytes: int) -> Tensors:
    """One stream of aligned tensors, cut at every `buffer_bytes`, as vLLM packs from 0.35 on.

    The padding at the end of a chunk is not sent.
    """
    capacity = buffer_bytes - buffer_bytes % _ALIGNMENT
    spans, total = deque[tuple[TensorSpec, int, int]](), 0
    for spec in specs:
        start = total + -total % _ALIGNMENT
        spans.append((spec, start, total := start + spec.nbytes))
    parts = []
    for base in range(0, total, capacity):
        cut = base + capacity
        inside = list(takewhile(lambda span: span[1] < cut, spans))  # noqa: B023
        data = await receive((min(inside[-1][2], cut) - base,), torch.uint8)
        for spec, start, end in inside:
            parts.append(data[max(start - base, 0) : end - base])
            if end <= cut:
                yield spec.from_bytes(torch.cat(parts) if len(parts) > 1 else parts[0])
                spans.popleft()
                parts = []
