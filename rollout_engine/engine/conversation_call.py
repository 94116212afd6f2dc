"""One call of `generate_conversations`, which passes each conversation between engine and tools."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from rollout_engine.engine.core import EngineCore
from rollout_engine.errors import EngineStateError, warn
from rollout_engine.interrupts import interruptible
from rollout_engine.methods.conversations.options import ConversationOptions
from rollout_engine.methods.conversations.request import TurnRequest
from rollout_engine.methods.conversations.responding import Outcome, Responder
from rollout_engine.methods.conversations.state import ConversationState, Opening
from rollout_engine.outputs import (
    ConversationFinishReason,
    ConversationGroup,
    ConversationGroups,
    Progress,
)
from rollout_engine.requests.events import Event, Listener, RequestFinished
from rollout_engine.requests.generation import GroupState
from rollout_engine.requests.request import ProgressCallback, Request
from rollout_engine.scheduler.sequence import Sequence

_VERSION_REUSED = (
    "an update gave new weights a version that these conversations' tokens already have, and "
    "their tools cannot start over; give each update a new version"
)


class ConversationCall:
    """Each turn is a request, which `add` gives to the core. Callers hold the engine's lock.

    Whoever takes the steps, the caller must `advance` after each `wake`, and at the responder's
    next deadline, until there is a `result`. Then, or after any exception, it must `close`.
    """

    def __init__(
        self,
        core: EngineCore,
        add: Callable[[Request[Any], Listener], None],
        responder: Responder,
        wake: Callable[[], object],
    ) -> None:
        self._core, self._add, self._wake = core, add, wake
        self.responder = responder
        self.result: ConversationGroups | None = None
        self._error: BaseException | None = None
        self._aborted = False
        self._groups: list[list[ConversationState]] = []
        self._unfinished: dict[ConversationState, None] = {}
        self._requests: dict[Request[Any], None] = {}
        self._generating: dict[Sequence, ConversationState] = {}
        self._ended_turns: deque[ConversationState] = deque()
        self._versions: set[int] = set()  # of the turns that have ended
        self._total = self._tokens = 0

    @property
    def needs_step(self) -> bool:
        return bool(self._generating)

    def begin(
        self,
        openings: list[Opening],
        options: ConversationOptions,
        progress: ProgressCallback | None,
    ) -> None:
        self._options, self._progress = options, progress
        self._groups = [
            [ConversationState(opening, sequence) for sequence in opening.first_turn.sequences]
            for opening in openings
        ]
        states = [state for group in self._groups for state in group]
        self._unfinished, self._total = dict.fromkeys(states), len(states)
        self._generate([opening.first_turn for opening in openings], states)

    def advance(self) -> None:
        """Hands the turns that have ended to `respond`, and queues those that it has answered."""
        if self._error:
            raise self._error
        before = len(self._unfinished), self._tokens
        while self._ended_turns:
            state = self._ended_turns.popleft()
            state.end_turn(self._core.version)
            self._tokens += state.sequence.recorded
            self.responder.ask(state)
        if self._aborted:
            self.responder.cancel_all()
            for state in list(self._unfinished):
                self._finish(state, "aborted")
        for state, outcome in self.responder.outcomes(self._options):
            self._go_on(state, outcome)
        self.responder.start_queued(self._options)
        if self._progress and before != (len(self._unfinished), self._tokens):
            with interruptible():
                finished = self._total - len(self._unfinished)
                self._progress(Progress(finished, self._total, self._tokens))
        if not self._unfinished:
            self.result = ConversationGroups(map(self._build_group, self._groups))

    def abort(self) -> None:
        """Each conversation ends with what it has."""
        self._aborted = True
        for request in list(self._requests):
            self._core.abort(request)
        self._wake()

    def fail(self, error: BaseException) -> None:
        self._error = self._error or error
        self._wake()

    def on_update(self, version: int) -> None:
        if version in self._versions:
            self.fail(EngineStateError(_VERSION_REUSED))

    def close(self) -> None:
        self.responder.cancel_all()
        self.abort()
        for state in self._unfinished:
            self._core.scheduler.release_held(state.number)

    def _generate(self, groups: list[GroupState], states: list[ConversationState]) -> None:
        request = TurnRequest(groups, self._on_ended)
        self._requests[request] = None
        self._generating |= {state.sequence: state for state in states}
        self._add(request, self._on_event)

    def _on_event(self, event: Event) -> None:
        if isinstance(event, RequestFinished):
            self._requests.pop(event.request, None)
            if event.request.error:
                self.fail(event.request.error)
            else:  # an abort ends sequences without a step
                self._on_ended(event.request.sequences())

    def _on_ended(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            if state := self._generating.pop(sequence, None):
                sequence.stamp_versions(self._core.version)  # an update may come before `advance`
                self._versions.update(sequence.earlier_versions)
                self._ended_turns.append(state)
        self._wake()

    def _go_on(self, state: ConversationState, outcome: Outcome) -> None:
        if outcome.error is not None:
            self._finish(state, "timeout" if outcome.timed_out else "error", outcome.error)
            return
        try:
            reason = state.go_on(outcome.response)
        except Exception as error:  # the template or the processor refuses the response
            self._finish(state, "error", error)
            return
        if reason:
            self._finish(state, reason)
        else:
            self._generate([state.group], [state])

    def _finish(
        self,
        state: ConversationState,
        reason: ConversationFinishReason,
        error: BaseException | None = None,
    ) -> None:
        state.finish_reason, state.error = reason, error
        del self._unfinished[state]
        self._core.scheduler.release_held(state.number)

    def _build_group(self, states: list[ConversationState]) -> ConversationGroup:
        fields = states[0].opening.first_turn.group_fields(self._core.policy)
        return ConversationGroup(rollouts=[state.result() for state in states], **fields)


def warn_of_errors(groups: ConversationGroups) -> None:
    """Or a bug in `respond` would pass for a model that never uses its tools."""
    conversations = [conversation for group in groups for conversation in group]
    if errors := [each.error for each in conversations if each.error is not None]:
        warn(
            f"{len(errors)} of {len(conversations)} conversations ended because respond failed, "
            f"the first with {errors[0]!r}. Each has its cause in `error`",
            RuntimeWarning,
        )
