"""Reference-counted pages."""

from collections import Counter
from collections.abc import Iterable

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

    def allocate(self) -> int:
        self._most_held = max(self._most_held, self.held + 1)
        if self._free:
            page = self._free.pop()
        elif self.touched >= min(self.capacity, self._most_held + self._idle_limit):
            page = self._evict()
        else:
            page = self.touched
            self._references.append(0)
        self._references[page] = 1
        return page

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
