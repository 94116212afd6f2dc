"""Continuous batching over a paged cache."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import compress, count

import numpy as np

from rollout_engine.cache.page_pool import PagePool
from rollout_engine.kernels.layout import PAGE_SIZE, pages_for
from rollout_engine.kernels.sampling import Samples
from rollout_engine.outputs import FinishReason, Stats
from rollout_engine.scheduling.batch import Batch
from rollout_engine.scheduling.drafts import Draft, Drafter
from rollout_engine.scheduling.episode_plan import with_episodes
from rollout_engine.scheduling.limits import Limits
from rollout_engine.scheduling.ordering import Arrival, Ordering
from rollout_engine.scheduling.plan import StepPlan, build_plan
from rollout_engine.scheduling.queue import Queue
from rollout_engine.scheduling.residency import Residency
from rollout_engine.scheduling.route_log import RouteLog
from rollout_engine.scheduling.sequence import UNQUEUED, Cohort, Sequence
from rollout_engine.scheduling.stride import Stride
from rollout_engine.scheduling.verification import accept_drafts, place_drafts, ready_for_drafts

_BATCHES_IN_A_WAVE = 8
_WAVES_IN_THE_POOL = 4  # of their stems, which waiting siblings hold


@dataclass
class _Standoff:
    """The queue's head found no room. Until a sequence leaves, there is no need to look again."""

    waiting: Sequence
    last_running: Sequence | None = None


