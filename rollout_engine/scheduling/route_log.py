"""The experts that each cached token went through. They travel with its page.

So a prompt that was found in the cache, or prefilled by a sibling, has its routes too.
"""

from copy import copy

import numpy as np
from numpy.typing import NDArray

from rollout_engine.kernels.layout import PAGE_SIZE, Ints
from rollout_engine.scheduling.batch import Batch
from rollout_engine.scheduling.limits import Limits
from rollout_engine.scheduling.plan import StepPlan
from rollout_engine.scheduling.sequence import ROUTE


class RouteLog:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._pages: NDArray[np.void] | None = None  # the pool's, then the swap space's

    def record(self, plan: StepPlan, routes: Ints, batch: Batch) -> None:
        """Once the step's tokens are appended. A record only grows, whatever is computed again."""
        pages, running = self._store(plan, routes), plan.drawing_slots
        numbers, offsets = np.divmod(batch.computed[running] - 1, PAGE_SIZE)
        newest = pages[batch.pages[running, numbers], offsets].tolist()

        def catch_up(record: list[bytes], length: int, slot: int) -> None:
            numbers, offsets = np.divmod(np.arange(len(record), length - 1), PAGE_SIZE)
            record += pages[batch.pages[slot, numbers], offsets].tolist()

        for sequence, route in zip(plan.drawers, newest, strict=False):
            assert sequence.routes is not None
            if len(sequence.routes) == sequence.length - 2:
                sequence.routes.append(route)
            else:  # after a prompt or a draft
                catch_up(sequence.routes, sequence.length, sequence.slot)
        for leader in plan.leaders:
            for follower in leader.followers or ():
                follower.routes = copy(leader.routes)

    def _store(self, plan: StepPlan, routes: Ints) -> NDArray[np.void]:
        by_row = np.ascontiguousarray(routes.swapaxes(0, 1), ROUTE).reshape(routes.shape[1], -1)
        rows, limits = by_row.view(f"V{by_row[0].nbytes}").ravel(), self._limits
        if self._pages is None:
            self._pages = np.zeros((limits.pages + limits.swap_pages, PAGE_SIZE), rows.dtype)
        for sources, targets in (moves.T for moves in plan.page_moves(limits.pages)):
            self._pages[targets] = self._pages[sources]
        self._pages.reshape(-1)[plan.layout.slots] = rows
        return self._pages
