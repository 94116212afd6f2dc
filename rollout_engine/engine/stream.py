"""`engine.stream`: the tokens of a call as they come."""

import asyncio
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable, Generator, Iterable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from rollout_engine.engine.core import EngineCore
from rollout_engine.engine.thread import EngineThread, resolve
from rollout_engine.outputs import Progress, Rollout, StreamEvent
from rollout_engine.requests.arguments import check_callback
from rollout_engine.requests.events import Event, Listener, RequestFinished, TokensAdded
from rollout_engine.requests.generation import GenerationRequest, GroupState
from rollout_engine.requests.request import ProgressCallback, Request
from rollout_engine.scheduler.output import Cursor, Delta
from rollout_engine.scheduler.sequence import Sequence, unpack_logprobs
from rollout_engine.tokenization.detokenizer import Detokenizer
from rollout_engine.validation import integer


class _Piece(NamedTuple):
    reader: "_Reader"
    delta: Delta
    rollout: Rollout | None  # with the last piece


class _Reader:
    """Follows one sequence. The stepping thread calls `read`, and the consumer calls `to_event`."""

    def __init__(self, prompt_index: int, state: GroupState, sequence: Sequence) -> None:
        self._prompt_index, self._state, self._sequence = prompt_index, state, sequence
        self._cursor = Cursor.at_end(sequence)
        self._detokenizer: Detokenizer | None = None
        self._characters_sent = 0

    def read(self, version: int) -> _Piece:
        sequence = self._sequence
        delta, self._cursor = Delta.since(self._cursor, sequence), Cursor.at_end(sequence)
        rollout = self._state.build_rollout(sequence, version) if delta.finish_reason else None
        return _Piece(self, delta, rollout)

    def to_event(self, delta: Delta, rollout: Rollout | None) -> StreamEvent:
        sampled, raw, tempered = unpack_logprobs(delta.packed_logprobs).tolist()
        return StreamEvent(
            prompt_index=self._prompt_index,
            index=self._sequence.index,
            token_ids=delta.tokens,
            logprobs=sampled,
            raw_logprobs=raw,
            tempered_logprobs=tempered,
            top_logprobs=delta.details.get("top_logprobs"),
            text=self._new_text(delta.tokens, rollout),
            finish_reason=delta.finish_reason,
            rollout=rollout,
        )

    def _new_text(self, tokens: list[int], rollout: Rollout | None) -> str | None:
        setup = self._state.setup
        if setup.vocabulary.tokenizer is None:
            return None
        if rollout:
            return (rollout.text or "")[self._characters_sent :]
        if not self._detokenizer:
            before = chain(self._state.prompt.tolist(), setup.params.prefix)
            self._detokenizer = Detokenizer(setup.vocabulary, before)
            # The final text is cut before a stop string, so what may be the start of one waits.
            self._held_back = max(map(len, setup.params.stop), default=1) - 1
        self._detokenizer.extend(tokens)
        text, start = self._detokenizer.settled_text, self._characters_sent
        self._characters_sent = max(start, len(text) - self._held_back)
        return text[start : self._characters_sent]


