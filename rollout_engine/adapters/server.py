"""Takes samples one request at a time, as verl and OpenRLHF send them."""

import asyncio
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

from torch import Tensor

from rollout_engine import AsyncRolloutEngine, AsyncWeightUpdate, Rollout, RolloutEngine
from rollout_engine.adapters.noise import digest
from rollout_engine.adapters.samples import Sample


@dataclass
class _Group:
    rollouts: "asyncio.Task[list[Rollout]]"
    unclaimed: set[int]  # the indices whose requests have yet to arrive


class Server:
    """New requests wait while it is paused or asleep, or weights are written in place."""

    def __init__(self, engine: RolloutEngine) -> None:
        self.engine = AsyncRolloutEngine(engine)
        self.unfinished = 0
        self._groups: dict[tuple[Sample, int, str], _Group] = {}
        self._holds: set[str] = set()
        self._changed = asyncio.Event()
        self._rejecting = False
        self._update: AsyncWeightUpdate | None = None
        self._counts = Counter(groups=0, rollouts=0, reused_tokens=0, resumed_rollouts=0)

    async def sample(self, tokens: list[int], sampling: dict[str, Any], sample: Sample) -> Rollout:
        """The first sibling to arrive starts the whole group, so that none waits for another."""
        if len(tokens) > (sample.prompt_length or len(tokens)):
            sample = replace(sample, siblings=None)  # it was aborted, and the tokens are its own
        key = sample.group, digest(tokens), repr(sorted(sampling.items()))
        group = self._groups.get(key)
        if group is None or sample.index not in group.unclaimed:
            rollouts = asyncio.create_task(self._run(tokens, sampling, sample))
            group = self._groups[key] = _Group(rollouts, set(sample.indices))
        group.unclaimed.remove(sample.index)
        if not group.unclaimed:
            del self._groups[key]
        self.unfinished += 1
        try:
            return (await asyncio.shield(group.rollouts))[sample.indices.index(sample.index)]
        finally:
            self.unfinished -= 1

    async def pause(self) -> None:
        """Running requests freeze too, and keep their tokens."""
        self._holds.add("paused")
        await self.engine.pause()

    async def resume(self) -> None:
        await self.engine.resume()
        self._rejecting = False
        self._release("paused")

    async def abort(self, reject: bool = False) -> None:
        """Pauses, and returns what each request has. Sent again with that, it goes on as it was.

        With `reject`, those that wait or come later return at once, to be sent elsewhere.
        """
        self._rejecting = reject
        self._changed.set()
        await self.pause()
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
                self._groups.clear()  # a late sibling must not get the old weights' tokens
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
        """In place, so that it stays on the device, unless requests are to go on meanwhile."""
        staged = self.unfinished > 0 and not self._holds
        if not staged:
            self._holds.add("updating")
        return await self.engine.begin_update(version, staged=staged)

    async def _run(
        self, tokens: list[int], sampling: dict[str, Any], sample: Sample
    ) -> list[Rollout]:
        prompt = tokens[: sample.prompt_length]
        prefix = tokens[len(prompt) :]
        keywords = sampling | sample.keywords()
        if keywords.get("max_new_tokens"):
            keywords["max_new_tokens"] += len(prefix)
        if not await self._admitted():
            return _rejected(len(sample.indices))
        group = await self.engine.generate_group(prompt, prefix=prefix, **keywords)
        self._counts.update(
            groups=1,
            rollouts=len(group),
            reused_tokens=sum(rollout.reused_tokens for rollout in group),
            resumed_rollouts=bool(prefix),
        )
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
