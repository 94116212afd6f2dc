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
    version: int  # of the weights when it was last asked for


@dataclass
class _Siblings:
    count: int = 0
    complete: asyncio.Event = field(default_factory=asyncio.Event)
    rollouts: "asyncio.Task[list[Rollout]]" = field(init=False)


class Server:
    """New requests wait while it is paused or asleep, or weights are written in place."""

    def __init__(self, engine: RolloutEngine, settings: Settings, rank: int) -> None:
        self.engine = AsyncRolloutEngine(engine)
        self.unfinished = 0
        self._ledger = NoiseLedger(settings, rank)
        self._gathering: dict[tuple[int, str], _Siblings] = {}
        self._interrupted: dict[int, list[_Origin]] = {}  # by the tokens so far
        self._holds: set[str] = set()
        self._changed = asyncio.Event()
        self._rejecting = False
        self._update: AsyncWeightUpdate | None = None
        self._counts = Counter(groups=0, rollouts=0, reused_tokens=0, resumed_rollouts=0)

    async def sample(self, tokens: list[int], sampling: dict[str, Any], group_size: int) -> Rollout:
        """Requests with the same tokens and keywords that come together are siblings."""
        key = digest(tokens), repr(sorted(sampling.items()))

        async def gather_and_run(siblings: _Siblings) -> list[Rollout]:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(siblings.complete.wait(), _SIBLING_SECONDS)
            admitted = await self._admitted()
            del self._gathering[key]
            if not admitted:
                return _rejected(siblings.count)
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
        self._holds.add("paused")

    def resume(self) -> None:
        self._rejecting = False
        self._release("paused")

    async def abort(self, reject: bool = False) -> None:
        """Pauses, and returns what each request has. Sent again with that, it goes on as it was.

        With `reject`, those that wait or come later return at once, to be sent elsewhere.
        """
        self.pause()
        self._rejecting = reject
        self._changed.set()
        await self.engine.abort_all()

    async def sleep(self, level: int) -> None:
        self._holds.add("asleep")
        await self.engine.sleep(level)

    async def wake(self) -> None:
        await self.engine.wake()
        self._release("asleep")

    async def add_weights(
        self, tensors: Iterable[tuple[str, Tensor]], last: bool, version: int | None = None
    ) -> None:
        """A part of an update."""
        update, self._update = self._update, None  # an error ends it
        try:
            update = update or await self._begin_update(version)
            for name, tensor in tensors:
                await update.add(name, tensor)
            if last:
                await update.commit()
            else:
                self._update = update
        finally:
            if self._update is None:
                if update:
                    await update.abort()  # harmless after a commit
                self._release("updating")

    async def stats(self) -> dict[str, int]:
        return {"version": self.engine.version, **self._counts, **asdict(await self.engine.stats())}

    async def _begin_update(self, version: int | None) -> AsyncWeightUpdate:
        """In place, so that it stays on the device, unless requests are meant to go on meanwhile.

        Those of a paused server stand still from the first tensor until the commit.
        """
        staged = self.unfinished > 0 and not self._holds
        if not staged:
            self._holds.add("updating")
        return await self.engine.begin_update(version, staged=staged)

    def _origins(self, tokens: list[int], count: int, group_size: int) -> list[_Origin]:
        key, version = digest(tokens), self.engine.version
        # One without tokens that was not sent again soon must not pass for the next epoch's.
        waiting = sorted(
            origin
            for origin in self._interrupted.pop(key, ())
            if origin.prompt_length < len(tokens) or origin.version + 1 >= version
        )
        origins = waiting[:count]
        if waiting[count:]:
            self._interrupted[key] = waiting[count:]
        self._counts["resumed_rollouts"] += sum(o.prompt_length < len(tokens) for o in origins)
        for _ in range(count - len(origins)):
            noise = self._ledger.take(key, 1, version, group_size)
            origins.append(_Origin(len(tokens), noise, version))
        return origins

    async def _run(
        self, tokens: list[int], sampling: dict[str, Any], first: _Origin, n: int
    ) -> list[Rollout]:
        prompt, prefix = tokens[: first.prompt_length], tokens[first.prompt_length :]
        keywords: dict[str, Any] = {"n": n, "prefix": prefix}
        keywords |= sampling | self._ledger.keywords(first.noise)
        if keywords.get("max_new_tokens"):
            keywords["max_new_tokens"] += len(prefix)
        if not await self._admitted():
            return _rejected(n)
        group = await self.engine.generate_group(prompt, **keywords)
        self._counts.update(groups=1, rollouts=n, reused_tokens=sum(r.reused_tokens for r in group))
        for rollout in (r for r in group if r.finish_reason == "aborted" and not self._rejecting):
            noise = first.noise._replace(first_index=rollout.index)
            origin = _Origin(first.prompt_length, noise, self.engine.version)
            self._interrupted.setdefault(digest(tokens + rollout.token_ids), []).append(origin)
            if len(self._interrupted) > _MOST_INTERRUPTED:
                del self._interrupted[next(iter(self._interrupted))]
        return group.rollouts

    def _release(self, reason: str) -> None:
        self._holds.discard(reason)
        self._changed.set()

    async def _admitted(self) -> bool:
        while self._holds and not self._rejecting:
            self._changed.clear()
            await self._changed.wait()
        return not self._rejecting


def _rejected(count: int) -> list[Rollout]:
    lists = ("token_ids", "logprobs", "raw_logprobs", "tempered_logprobs", "versions")
    nothing: dict[str, Any] = {name: [] for name in lists}
    return [Rollout(**nothing, text="", finish_reason="aborted", index=0)] * count


def _runs(origins: list[_Origin]) -> Iterator[tuple[_Origin, int]]:
    """The first and the length of each run of consecutive indices, which is one group."""

    def start_of_run(numbered: tuple[int, _Origin]) -> tuple[int, ...]:
        place, (prompt_length, noise, _) = numbered
        return prompt_length, noise.seed, noise.epoch, noise.first_index - place

    for _, numbered in groupby(enumerate(origins), start_of_run):
        run = [origin for _, origin in numbered]
        yield run[0], len(run)
