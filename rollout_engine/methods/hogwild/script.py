"""The passes of one episode. They follow from its writers' tokens, so they can be made again."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rollout_engine.cache.page_pool import PagePool
from rollout_engine.methods.hogwild.scheduling import EpisodeExtension
from rollout_engine.outputs import COMMON, Pass, Write
from rollout_engine.scheduler.sequence import Sequence

OTHERS_HEADER, OWN_HEADER, CONCLUSION, FIRST_WORKER = range(COMMON + 1, COMMON + 5)  # blocks

_MOST_TOKENS_IN_A_WRITE, _MOST_ROWS_IN_A_PASS = 16, 192
_STEP_END = re.compile(r"[.!?][ \t]*\n\s*\n\s*\Z")
_STEP_END_TOKENS = 6  # that it can span

Tokens = tuple[int, ...]


def write_limit(workers: int) -> int:
    """A pass cannot be cut, so inserted text goes in over several."""
    return max(1, min(_MOST_TOKENS_IN_A_WRITE, _MOST_ROWS_IN_A_PASS // workers))


@dataclass(frozen=True)
class EpisodeFormat:
    """What the episodes of one call have in common."""

    shares_steps: bool  # a finished step goes to the common block
    sees_others: bool  # at work
    others_header: Tokens
    own_header: Tokens
    label: Callable[[int, int], Tokens]  # of a worker and a step, both from 1
    nudge: Tokens
    nudge_every: int
    step_end_ids: frozenset[int]
    answer_pattern: re.Pattern[str] | None
    answer_suffix: Tokens
    decode: Callable[[list[int]], str] | None

    def answer_in(self, tokens: list[int]) -> str | None:
        pattern, decode = self.answer_pattern, self.decode
        match = pattern.search(decode(tokens)) if pattern and decode else None
        return (match[match.re.groups] or "") if match else None

    def ends_step(self, tokens: list[int]) -> bool:
        """`tokens` are the step's last."""
        if self.step_end_ids or not self.decode:
            return tokens[-1] in self.step_end_ids
        return bool(_STEP_END.search(self.decode(tokens)))


@dataclass(frozen=True)
class EpisodeScript:
    """The scheduler's `Script` for an episode."""

    episode_format: EpisodeFormat
    prompt: Tokens
    workers: list[Sequence]
    conclusion: Sequence | None
    spare_tokens: int  # for labels and nudges after the first. Any more are left out

    @property
    def writers(self) -> list[Sequence]:
        return self.workers + ([self.conclusion] if self.conclusion else [])

    def passes(self) -> "PassIterator":
        """From the first, which is the prompt. The same tokens always give the same passes."""
        return PassIterator(self)

    def new_extension(self, pool: PagePool) -> EpisodeExtension:
        return EpisodeExtension(pool)


@dataclass
class _Worker:
    number: int
    sequence: Sequence
    block: int
    pending: Tokens  # yet to be written to its block
    step: int = 1
    step_start: int = 0
    taken: int = 0  # of its sequence's tokens
    ended: bool = False
    opening: Tokens | None = None  # of the next step, once this one has ended