class StreamBuffer:
    """Listens to a stream's requests, and keeps their deltas until the consumer takes them.

    Each prompt is a request of its own, so that it can be aborted alone.
    """

    def __init__(self, core: EngineCore, progress: ProgressCallback | None) -> None:
        check_callback("progress", progress)
        self._core, self._progress = core, progress
        self._rollouts = self._finished = self._tokens = 0
        self.requests: list[GenerationRequest] = []
        self.closed = False
        self.waiters: deque[Future[None]] = deque()  # of async consumers, for the next piece
        self._readers: dict[Sequence, _Reader] = {}  # of those whose last piece is still to come
        self._pieces: deque[_Piece | BaseException | None] = deque()  # None is the end

    @property
    def empty(self) -> bool:
        return not self._pieces

    def open(
        self, states: list[GroupState], add: Callable[[Request[Any], Listener, bool], None]
    ) -> None:
        for prompt_index, state in enumerate(states):
            self.requests.append(GenerationRequest([state]))
            self._readers |= {s: _Reader(prompt_index, state, s) for s in state.sequences}
        self._rollouts = len(self._readers)
        for request in self.requests:
            add(request, self._on_event, True)
        if not states:
            self._put(None)
        if self.closed:  # before it had any request to abandon
            self.abandon()

    def fail(self, error: BaseException) -> None:
        self._put(error)
        self._core.abandoned += self.requests

    def abort(self, prompt_index: int) -> None:
        """The caller holds the engine's lock."""
        index = integer("prompt_index", prompt_index, 0, len(self.requests) - 1)
        self._core.abort(self.requests[index])

    def abandon(self) -> None:
        """From any thread, without the lock."""
        self.closed = True
        self._core.abandoned += [request for request in self.requests if not request.finished]
        self._wake_consumers()

    def take(self) -> StreamEvent | None:
        """None at the end. It must be closed, or not be empty."""
        piece = None if self.closed else self._pieces.popleft()
        if isinstance(piece, _Piece):
            self._finished += piece.rollout is not None
            self._tokens += len(piece.delta.tokens)
            if self._progress:
                self._progress(Progress(self._finished, self._rollouts, self._tokens))
            return piece.reader.to_event(piece.delta, piece.rollout)
        self.closed = True
        if piece:
            raise piece
        return None

    def _on_event(self, event: Event) -> None:
        if self.closed or not self._readers:
            return
        if isinstance(event, TokensAdded):
            self._read(event.sequences)
        elif isinstance(event, RequestFinished) and event.request.error:
            self._readers.clear()
            self.fail(event.request.error)
        elif isinstance(
            event, RequestFinished
        ):  # an abort or a prefix ends sequences without a step
            self._read(event.request.sequences())

    def _read(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            if reader := self._readers.get(sequence):
                self._pieces.append(reader.read(self._core.version))
                if sequence.finish_reason:
                    del self._readers[sequence]
        if not self._readers:
            self._pieces.append(None)
        self._wake_consumers()

    def _wake_consumers(self) -> None:
        with suppress(IndexError):
            while True:
                resolve(self.waiters.popleft(), None)

    def _put(self, piece: BaseException | None) -> None:
        self._pieces.append(piece)
        self._wake_consumers()


class Stream:
    """The events of one call of `RolloutEngine.stream`. Leaving a loop over it aborts the rest."""

    def __init__(
        self,
        core: EngineCore,
        make_groups: Callable[[], list[GroupState]],
        progress: ProgressCallback | None,
    ) -> None:
        self._core, self._buffer = core, StreamBuffer(core, progress)
        self._finalizer = weakref.finalize(self, _abandon, self._buffer, core)
        self._finalizer.atexit = False
        try:
            with core.lock.hold():
                self._buffer.open(make_groups(), core.add)
        except BaseException:
            self.close()
            raise

    def __iter__(self) -> Generator[StreamEvent, None, None]:
        with self:
            while event := self._next_event():
                yield event

    def __next__(self) -> StreamEvent:
        if event := self._next_event():
            return event
        raise StopIteration

    def abort(self, prompt_index: int) -> None:
        """Ends this prompt's rollouts with what they have. Their last events still come."""
        with self._core.lock.hold():
            self._buffer.abort(prompt_index)

    def close(self) -> None:
        """Aborts the rest. No more events come."""
        self._finalizer()

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _next_event(self) -> StreamEvent | None:
        buffer = self._buffer
        try:
            while buffer.empty and not buffer.closed:
                with self._core.lock.hold():
                    if buffer.empty and not buffer.closed:  # another thread may have stepped
                        self._core.step()
            return buffer.take()
        except BaseException:  # an event may be lost, so no later one may come
            self.close()
            raise


def _abandon(buffer: StreamBuffer, core: EngineCore) -> None:
    buffer.abandon()
    core.lock.run_if_free(core.drop_abandoned)  # or else the next step does


class AsyncStream:
    """`Stream` for `AsyncRolloutEngine`. The engine goes on generating while events wait here."""

    def __init__(
        self,
        core: EngineCore,
        thread: EngineThread,
        make_groups: Callable[[], list[GroupState]],
        progress: ProgressCallback | None,
    ) -> None:
        self._core, self._thread, self._buffer = core, thread, StreamBuffer(core, progress)
        thread.call(partial(_open_on_thread, self._buffer, core, thread, make_groups))
        self._finalizer = weakref.finalize(self, _abandon, self._buffer, core)
        self._finalizer.atexit = False

    def __aiter__(self) -> AsyncIterator[StreamEvent]:
        return _AsyncLoop(self, self._finalizer)

    async def __anext__(self) -> StreamEvent:
        if event := await self._next_event():
            return event
        raise StopAsyncIteration

    def ready(self, limit: int) -> list[StreamEvent]:
        """Up to `limit` of the next events, without waiting for any."""
        events: list[StreamEvent] = []
        while len(events) < limit and not self._buffer.empty and (event := self._buffer.take()):
            events.append(event)
        return events

    async def abort(self, prompt_index: int) -> None:
        def command() -> None:
            with self._core.lock.hold():
                self._buffer.abort(prompt_index)

        await asyncio.wrap_future(self._thread.call(command))

    async def aclose(self) -> None:
        """Aborts the rest, and returns when its pages are free."""
        self._finalizer()
        await asyncio.wrap_future(self._thread.call(self._thread.drop_abandoned))

    async def __aenter__(self) -> "AsyncStream":
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def _next_event(self) -> StreamEvent | None:
        buffer = self._buffer
        while buffer.empty and not buffer.closed:
            woken: Future[None] = Future()
            buffer.waiters.append(woken)
            if buffer.empty and not buffer.closed:  # a piece may have come before that line
                await asyncio.wrap_future(woken)
        return buffer.take()


class _AsyncLoop:
    """What `async for` holds. An async generator would be closed only when the event loop idles."""

    def __init__(self, stream: AsyncStream, abandon: Callable[[], object]) -> None:
        self._stream, self.aclose = stream, stream.aclose
        weakref.finalize(self, abandon).atexit = False

    def __aiter__(self) -> "_AsyncLoop":
        return self

    async def __anext__(self) -> StreamEvent:
        return await anext(self._stream)


def _open_on_thread(
    buffer: StreamBuffer,
    core: EngineCore,
    thread: EngineThread,
    make_groups: Callable[[], list[GroupState]],
) -> None:
    try:
        with core.lock.hold():
            buffer.open(make_groups(), thread.add_awaited)
    except BaseException as error:
        buffer.fail(error)
