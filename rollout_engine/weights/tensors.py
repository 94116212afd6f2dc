"""Tensors that are described first and read later, so that all are checked before one is used."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollout_engine.config import DTYPES
from rollout_engine.errors import WeightError
from rollout_engine.kernels.formats import dtype_name
from rollout_engine.kernels.quantised import Quantised
from rollout_engine.layers.parameters import Shape
from rollout_engine.validation import wrong_type
from rollout_engine.weights.names import EMBEDDING, HEAD

Grid = tuple[slice, slice]  # some rows and columns of a matrix

_COMPARED_ROWS = 4096


@dataclass(frozen=True)
class StoredTensor:
    shape: Shape
    dtype: str
    read: Callable[[], Tensor]
    merged: bool = False  # with an adapter: it is read in fp32, and `dtype` is its base's
    read_quantised: Callable[[], Quantised] | None = None  # in FP8, where `read` widens it
    products: "tuple[LoraProduct, ...]" = ()  # those that `read` includes, whoever merged them
    unmerged: "tuple[LoraProduct, ...]" = ()  # those that are still to be added
    source: Tensor | None = None  # a live one, which `read` gathers, merges or takes a piece of

    @classmethod
    def of(cls, name: str, tensor: Any, live: bool = False) -> "StoredTensor":
        """A view of a tensor in memory, which may be a DTensor. Gradients reach a `live` one."""
        if isinstance(tensor, np.ndarray) and tensor.dtype.kind in "fiub":
            tensor = torch.tensor(np.ascontiguousarray(tensor), device="cpu")
        if not isinstance(tensor, Tensor):
            raise wrong_type(name, "a tensor", tensor)
        if tensor.is_meta:
            raise WeightError(f"{name} is on the meta device, so it has no values")
        if tensor.layout != torch.strided:
            raise WeightError(f"{name} is {tensor.layout}; only dense tensors are supported")
        if _is_freed(tensor):
            raise WeightError(f"{name} has no values: its storage was freed, as offloading does")
        read = partial(_whole, tensor if live else tensor.detach())
        stored = cls(
            tuple(tensor.shape),
            dtype_name(tensor.dtype),
            read,
            source=tensor if live else None,
        )
        stored.check_dtype(name)
        return stored

    def check_dtype(self, name: str) -> None:
        if self.dtype not in (*DTYPES, "float64"):
            raise WeightError(f"{name} is stored as {self.dtype}, which is not supported")


@dataclass(frozen=True)
class LoraProduct:
    """What an adapter adds to a weight."""

    a: StoredTensor
    b: StoredTensor
    scale: float
    transposed: bool  # an embedding's

    @property
    def shape(self) -> Shape:
        return (self.b.shape[0], self.a.shape[1])[:: -1 if self.transposed else 1]

    def read(self, grid: Grid = (slice(None), slice(None))) -> Tensor:
        rows, columns = reversed(grid) if self.transposed else grid
        b, a = self.b.read()[rows].float(), self.a.read()[:, columns].float()
        with torch.autocast(b.device.type, enabled=False):  # the trainer may have it on
            product = b @ a
        return (product.T if self.transposed else product) * self.scale


class Pieces:
    """Reading may gather from other ranks, so the whole is kept until its last piece is read."""

    def __init__(self, read_all: Callable[[], Sequence[Tensor]]) -> None:
        self._read_all = read_all
        self._pieces: Sequence[Tensor] = ()

    def read(self, index: int) -> Tensor:
        pieces = self._pieces or self._read_all()
        self._pieces = pieces if index + 1 < len(pieces) else ()
        return pieces[index]


Write = Callable[[str, StoredTensor, bool], None]  # as `Parameters.write`


def merge_tied(tensors: dict[str, StoredTensor]) -> bool:
    """Leaves one of the tied pair. False if both are there and differ: then both are meant."""
    if HEAD not in tensors:
        return True
    if EMBEDDING in tensors and not same_values(tensors[EMBEDDING].read(), tensors[HEAD].read()):
        return False
    tensors[EMBEDDING] = tensors.pop(HEAD)
    return True


def wait_for(device: torch.device) -> None:
    """Until this thread's copies are done, so that other streams may use their tensors."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def same_values(a: Tensor, b: Tensor) -> bool:
    """In the type of `a`. It compares some rows at a time, to take little of a GPU's memory."""
    if a.shape != b.shape:
        return False
    if a.device == b.device and a.dtype == b.dtype and a.is_set_to(b):
        return True
    a, b = torch.atleast_1d(a, b)
    for ours, theirs in zip(a.split(_COMPARED_ROWS), b.split(_COMPARED_ROWS), strict=True):
        theirs = theirs.to(ours)
        if not (ours.equal(theirs) or ours.allclose(theirs, rtol=0, atol=0, equal_nan=True)):
            return False
    return True


def _is_freed(tensor: Tensor) -> bool:
    local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    if type(local) not in (Tensor, torch.nn.Parameter) or not local.numel():
        return False
    last = local.storage_offset() + sum(
        (n - 1) * step for n, step in zip(local.shape, local.stride(), strict=True)
    )
    return bool(local.untyped_storage().nbytes() < (last + 1) * local.itemsize)


def _whole(tensor: Tensor) -> Tensor:
    """Gathering is collective: every rank reads the same tensors in the same order."""
    if not hasattr(tensor, "full_tensor"):
        return tensor
    learns = tensor.requires_grad and torch.is_grad_enabled()
    whole: Tensor = _gathered_to_learn(tensor) if learns else tensor.full_tensor()
    return whole


def _gathered_to_learn(tensor: Any) -> Any:
    """Each rank has its own batch, and their gradients are averaged, as FSDP does."""
    from torch.distributed.tensor import Partial

    mesh = tensor.device_mesh
    whole = tensor.full_tensor(grad_placements=[Partial()] * mesh.ndim)
    whole.register_hook(lambda gradient: gradient / mesh.size())
    return whole
