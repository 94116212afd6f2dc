"""Continuous batching over a paged cache: first come, first served."""

import heapq
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import compress, count

import numpy as np

from rollout_engine.cache.page_pool import PagePool
from rollout_engine.cache.prefix_index import PrefixIndex
from rollout_engine.kernels.layout import PAGE_SIZE, pages_for
from rollout_engine.kernels.sampling import Samples
from rollout_engine.outputs import Stats
from rollout_engine.scheduling.batch import Batch, rank_of
from rollout_engine.scheduling.drafts import Drafter
from rollout_engine.scheduling.plan import StepPlan, build_plan
from rollout_engine.scheduling.sequence import Sequence
from rollout_engine.scheduling.verification import accept_drafts, place_drafts

# Scores go before rollouts: they are brief, and a weight update waits for them.
_HEAD_START = 2**62


@dataclass(frozen=True)
class Limits:
    pages: int
    idle_pages: int
    max_running: int
    max_step_tokens: int

    @property
    def pool_tokens(self) -> int:
        return self.pages * PAGE_SIZE


class Scheduler:
    """Call `schedule`, run the plan, and `commit` its samples; or `reset` if anything failed.

    Every sequence must fit in the pool alone. Then it finishes: pages are always taken from the
    highest rank, so the running sequence of lowest rank is never stopped.
    """

    def __init__(self, limits: Limits, drafter: Drafter | None = None) -> None:
        self.limits = limits
        self.drafter = drafter
        self.totals = Stats()
        self._ranks = count()
        self.reset()

    def reset(self) -> None:
        """Drops every sequence and cached prefix. Safe wherever an exception struck."""
        self._index = PrefixIndex(PAGE_SIZE)
        self.pool = PagePool(self.limits.pages, self.limits.idle_pages, self._index)
        self._batch = Batch()
        self._waiting: list[tuple[int, Sequence]] = []  # a heap, whose top is never aborted
        self._heirs: deque[Sequence] = deque()  # those waiting with inherited pages, by rank
        self._unfinished = 0

    @property
    def busy(self) -> bool:
        return bool(self._batch or self._waiting)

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
        bare = []
        for sequence in siblings:
            sequence.rank, sequence.slot = next(self._ranks), -1
            sequence.followers = sequence.inherited = None
            if sequence.unscored:
                sequence.rank -= _HEAD_START
            if sequence.length == sequence.stem_length:
                bare.append(sequence)
            else:
                self._enqueue(sequence)
        if bare:
            bare[0].followers = bare[1:]
            self._enqueue(bare[0])
        self._unfinished += len(siblings)

    def abort(self, sequences: Iterable[Sequence]) -> None:
        """Ends them where they are. Siblings go together: a follower needs its leader."""
        for sequence in sequences:
            if sequence.finish_reason:
                continue
            sequence.finish_reason = "aborted"
            self._unfinished -= 1
            if sequence.slot >= 0:
                self._stop_running(sequence)
            elif sequence.inherited is not None:
                self._disinherit(sequence)
        self._heirs = deque(heir for heir in self._heirs if not heir.finish_reason)
        self._skip_aborted()

    def forget_prefixes(self) -> None:
        """Running sequences keep their pages, but no later one shares them."""
        self._index.start_era()
        self.pool.evict_idle()

    def restart_prefills(self) -> None:
        """Takes the pages of the running sequences that have no log-probability yet."""
        for sequence in [s for s in self._batch.sequences if not s.recorded]:
            self._preempt(sequence)

    def schedule(self) -> StepPlan:
        self._make_room()
        budget = self._continue_running()
        copies = self._admit_waiting(budget)
        drafts = []
        if self.drafter:
            drafts = place_drafts(self.drafter, self._batch, self.pool, self.limits.max_step_tokens)
        return build_plan(self._batch, copies, drafts)

    def commit(self, plan: StepPlan, samples: Samples) -> list[Sequence]:
        """Returns the sequences that finished."""
        batch, order, drawers = self._batch, self._batch.order, plan.drawers
        batch.computed[order] += batch.scheduled[order]
        batch.append_tokens(plan.drawing_slots, samples.tokens[: len(plan.drawing_slots)])
        ended = map(Sequence.append, drawers, samples.tokens.tolist(), samples.packed_logprobs())
        finished = list(compress(drawers, ended))
        if samples.top_tokens.size:
            for row, sequence in enumerate(drawers):
                if sequence.top_logprobs is not None:
                    sequence.top_logprobs.append(samples.top_of(row))
        drafted = sum(len(draft.tokens) for draft in plan.drafts)
        if drafted:
            finished += accept_drafts(plan.drafts, samples[len(drawers) :], batch, self.pool)
        if plan.scored:
            finished += self._record_scores(plan.scored, samples[len(drawers) + drafted :])

        for leader in plan.leaders:
            self._fork(leader)
        for sequence in finished:
            if sequence.slot >= 0:
                self._stop_running(sequence)

        self._unfinished -= len(finished)
        self.totals.forward_steps += 1
        self.totals.prefill_tokens += plan.prefill_tokens
        accepted = sum(draft.accepted for draft in plan.drafts)
        self.totals.generated_tokens += len(drawers) + accepted
        self.totals.drafted_tokens += drafted
        self.totals.accepted_tokens += accepted
        self.totals.verifications += len(plan.drafts)
        if self.drafter:
            self.drafter.committed()
        return finished

    def audit(self) -> None:
        """Asserts that the pool's counts are those of the pages that sequences really hold."""
        running = [page for s in self._batch.sequences for page in self._batch.pages_of(s)]
        waiting = [page for _, s in self._waiting for page in s.inherited or ()]
        self.pool.audit(running + waiting)

    def _make_room(self) -> None:
        """Gives a page to each running sequence that needs one, preempting others if it must."""
        batch = self._batch
        while len(slots := batch.slots_without_room()) > self.pool.available:
            last = batch.sequences[-1]
            if self._heirs and (len(batch) == 1 or self._heirs[-1].rank > last.rank):
                self._disinherit(self._heirs.pop())
            else:
                self._preempt(last)
                self.totals.preemptions += 1
        if len(slots):
            batch.append_pages(slots, [self.pool.allocate() for _ in range(len(slots))])

    def _continue_running(self) -> int:
        """Shares the step's tokens out by rank, and returns how many are left."""
        batch, order = self._batch, self._batch.order
        pending = batch.length[order] - batch.computed[order]
        ahead = np.cumsum(pending) - pending
        granted = np.minimum(pending, np.maximum(self.limits.max_step_tokens - ahead, 0))
        batch.scheduled[order] = granted
        in_stem = batch.computed[order] < batch.stem_length[order]
        for i in np.flatnonzero(in_stem).tolist():
            self._publish_scheduled(batch.sequences[i])
        return self.limits.max_step_tokens - int(granted.sum())

    def _admit_waiting(self, budget: int) -> list[tuple[int, int]]:
        """Starts sequences by rank while tokens, slots and pages last. Returns pages to copy."""
        batch = self._batch
        copies: list[tuple[int, int]] = []
        free_slots = self.limits.max_running - len(batch)
        while self._waiting and budget > 0 and free_slots > 0:
            _, sequence = self._waiting[0]
            if sequence.inherited is None:
                started = self._start_from_index(sequence)
            else:
                started = self._start_from_inheritance(sequence, sequence.inherited, copies)
            if started:
                heapq.heappop(self._waiting)
                self._skip_aborted()
                granted = min(budget, sequence.length - int(batch.computed[sequence.slot]))
                batch.scheduled[sequence.slot] = granted
                self._publish_scheduled(sequence)
                budget -= granted
                free_slots -= 1 + len(sequence.followers or ())
            elif batch:
                break
            else:
                self._disinherit(self._heirs.pop())
        # Only now, so that no page is both a source and a target.
        self.pool.release([source for source, _ in copies])
        return copies

    def _start_from_index(self, sequence: Sequence) -> bool:
        # The tokens whose logits are needed are always computed.
        shared, chain = self._index.match(sequence.tokens()[: -1 - sequence.unscored])
        missing = pages_for(sequence.length) - len(shared)
        if not self._can_spare(missing + self.pool.count_idle(shared)):
            return False
        self.pool.retain(shared)
        self.totals.cached_tokens += len(shared) * PAGE_SIZE
        sequence.chain = chain
        own = [self.pool.allocate() for _ in range(missing)]
        self._batch.add(sequence, shared + own, computed=len(shared) * PAGE_SIZE)
        return True

    def _start_from_inheritance(
        self, sequence: Sequence, pages: list[int], copies: list[tuple[int, int]]
    ) -> bool:
        """Shares the stem's full pages. Its next token goes into a copy of the partial one."""
        if not self._can_spare(1):
            return False
        full = sequence.stem_length // PAGE_SIZE
        own = self.pool.allocate()
        copies += [(partial, own) for partial in pages[full:]]
        self._heirs.popleft()
        sequence.inherited = None
        self._batch.add(sequence, [*pages[:full], own], computed=sequence.stem_length)
        return True

    def _can_spare(self, pages: int) -> bool:
        # A page in reserve for each running sequence, or the newcomer is soon preempted again.
        return pages + len(self._batch) <= self.pool.available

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

    def _fork(self, leader: Sequence) -> None:
        """Hands the prefill that just ended to the followers that it did not already finish."""
        heirs = [follower for follower in leader.followers or () if not follower.finish_reason]
        leader.followers = None
        pages = self._batch.pages_of(leader)
        self.pool.retain(pages, times=len(heirs))
        for heir in heirs:
            heir.inherited, heir.chain = pages, leader.chain
            self._enqueue(heir)
        self._heirs = deque(sorted([*self._heirs, *heirs], key=rank_of))

    def _disinherit(self, heir: Sequence) -> None:
        self.pool.release(heir.inherited or [])
        heir.inherited = None

    def _preempt(self, sequence: Sequence) -> None:
        self._stop_running(sequence)
        self._enqueue(sequence)

    def _stop_running(self, sequence: Sequence) -> None:
        """Gives its pages back. They stay in the index, for its own resumption or a next turn."""
        self._publish(sequence, int(self._batch.computed[sequence.slot]))
        self.pool.release(self._batch.pages_of(sequence))
        self._batch.remove(sequence)

    def _publish_scheduled(self, sequence: Sequence) -> None:
        # Before they are computed: rows write before any reads, so this very step can share them.
        slot = sequence.slot
        self._publish(sequence, int(self._batch.computed[slot] + self._batch.scheduled[slot]))

    def _publish(self, sequence: Sequence, length: int) -> None:
        tokens, pages = self._batch.tokens[sequence.slot], self._batch.pages[sequence.slot]
        sequence.chain = self._index.publish(sequence.chain, tokens[:length], pages)

    def _enqueue(self, sequence: Sequence) -> None:
        heapq.heappush(self._waiting, (sequence.rank, sequence))

    def _skip_aborted(self) -> None:
        # They leave when they reach the top, so an abort costs the same however long the queue.
        while self._waiting and self._waiting[0][1].finish_reason:
            heapq.heappop(self._waiting)
