"""Moves pages between the pool and host memory."""

import torch
from torch import Tensor

from rollout_engine.kernels.cuda.pages import check_pairs
from rollout_engine.kernels.cuda.target import Target
from rollout_engine.kernels.layout import Ints


class Swapper:
    def __init__(self, target: Target, pool: Tensor, host_pages: int) -> None:
        self._pool = pool.view(torch.uint8)  # FP8 has no indexing
        layers, _, *page = self._pool.shape
        self._host = target.host_buffer((layers, host_pages, *page), torch.uint8)

    def swap_out(self, pairs: Ints) -> None:
        """Copies [count, (page, host page)]."""
        _move(self._pool, self._host, pairs)

    def swap_in(self, pairs: Ints) -> None:
        """Copies [count, (host page, page)]."""
        _move(self._host, self._pool, pairs)


def _move(source: Tensor, destination: Tensor, pairs: Ints) -> None:
    check_pairs(pairs, source.shape[1], destination.shape[1])
    destination[:, pairs[:, 1].tolist()] = source[:, pairs[:, 0].tolist()].to(destination.device)
