"""Takes samples one request at a time, as verl and OpenRLHF send them, and runs them as groups."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

from torch import Tensor

from rollout_engine import AsyncRolloutEngine, AsyncWeightUpdate, Rollout, RolloutEngine
from rollout_engine.adapters.noise import Noise, NoiseLedger, digest
from rollout_engine.adapters.settings import Settings

_SIBLING_SECONDS = 0.05  # that a request waits for the rest of its group
_MOST_INTERRUPTED = 1 << 18  # a trainer may never ask for the rest of them


class _Origin(NamedTuple):
    """Of one sample. A request's tokens beyond `prompt_length` were drawn before an abort."""

    prompt_length: int
    noise: Noise


@dataclass
class _Siblings:
    count: int = 0
    complete: asyncio.Event = field(default_factory=asyncio.Event)
    rollouts: "asyncio.Task[list[Rollout]]" = field(init=False)


class Server:
    """New requests wait while it is paused or asleep."""

    def __init__(self, engine: RolloutEngine, settings: Settings, rank: int) -> None:
        self.engine = AsyncRolloutEngine(engine)
        self.unfinished = 0
        self._ledger = NoiseLedger(settings, rank)
        self._gathering: dict[tuple[int, str], _Siblings] = {}
        self._interrupted: dict[int, list[_Origin]] = {}  # by the tokens so far
        self._holds: set[str] = set()
        self._open = asyncio.Event()
        self._open.set()
        self._update: AsyncWeightUpdate | None = None
        self._counts = Counter(groups=0, rollouts=0, reused_tokens=0, resumed_rollouts=0)

    async def sample(self, tokens: list[int], sampling: dict[str, Any], group_size: int) -> Rollout:
        """Requests with the same tokens and keywords that come together are siblings."""
        key = digest(tokens), repr(sorted(sampling.items()))

        async def gather_and_run(siblings: _Siblings) -> list[Rollout]:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(siblings.complete.wait(), _SIBLING_SECONDS)
            await self._until_open()
            del self._gathering[key]
            runs = _runs(self._origins(tokens, siblings.count, group_size))
            groups = await asyncio.gather(*(self._run(tokens, sampling, *run) for run in runs))
            return [rollout for group in groups for rollout in group]

        if (siblings := self._gathering.get(key)) is None:
            siblings = self._gathering[key] = _Siblings()
            siblings.rollouts = asyncio.create_task(gather_and_run(siblings))
        place, siblings.count = siblings.count, siblings.count + 1
        if siblings.count == group_size:
            siblings.complete.set()
        self.unfinished += 1
        try:
            return (await asyncio.shield(siblings.rollouts))[place]
        finally:
            self.unfinished -= 1

    def pause(self) -> None:
        self._hold("paused")

    def resume(self) -> None:
        self._release("paused")

    async def abort(self) -> None:
        """Pauses, and returns what each request has. Sent again with that, it goes on as it was."""
        self.pause()
        await self.engine.abort_all()

    async def sleep(self, level: int) -> None:
        self._hold("asleep")
        await self.engine.sleep(level)

    async def wake(self) -> None:
        await self.engine.wake()
        self._release("asleep")

    async def add_weights(
        self, tensors: Iterable[tuple[str, Tensor]], last: bool, version: int | None = None
    ) -> None:
        """A part of an update. Asleep, it writes in place; awake, it serves the old weights."""
        update, self._update = self._update, None  # an error ends it
        update = update or await self.engine.begin_update(version, staged=not self.engine.asleep)
        for name, tensor in tensors:
            await update.add(name, tensor)
        if last:
            await update.commit()
        else:
            self._update = update

    async def stats(self) -> dict[str, int]:
        return {"version": self.engine.version, **self._counts, **asdict(await self.engine.stats())}

    def _origins(self, tokens: list[int], count: int, group_size: int) -> list[_Origin]:
        key = digest(tokens)
        waiting = sorted(self._interrupted.pop(key, ()))
        origins = waiting[:count]
        if waiting[count:]:
            self._interrupted[key] = waiting[count:]
        self._counts["resumed_rollouts"] += sum(o.prompt_length < len(tokens) for o in origins)
        for _ in range(count - len(origins)):
            noise = self._ledger.take(tokens, 1, self.engine.version, group_size)
            origins.append(_Origin(len(tokens), noise))
        return origins

    async def _run(
        self, tokens: list[int], sampling: dict[str, Any], first: _Origin, n: int
    ) -> list[Rollout]:
        prompt, prefix = tokens[: first.prompt_length], tokens[first.prompt_length :]
        keywords: dict[str, Any] = {"n": n, "prefix": prefix}
        keywords |= sampling | self._ledger.keywords(first.noise)
        if keywords.get("max_new_tokens"):
            keywords["max_new_tokens"] += len(prefix)
        await self._until_open()
        group = await self.engine.generate_group(prompt, **keywords)
        self._counts.update(groups=1, rollouts=n, reused_tokens=sum(r.reused_tokens for r in group))
        for rollout in (r for r in group if r.finish_reason == "aborted"):
            origin = first._replace(noise=first.noise._replace(first_index=rollout.index))
            self._interrupted.setdefault(digest(tokens + rollout.token_ids), []).append(origin)
            if len(self._interrupted) > _MOST_INTERRUPTED:
                del self._interrupted[next(iter(self._interrupted))]
        return group.rollouts

    def _hold(self, reason: str) -> None:
        self._holds.add(reason)
        self._open.clear()

    def _release(self, reason: str) -> None:
        self._holds.discard(reason)
        if not self._holds:
            self._open.set()

    async def _until_open(self) -> None:
        while self._holds:
            await self._open.wait()


def _runs(origins: list[_Origin]) -> Iterator[tuple[_Origin, int]]:
    """The first and the length of each run of consecutive indices, which is one group."""

    def start_of_run(numbered: tuple[int, _Origin]) -> tuple[int, ...]:
        place, (prompt_length, noise) = numbered
        return prompt_length, noise.seed, noise.epoch, noise.first_index - place

    for _, numbered in groupby(enumerate(origins), start_of_run):
        run = [origin for _, origin in numbered]
        yield run[0], len(run)
