"""The experts that each cached token went through. They travel with its page.

So a prompt that was found in the cache, or prefilled by a sibling, has its routes too.
"""

from copy import copy

import numpy as np
from numpy.typing import NDArray

from rollout_engine.arrays import Ints
from rollout_engine.cache.layout import PAGE_SIZE
from rollout_engine.cache.limits import Limits
from rollout_engine.scheduler.batch import Batch
from rollout_engine.scheduler.forward_batch import ForwardBatch
from rollout_engine.scheduler.plan import StepPlan
from rollout_engine.scheduler.sequence import ROUTE


class RouteLog:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._pages: NDArray[np.void] | None = None  # the pool's, then the swap space's

    def record(self, plan: StepPlan, routes: Ints, batch: Batch) -> None:
        """Once the step's tokens are appended. A record only grows, whatever is computed again."""
        pages = self._store(plan.forward, routes)
        newest = pages.reshape(-1)[plan.forward.slots[plan.forward.sample_rows]].tolist()
        for sequence, route in zip(plan.running.sequences, newest, strict=False):
            if sequence in plan.dropped:
                continue
            assert sequence.routes is not None
            if len(sequence.routes) == sequence.length - 2:
                sequence.routes.append(route)
            else:  # after a prompt or a draft
                numbers, offsets = np.divmod(
                    np.arange(len(sequence.routes), sequence.length - 1), PAGE_SIZE
                )
                sequence.routes += pages[
                    batch.page_table[sequence.batch_index, numbers], offsets
                ].tolist()
        for parent, children in plan.forks:
            for child in children if parent not in plan.dropped else ():
                child.routes = copy(parent.routes)

    def _store(self, forward: ForwardBatch, routes: Ints) -> NDArray[np.void]:
        by_row = np.ascontiguousarray(routes.swapaxes(0, 1), ROUTE).reshape(routes.shape[1], -1)
        rows, limits = by_row.view(f"V{by_row[0].nbytes}").ravel(), self._limits
        if self._pages is None:
            self._pages = np.zeros((limits.pages + limits.swap_pages, PAGE_SIZE), rows.dtype)
        copies = forward.moves.page_copies(limits.pages) if forward.moves else []
        for sources, targets in (pairs.T for pairs in copies):
            self._pages[targets] = self._pages[sources]
        self._pages.reshape(-1)[forward.slots] = rows
        return self._pages
