"""Moves pages between the pool and pinned host memory.

In the pool, a page has a piece in every layer. In host memory it is contiguous, so that a run of
pages takes one DMA transfer. A kernel converts between the two, through buffers on the device.

Outgoing pages are gathered before the step, which may then overwrite them, and a side stream takes
them to the host while the step runs. Incoming pages are read by the very step that brings them in,
so they travel on its stream, at the same time as the outgoing ones.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from rollout_engine.arrays import Ints
from rollout_engine.kernels.cuda.pages import check_pairs, copy_pages
from rollout_engine.kernels.cuda.side_stream import side_stream
from rollout_engine.kernels.cuda.target import Target
from rollout_engine.kernels.cuda.upload import Upload


class Swapper:
    """Takes all its memory when it is made, since pinning would stall a run for seconds."""

    def __init__(self, target: Target, pool: Tensor, host_pages: int, staging_pages: int) -> None:
        """The device's buffers take `staging_pages` in all, which must be at least 2."""
        self._target = target
        self._pool = pool.flatten(2).view(torch.uint8)
        layers, _, page_bytes = self._pool.shape
        self._host = target.host_buffer((host_pages, layers, page_bytes), torch.uint8)
        # A step waits for all its incoming pages anyway, so their buffer can be the small one.
        incoming = max(1, staging_pages // 8)
        self._incoming, self._outgoing = (
            target.allocate("cache", (min(pages, host_pages), layers, page_bytes), torch.uint8)
            for pages in (incoming, staging_pages - incoming)
        )
        self._side = side_stream(target.device)
        self._upload = Upload(target, 8 * host_pages)

    def swap(self, outs: Ints, ins: Ints) -> None:
        """Copies [count, (page, host page)], and then [count, (host page, page)].

        The call before the last must have finished on the target.
        """
        target, pool, host = self._target, self._pool, self._host
        check_pairs(outs, pool.shape[1], len(host))
        check_pairs(ins, len(host), pool.shape[1])
        leaving = _batches(outs[:, 0], outs[:, 1], len(self._outgoing))
        arriving = _batches(ins[:, 1], ins[:, 0], len(self._incoming))
        gathers = [np.column_stack([pages, np.arange(len(pages))]) for pages, _ in leaving]
        scatters = [np.column_stack([np.arange(len(pages)), pages]) for pages, _ in arriving]
        pairs = iter(self._upload.send([*gathers, *scatters]))

        for _, host_pages in leaving:
            self._side.join()  # it may still be reading the buffer
            copy_pages(target, pool, self._outgoing.transpose(0, 1), next(pairs))
            self._side.submit(partial(self._to_host, host_pages))
        # Incoming pages must have reached the host. The loop has waited for all but its last batch.
        if not leaving or np.isin(ins[:, 0], leaving[-1][1]).any():
            self._side.join()
        for _, host_pages in arriving:
            target.submit(partial(self._from_host, host_pages))
            copy_pages(target, self._incoming.transpose(0, 1), pool, next(pairs))

    def _to_host(self, host_pages: Ints) -> None:
        for staged, on_host in _runs(host_pages):
            self._host[on_host].copy_(self._outgoing[staged], non_blocking=True)

    def _from_host(self, host_pages: Ints) -> None:
        for staged, on_host in _runs(host_pages):
            self._incoming[staged].copy_(self._host[on_host], non_blocking=True)


def _batches(pages: Ints, host_pages: Ints, size: int) -> list[tuple[Ints, Ints]]:
    """Both lists in the order of the host's pages, cut into batches of `size`."""
    order = np.argsort(host_pages, kind="stable")
    batches = (order[start : start + size] for start in range(0, len(order), size))
    return [(pages[batch], host_pages[batch]) for batch in batches]


def _runs(host_pages: Ints) -> list[tuple[slice, slice]]:
    """Each run of consecutive pages: where it lies in the list, and where in host memory."""
    starts = [0, *(np.flatnonzero(np.diff(host_pages) != 1) + 1).tolist()]
    return [
        (slice(start, end), slice(int(host_pages[start]), int(host_pages[end - 1]) + 1))
        for start, end in zip(starts, [*starts[1:], len(host_pages)], strict=True)
    ]
