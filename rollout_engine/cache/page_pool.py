"""Hands out pages: reference-counted ones in the pool, and plain ones in the swap space."""

from collections import Counter
from collections.abc import Iterable
from heapq import heappop, heappush

from rollout_engine.cache.eviction import EvictionOrder
from rollout_engine.cache.prefix_index import PrefixIndex


class PagePool:
    """Each page is in one state: untouched, free, held, or idle (unheld but still in the index).

    An untouched page costs no memory on a CPU, so the pool touches no more than the most pages
    ever held at once, plus `idle_limit`. Within that bound it evicts nothing.
    """

    def __init__(self, capacity: int, idle_limit: int, index: PrefixIndex) -> None:
        self.capacity = capacity
        self._idle_limit = idle_limit
        self._index = index
        self._most_held = 0
        self._references: list[int] = []  # of the touched pages
        self._free: list[int] = []
        self._idle = EvictionOrder()

    @property
    def touched(self) -> int:
        return len(self._references)

    @property
    def held(self) -> int:
        return len(self._references) - len(self._free) - len(self._idle)

    @property
    def available(self) -> int:
        return self.capacity - self.held

    def count_idle(self, pages: Iterable[int]) -> int:
        return sum(page in self._idle for page in pages)

    def allocate(self, count: int) -> list[int]:
        """Takes free pages first, then untouched ones within the bound, and then idle ones."""
        self._most_held = max(self._most_held, self.held + count)
        pages = [self._free.pop() for _ in range(min(count, len(self._free)))]
        bound = min(self.capacity, self._most_held + self._idle_limit)
        untouched = range(self.touched, min(bound, self.touched + count - len(pages)))
        self._references += [0] * len(untouched)
        pages += untouched
        pages += [self._evict() for _ in range(count - len(pages))]
        for page in pages:
            self._references[page] = 1
        return pages

    def retain(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._references[page] += 1
            self._idle.discard(page)

    def release(self, pages: list[int]) -> None:
        """The pages of one sequence, in their order."""
        self._idle.record_use(self._index.digests(pages), self.touched)
        # Last page first: it is evicted first, as it is useless without the earlier ones.
        for page in reversed(pages):
            self._references[page] -= 1
            if self._references[page] == 0:
                if page in self._index:
                    self._idle.add(page)
                else:
                    self._free.append(page)

    def evict_idle(self) -> None:
        while self._idle:
            self._free.append(self._evict())
        self._idle.forget_ghosts()

    def audit(self, held: Iterable[int]) -> None:
        """Asserts that `held`, with a page once for each holder, is exactly what is held."""
        counts = Counter(held)
        assert counts == {page: count for page, count in enumerate(self._references) if count}
        assert sorted([*counts, *self._free, *self._idle]) == list(range(self.touched))
        assert all(page in self._index for page in self._idle)
        assert not any(page in self._index for page in self._free)
        assert self.touched <= self.capacity
        self._idle.audit(self._free, self.touched)

    def _evict(self) -> int:
        page = next(iter(self._idle))
        self._idle.evict(page, self._index.forget(page), self.touched)
        return page


class SwapSpace:
    """Pages in host memory, for preempted sequences.

    It hands out the lowest first: those tend to be consecutive, and so are copied at once.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._touched = 0
        self._free: list[int] = []  # a heap

    @property
    def available(self) -> int:
        return self._capacity - self._touched + len(self._free)

    def allocate(self, count: int) -> list[int]:
        pages = [heappop(self._free) for _ in range(min(count, len(self._free)))]
        first, self._touched = self._touched, self._touched + count - len(pages)
        return pages + list(range(first, self._touched))

    def release(self, pages: list[int]) -> None:
        for page in pages:
            heappush(self._free, page)

    def audit(self, held: list[int]) -> None:
        assert sorted(held + self._free) == list(range(self._touched))
        assert self._touched <= self._capacity
