"""What completions and chats have in common: most fields, the envelope, and the way to answer."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from functools import partial
from typing import Any, ClassVar

from starlette.requests import Request
from starlette.responses import Response

from rollout_engine.config import MAX_TOP_LOGPROBS
from rollout_engine.outputs import Group, Rollout, StreamEvent
from rollout_engine.server.errors import bad_field
from rollout_engine.server.fields import Fields, text
from rollout_engine.server.generation import Call, empty_groups, last_events
from rollout_engine.server.logprobs import LogprobLayouts, Scored
from rollout_engine.server.prompt_scores import score_prompts
from rollout_engine.server.prompts import ServedPrompt
from rollout_engine.server.responses import (
    EventStream,
    choices_response,
    encode_events,
    until_disconnected,
)
from rollout_engine.server.sampling_fields import Sampling
from rollout_engine.server.service import Service
from rollout_engine.server.token_details import check_answer_size, most_new_tokens
from rollout_engine.validation import boolean, integer

Json = dict[str, Any]
_MOST_ENTRIES_ON_LOOP = 2**12  # in one write of a stream; a larger one is built on a thread


class Exchange(ABC):
    """One request and its answer. Its choices come prompt by prompt, `n` for each."""

    id_prefix: ClassVar[str]
    answer_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self,
        service: Service,
        fields: Fields,
        sampling: Sampling,
        max_tokens: int | None,
        prompts: int,
    ) -> None:
        """Takes the last of the fields."""
        self.service = service
        self._model = service.take_model(fields)
        sampling.set("adapter", service.adapters.in_engine(self._model), "model")
        sampling.set("max_new_tokens", max_tokens or None, "max_tokens")
        self._sampling, self.params = sampling, sampling.params()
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
        fields.refuse("priority", 0)
        fields.ignore("user", "cache_salt")
        fields.finish()
        self.prompts: list[ServedPrompt] = []
        self._streamed_tokens = 0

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

    def entries(self, index: int, event: StreamEvent) -> int:
        """Roughly how many values the event's chunk will have."""
        return len(event.token_ids) * (1 + self.params.top_logprobs)

    async def respond(self, request: Request) -> Response:
        if self._streams:
            return EventStream(self._chunks())
        return await until_disconnected(request.receive, self._answer())

    def scored(self, tokens: Rollout | StreamEvent) -> Scored:
        return Scored.sampled(tokens, self.params, self.service.settings.logprobs_mode)

    async def score_prompts(self, call: Call, top: int) -> list[Scored]:
        """Raw log-probabilities, from each prompt's second token on."""
        check_answer_size("prompt_logprobs", top, sum(map(len, self.prompts)))
        adapters = [self.params.adapter] * len(self.prompts)
        return await score_prompts(self.service.engine, call, self.prompts, adapters, top)

    @contextmanager
    def _call(self) -> Iterator[Call]:
        with (
            self.service.adapters.in_use([self._model]),
            self.service.generation.call(self._rollouts, self._request_id) as call,
        ):
            yield call

    async def _prepare(self, call: Call) -> None:
        with self._sampling.in_clients_words():
            await call.check(self.params, self._generates)
        await self.prepare(call)
        if self._generates and (top := self.params.top_logprobs):
            tokens = most_new_tokens(self.params, self.prompts, self.service.generation.context)
            check_answer_size("logprobs", top, tokens)

    async def _answer(self) -> Response:
        generation = self.service.generation
        with self._call() as call:
            await self._prepare(call)
            if self._generates:
                groups = await call.generate(self.prompts, self.params)
            else:
                groups = empty_groups(self.prompts, self.params, "length")
            tokens = sum(len(rollout.token_ids) for group in groups for rollout in group)
            envelope = self._envelope(self.answer_object) | {"usage": self._usage(tokens)}
            # With it, a request that gave no seed can be repeated.
            envelope["seed"] = groups[0].seed
            return await generation.answering(
                lambda: choices_response(envelope | self.answer_fields(groups))
            )

    async def _chunks(self) -> AsyncGenerator[bytes, None]:
        generation, envelope = self.service.generation, self._envelope(self.chunk_object)
        with self._call() as call:
            await self._prepare(call)
            opening = encode_events(envelope | fields for fields in self.opening_chunks())
            async with aclosing(self._events(call)) as batches:
                async for events in batches:
                    encode = partial(encode_events, map(partial(self._chunk, envelope), events))
                    entries = sum(self.entries(self._index(event), event) for event in events)
                    small = entries <= _MOST_ENTRIES_ON_LOOP
                    yield opening + (encode() if small else await generation.answering(encode))
                    opening = b""
        if self._last_usage:
            usage = self._usage(self._streamed_tokens)
            yield encode_events([envelope | {"choices": [], "usage": usage}])

    def _chunk(self, envelope: Json, event: StreamEvent) -> Json:
        self._streamed_tokens += len(event.token_ids)
        chunk = envelope | self.chunk_fields(self._index(event), event)
        if self._running_usage:
            chunk["usage"] = self._usage(self._streamed_tokens)
        return chunk

    def _index(self, event: StreamEvent) -> int:
        """Of its choice. The engine's indices of a repeated prompt count on."""
        n = self.params.n
        return event.prompt_index * n + (event.index - self.params.first_index) % n

    def _events(self, call: Call) -> AsyncGenerator[list[StreamEvent], None]:
        async def no_tokens() -> AsyncGenerator[list[StreamEvent], None]:
            for event in last_events(empty_groups(self.prompts, self.params, "length")):
                yield [event]

        return call.stream(self.prompts, self.params) if self._generates else no_tokens()

    def _envelope(self, kind: str) -> Json:
        return {
            "id": f"{self.id_prefix}-{self._request_id}",
            "object": kind,
            "created": self._created,
            "model": self._model,
        }

    def _usage(self, completion_tokens: int) -> Json:
        prompt_tokens = sum(map(len, self.prompts))
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
        }
