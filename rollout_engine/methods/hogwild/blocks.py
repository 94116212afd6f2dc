"""The blocks of one episode in the pool, and its passes as rows that write and read them."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import groupby

from rollout_engine.cache.layout import NO_SHIFT, PAGE_SIZE, pages_for
from rollout_engine.cache.page_pool import PagePool
from rollout_engine.outputs import COMMON, Pass, Write
from rollout_engine.scheduler.extension import ExtraRows


@dataclass
class _Block:
    """Its keys are rotated as if it began the text."""

    pages: list[int] = field(default_factory=list)
    length: int = 0

    def slot(self, position: int) -> int:
        return self.pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE


class Blocks:
    """No page of its own enters the prefix index: other tokens than its own have shaped it."""

    def __init__(self, pool: PagePool, prefix_pages: list[int]) -> None:
        self._pool, self._prefix_pages = pool, len(prefix_pages)
        self._blocks: defaultdict[int, _Block] = defaultdict(_Block)
        self._blocks[COMMON] = _Block(list(prefix_pages), len(prefix_pages) * PAGE_SIZE)
        self._vacated: list[int] = []  # by merged blocks, which this step still reads

    @property
    def held(self) -> list[int]:
        others = (block.pages for name, block in self._blocks.items() if name != COMMON)
        own = self._blocks[COMMON].pages[self._prefix_pages :] + self._vacated
        return own + [page for pages in others for page in pages]

    def missing_pages(self, next_pass: Pass) -> int:
        blocks, growth = self._blocks, Counter[int]()
        growth[COMMON] = sum(blocks[name].length for name in next_pass.merged)
        for write in next_pass.writes:
            growth[write.block] += len(write.tokens)
        kept = {name: 0 if name in next_pass.merged else blocks[name].length for name in growth}
        return sum(pages_for(kept[name] + growth[name]) - pages_for(kept[name]) for name in growth)

    def lay_out(self, next_pass: Pass, rows: ExtraRows) -> list[int]:
        """Takes the pages, and adds to `rows`. Returns the last row of each write."""
        for name in next_pass.merged:
            self._merge(self._blocks.pop(name, _Block()), rows)
        ends = []
        for write in next_pass.writes:
            block = self._blocks[write.block]
            positions = self._extend(block, len(write.tokens))
            rows.tokens += write.tokens
            rows.positions += positions
            rows.slots += map(block.slot, positions)
            ends.append(len(rows.tokens))
        self._add_segments(next_pass.writes, ends, rows)
        return [end - 1 for end in ends]

    def release_vacated(self) -> None:
        self._pool.release(self._vacated)
        self._vacated = []

    def _extend(self, block: _Block, tokens: int) -> range:
        block.length += tokens
        missing = pages_for(block.length) - len(block.pages)
        block.pages += self._pool.allocate(missing) if missing else []
        return range(block.length - tokens, block.length)

    def _merge(self, step: _Block, rows: ExtraRows) -> None:
        common = self._blocks[COMMON]
        targets = self._extend(common, step.length)
        rows.key_moves += (
            (step.slot(source), common.slot(target), targets.start)
            for source, target in enumerate(targets)
        )
        self._vacated += step.pages

    def _add_segments(self, writes: tuple[Write, ...], ends: list[int], rows: ExtraRows) -> None:
        """One for each block and each run of writes that see it, so they read it together."""
        shifts = [self._shifts(write) for write in writes]
        for name in sorted(set().union(*shifts)):
            if not (block := self._blocks[name]).length:
                continue
            seen = [name in theirs for theirs in shifts]
            for sees, indices in groupby(range(len(writes)), seen.__getitem__):
                if not sees:
                    continue
                run = list(indices)
                first_row = ends[run[0]] - len(writes[run[0]].tokens)
                first_shift = NO_SHIFT  # the bits of an ordinary sequence, on every back end
                if writes[run[0]].view:
                    first_shift = len(rows.shifts)
                    rows.shifts += (shifts[i][name] for i in run for _ in writes[i].tokens)
                count = ends[run[-1]] - first_row
                rows.segments.append(
                    (len(rows.pages), 0, block.length, first_row, count, first_shift)
                )
                rows.pages += block.pages

    def _shifts(self, write: Write) -> dict[int, int]:
        """Where each block that it sees starts, counted from the start of its own."""
        shifts, start = {write.block: 0}, 0
        for name in reversed(write.view):
            start -= self._blocks[name].length
            shifts[name] = start
        return shifts
