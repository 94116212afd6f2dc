"""Moves whole pages: within the pool, or between it and pinned host memory."""

import ctypes
from functools import cache, partial
from importlib.util import find_spec

import torch
from torch import Tensor

from rollout_engine.kernels.cuda.target import Target


class _Move(ctypes.Structure):
    """csrc/cuda/move_pages.cu has the same."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("source", "target", "pairs")),
        *((name, ctypes.c_int64) for name in ("source_pages", "target_pages")),
        *((name, ctypes.c_int64) for name in ("count", "layers", "page_bytes")),
    )


@cache
def library() -> ctypes.CDLL | None:
    """None if the package was built without nvcc."""
    spec = find_spec("rollout_engine._move_pages")
    return ctypes.CDLL(spec.origin) if spec else None


class PageMover:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._library = library()
        # A library built by a newer CUDA than the driver's loads, but cannot launch.
        if self._library and target.device.type == "cuda":
            with torch.cuda.device(target.device):
                if self._library.rollout_check_device(target.device.index):
                    self._library = None

    @property
    def native(self) -> bool:
        return self._library is not None

    def move(self, source: Tensor, target: Tensor, pairs: Tensor) -> None:
        """Pools are [layers, pages, ...]; `pairs` holds a source page and a target page each."""
        if len(pairs):
            move = self._with_library if self._library else self._with_torch
            self._target.submit(partial(move, source, target, pairs))

    def _with_library(self, source: Tensor, target: Tensor, pairs: Tensor) -> None:
        assert self._library
        addresses = (tensor.data_ptr() for tensor in (source, target, pairs))
        sizes = (source.shape[1], target.shape[1], pairs.numel() // 2, len(source))
        move = ctypes.byref(_Move(*addresses, *sizes, source[0, 0].nbytes))
        if not pairs.is_cuda:
            self._library.rollout_move_pages_on_host(move)
            return
        stream = ctypes.c_void_p(torch.cuda.current_stream(pairs.device).cuda_stream)
        if status := self._library.rollout_move_pages(move, pairs.device.index, stream):
            raise RuntimeError(f"moving pages failed with CUDA error {status}")

    def _with_torch(self, source: Tensor, target: Tensor, pairs: Tensor) -> None:
        source, target = source.view(torch.uint8), target.view(torch.uint8)  # FP8 has no indexing
        sources, targets = pairs.view(-1, 2).long().unbind(1)
        if source.device != target.device:
            self._target.wait()  # the host's side is read or written at once
        moved = source.index_select(1, sources.to(source.device)).to(target.device)
        target.index_copy_(1, targets.to(target.device), moved)