class Scheduler:
    """Call `schedule`, run the plan, and `commit` its samples; or `reset` if anything failed.

    Every sequence must fit in the pool alone. Then all finish: pages are always taken from the last
    in precedence, so the first is never stopped, and precedence changes only when one ends.
    """

    def __init__(
        self,
        limits: Limits,
        drafter: Drafter | None = None,
        ordering: Ordering | None = None,
        routed_experts: bool = False,
    ) -> None:
        self._routed_experts = routed_experts
        self.limits = limits
        self.drafter = drafter
        self.totals = Stats()
        self._ordering = ordering or Arrival()
        self._queue = Queue(
            self._ordering,
            wave_sequences=_BATCHES_IN_A_WAVE * limits.max_running,
            wave_pages=max(1, limits.pages // _WAVES_IN_THE_POOL),
        )
        self._ranks = count()
        self.reset()

    def reset(self) -> None:
        """Drops every sequence and cached prefix. Safe wherever an exception struck."""
        self._batch = Batch()
        self._residency = Residency(self.limits, self._batch, self.totals)
        self._route_log = RouteLog(self.limits) if self._routed_experts else None
        self._queue.clear()
        self._parked: set[Sequence] = set()  # halted, and neither running nor queued
        self._unfinished = 0
        self._standoff: _Standoff | None = None
        self._stride: Stride | None = None

    @property
    def busy(self) -> bool:
        return self._unfinished > 0

    @property
    def pool(self) -> PagePool:
        return self._residency.pool

    def stats(self) -> Stats:
        running = len(self._batch)
        return replace(
            self.totals,
            kv_tokens_in_use=self.pool.held * PAGE_SIZE,
            running_sequences=running,
            waiting_sequences=max(self._unfinished - running, 0),
        )

    def add(self, siblings: list[Sequence]) -> None:
        """Queues sequences with the same stem and rules: new ones, or ones that `reset` dropped.

        Of those that are nothing but the stem, the first prefills for all.
        """
        new = siblings[-1].cohort is UNQUEUED
        cohort = Cohort() if new else siblings[-1].cohort
        bare: list[Sequence] = []
        ready: list[Sequence] = []
        for sequence in siblings:
            sequence.cohort, sequence.rank = cohort, next(self._ranks)
            sequence.slot, sequence.followers = -1, None
            if sequence.halted:
                self._parked.add(sequence)
            else:
                (bare if sequence.length == sequence.stem_length else ready).append(sequence)
        if new:
            self._ordering.admit(siblings)
        if bare:
            bare[0].followers = bare[1:]
        self._queue.add(siblings[0], ready + bare[:1], len(siblings))
        self._unfinished += len(siblings)

    def abort(self, sequences: Iterable[Sequence], reason: FinishReason = "aborted") -> None:
        """Ends them where they are. A follower goes with its leader."""
        for sequence in sequences:
            if not sequence.finish_reason:
                sequence.finish_reason = reason
                self._let_go(sequence)
        self._tidy()

    def withdraw(self, sequences: Iterable[Sequence]) -> None:
        """Like `abort`, but they can be added again."""
        self.close_waves()
        for sequence in sequences:
            sequence.drafting = None
            if not sequence.finish_reason:
                self._let_go(sequence)
        self._tidy()

    def apply_halts(self, sequences: Iterable[Sequence]) -> None:
        """Parks those that have halted, and queues those that may go on again.

        A parked sequence's pages are only cached, so it can hold nobody up.
        """
        for sequence in sequences:
            if sequence.halted and sequence not in self._parked:
                self._vacate(sequence)
                self._parked.add(sequence)
            elif not sequence.halted and sequence in self._parked:
                self._parked.remove(sequence)
                self._queue.push(sequence)

    def close_waves(self) -> None:
        self._queue.close_waves()

    def forget_prefixes(self) -> None:
        """Running sequences keep their pages, but no later one shares them."""
        self._residency.forget_prefixes()

    def restart_prefills(self) -> None:
        """Takes the pages of the running sequences that have no log-probability yet."""
        for sequence in [s for s in self._batch.sequences if not s.recorded]:
            self._stop(sequence)
            self._queue.push(sequence)

    def schedule(self) -> StepPlan:
        batch, stride = self._batch, self._stride
        if not (stride and stride.holds(batch)) or self._queue.head():
            plan = self._schedule_afresh()
            self._stride = Stride.from_plan(plan, batch)
            return plan
        if drafts := self._place_drafts(batch.sequences, len(batch), self.limits.max_step_tokens):
            self._stride = None
            return build_plan(batch, self._residency.take_moves(), drafts)
        return stride.next_plan(batch)

    def commit(self, plan: StepPlan, samples: Samples) -> list[Sequence]:
        """Returns the sequences that finished."""
        batch, order, drawers = self._batch, self._batch.order, plan.drawers
        if samples.hidden_states is not None:  # first, so that a token never lacks its state
            for sequence, state in zip(plan.watchers, samples.hidden_states, strict=True):
                sequence.hidden_state = state.copy()
        batch.computed[order] += batch.scheduled[order]
        batch.append_tokens(plan.drawing_slots, samples.tokens[: len(plan.drawing_slots)])
        ended = map(Sequence.append, drawers, samples.tokens.tolist(), samples.packed_logprobs())
        finished = list(compress(drawers, ended))
        if samples.top_tokens.size or samples.masks is not None:
            for row, sequence in enumerate(drawers):
                sequence.append_details(samples, row)
        drafted = sum(len(draft.tokens) for draft in plan.drafts)
        if drafted:
            finished += accept_drafts(plan.drafts, samples[len(drawers) :], batch, self.pool)
        if self._route_log and samples.routes is not None:
            self._route_log.record(plan, samples.routes, batch)
        if plan.scored:
            finished += self._record_scores(plan.scored, samples[len(drawers) + drafted :])
        written = len(plan.episodes.drawers)
        if plan.episodes.hosts:
            last = samples[len(samples.tokens) - written :]
            finished += self._residency.episodes.commit(plan.episodes, last)

        self._retire(plan.leaders, finished)
        self._count(plan)
        if self.drafter:
            self.drafter.committed()
        return finished

    def audit(self) -> None:
        """Asserts that the counts of pages are those that sequences really hold."""
        self._residency.audit()

    def _schedule_afresh(self) -> StepPlan:
        if self._standoff and self.limits.swap_pages:
            self._give_way(self._standoff)
        self._make_room()
        batch, episodes, tokens = self._batch, self._residency.episodes, self.limits.max_step_tokens
        self._admit_waiting(self._continue_running(tokens - episodes.reserved_rows(tokens)))
        moves = self._residency.take_moves()
        rows = int(batch.scheduled[batch.order].sum())
        passes = episodes.place(tokens - rows) if episodes else None
        tokens -= len(passes.rows.tokens) if passes else 0
        drafts = self._place_drafts(ready_for_drafts(batch), rows, tokens)
        plan = build_plan(batch, moves, drafts)
        return with_episodes(plan, passes) if passes else plan

    def _place_drafts(self, ready: list[Sequence], rows: int, most_rows: int) -> list[Draft]:
        if not self.drafter:
            return []
        proposed = self.drafter.propose([s for s in ready if s.drafting], rows, most_rows - rows)
        return place_drafts(proposed, self._batch, self.pool)

    def _give_way(self, standoff: _Standoff) -> None:
        """Swaps out the last running sequence, once it has had a chunk, for a prior one."""
        batch, precedence = self._batch, self._queue.precedence
        head = standoff.waiting
        last = standoff.last_running = standoff.last_running or max(batch.sequences, key=precedence)
        had_chunk = last.length - batch.started_at[last.slot] >= self.limits.chunk_tokens
        if had_chunk and precedence(head) < precedence(last) and self._residency.can_swap(last):
            self._preempt(last)

    def _make_room(self) -> None:
        """Gives a page to each running sequence that needs one, preempting others if it must."""
        batch, precedence = self._batch, self._queue.precedence
        for_episodes = self._residency.episodes.missing_pages
        while len(slots := batch.slots_without_room()) + for_episodes() > self.pool.available:
            last, heir = max(batch.sequences, key=precedence), self._residency.last_heir(precedence)
            if heir and (len(batch) == 1 or precedence(heir) > precedence(last)):
                self._residency.disinherit(heir)
            else:
                self._preempt(last)
        if len(slots):
            batch.append_pages(slots, [self.pool.allocate() for _ in range(len(slots))])

    def _continue_running(self, tokens: int) -> int:
        """Shares the step's tokens out by rank, and returns how many are left."""
        batch, order = self._batch, self._batch.order
        pending = batch.length[order] - batch.computed[order]
        ahead = np.cumsum(pending) - pending
        granted = np.minimum(pending, np.maximum(tokens - ahead, 0))
        batch.scheduled[order] = granted
        in_stem = batch.computed[order] < batch.stem_length[order]
        for i in np.flatnonzero(in_stem).tolist():
            self._residency.publish_scheduled(batch.sequences[i])
        return tokens - int(granted.sum())

    def _admit_waiting(self, budget: int) -> None:
        """Starts sequences while tokens and slots last, and each has room for its next chunk."""
        batch, queue, residency = self._batch, self._queue, self._residency
        free_slots, promised = self.limits.max_running - len(batch), None
        if not free_slots and not self._standoff and (head := queue.head()):
            self._standoff = _Standoff(head)
        while budget > 0 and free_slots > 0 and (sequence := queue.head()):
            if self._standoff and self._standoff.waiting is sequence:
                break
            self._standoff = None
            if promised is None:
                promised = batch.pages_to_grow(self.limits.chunk_tokens)
                promised += residency.episodes.missing_pages()
            ahead = sequence.hosted_tokens + self.limits.chunk_tokens
            reach = min(sequence.length + ahead, sequence.max_length)
            growth = pages_for(reach) - pages_for(sequence.length)
            if residency.start(sequence, room=self.pool.available - promised - growth):
                queue.remove(sequence)
                granted = min(budget, sequence.length - int(batch.computed[sequence.slot]))
                batch.scheduled[sequence.slot] = granted
                residency.publish_scheduled(sequence)
                budget -= granted
                promised += growth
                free_slots -= 1 + self._followers_next_in_line(sequence)
            elif batch:
                self._standoff = _Standoff(sequence)
                break
            else:
                heir = residency.last_heir(queue.precedence)
                assert heir  # nothing else holds pages
                residency.disinherit(heir)

    def _followers_next_in_line(self, leader: Sequence) -> int:
        """Slots are kept for them. A probe's followers come later, so no slot idles for it."""
        followers, precedence = leader.followers, self._queue.precedence
        if not followers or not (head := self._queue.head()):
            return 0
        return len(followers) if precedence(followers[0]) < precedence(head) else 0

    def _record_scores(
        self, scored: list[tuple[Sequence, int]], samples: Samples
    ) -> list[Sequence]:
        """Returns the sequences that now have all theirs."""
        first = 0
        for sequence, tokens in scored:
            sequence.packed_logprobs += samples.logprobs[first : first + tokens].tobytes()
            self._batch.unscored[sequence.slot] -= tokens
            first += tokens
            if not sequence.unscored:
                sequence.finish_reason = "length"
        self.totals.scored_tokens += first
        return [sequence for sequence, _ in scored if sequence.finish_reason]

    def _retire(self, leaders: list[Sequence], finished: list[Sequence]) -> None:
        for leader in leaders:
            self._fork(leader)
        for sequence in finished:
            if sequence.slot >= 0:
                self._stop(sequence)
            if self._ordering.finished(sequence):
                self._queue.reorder(sequence.cohort)
        self._unfinished -= len(finished)
        self._tidy()

    def _count(self, plan: StepPlan) -> None:
        self.totals.forward_steps += 1
        self.totals.prefill_tokens += plan.prefill_tokens
        accepted = sum(draft.accepted for draft in plan.drafts)
        self.totals.generated_tokens += len(plan.drawers) + accepted + len(plan.episodes.drawers)
        self.totals.drafted_tokens += sum(len(draft.tokens) for draft in plan.drafts)
        self.totals.accepted_tokens += accepted
        self.totals.verifications += len(plan.drafts)

    def _fork(self, leader: Sequence) -> None:
        """Queues the followers that their first token did not already finish."""
        heirs = [follower for follower in leader.followers or () if not follower.finish_reason]
        leader.followers = None
        if heirs:
            self._residency.bequeath(leader, heirs)
        for heir in heirs:
            self._queue.push(heir)

    def _preempt(self, sequence: Sequence) -> None:
        if self._residency.can_swap(sequence):
            self._residency.swap_out(sequence)
        self._stop(sequence)
        self._queue.push(sequence)
        self.totals.preemptions += 1

    def _let_go(self, sequence: Sequence) -> None:
        self._vacate(sequence)
        self._parked.discard(sequence)
        self._unfinished -= 1

    def _vacate(self, sequence: Sequence) -> None:
        if sequence.slot >= 0:
            self._stop(sequence)
        else:
            self._queue.remove(sequence)
            self._residency.drop(sequence)
            self._standoff = None

    def _stop(self, sequence: Sequence) -> None:
        self._residency.stop(sequence)
        self._standoff = None

    def _tidy(self) -> None:
        if not self._unfinished:
            self._queue.clear()  # of stale entries, which would keep their sequences alive
