"""Where each sequence's keys and values are: in the pool, shared, swapped out, or gone."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from rollout_engine.cache.page_pool import PagePool
from rollout_engine.cache.prefix_index import PrefixIndex
from rollout_engine.cache.swap_space import SwapSpace
from rollout_engine.kernels.layout import PAGE_SIZE, pages_for
from rollout_engine.outputs import Stats
from rollout_engine.scheduling.batch import Batch
from rollout_engine.scheduling.episodes import Episodes
from rollout_engine.scheduling.limits import Limits
from rollout_engine.scheduling.plan import Moves
from rollout_engine.scheduling.sequence import Sequence


@dataclass(eq=False)
class _Inheritance:
    """A prefill's pages, held for the siblings that have yet to start."""

    pages: list[int]
    heirs: dict[Sequence, None]


class _Swapped(NamedTuple):
    pages: list[int]  # in the swap space
    computed: int


class Residency:
    """Moves sequences into and out of the batch. Within a step, all stops precede all starts."""

    def __init__(self, limits: Limits, batch: Batch, totals: Stats) -> None:
        self._limits, self._batch, self._totals = limits, batch, totals
        self._index = PrefixIndex(PAGE_SIZE)
        self.pool = PagePool(limits.pages, limits.idle_pages, self._index)
        self.episodes = Episodes(batch, self.pool)
        self._swap = SwapSpace(limits.swap_pages)
        self._swapped: dict[Sequence, _Swapped] = {}
        self._inheritances: dict[_Inheritance, None] = {}
        self._inheritance_of: dict[Sequence, _Inheritance] = {}
        self._moves = Moves([], [], [])

    def start(self, sequence: Sequence, room: int) -> bool:
        """False, and nothing done, if that would take more than `room` pages."""
        if inheritance := self._inheritance_of.get(sequence):
            return self._start_from_inheritance(sequence, inheritance.pages, room)
        return self._start_from_index(sequence, room)

    def stop(self, sequence: Sequence) -> None:
        """Gives its pages back. They stay in the index, for its own resumption or a next turn."""
        self._publish(sequence, int(self._batch.computed[sequence.slot]))
        if sequence.script:
            self.episodes.stop(sequence)
        self.pool.release(self._batch.pages_of(sequence))
        self._batch.remove(sequence)

    def can_swap(self, sequence: Sequence) -> bool:
        """Whether there is room for it, and swapping is cheaper than computing it again."""
        computed = int(self._batch.computed[sequence.slot])
        fits = pages_for(computed) <= self._swap.available
        return fits and computed >= self._limits.swap_from and sequence.recorded > 0

    def swap_out(self, sequence: Sequence) -> None:
        """Before `stop`."""
        computed = int(self._batch.computed[sequence.slot])
        copy = self._swap.allocate(pages_for(computed))
        self._moves.swap_outs.extend(zip(self._batch.pages_of(sequence), copy, strict=False))
        self._swapped[sequence] = _Swapped(copy, computed)

    def bequeath(self, leader: Sequence, heirs: list[Sequence]) -> None:
        """Hands the prefill that just ended to its siblings."""
        inheritance = _Inheritance(self._batch.pages_of(leader), dict.fromkeys(heirs))
        self.pool.retain(inheritance.pages)
        self._inheritances[inheritance] = None
        for heir in heirs:
            self._inheritance_of[heir], heir.chain = inheritance, leader.chain

    def last_heir(self, precedence: Callable[[Sequence], Any]) -> Sequence | None:
        """An heir of the inheritance that will be needed last."""
        firsts = (next(iter(inheritance.heirs)) for inheritance in self._inheritances)
        return max(firsts, key=precedence, default=None)

    def disinherit(self, heir: Sequence) -> None:
        """Its siblings too, or no page would come free."""
        for sibling in list(self._inheritance_of[heir].heirs):
            self.drop(sibling)

    def drop(self, sequence: Sequence) -> None:
        """Whatever is held for it while it waits."""
        if swapped := self._swapped.pop(sequence, None):
            self._swap.release(swapped.pages)
        if inheritance := self._inheritance_of.pop(sequence, None):
            del inheritance.heirs[sequence]
            if not inheritance.heirs:
                del self._inheritances[inheritance]
                self.pool.release(inheritance.pages)

    def publish_scheduled(self, sequence: Sequence) -> None:
        # Before they are computed: rows write before any reads, so this very step can share them.
        slot = sequence.slot
        self._publish(sequence, int(self._batch.computed[slot] + self._batch.scheduled[slot]))

    def forget_prefixes(self) -> None:
        self._index.start_era()
        self.pool.evict_idle()

    def take_moves(self) -> Moves:
        moves, self._moves = self._moves, Moves([], [], [])
        # Only now, so that no page is both a source and a target.
        for source, _ in moves.copies:
            self.pool.release([source])
        return moves

    def audit(self) -> None:
        running = [page for s in self._batch.sequences for page in self._batch.pages_of(s)]
        running += self.episodes.held()
        self.pool.audit(running + [page for held in self._inheritances for page in held.pages])
        self._swap.audit([page for swapped in self._swapped.values() for page in swapped.pages])

    def _start_from_index(self, sequence: Sequence, room: int) -> bool:
        swapped = self._swapped.get(sequence)
        # The tokens whose logits are needed are always computed.
        known = sequence.tokens()[: None if sequence.script else -1 - sequence.unscored]
        shared, chain = self._index.match(known, sequence.chain.era if swapped else None)
        missing = pages_for(sequence.length) - len(shared)
        if missing + self.pool.count_idle(shared) > room:
            return False
        self.pool.retain(shared)
        own, computed = [self.pool.allocate() for _ in range(missing)], len(shared) * PAGE_SIZE
        self._totals.cached_tokens += computed
        if swapped and swapped.computed > computed:
            self._moves.swap_ins.extend(zip(swapped.pages[len(shared) :], own, strict=False))
            self._totals.swapped_tokens += swapped.computed - computed
            computed = swapped.computed
        self.drop(sequence)
        sequence.chain = chain
        self._batch.add(sequence, shared + own, computed)
        if sequence.script:
            self.episodes.start(sequence, sequence.script)
        return True

    def _start_from_inheritance(self, sequence: Sequence, pages: list[int], room: int) -> bool:
        """Shares the stem's full pages. Its next token goes into a copy of the partial one."""
        if room < 1:
            return False
        full, own = sequence.stem_length // PAGE_SIZE, self.pool.allocate()
        self.pool.retain(pages)
        self._moves.copies.extend((partial, own) for partial in pages[full:])
        self.drop(sequence)
        self._batch.add(sequence, [*pages[:full], own], computed=sequence.stem_length)
        return True

    def _publish(self, sequence: Sequence, length: int) -> None:
        tokens, pages = self._batch.tokens[sequence.slot], self._batch.pages[sequence.slot]
        sequence.chain = self._index.publish(sequence.chain, tokens[:length], pages)
