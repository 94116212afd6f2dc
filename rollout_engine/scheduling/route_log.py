"""The experts that each cached token went through. They travel with its page.

So a prompt that was found in the cache, or prefilled by a sibling, has its routes too.
"""

import numpy as np
from numpy.typing import NDArray

from rollout_engine.kernels.layout import PAGE_SIZE, Ints
from rollout_engine.scheduling.batch import Batch
from rollout_engine.scheduling.limits import Limits
from rollout_engine.scheduling.plan import StepPlan
from rollout_engine.scheduling.sequence import ROUTE, Sequence


class RouteLog:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._pages: NDArray[np.void] | None = None  # the pool's, then the swap space's

    def record(self, plan: StepPlan, routes: Ints, batch: Batch) -> None:
        """Once the step's tokens are appended. A record only grows, whatever is computed again."""
        slots = self._store(plan, routes).reshape(-1)

        def extend(sequence: Sequence, holder: Sequence) -> None:
            assert sequence.routes is not None
            numbers, offsets = np.divmod(
                np.arange(len(sequence.routes), sequence.length - 1), PAGE_SIZE
            )
            own = batch.pages[holder.slot, numbers] * PAGE_SIZE + offsets
            sequence.routes += slots[own].tolist()

        for sequence in plan.drawers[: len(plan.drawing_slots)]:
            extend(sequence, sequence)
        for leader in plan.leaders:
            for follower in leader.followers or ():
                extend(follower, leader)

    def _store(self, plan: StepPlan, routes: Ints) -> NDArray[np.void]:
        by_row = np.ascontiguousarray(routes.swapaxes(0, 1), ROUTE).reshape(routes.shape[1], -1)
        rows, limits = by_row.view(f"V{by_row[0].nbytes}").ravel(), self._limits
        if self._pages is None:
            self._pages = np.zeros((limits.pages + limits.swap_pages, PAGE_SIZE), rows.dtype)
        for sources, targets in (moves.T for moves in plan.page_moves(limits.pages)):
            self._pages[targets] = self._pages[sources]
        self._pages.reshape(-1)[plan.layout.slots] = rows
        return self._pages
