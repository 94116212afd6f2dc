"""Steps in which every sequence just takes its next token. Each plan then follows from the last."""

from dataclasses import dataclass

import numpy as np

from rollout_engine.arrays import NO_INTS, Ints
from rollout_engine.cache.layout import PAGE_SIZE, SEGMENT
from rollout_engine.scheduler.batch import Batch
from rollout_engine.scheduler.forward_batch import ForwardBatch
from rollout_engine.scheduler.media_rows import text_rope_positions
from rollout_engine.scheduler.plan import SamplePoints, StepPlan, slots_of


@dataclass(slots=True)
class DecodePlanCache:
    last: StepPlan
    batch_version: int
    steps_left: int  # before a sequence reaches its limit
    steps_within_pages: int  # before a sequence needs a page
    steps_uninspected: int  # before a sequence reaches its `inspect_from`

    @classmethod
    def after(cls, plan: StepPlan, batch: Batch) -> "DecodePlanCache | None":
        """None unless the plan, which `batch` has been advanced by, has one row a sequence."""
        _, indices, lengths = plan.running
        if plan.drafts or plan.forks or not len(plan.forward.tokens) == len(indices) == len(batch):
            return None
        if plan.prefill_tokens:  # a shared prefix may still gain its last page
            return None
        steps_left = int((batch.max_computed[indices] - lengths).min())
        uninspected = int((batch.inspect_from[indices] - lengths).min()) - 2
        return cls(
            plan, batch.version, steps_left, _steps_within_pages(plan.forward.slots), uninspected
        )

    def holds(self, batch: Batch) -> bool:
        return self.steps_left > 0 and self.batch_version == batch.version

    def next_plan(self, batch: Batch) -> StepPlan:
        """Each sequence must have a page for its token."""
        forward, (sequences, indices, positions) = self.last.forward, self.last.running
        segments = forward.segments.view(np.int32).copy().view(SEGMENT)  # records copy slowly
        segments["length"][-len(indices) :] += 1  # of each one's own pages
        if self.steps_within_pages:
            slots, self.steps_within_pages = forward.slots + 1, self.steps_within_pages - 1
        else:
            slots = slots_of(batch, indices, positions)
            self.steps_within_pages = _steps_within_pages(slots)
        tokens, update = batch.tokens[indices, positions], batch.take_page_table_update()
        forward = ForwardBatch(
            *(tokens, positions, slots, segments, NO_INTS, forward.sample_rows, update),
            adapter_slots=forward.adapter_slots,
            rope_positions=text_rope_positions(batch, indices, positions) if batch.media else None,
        )
        running = SamplePoints(sequences, indices, positions + 1)
        self.last = StepPlan(
            forward, running, running, only_stop_ids_matter=self.steps_uninspected > 0
        )
        self.steps_left -= 1
        self.steps_uninspected -= 1
        return self.last


def _steps_within_pages(slots: Ints) -> int:
    return PAGE_SIZE - 1 - int((slots & PAGE_SIZE - 1).max())
