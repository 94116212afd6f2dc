"""The raw log-probabilities of a request's prompts."""

import asyncio
from operator import getitem

from rollout_engine.engine.async_engine import AsyncRolloutEngine
from rollout_engine.server.generation import Call
from rollout_engine.server.logprobs import Scored, finite
from rollout_engine.server.prompts import ServedPrompt


async def score_prompts(
    engine: AsyncRolloutEngine,
    call: Call,
    prompts: list[ServedPrompt],
    adapters: list[str | None],
    top: int,
    start: int = 1,
) -> list[Scored]:
    """From the token at `start` on. A token that is not among the `top` likeliest follows them."""

    async def score(prompt: ServedPrompt, adapter: str | None) -> Scored:
        context, rest = prompt.for_engine(start), prompt.ids[start:]
        if not rest:
            return Scored([], [], [])
        if not top:
            logprobs = await engine.score(context, rest, adapter=adapter)
            return Scored(rest, finite(logprobs), [{}] * len(rest))
        tops = await engine.score_top(context, rest, top, include_scored=True, adapter=adapter)
        return Scored(rest, finite(list(map(getitem, tops, rest))), tops)

    return await call.score(lambda: asyncio.gather(*map(score, prompts, adapters)))
