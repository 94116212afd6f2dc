"""The order in which idle pages are evicted: LRU, with the test of LIRS against cyclic scans."""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain

_GHOSTS_PER_PAGE = 8  # a scan of up to about this many times the pool is recognized


class EvictionOrder:
    """The idle pages, in a protected queue and a probation queue. Probation is evicted first.

    When conversations take turns and do not all fit, LRU evicts each just before its next turn.
    So, as in LIRS (Jiang and Zhang, 2002), an evicted page leaves a ghost with the time of its last
    use. If it is computed again, and that use is older than that of every protected page, it would
    only push out pages that are due back sooner. It goes on probation, with all pages after it.

    Unlike in LIRS, a page without a ghost is protected, since most are used just once more. So the
    order is exactly LRU's until an evicted page comes back. Time is counted in released pages.
    """

    def __init__(self) -> None:
        self._now = 0
        # Each maps a page, or a ghost's digest, to the time of its last use. The first goes first.
        self._protected: OrderedDict[int, int] = OrderedDict()
        self._probation: OrderedDict[int, int] = OrderedDict()
        self._ghosts: OrderedDict[bytes, int] = OrderedDict()
        self._probation_ends: dict[int, int] = {}  # of held pages too

    def __len__(self) -> int:
        return len(self._protected) + len(self._probation)

    def __contains__(self, page: int) -> bool:
        return page in self._protected or page in self._probation

    def __iter__(self) -> Iterator[int]:
        """The next to be evicted comes first."""
        return chain(self._probation, self._protected)

    def record_use(self, prefix: dict[int, bytes], pool_pages: int) -> None:
        """Takes the pages that one sequence gives back, in their order and with their digests.

        Uses in quick succession, as by the rollouts of a group, say nothing about the next turn.
        So probation lasts until a pool's worth of pages has been released, however often they hit.
        """
        self._now += len(prefix)
        oldest_protected = next(iter(self._protected.values()), 0)
        end = 0
        for page, digest in prefix.items():
            if self._ghosts.pop(digest, oldest_protected) < oldest_protected:
                end = self._now + pool_pages
            end = max(end, self._probation_ends.get(page, 0))
            if end > self._now:
                self._probation_ends[page] = end

    def add(self, page: int) -> None:
        on_probation = self._probation_ends.get(page, 0) > self._now
        (self._probation if on_probation else self._protected)[page] = self._now

    def discard(self, page: int) -> None:
        self._protected.pop(page, None)
        self._probation.pop(page, None)

    def evict(self, page: int, digest: bytes, pool_pages: int) -> None:
        queue = self._probation if page in self._probation else self._protected
        self._ghosts[digest] = queue.pop(page)
        self._probation_ends.pop(page, None)
        if len(self._ghosts) > _GHOSTS_PER_PAGE * pool_pages:
            self._ghosts.popitem(last=False)

    def forget_ghosts(self) -> None:
        self._ghosts.clear()

    def audit(self, free: list[int], pool_pages: int) -> None:
        assert self._probation.keys() <= self._probation_ends.keys()
        assert self._probation_ends.keys().isdisjoint(free)
        assert len(self._ghosts) <= _GHOSTS_PER_PAGE * pool_pages
