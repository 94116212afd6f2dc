"""Weights on their way to other processes, many tensors to a bucket of bytes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from rollout_engine.interrupts import uninterrupted
from rollout_engine.kernels.lora import AdapterFactors, Factors
from rollout_engine.kernels.quantised import BLOCKS, FP8, Operand, Quantised, unquantised_dtype
from rollout_engine.layers.parameters import Shape
from rollout_engine.weights.tensors import StoredTensor, Write, wait_for

BUCKET_BYTES = 64 << 20  # for all receivers together. The sender holds up to twice this
_ALIGNMENT = 256


@dataclass(frozen=True)
class TensorMeta:
    """Describes some rows of a tensor. One that is larger than a bucket comes in several."""

    name: str
    shape: Shape
    dtype: torch.dtype
    rows: range
    round_vectors: bool
    is_scales: bool  # of the FP8 codes that come next

    @property
    def nbytes(self) -> int:
        """With the padding that keeps the next tensor aligned."""
        return self._size + -self._size % _ALIGNMENT

    def view(self, data: Tensor) -> Tensor:
        return data[: self._size].view(self.dtype).view(len(self.rows), *self.shape[1:])

    @property
    def _size(self) -> int:
        return len(self.rows) * math.prod(self.shape[1:]) * self.dtype.itemsize


# Takes each receiver's list of tensors, and the bytes of all those lists end to end.
Send = Callable[[list[list[TensorMeta]], Tensor], None]


class BucketSender:
    """Copies weights to `device` as they come, and sends them when a bucket is full."""

    def __init__(self, receivers: int, device: torch.device, dtype: torch.dtype) -> None:
        self._receivers, self._device, self._dtype = receivers, device, dtype
        self.discard()

    def add(
        self,
        receiver: int,
        name: str,
        weight: Operand,
        round_vectors: bool,
        send: Send,
        exact: bool = False,
    ) -> None:
        """`weight` is the caller's again when this returns. An `exact` one keeps its type."""
        if isinstance(weight, Quantised):
            tensors = [(weight.scales, torch.float32, True), (weight.codes, FP8, False)]
        else:
            # A matrix would be rounded on arrival anyway. Other tensors may be kept exactly.
            is_rounded = weight.ndim == 2 and not exact
            dtype = unquantised_dtype(self._dtype) if is_rounded else weight.dtype
            tensors = [(weight, dtype, False)]
        for tensor, dtype, is_scales in tensors:
            for rows in _row_ranges(tensor.shape, dtype):
                meta = TensorMeta(name, tuple(tensor.shape), dtype, rows, round_vectors, is_scales)
                if self._nbytes + meta.nbytes > BUCKET_BYTES:
                    self.flush(send)
                data = torch.empty(meta.nbytes, dtype=torch.uint8, device=self._device)
                meta.view(data).copy_(tensor[rows.start : rows.stop])
                self._waiting[receiver].append((meta, data))
                self._nbytes += meta.nbytes
        wait_for(self._device)

    def flush(self, send: Send) -> None:
        if not any(self._waiting):
            return
        with uninterrupted():  # or a bucket could be lost, or sent twice
            metas = [[meta for meta, _ in waiting] for waiting in self._waiting]
            bucket = torch.cat([data for waiting in self._waiting for _, data in waiting])
            self.discard()
            send(metas, bucket)

    def discard(self) -> None:
        """Forgets what has not been sent."""
        self._waiting: list[list[tuple[TensorMeta, Tensor]]] = [[] for _ in range(self._receivers)]
        self._nbytes = 0


class BucketReceiver:
    """Holds on to a tensor only until its last rows have come."""

    def __init__(self) -> None:
        self._unfinished = self._scales = torch.empty(0, device="cpu")

    def unpack(self, metas: Sequence[TensorMeta], bucket: Tensor, write: Write) -> None:
        for meta, data in zip(metas, bucket.split([meta.nbytes for meta in metas]), strict=True):
            if (tensor := self._assemble(meta, meta.view(data))) is None:
                continue
            if meta.is_scales:
                self._scales = tensor.clone()  # a view would keep the whole bucket
            else:
                weight = Quantised(tensor, self._scales, BLOCKS) if meta.dtype == FP8 else tensor
                write(meta.name, as_stored(meta.name, weight), meta.round_vectors)

    def _assemble(self, meta: TensorMeta, rows: Tensor) -> Tensor | None:
        """The whole tensor, or None if more of it is to come."""
        if len(rows) == meta.shape[0]:
            return rows
        if meta.rows.start == 0:
            self._unfinished = rows.new_empty(meta.shape)
        self._unfinished[meta.rows.start : meta.rows.stop].copy_(rows)
        if meta.rows.stop < meta.shape[0]:
            return None
        whole, self._unfinished = self._unfinished, rows.new_empty(0)
        return whole


def portable(factors: AdapterFactors) -> AdapterFactors:
    """Copies on the host, for another process. Pickling a view would send all that it views."""
    copy = partial(Tensor.to, device="cpu", copy=True, memory_format=torch.contiguous_format)
    return {name: Factors(copy(a), copy(b), scale) for name, (a, b, scale) in factors.items()}


def total_bytes(metas: Sequence[TensorMeta]) -> int:
    return sum(meta.nbytes for meta in metas)


def as_stored(name: str, weight: Operand) -> StoredTensor:
    if isinstance(weight, Tensor):
        return StoredTensor.of(name, weight)
    return StoredTensor(tuple(weight.codes.shape), "fp8", weight.dequantise, False, lambda: weight)


def _row_ranges(shape: Sequence[int], dtype: torch.dtype) -> list[range]:
    """Each fits in a bucket."""
    step = max(1, BUCKET_BYTES // max(1, math.prod(shape[1:]) * dtype.itemsize))
    return [range(start, min(start + step, shape[0])) for start in range(0, shape[0], step)]
