"""The one way from a request of any dialect to the engine: the queue, admission and aborts."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from rollout_engine.config import CONSTRAINTS, SamplingParams
from rollout_engine.errors import ArgumentError, about_prompt
from rollout_engine.outputs import FinishReason, Group, StreamEvent, empty_rollout
from rollout_engine.requests.generation import GenerationRequest
from rollout_engine.server.control import EngineControl
from rollout_engine.server.errors import ApiError, queue_full
from rollout_engine.server.media_fields import SentMedia
from rollout_engine.server.metrics import Metrics
from rollout_engine.server.prompts import QueuedPixels, RequestEncoder, ServedPrompt
from rollout_engine.server.settings import ServerSettings

_T = TypeVar("_T")
Params = SamplingParams | Sequence[SamplingParams]
_BACKLOG_EVENTS = 63  # that join the next one in a write, before other requests have their turn
_THREADS = 4  # for each kind of work that can take seconds, so that small requests pass a large one


class Generation:
    """The requests in flight."""

    def __init__(self, control: EngineControl, settings: ServerSettings, metrics: Metrics) -> None:
        self.control, self.metrics, self._settings = control, metrics, settings
        inputs = control.engine._inputs
        self.vocabulary, self.context = inputs.vocabulary, inputs.capacity.context
        self.new_encoder()  # which checks the settings' mm_processor_kwargs
        self._calls: set[Call] = set()
        self._rollouts = 0
        self._pixels = QueuedPixels(settings.max_queued_pixels)
        self._closed = False
        # A long chat must hold up neither the event loop nor the engine's steps.
        self._tokenizer_thread = ThreadPoolExecutor(
            1, thread_name_prefix="rollout_engine_tokenizer"
        )
        # Text does not wait behind pictures. With one thread, one request is decoded at a time.
        self._media_thread = ThreadPoolExecutor(1, "rollout_engine_media")
        self._grammar_threads = ThreadPoolExecutor(_THREADS, "rollout_engine_grammar")
        self._answer_threads = ThreadPoolExecutor(_THREADS, "rollout_engine_answer")

    @contextmanager
    def place_in_queue(self, rollouts: int) -> Iterator[None]:
        self._check_room(rollouts)
        self._rollouts += rollouts
        try:
            yield
        finally:
            self._rollouts -= rollouts

    @contextmanager
    def call(self, rollouts: int, request_id: str | None = None) -> Iterator["Call"]:
        """Holds a place in the queue for each of a request's rollouts, until the block ends."""
        call = Call(self, request_id or uuid.uuid4().hex)
        self._calls.add(call)
        try:
            with self.place_in_queue(rollouts), self.control.in_flight(), call.held:
                yield call
            self.metrics.record_answer(call.arrival)
        except (asyncio.CancelledError, GeneratorExit):
            self.metrics.record_drop("disconnected")
            raise
        finally:
            self._calls.remove(call)
            self.control.abort_callbacks.discard(call.abort)

    async def abort(self, request_id: str | None = None) -> int:
        """The requests with this id, or all, answer with what they have. Returns their number."""
        calls = [call for call in self._calls if request_id in (None, call.request_id)]
        await asyncio.gather(*(call.abort() for call in calls))
        return len(calls)

    async def close(self) -> None:
        """The requests in flight, and any that come later, get a 503."""
        self._closed = True
        await asyncio.gather(*(call.abort(_shutting_down()) for call in self._calls))

    def new_encoder(self, context: int | None = None) -> RequestEncoder:
        return RequestEncoder(self.vocabulary, context or self.context, self._settings)

    async def tokenizing(self, work: Callable[[], _T], media: Sequence[SentMedia] = ()) -> _T:
        """`media` is what the work will decode."""
        thread = self._media_thread if any(each.items for each in media) else self._tokenizer_thread
        return await asyncio.wrap_future(thread.submit(work))

    async def answering(self, work: Callable[[], _T]) -> _T:
        return await asyncio.wrap_future(self._answer_threads.submit(work))

    def _check_room(self, rollouts: int) -> None:
        most_queued = self._settings.max_queued_rollouts
        if self._closed:
            raise _shutting_down()
        if rollouts > (limit := min(self._settings.max_request_rollouts, most_queued)):
            message = f"prompts times n gives {rollouts:,} rollouts; a request may have {limit:,}"
            raise ApiError(400, message, param="n")
        if self._rollouts + rollouts > most_queued:
            self.metrics.record_drop("queue_full")
            raise queue_full(f"{most_queued:,} rollouts (max_queued_rollouts)")


