"""Episodes in the batch: sequences that write several blocks at once, as a script directs.

A sequence hosts each. It holds the prompt's full pages, and is queued, prefilled and preempted as
any other is. Then the script's passes run. After a preemption they run again, many to a step, and
draw only the tokens that are still unknown.
"""

from collections import Counter
from dataclasses import dataclass, field, replace

from rollout_engine.cache.page_pool import PagePool
from rollout_engine.kernels.layout import MAX_SHIFTED_READS
from rollout_engine.kernels.sampling import Samples, TokenHistory
from rollout_engine.outputs import Pass
from rollout_engine.scheduling.batch import Batch
from rollout_engine.scheduling.blocks import Blocks, Rows
from rollout_engine.scheduling.sequence import Script, Sequence
from rollout_engine.scheduling.token_counts import TokenCounts


@dataclass
class EpisodeStep:
    """The episodes' part of a step."""

    rows: Rows = field(default_factory=Rows)
    hosts: list[Sequence] = field(default_factory=list)
    drawers: list[Sequence] = field(default_factory=list)  # their writers
    histories: dict[Sequence, TokenHistory] = field(default_factory=dict)  # of penalised drawers
    sample_rows: list[int] = field(default_factory=list)
    reads: int = 0  # of a segment by a row


class _Run:
    def __init__(self, host: Sequence, script: Script, blocks: Blocks) -> None:
        self.blocks = blocks
        self._job, self._writers, self._drawn = host.job, script.writers, Counter[int]()
        self._token_counts = [TokenCounts(writer) for writer in self._writers]
        self._passes = script.passes()
        [prompt] = next(self._passes).writes
        self._expect(Pass((replace(prompt, tokens=prompt.tokens[host.length :]),)))

    def place(self, step: EpisodeStep, upcoming: Pass) -> None:
        last_rows = self.blocks.lay_out(upcoming, step.rows)
        step.reads += _reads(upcoming)
        for write, row in zip(upcoming.writes, last_rows, strict=True):
            for number in write.draws:
                writer = self._writers[number]
                self._drawn[number] += 1
                if self._drawn[number] > len(writer.completion):
                    writer.job, self.waiting = self._job, True
                    step.drawers.append(writer)
                    step.sample_rows.append(row)
                    if writer.rules.penalised:
                        step.histories[writer] = self._token_counts[number].history()
        if not self.waiting:
            self.advance()

    def advance(self) -> None:
        self._expect(next(self._passes, None))

    def _expect(self, upcoming: Pass | None) -> None:
        self.upcoming = upcoming
        self.waiting = False  # for the draws of its last pass
        self.missing_pages = self.blocks.missing_pages(upcoming) if upcoming else 0


class Episodes:
    def __init__(self, batch: Batch, pool: PagePool) -> None:
        self._batch, self._pool = batch, pool
        self._runs: dict[Sequence, _Run] = {}

    def __bool__(self) -> bool:
        return bool(self._runs)

    def start(self, host: Sequence, script: Script) -> None:
        self._runs[host] = _Run(host, script, Blocks(self._pool, self._batch.pages_of(host)))

    def stop(self, host: Sequence) -> None:
        self._pool.release(self._runs.pop(host).blocks.held)

    def held(self) -> list[int]:
        return [page for run in self._runs.values() for page in run.blocks.held]

    def missing_pages(self) -> int:
        """For one pass of each."""
        return sum(run.missing_pages for run in self._runs.values())

    def reserved_rows(self, step_tokens: int) -> int:
        """For a pass of each that has its prompt: at least one, and else up to half of the step."""
        rows = 0
        for host, run in self._runs.items():
            if run.upcoming and self._batch.computed[host.slot] == host.length:
                more = _rows(run.upcoming)
                rows += more if not rows or rows + more <= step_tokens // 2 else 0
        return rows

    def place(self, most_rows: int) -> EpisodeStep:
        """A pass of each in turn, for as long as their tokens are known and they fit."""
        batch, step = self._batch, EpisodeStep()
        going = [
            h for h in self._runs if batch.computed[h.slot] + batch.scheduled[h.slot] == h.length
        ]
        going = [host for host in going if self._place(host, step, most_rows, first=True)]
        step.hosts = going
        while going:
            going = [host for host in going if self._place(host, step, most_rows, first=False)]
        return step

    def commit(self, step: EpisodeStep, samples: Samples) -> list[Sequence]:
        """Returns the hosts of the episodes that ended."""
        tokens, logprobs = samples.tokens.tolist(), samples.packed_logprobs()
        for row, writer in enumerate(step.drawers):
            writer.append(tokens[row], logprobs[row])
            writer.append_details(samples, row)
        for host in step.hosts:
            run = self._runs[host]
            run.blocks.release_vacated()
            if run.waiting:
                run.advance()
            if not run.upcoming:
                host.finish_reason = "stop"
        return [host for host in step.hosts if host.finish_reason]

    def _place(self, host: Sequence, step: EpisodeStep, most_rows: int, first: bool) -> bool:
        run = self._runs[host]
        upcoming = run.upcoming
        # Keys are moved before the forward pass, so they must be from an earlier step.
        if run.waiting or not upcoming or (upcoming.merged and not first):
            return False
        fits = (
            len(step.rows.tokens) + _rows(upcoming) <= most_rows
            and step.reads + _reads(upcoming) <= MAX_SHIFTED_READS
            and run.missing_pages <= self._pool.available
        )
        if fits:
            run.place(step, upcoming)
        return fits


def _rows(one: Pass) -> int:
    return sum(len(write.tokens) for write in one.writes)


def _reads(one: Pass) -> int:
    return sum(len(write.tokens) * (len(write.view) + 1) for write in one.writes)