class PassIterator:
    """An iterator of passes. Each writer that a pass draws for must have its token by the next."""

    def __init__(self, script: EpisodeScript) -> None:
        self.answer: str | None = None
        self._script, self._format = script, script.episode_format
        self._spare, self._since_nudge = script.spare_tokens, 0
        self._finished_steps: list[int] = []  # blocks
        self._limit = write_limit(len(script.workers))
        self._workers = [
            _Worker(number, sequence, FIRST_WORKER + number, self._format.label(number + 1, 1))
            for number, sequence in enumerate(script.workers)
        ]
        # With nothing between them, a lone worker's block is the prompt's, as a rollout's would be.
        if len(self._workers) == 1 and not (self._format.others_header or self._format.own_header):
            self._workers[0].block = COMMON
        self._passes = self._perform()

    def __iter__(self) -> Iterator[Pass]:
        return self

    def __next__(self) -> Pass:
        return next(self._passes)

    def _perform(self) -> Iterator[Pass]:
        episode_format, workers = self._format, self._workers
        bare = [worker for worker in workers if not worker.pending]
        yield Pass((Write(COMMON, self._script.prompt, (), tuple(w.number for w in bare)),))
        for worker in bare:
            self._take(worker)
        yield from self._text(OTHERS_HEADER, episode_format.others_header, (COMMON,))
        yield from self._text(OWN_HEADER, episode_format.own_header, (COMMON, OTHERS_HEADER))

        while self.answer is None and (writing := [w for w in workers if w.pending]):
            if not self._script.conclusion and all(worker.ended for worker in workers):
                return  # nobody would read their last tokens
            writes = tuple(map(self._write, writing))
            yield self._pass(writes)
            for worker, write in zip(writing, writes, strict=True):
                if not worker.pending and worker.opening is not None:
                    self._close_step(worker)
                if write.draws:
                    self._take(worker)
        if self.answer is None and self._script.conclusion:
            yield from self._conclude(self._script.conclusion)

    def _write(self, worker: _Worker) -> Write:
        tokens, worker.pending = worker.pending[: self._limit], worker.pending[self._limit :]
        draws = not (worker.pending or worker.opening or worker.ended)
        view: tuple[int, ...] = ()
        if worker.block != COMMON:
            seen = [w.block for w in self._workers if w is not worker and self._format.sees_others]
            view = (COMMON, OTHERS_HEADER, *seen, OWN_HEADER)
        return Write(worker.block, tokens, view, (worker.number,) if draws else ())

    def _take(self, worker: _Worker) -> None:
        """Reads the token that was just drawn for it."""
        episode_format, sequence = self._format, worker.sequence
        token, worker.taken = sequence.completion[worker.taken], worker.taken + 1
        self._since_nudge += 1
        worker.ended = bool(sequence.finish_reason) and worker.taken == len(sequence.completion)
        worker.pending = (token,)
        recent = max(worker.step_start, worker.taken - _STEP_END_TOKENS)
        if not (
            worker.ended or episode_format.ends_step(sequence.completion[recent : worker.taken])
        ):
            return
        step = sequence.completion[worker.step_start : worker.taken]
        if self.answer is None:
            self.answer = episode_format.answer_in(step)
        worker.step, worker.step_start = worker.step + 1, worker.taken
        worker.opening = () if worker.ended else self._opening(worker)
        if worker.ended and sequence.finish_reason == "stop" and token in sequence.rules.stop_ids:
            worker.pending = ()  # to the others, it would end the whole text
            self._close_step(worker)

    def _opening(self, worker: _Worker) -> Tokens:
        episode_format = self._format
        tokens = (
            episode_format.label(worker.number + 1, worker.step)
            if episode_format.shares_steps
            else ()
        )
        if self._since_nudge >= episode_format.nudge_every:
            tokens, self._since_nudge = tokens + episode_format.nudge, 0
        if len(tokens) > self._spare:
            return ()
        self._spare -= len(tokens)
        return tokens

    def _close_step(self, worker: _Worker) -> None:
        if self._format.shares_steps and worker.block not in (COMMON, *self._finished_steps):
            self._finished_steps.append(worker.block)
        worker.pending, worker.opening = worker.opening or (), None

    def _conclude(self, writer: Sequence) -> Iterator[Pass]:
        blocks = (worker.block for worker in self._workers if worker.block != COMMON)
        view, draws = (COMMON, OTHERS_HEADER, *blocks), (len(self._workers),)
        suffix = tokens = self._format.answer_suffix
        for taken in range(1, writer.max_new_tokens + 1):
            yield from self._text(CONCLUSION, tokens, view, draws)
            self.answer = self._format.answer_in([*suffix, *writer.completion[:taken]])
            ended = writer.finish_reason and taken == len(writer.completion)
            if ended or self.answer is not None:
                return
            tokens = (writer.completion[taken - 1],)

    def _text(
        self, block: int, tokens: Tokens, view: tuple[int, ...], draws: tuple[int, ...] = ()
    ) -> Iterator[Pass]:
        for start in range(0, len(tokens), self._limit):
            end = start + self._limit
            last = end >= len(tokens)
            yield self._pass((Write(block, tokens[start:end], view, draws if last else ()),))

    def _pass(self, writes: tuple[Write, ...]) -> Pass:
        merged, self._finished_steps = tuple(self._finished_steps), []
        return Pass(writes, merged)
