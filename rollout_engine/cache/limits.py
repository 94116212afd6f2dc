"""The sizes that a scheduler works within."""

from dataclasses import dataclass, field

from rollout_engine.cache.kinds import CacheKind, FullAttention
from rollout_engine.cache.layout import PAGE_SIZE


@dataclass(frozen=True)
class Limits:
    pages: int
    idle_pages: int
    max_running: int
    max_step_tokens: int
    chunk_tokens: int = PAGE_SIZE
    swap_pages: int = 0
    swap_from: int = 0  # a sequence of fewer tokens is cheaper to compute again
    cache_kind: CacheKind = field(default_factory=FullAttention)
    # For a model with recurrent layers. Slots in the swap space are numbered on from the pool's.
    state_slots: int = 0
    idle_states: int = 0
    swap_states: int = 0

    @property
    def pool_tokens(self) -> int:
        return self.pages * PAGE_SIZE

    def held_tokens(self, length: int) -> int:
        """The room that one sequence needs in the pool to reach `length`."""
        return self.cache_kind.most_held_tokens(length, self.max_step_tokens)

    def longest_sequence(self, context: int) -> int:
        return context if self.held_tokens(context) <= self.pool_tokens else self.pool_tokens
