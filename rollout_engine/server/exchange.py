"""What completions and chats have in common: most fields, the envelope, and the way to answer."""

import asyncio
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from operator import getitem
from typing import Any, ClassVar

from starlette.requests import Request
from starlette.responses import Response

from rollout_engine.config import MAX_TOP_LOGPROBS
from rollout_engine.outputs import Group, Rollout, StreamEvent
from rollout_engine.server.control import aborted_rollout
from rollout_engine.server.errors import bad_field
from rollout_engine.server.fields import Fields, text
from rollout_engine.server.generation import Call, last_events
from rollout_engine.server.logprobs import LogprobLayouts, Scored, finite
from rollout_engine.server.responses import EventStream, json_response, until_disconnected
from rollout_engine.server.sampling_fields import sampling_params
from rollout_engine.server.service import Service
from rollout_engine.validation import boolean, integer

Json = dict[str, Any]
MAX_ALTERNATIVES = 2**27  # in one answer, of all its tokens together


class Exchange(ABC):
    """One request and its answer. Its choices come prompt by prompt, `n` for each."""

    id_prefix: ClassVar[str]
    answer_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self, service: Service, fields: Fields, keywords: Json, max_tokens: int | None, prompts: int
    ) -> None:
        """Takes the last of the fields. `keywords` are the engine's."""
        self.service = service
        self.params = sampling_params(keywords | {"max_new_tokens": max_tokens or None})
        self._rollouts, self._generates = prompts * self.params.n, max_tokens != 0
        self.return_token_ids = fields.take("return_token_ids", boolean)
        as_ids = fields.take("return_tokens_as_token_ids", boolean, default=False)
        self.layouts = LogprobLayouts(service.token_names, as_ids)
        self.prompt_logprobs = fields.take("prompt_logprobs", integer, 0, MAX_TOP_LOGPROBS)
        self._streams = fields.take("stream", boolean)
        if self._streams and self.prompt_logprobs is not None:
            raise bad_field("prompt_logprobs", "cannot be combined with stream")
        stream_options = fields.nested("stream_options")
        self._last_usage = stream_options.take("include_usage", boolean)
        self._running_usage = stream_options.take("continuous_usage_stats", boolean)
        stream_options.refuse("include_obfuscation", False)
        self._request_id = fields.take("request_id", text) or uuid.uuid4().hex
        self._created = int(time.time())
        service.take_model(fields)
        fields.refuse("priority", 0)
        fields.ignore("user", "cache_salt")
        fields.finish()
        self.prompts: list[list[int]] = []

    @abstractmethod
    async def prepare(self, call: Call) -> None:
        """Sets `prompts`, and scores them if that was asked for."""

    @abstractmethod
    def answer_fields(self, groups: list[Group]) -> Json:
        """`choices`, and whatever else the answer has beside its envelope."""

    @abstractmethod
    def chunk_fields(self, index: int, event: StreamEvent) -> Json:
        """The same for a chunk of the choice with this index."""

    def opening_chunks(self) -> list[Json]:
        """The fields of any chunks that come before the first token's."""
        return []

    async def respond(self, request: Request) -> Response:
        if self._streams:
            return EventStream(self._chunks())
        return await until_disconnected(request.receive, self._answer())

    def scored(self, tokens: Rollout | StreamEvent) -> Scored:
        return Scored.sampled(tokens, self.params, self.service.settings.logprobs_mode)

    async def score_prompts(self, call: Call, top: int) -> list[Scored]:
        """Raw log-probabilities, from each prompt's second token on."""
        engine = self.service.engine
        check_alternatives("prompt_logprobs or echo", top, sum(map(len, self.prompts)))

        async def score(prompt: list[int]) -> Scored:
            first, rest = prompt[:1], prompt[1:]
            if not top:
                return Scored(rest, finite(await engine.score(first, rest)), [{}] * len(rest))
            tops = await engine.score_top(first, rest, top, include_scored=True)
            return Scored(rest, finite(list(map(getitem, tops, rest))), tops)

        return await call.score(lambda: asyncio.gather(*map(score, self.prompts)))

    async def _prepare(self, call: Call) -> None:
        await self.prepare(call)
        context, params = self.service.generation.context, self.params
        rooms = (min(params.max_new_tokens or context, context - len(ids)) for ids in self.prompts)
        tokens = params.n * sum(rooms) if self._generates else 0
        check_alternatives("logprobs", params.top_logprobs, tokens)

    async def _answer(self) -> Response:
        generation = self.service.generation
        with generation.call(self._rollouts, self._request_id) as call:
            await self._prepare(call)
            if self._generates:
                groups = await call.generate(self.prompts, self.params)
            else:
                groups = self._empty_groups()
            tokens = sum(len(rollout.token_ids) for group in groups for rollout in group)
            envelope = self._envelope(self.answer_object) | {"usage": self._usage(tokens)}
            # With it, a request that gave no seed can be repeated.
            envelope["seed"] = groups[0].seed
            return await generation.tokenizing(
                lambda: json_response(envelope | self.answer_fields(groups))
            )

    async def _chunks(self) -> AsyncGenerator[list[Json], None]:
        envelope, tokens = self._envelope(self.chunk_object), 0
        n, first_index = self.params.n, self.params.first_index
        with self.service.generation.call(self._rollouts, self._request_id) as call:
            await self._prepare(call)
            chunks = [envelope | fields for fields in self.opening_chunks()]
            async with aclosing(self._events(call)) as batches:
                async for events in batches:
                    for event in events:
                        # The indices of a repeated prompt count on.
                        index = event.prompt_index * n + (event.index - first_index) % n
                        tokens += len(event.token_ids)
                        chunks.append(envelope | self.chunk_fields(index, event))
                        if self._running_usage:
                            chunks[-1]["usage"] = self._usage(tokens)
                    yield chunks
                    chunks = []
        if self._last_usage:
            yield [envelope | {"choices": [], "usage": self._usage(tokens)}]

    def _events(self, call: Call) -> AsyncGenerator[list[StreamEvent], None]:
        async def no_tokens() -> AsyncGenerator[list[StreamEvent], None]:
            yield last_events(self._empty_groups())

        return call.stream(self.prompts, self.params) if self._generates else no_tokens()

    def _empty_groups(self) -> list[Group]:
        indices = range(self.params.first_index, self.params.first_index + self.params.n)
        rollouts = [replace(aborted_rollout(i), finish_reason="length") for i in indices]
        seed = self.params.seed or 0
        return [Group(prompt_ids=ids, seed=seed, rollouts=rollouts) for ids in self.prompts]

    def _envelope(self, kind: str) -> Json:
        return {
            "id": f"{self.id_prefix}-{self._request_id}",
            "object": kind,
            "created": self._created,
            "model": self.service.settings.served_model_name,
        }

    def _usage(self, completion_tokens: int) -> Json:
        prompt_tokens = sum(map(len, self.prompts))
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
        }


def check_alternatives(name: str, top: int, tokens: int) -> None:
    """A small request could otherwise ask for an answer that fills the memory."""
    if top * tokens > MAX_ALTERNATIVES:
        reason = f"asks for {top:,} alternatives for each of up to {tokens:,} tokens"
        raise bad_field(name, f"{reason}; an answer may have {MAX_ALTERNATIVES:,} in all")
