"""Pages in host memory, for sequences that have had to give theirs up."""

from heapq import heappop, heappush


class SwapSpace:
    """Hands out the lowest pages first: those tend to be consecutive, and so are copied at once."""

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
