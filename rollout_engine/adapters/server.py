"""Takes samples one request at a time, as verl and OpenRLHF send them."""

import asyncio
from collections import Counter
from dataclasses import asdict, dataclass, replace
from typing import Any

from rollout_engine import Rollout, RolloutEngine
from rollout_engine.adapters.noise import digest
from rollout_engine.adapters.pictures import with_digests
from rollout_engine.adapters.samples import Sample
from rollout_engine.outputs import empty_rollout
from rollout_engine.server.control import EngineControl


@dataclass
class _Group:
    rollouts: "asyncio.Task[list[Rollout]]"
    unclaimed: set[int]  # the indices whose requests have yet to arrive


class Server(EngineControl):
    def __init__(self, engine: RolloutEngine) -> None:
        super().__init__(engine)
        self._groups: dict[tuple[Sample, int, str], _Group] = {}
        self._counts = Counter(groups=0, rollouts=0, reused_tokens=0, resumed_rollouts=0)

    async def sample(
        self,
        tokens: list[int],
        sampling: dict[str, Any],
        sample: Sample,
        media: dict[str, Any] | None = None,
    ) -> Rollout:
        """The first sibling to arrive starts the whole group, so that none waits for another.

        `media` has the fields of a prompt that go beside its `input_ids`.
        """
        if len(tokens) > (sample.prompt_length or len(tokens)):
            sample = replace(sample, siblings=None)  # it was aborted, and the tokens are its own
        # A dataset that crops at random gives siblings the same tokens, but other pictures.
        shown = with_digests(media) if sample.siblings else None
        key = sample.group, digest(tokens), repr([sorted(sampling.items()), shown])
        group = self._groups.get(key)
        if group is None or sample.index not in group.unclaimed:
            rollouts = asyncio.create_task(self._run(tokens, sampling, sample, media or {}))
            group = self._groups[key] = _Group(rollouts, set(sample.indices))
        group.unclaimed.remove(sample.index)
        if not group.unclaimed:
            del self._groups[key]
        with self.in_flight():
            return (await asyncio.shield(group.rollouts))[sample.indices.index(sample.index)]

    async def stats(self) -> dict[str, int]:
        return {"version": self.engine.version, **self._counts, **asdict(await self.engine.stats())}

    def _weights_changed(self) -> None:
        self._groups.clear()  # a late sibling must not get the old weights' tokens

    async def _run(
        self, tokens: list[int], sampling: dict[str, Any], sample: Sample, media: dict[str, Any]
    ) -> list[Rollout]:
        ids = tokens[: sample.prompt_length]
        prompt, prefix = {"input_ids": ids, **media} if media else ids, tokens[len(ids) :]
        keywords = sampling | sample.keywords()
        if keywords.get("max_new_tokens"):
            keywords["max_new_tokens"] += len(prefix)
        if not await self.admitted():
            return [empty_rollout(0, "aborted")] * len(sample.indices)
        group = await self.engine.generate_group(prompt, prefix=prefix, **keywords)
        self._counts.update(
            groups=1,
            rollouts=len(group),
            reused_tokens=sum(rollout.reused_tokens for rollout in group),
            resumed_rollouts=bool(prefix),
        )
        return group.rollouts
