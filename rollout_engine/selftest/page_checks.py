"""Whole pages: copied within the pool, and swapped to the host and back."""

import numpy as np
import torch

from rollout_engine.kernels.protocol import CacheShape
from rollout_engine.selftest.subject import Figures, Subject, randn, require


def page_moves(subject: Subject) -> Figures:
    from rollout_engine.kernels.cuda.swap import Swapper

    kernels, shape = subject.cuda_kernels(torch.bfloat16), CacheShape(3, 6, 3, 90)
    cache = kernels.new_cache(shape, 9, torch.zeros(1, shape.head_dim))
    expected = randn(*cache.pool.shape).bfloat16()
    cache.pool.copy_(expected)
    swapper = Swapper(kernels.target, cache.pool, 4)
    cache.copy_pages(np.array([[8, 0], [8, 2], [1, 5]], np.int32))
    swapper.swap_out(np.array([[2, 3], [7, 0]], np.int32))
    swapper.swap_in(np.array([[3, 4], [0, 6]], np.int32))
    kernels.wait()
    require(cache.pool.cpu().equal(expected[:, [8, 1, 8, 3, 8, 1, 7, 7, 8]]), "pages arrive whole")
    return {}
