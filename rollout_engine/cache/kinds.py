"""The kinds of cache that a layer can declare. A kind says which pages a sequence still needs."""

from collections.abc import Iterable
from dataclasses import dataclass

from rollout_engine.arrays import Count
from rollout_engine.cache.layout import PAGE_SIZE
from rollout_engine.validation import MAX_INT32


@dataclass(frozen=True)
class FullAttention:
    """Every token reads all the tokens before it."""

    def first_needed_page(self, position: Count) -> Count:
        return position * 0

    def most_uncomputed_tokens(self, step_tokens: int) -> int:
        """How far ahead of its computed tokens a sequence is given pages."""
        return MAX_INT32

    def most_held_tokens(self, length: int, step_tokens: int) -> int:
        """The room that a sequence needs in the pool to reach `length`."""
        return length


@dataclass(frozen=True)
class SlidingWindow:
    """Every token reads the last `window` tokens, itself included."""

    window: int

    def first_needed_page(self, position: Count) -> Count:
        """The first page that the token at `position`, or any later token, reads."""
        behind = position + 1 - self.window
        return behind * (behind > 0) // PAGE_SIZE

    def most_uncomputed_tokens(self, step_tokens: int) -> int:
        return min(self.window, step_tokens)

    def most_held_tokens(self, length: int, step_tokens: int) -> int:
        # Both ends may lie inside a page.
        return min(length, self.window + self.most_uncomputed_tokens(step_tokens) + 2 * PAGE_SIZE)


CacheKind = FullAttention | SlidingWindow


def kind_of_pool(layers: Iterable[CacheKind], overread: int = 0) -> CacheKind:
    """A page holds its tokens for all layers, so it is kept for as long as any layer reads it.

    `overread` is how many tokens before a window a back end's kernels may load and then mask.
    """
    windows = [kind.window if isinstance(kind, SlidingWindow) else 0 for kind in layers]
    return SlidingWindow(max(windows) + overread) if all(windows) else FullAttention()
