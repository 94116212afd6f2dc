"""What the loop drives: a scheduler and its runner here, or several of them elsewhere."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

import numpy as np

from rollout_engine.config import EngineConfig
from rollout_engine.interrupts import interruptible
from rollout_engine.kernels.sampling import INVALID_TOKEN, Samples
from rollout_engine.outputs import FinishReason, Stats
from rollout_engine.profiling import phase
from rollout_engine.runner.protocol import Runner, Site
from rollout_engine.scheduling.drafts import Drafter
from rollout_engine.scheduling.limits import Limits
from rollout_engine.scheduling.ordering import Arrival, LongestFirst
from rollout_engine.scheduling.plan import StepPlan
from rollout_engine.scheduling.scheduler import Scheduler
from rollout_engine.scheduling.sequence import Sequence
from rollout_engine.speculation.history import History
from rollout_engine.speculation.speculator import Speculator


class Scheduling(Protocol):
    """`Scheduler` says what each does."""

    totals: Stats
    drafter: Drafter | None

    def add(self, siblings: list[Sequence]) -> None: ...

    def abort(self, sequences: Iterable[Sequence], reason: FinishReason = "aborted") -> None: ...

    def withdraw(self, sequences: Iterable[Sequence]) -> None: ...

    def apply_halts(self, sequences: Iterable[Sequence]) -> None: ...

    def close_waves(self) -> None: ...

    def forget_prefixes(self) -> None: ...

    def restart_prefills(self) -> None: ...

    def reset(self) -> None: ...

    def stats(self) -> Stats: ...


@dataclass(frozen=True)
class Outcome:
    """Of a step."""

    drawers: list[Sequence] = field(default_factory=list)  # got tokens
    finished: list[Sequence] = field(default_factory=list)
    drawn: Callable[[], Counter[int]] = Counter  # the tokens of each job
    failed: set[Sequence] | None = None
    """If not None, the logits of these held NaN, and the scheduler must be reset."""


def new_scheduler(config: EngineConfig, site: Site, limits: Limits, history: History) -> Scheduler:
    # Where bits depend on the batch, drafts that follow the clock would vary them by the run.
    invariant = site.backend == "cpu" or (site.backend == "cuda" and config.batch_invariant)
    mode = "off" if config.speculation == "auto" and not invariant else config.speculation
    ordering = LongestFirst(history.longest) if config.order == "longest" else Arrival()
    speculator = Speculator(mode, history, site.room.fixed_rows)
    return Scheduler(limits, speculator, ordering, config.routed_experts)


def take_step(scheduler: Scheduler, runner: Runner) -> Outcome:
    with phase("schedule"):
        plan = scheduler.schedule()
    with interruptible():
        samples = runner.run(plan)
    if INVALID_TOKEN in samples.tokens.tolist():
        return Outcome(failed=_at_fault(plan, samples))
    with phase("commit"):
        return Outcome(plan.drawers, scheduler.commit(plan, samples), partial(_drawn, plan))


def _at_fault(plan: StepPlan, samples: Samples) -> set[Sequence]:
    drafting = [draft.sequence for draft in plan.drafts for _ in draft.tokens]
    owners = plan.drawers + drafting + [s for s, tokens in plan.scored for _ in range(tokens)]
    owners += plan.episodes.drawers
    invalid = {owners[i] for i in np.flatnonzero(samples.tokens == INVALID_TOKEN)}
    for sequence in invalid.intersection(drafting):
        sequence.drafting = None  # the fault may be a guess's, so it tries without
    return invalid.difference(drafting)


def _drawn(plan: StepPlan) -> Counter[int]:
    drawn = Counter(sequence.job for sequence in plan.drawers + plan.episodes.drawers)
    for draft in plan.drafts:
        drawn[draft.sequence.job] += draft.accepted
    return drawn
