"""Weights between two processes of one host, through memory that both map."""

import os
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

from rollout_engine.arrays import ceil_div

Weights = Iterable[tuple[str, Tensor]] | AsyncIterable[tuple[str, Tensor]]

_ALIGNMENT = 256
_DEVICE_ARGUMENT = 6  # of rebuild_cuda_tensor


class _Slot(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: torch.Size
    start: int
    end: int

    def view(self, memory: Tensor) -> Tensor:
        return memory[self.start : self.end].view(self.dtype).view(self.shape)


@dataclass(frozen=True)
class Bucket:
    """Small enough to send. The tensors stay where they are."""

    address: tuple[str, Any]  # a file and its size, or a GPU and an IPC handle
    slots: list[_Slot]
    last: bool

    @contextmanager
    def opened(self) -> Iterator[list[tuple[str, Tensor]]]:
        place, detail = self.address
        if isinstance(detail, int):
            memory = torch.from_file(place, shared=True, size=detail, dtype=torch.uint8)
            yield [(slot.name, slot.view(memory)) for slot in self.slots]
        else:
            with opened_on_gpu({place: detail}) as memory:
                yield [(slot.name, slot.view(memory)) for slot in self.slots]


@contextmanager
def opened_on_gpu(handles: dict[str, Any]) -> Iterator[Tensor]:
    """From `reduce_tensor`'s results by GPU UUID, as processes number their GPUs differently."""
    index = next(i for i in range(torch.cuda.device_count()) if _uuid(i) in handles)
    arguments = list(handles[_uuid(index)][1])
    arguments[_DEVICE_ARGUMENT] = index
    yield rebuild_cuda_tensor(*arguments)
    torch.cuda.synchronize(index)  # the sender may now overwrite it


async def send(
    weights: Weights, bucket_bytes: int, deliver: Callable[[Bucket], Awaitable[object]]
) -> None:
    """One buffer serves every bucket. It grows for a tensor that is larger."""
    with closing(_Buffer()) as buffer:
        slots: list[_Slot] = []
        async for name, tensor in each_of(weights):
            start = ceil_div(slots[-1].end, _ALIGNMENT) * _ALIGNMENT if slots else 0
            if start + tensor.nbytes > len(buffer.memory):
                if slots:
                    await deliver(Bucket(buffer.address(), slots, last=False))
                slots, start = [], 0
                buffer.reserve(max(bucket_bytes, tensor.nbytes), tensor.device)
            slots.append(_Slot(name, tensor.dtype, tensor.shape, start, start + tensor.nbytes))
            slots[-1].view(buffer.memory).copy_(tensor.detach())
        buffer.reserve(1, buffer.memory.device)
        await deliver(Bucket(buffer.address(), slots, last=True))


async def each_of(weights: Weights) -> AsyncIterator[tuple[str, Tensor]]:
    if isinstance(weights, AsyncIterable):
        async for pair in weights:
            yield pair
    else:
        for pair in weights:
            yield pair


class _Buffer:
    """On the host, a nameless file: it needs no room in /dev/shm, and no crash leaves it behind."""

    def __init__(self) -> None:
        self.memory = torch.empty(0, dtype=torch.uint8)
        self._file = os.memfd_create("rollout-engine-weights")
        self._path = f"/proc/{os.getpid()}/fd/{self._file}"

    def reserve(self, size: int, device: torch.device) -> None:
        if size <= len(self.memory):
            return
        if device.type == "cuda":
            self.memory = self.memory.new_empty(0)  # or the GPU would hold both buffers at once
            self.memory = torch.empty(size, dtype=torch.uint8, device=device)
        else:
            os.ftruncate(self._file, size)
            self.memory = torch.from_file(self._path, shared=True, size=size, dtype=torch.uint8)

    def address(self) -> tuple[str, Any]:
        if not self.memory.is_cuda:
            return self._path, len(self.memory)
        torch.cuda.synchronize(self.memory.device)
        return _uuid(self.memory.device.index), reduce_tensor(self.memory)

    def close(self) -> None:
        os.close(self._file)


def _uuid(index: int) -> str:
    return str(torch.cuda.get_device_properties(index).uuid)
