"""The scheduler's extension for episodes, which write several blocks at once.

A sequence hosts each episode. It holds the prompt's full pages, and is queued, prefilled and
preempted as any other is. Then the script's passes run. After a preemption they run again, many to
a step, and draw only the tokens that are still unknown.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rollout_engine.cache.layout import MAX_SHIFTED_READS
from rollout_engine.cache.page_pool import PagePool
from rollout_engine.methods.hogwild.blocks import Blocks
from rollout_engine.outputs import Pass
from rollout_engine.scheduler.extension import ExtraRows, Reservation
from rollout_engine.scheduler.sequence import Sequence
from rollout_engine.scheduler.token_counts import TokenCounts


class _RunningEpisode:
    def __init__(self, host: Sequence, blocks: Blocks) -> None:
        script: Any = host.script  # an EpisodeScript, whose module imports this one
        self.blocks, self._adapter_slot = blocks, host.rules.adapter.slot
        self._request_id, self._writers, self._drawn = (
            host.request_id,
            script.writers,
            Counter[int](),
        )
        self._token_counts = [TokenCounts(writer) for writer in self._writers]
        self._passes: Iterator[Pass] = script.passes()
        [prompt] = next(self._passes).writes
        self._expect(Pass((replace(prompt, tokens=prompt.tokens[host.length :]),)))

    def place(self, rows: ExtraRows, upcoming: Pass) -> None:
        last_rows = self.blocks.lay_out(upcoming, rows)
        rows.adapter_slots += [self._adapter_slot] * _rows(upcoming)
        for write, row in zip(upcoming.writes, last_rows, strict=True):
            for number in write.draws:
                writer = self._writers[number]
                self._drawn[number] += 1
                if self._drawn[number] > len(writer.completion):
                    writer.request_id, self.waiting = self._request_id, True
                    rows.writers.append(writer)
                    rows.sample_rows.append(row)
                    if writer.rules.penalised:
                        rows.seen_tokens[writer] = self._token_counts[number].seen()
        if not self.waiting:
            self.advance()

    def advance(self) -> None:
        self._expect(next(self._passes, None))

    def _expect(self, upcoming: Pass | None) -> None:
        self.upcoming = upcoming
        self.waiting = False  # for the draws of its last pass
        self.missing_pages = self.blocks.missing_pages(upcoming) if upcoming else 0


class EpisodeExtension:
    """A `SchedulerExtension`."""

    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self._episodes: dict[Sequence, _RunningEpisode] = {}
        self._reads = 0  # of a segment by a row, in the step that is being planned

    def start(self, host: Sequence, pages: list[int]) -> None:
        self._episodes[host] = _RunningEpisode(host, Blocks(self._pool, pages))

    def reserve(self, ready: list[Sequence], step_tokens: int) -> Reservation:
        """Pages for one pass of each. Rows for at least one pass, and else up to half the step."""
        rows = 0
        for host in ready:
            if upcoming := self._episodes[host].upcoming:
                more = _rows(upcoming)
                rows += more if not rows or rows + more <= step_tokens // 2 else 0
        return Reservation(rows, sum(each.missing_pages for each in self._episodes.values()))

    def add_rows(self, ready: list[Sequence], most_rows: int) -> ExtraRows:
        """A pass of each in turn, for as long as their tokens are known and they fit."""
        rows, self._reads = ExtraRows(), 0
        going = rows.hosts = [
            host for host in ready if self._place(host, rows, most_rows, first=True)
        ]
        while going:
            going = [host for host in going if self._place(host, rows, most_rows, first=False)]
        return rows

    def commit(self, rows: ExtraRows) -> list[Sequence]:
        for host in rows.hosts:
            episode = self._episodes[host]
            episode.blocks.release_vacated()
            if episode.waiting:
                episode.advance()
            if not episode.upcoming:
                host.finish_reason = "stop"
        return [host for host in rows.hosts if host.finish_reason]

    def release(self, host: Sequence) -> None:
        self._pool.release(self._episodes.pop(host).blocks.held)

    def held_pages(self) -> list[int]:
        return [page for episode in self._episodes.values() for page in episode.blocks.held]

    def _place(self, host: Sequence, rows: ExtraRows, most_rows: int, first: bool) -> bool:
        episode = self._episodes[host]
        upcoming = episode.upcoming
        # Keys are moved before the forward pass, so they must be from an earlier step.
        if episode.waiting or not upcoming or (upcoming.merged and not first):
            return False
        reads = sum(len(write.tokens) * (len(write.view) + 1) for write in upcoming.writes)
        fits = (
            len(rows.tokens) + _rows(upcoming) <= most_rows
            and self._reads + reads <= MAX_SHIFTED_READS
            and episode.missing_pages <= self._pool.available
        )
        if fits:
            self._reads += reads
            episode.place(rows, upcoming)
        return fits


def _rows(one: Pass) -> int:
    return sum(len(write.tokens) for write in one.writes)
