"""Pages in host memory, for sequences that have had to give theirs up."""


class SwapSpace:
    """Reuses pages before it touches new ones."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._touched = 0
        self._free: list[int] = []

    @property
    def available(self) -> int:
        return self._capacity - self._touched + len(self._free)

    def allocate(self, count: int) -> list[int]:
        pages = [self._free.pop() for _ in range(min(count, len(self._free)))]
        first, self._touched = self._touched, self._touched + count - len(pages)
        return pages + list(range(first, self._touched))

    def release(self, pages: list[int]) -> None:
        self._free += pages

    def audit(self, held: list[int]) -> None:
        assert sorted(held + self._free) == list(range(self._touched))
        assert self._touched <= self._capacity
