"""The sizes that a scheduler works within."""

from dataclasses import dataclass

from rollout_engine.kernels.layout import PAGE_SIZE


@dataclass(frozen=True)
class Limits:
    pages: int
    idle_pages: int
    max_running: int
    max_step_tokens: int
    chunk_tokens: int = PAGE_SIZE
    swap_pages: int = 0
    swap_from: int = 0  # a sequence of fewer tokens is cheaper to compute again

    @property
    def pool_tokens(self) -> int:
        return self.pages * PAGE_SIZE
