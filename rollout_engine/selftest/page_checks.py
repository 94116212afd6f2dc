"""Whole pages: copied within the pool, and swapped to the host and back."""

from itertools import count

import numpy as np
import torch

from rollout_engine.kernels.protocol import CacheShape
from rollout_engine.selftest.subject import Figures, Subject, randn, require

# A new host buffer may still hold an earlier call's pages, which must not pass for this one's.
_SEEDS = count()
# Each step's pages to swap out, to swap in and to copy, as sources and destinations.
_STEPS: list[tuple[list[tuple[int, int]], ...]] = [
    ([(2, 3), (7, 0)], [], [(8, 2), (8, 7)]),  # the step overwrites what is leaving
    ([], [(3, 4), (0, 6)], []),  # these left in the step before
    ([(0, 5), (1, 1), (3, 2), (4, 3), (5, 4)], [(0, 1)], []),  # more than the buffer holds
    ([(6, 0)], [(0, 3), (5, 6)], [(1, 0)]),  # a page leaves and returns in one step
    ([(2, 5)], [(1, 2), (2, 8), (3, 5), (4, 7)], []),
]


def page_moves(subject: Subject, shape: CacheShape | None = None) -> Figures:
    """On a GPU, the default pages have 16 MB, so that a transfer outlasts later launches."""
    from rollout_engine.kernels.cuda.swap import Swapper

    shape = shape or (CacheShape(64, 16, 16, 250) if subject.on_gpu else CacheShape(2, 3, 3, 90))
    kernels = subject.cuda_kernels(torch.bfloat16)
    cache = kernels.new_cache(shape, 9, torch.zeros(1, shape.rotary_dim))
    original = subject.put(randn(*cache.pool.shape, seed=next(_SEEDS)).bfloat16())
    cache.pool.copy_(original)
    swapper = Swapper(kernels.target, cache.pool, host_pages=6, staging_pages=4)
    in_pool, on_host = np.arange(9), np.zeros(6, int)  # which of the original pages each holds
    for number, step in enumerate(_STEPS):
        outs, ins, copies = (np.array(pairs, np.int32).reshape(-1, 2) for pairs in step)
        swapper.swap(outs, ins)
        cache.copy_pages(copies)
        kernels.wait()
        on_host[outs[:, 1]] = in_pool[outs[:, 0]]
        in_pool[ins[:, 1]] = on_host[ins[:, 0]]
        in_pool[copies[:, 1]] = in_pool[copies[:, 0]]
        arrived = cache.pool.equal(original[:, in_pool.tolist()])
        require(arrived, f"the pages of step {number} arrive whole")
    return {}
