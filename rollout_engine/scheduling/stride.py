"""Steps in which every sequence just takes its next token. Each plan then follows from the last.

Reading the weights empties the processor's caches, so that planning a few rows afresh takes a
twentieth of their step.
"""

from dataclasses import dataclass
from typing import Any

from rollout_engine.kernels.layout import PAGE_SIZE, Ints, Layout
from rollout_engine.kernels.sampling import Draws
from rollout_engine.scheduling.batch import Batch
from rollout_engine.scheduling.plan import StepPlan
from rollout_engine.scheduling.sequence import NEVER


@dataclass(slots=True)
class Stride:
    plan: StepPlan  # the last
    steps: int  # that are left before a sequence needs a page
    roster: int  # the batch's

    @classmethod
    def from_plan(cls, plan: StepPlan, batch: Batch) -> "Stride | None":
        special = (
            plan.prefill_tokens or plan.drafts or plan.episodes.hosts or len(plan.draws.banned)
        )
        if special or not 0 < len(plan.drawers) == len(batch) or plan.draws.rows["offered"].any():
            return None
        if any(len(s.completion) < s.watch_at != NEVER for s in batch.sequences):
            return None
        fullest = int((plan.layout.positions % PAGE_SIZE).max())
        return cls(plan, PAGE_SIZE - 1 - fullest, batch.roster)

    def holds(self, batch: Batch) -> bool:
        return self.steps > 0 and self.roster == batch.roster

    def next_plan(self, batch: Batch) -> StepPlan:
        last, layout = self.plan, self.plan.layout
        segments, draws = layout.segments.copy(), last.draws.rows.copy()
        segments["length"][-len(draws) :] += 1  # of each one's own pages
        draws["position"] += 1
        positions, no_moves = layout.positions + 1, last.copies[:0]
        tokens: Ints = batch.tokens[last.drawing_slots, positions]
        changes: dict[str, Any] = {
            **dict.fromkeys(("swap_outs", "swap_ins", "copies"), no_moves),
            "tokens": tokens,
            "layout": Layout(positions, layout.slots + 1, layout.pages, segments, layout.shifts),
            "draws": Draws(draws, last.draws.histories, last.draws.banned),
        }
        self.plan, self.steps = StepPlan(**vars(last) | changes), self.steps - 1
        return self.plan