class Call:
    """One request's use of the engine. Cancelling any of its coroutines frees its pages."""

    def __init__(self, generation: Generation, request_id: str) -> None:
        self.request_id, self.arrival = request_id, time.monotonic()
        self._generation, self._metrics = generation, generation.metrics
        self._control, self._engine = generation.control, generation.control.engine
        self.held = ExitStack()  # until the request ends
        self._aborted = False
        self._error: ApiError | None = None
        self._interrupt: Callable[[], Awaitable[None]] | None = None  # for what it awaits now

    async def encode(
        self, prompts: Sequence[Any], media: Sequence[SentMedia] = ()
    ) -> list[ServedPrompt]:
        """Takes the prompts that the library takes, with the media of each, and checks them."""
        generation = self._generation

        def encode_all() -> list[ServedPrompt]:
            encoder, encoded = generation.new_encoder(), []
            for index, prompt in enumerate(prompts):
                with about_prompt(index):
                    encoded.append(encoder.encode(prompt, media[index] if media else SentMedia()))
            return encoded

        encoded = await generation.tokenizing(encode_all, media)
        self.held.enter_context(generation._pixels.holding(encoded))
        return encoded

    async def check(self, params: SamplingParams, generates: bool) -> None:
        """Checks them against the model. A grammar compiles here, into a cache for the engine."""
        generation = self._generation
        constrained = any(getattr(params, name) is not None for name in CONSTRAINTS)
        if constrained or params.logit_bias or not generates:
            setup = generation._grammar_threads.submit(self._engine._inputs.setup, params)
            await self._unless_aborted(partial(asyncio.wrap_future, setup))
            self._check_error()

    async def generate(self, prompts: Sequence[ServedPrompt], params: Params) -> list[Group]:
        """`generate_groups`. Python sees no token of it before the end."""
        if await self._admitted(prompts, params):
            groups = await self._generate(prompts, params)
        else:
            groups = empty_groups(prompts, params, "aborted")
        self._check_error()
        for group in groups:
            for rollout in group:
                self._metrics.record_rollout(rollout)
        return groups

    async def stream(
        self, prompts: Sequence[ServedPrompt], params: Params
    ) -> AsyncGenerator[list[StreamEvent], None]:
        """The events of `stream`, a few at a time. Use it in `contextlib.aclosing`."""
        if not await self._admitted(prompts, params):
            self._check_error()
            yield last_events(empty_groups(prompts, params, "aborted"))
            return
        stream = self._engine.stream(_for_engine(prompts), **_keywords(params))

        async def abort() -> None:
            with suppress(ArgumentError):  # the engine refused the request
                await asyncio.gather(*map(stream.abort, range(len(prompts))))

        first = True
        async with stream:
            with self._interrupted_by(abort):
                async for event in stream:
                    self._check_error()
                    if first:
                        first = False
                        self._metrics.record_first_token(self.arrival)
                    events = [event, *stream.ready(_BACKLOG_EVENTS)]
                    for rollout in filter(None, (each.rollout for each in events)):
                        self._metrics.record_rollout(rollout)
                    yield events

    async def score(self, scoring: Callable[[], Awaitable[_T]]) -> _T:
        """Runs a call such as `score_batch` once it is admitted. It has no partial result."""
        if await self._admitted((), ()):
            self._control.abort_callbacks.add(self.abort)  # the engine's `abort_all` spares scores
            if scores := await self._unless_aborted(scoring):
                return scores[0]
        self._check_error()
        raise ApiError(503, "the request was aborted before its prompt was scored")

    async def abort(self, error: ApiError | None = None) -> None:
        self._error = self._error or error
        if not self._aborted:
            self._aborted = True
            if self._interrupt:
                await self._interrupt()

    async def _admitted(self, prompts: Sequence[ServedPrompt], params: Params) -> bool:
        """The engine must be called before the next await, or a sleep might come between."""
        rollouts = sum(each.n for each in _for_each(params, prompts))
        self._metrics.record_prompts(sum(map(len, prompts)))
        self._metrics.held_rollouts += rollouts
        try:
            return await self._unless_aborted(self._control.admitted) == (True,)
        finally:
            self._metrics.held_rollouts -= rollouts

    async def _generate(self, prompts: Sequence[ServedPrompt], params: Params) -> list[Group]:
        engine, requests = self._engine, list[GenerationRequest]()

        def make_request() -> GenerationRequest:
            requests.append(engine._inputs.generation(_for_engine(prompts), _keywords(params)))
            return requests[0]

        def abort() -> None:
            with engine._core.lock.hold():
                for request in requests:
                    engine._core.abort(request)

        with self._interrupted_by(partial(engine._call, abort)):
            return await engine._run(make_request)

    async def _unless_aborted(self, work: Callable[[], Awaitable[_T]]) -> tuple[_T] | tuple[()]:
        task = asyncio.current_task()
        assert task

        async def cancel() -> None:
            task.cancel()

        try:
            with self._interrupted_by(cancel):
                return () if self._aborted else (await work(),)
        except asyncio.CancelledError:
            if self._aborted:
                return ()
            raise

    @contextmanager
    def _interrupted_by(self, interrupt: Callable[[], Awaitable[None]]) -> Iterator[None]:
        self._interrupt = interrupt
        try:
            yield
        finally:
            self._interrupt = None

    def _check_error(self) -> None:
        if self._error:
            raise self._error


def _for_engine(prompts: Sequence[ServedPrompt]) -> list[Any]:
    return [prompt.for_engine() for prompt in prompts]


def _keywords(params: Params) -> dict[str, Any]:
    # Clients repeat seeds on purpose, and refresh=0 accepts that without a SeedReuseWarning.
    return {"sampling_params": params, "refresh": 0}


def _for_each(params: Params, prompts: Sequence[ServedPrompt]) -> Sequence[SamplingParams]:
    return [params] * len(prompts) if isinstance(params, SamplingParams) else params


def empty_groups(
    prompts: Sequence[ServedPrompt], params: Params, reason: FinishReason
) -> list[Group]:
    return [
        Group(
            prompt_ids=prompt.ids,
            seed=own.seed or 0,
            rollouts=[empty_rollout(own.first_index + place, reason) for place in range(own.n)],
        )
        for prompt, own in zip(prompts, _for_each(params, prompts), strict=True)
    ]


def last_events(groups: list[Group]) -> list[StreamEvent]:
    return [
        StreamEvent(
            prompt_index=prompt_index,
            index=rollout.index,
            token_ids=[],
            logprobs=[],
            text="",
            finish_reason=rollout.finish_reason,
            rollout=rollout,
        )
        for prompt_index, group in enumerate(groups)
        for rollout in group
    ]


def _shutting_down() -> ApiError:
    return ApiError(503, "the server is shutting down", code="shutting_down")
