"""An engine's calls of `generate_conversations`, and the two loops that drive them."""

import asyncio
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from rollout_engine.engine.background_loop import background_loop
from rollout_engine.engine.conversation_call import ConversationCall, warn_of_errors
from rollout_engine.engine.core import EngineCore
from rollout_engine.engine.input_processor import InputProcessor
from rollout_engine.engine.thread import EngineThread
from rollout_engine.errors import EngineStateError
from rollout_engine.interrupts import interruptible, uninterrupted
from rollout_engine.methods.conversations.responding import Responder, responding_to
from rollout_engine.outputs import ConversationGroups
from rollout_engine.requests.arguments import check_callback
from rollout_engine.requests.events import Event, WeightsUpdated
from rollout_engine.requests.request import ProgressCallback
from rollout_engine.tokenization.prompts import Prompt

_POLL_SECONDS = 0.005  # while an update is written in place
_LONGEST_WAIT_SECONDS = 3600.0  # since no timer takes an infinite `respond_timeout`


class Arguments(NamedTuple):
    prompts: Iterable[Prompt]
    respond: Any
    keywords: dict[str, Any]
    progress: ProgressCallback | None


class Conversations:
    """A call takes the engine's lock for one step at most, so `respond` may use the engine."""

    def __init__(self, core: EngineCore, inputs: InputProcessor) -> None:
        self._core, self._inputs = core, inputs
        self.calls: dict[ConversationCall, None] = {}  # changed only with the lock

    @property
    def in_respond(self) -> bool:
        return responding_to.get() is self

    def check_outside_respond(self) -> None:
        if self.in_respond:
            raise EngineStateError("respond cannot call sleep, which would wait for its call")

    def run(self, arguments: Arguments) -> ConversationGroups:
        """Takes the steps on this thread."""
        core, woken = self._core, threading.Event()
        responder = Responder(self, background_loop, woken.set)
        call = ConversationCall(core, core.add, responder, woken.set)
        with uninterrupted():
            try:
                self._begin(call, arguments)
                while call.result is None:
                    woken.clear()
                    if seconds := self._advance(call, step=True):
                        with interruptible():
                            woken.wait(seconds)
            finally:
                self._close(call)
        warn_of_errors(call.result)
        return call.result

    async def run_on(
        self, thread: EngineThread, arguments: Arguments, own_calls: set[ConversationCall]
    ) -> ConversationGroups:
        """Leaves the steps to `thread`. The call is in `own_calls` until it is closed."""
        event_loop, woken = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # the loop has closed
                event_loop.call_soon_threadsafe(woken.set)

        responder = Responder(self, lambda: event_loop, wake)
        call = ConversationCall(self._core, thread.add_awaited, responder, wake)
        begun = thread.call(lambda: self._begin(call, arguments))
        own_calls.add(call)
        try:
            await asyncio.wrap_future(begun)
            while call.result is None:
                woken.clear()
                if seconds := await asyncio.wrap_future(thread.call(lambda: self._advance(call))):
                    timer = event_loop.call_later(seconds, woken.set)
                    await woken.wait()
                    timer.cancel()
        finally:
            closed = thread.call(lambda: self._close(call))
            own_calls.remove(call)
            await asyncio.shield(asyncio.wrap_future(closed))
        warn_of_errors(call.result)
        return call.result

    def _begin(self, call: ConversationCall, arguments: Arguments) -> None:
        prompts, respond, keywords, progress = arguments
        check_callback("progress", progress)
        with self._core.lock.hold():
            openings, options = self._inputs.conversations(prompts, respond, keywords)
            self.calls[call] = None
            self._core.lock.calls_in_flight += 1
            self._core.subscribe(self._on_event)
            call.begin(openings, options, progress)

    def _advance(self, call: ConversationCall, step: bool = False) -> float:
        """Returns how long the caller may wait for `wake`."""
        core = self._core
        with core.lock.hold():
            core.check_open()
            call.advance()
            if call.result is not None:
                return 0
            if step and call.needs_step:
                if core.model.writer:
                    return _POLL_SECONDS
                core.step()
                return 0
            deadline = call.responder.next_deadline or float("inf")
        return min(max(deadline - time.monotonic(), 0), _LONGEST_WAIT_SECONDS)

    def _close(self, call: ConversationCall) -> None:
        if call not in self.calls:  # its arguments were refused
            return
        with self._core.lock.hold(patient=True):
            del self.calls[call]
            self._core.lock.calls_in_flight -= 1
            if not self.calls:
                self._core.unsubscribe(self._on_event)
            call.close()

    def _on_event(self, event: Event) -> None:
        if isinstance(event, WeightsUpdated):
            for call in self.calls:
                call.on_update(event.version)
