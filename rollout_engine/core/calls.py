"""Turns the arguments of an engine's calls into jobs, for the blocking and the async engine."""

from collections.abc import Callable, Iterable
from inspect import iscoroutinefunction
from typing import Any

from rollout_engine.config import CollectOptions, SamplingParams
from rollout_engine.core.jobs import Job, ProgressCallback
from rollout_engine.core.pending import Entry
from rollout_engine.core.state import State
from rollout_engine.core.tickets import Ticket
from rollout_engine.errors import ArgumentError
from rollout_engine.interrupts import interruptible
from rollout_engine.outputs import Collected, Episode, Group
from rollout_engine.profiling import phase
from rollout_engine.requests.arguments import as_list
from rollout_engine.requests.call import Call
from rollout_engine.requests.episode_call import EpisodeCall
from rollout_engine.requests.episode_reception import EpisodeReception
from rollout_engine.requests.prompts import CHAT_KEYWORDS, Prompt, TokenIds
from rollout_engine.requests.reception import Reception
from rollout_engine.requests.request import Request
from rollout_engine.requests.score_call import ScoreCall
from rollout_engine.requests.worker_texts import WorkerTexts
from rollout_engine.validation import one_for_each, wrong_type

_OF_COLLECT = (*CollectOptions.field_names(), "data", "filter", "pruner", *CHAT_KEYWORDS)


class Calls:
    """The caller holds the turn."""

    def __init__(self, state: State, reception: Reception) -> None:
        self._state, self._reception = state, reception

    def generation(
        self, prompts: Iterable[Prompt], progress: ProgressCallback | None, sampling: dict[str, Any]
    ) -> Job[list[Group]]:
        _check_callback("progress", progress)
        self._state.check_ready()
        with phase("prompts"), interruptible():
            return Job(Call(self._receive(prompts, sampling)), progress)

    def episodes(
        self, prompts: Iterable[Prompt], progress: ProgressCallback | None, keywords: dict[str, Any]
    ) -> Job[list[Episode]]:
        _check_callback("progress", progress)
        return Job(self._episode_call(prompts, keywords), progress)

    def one_episode(
        self,
        prompt: Prompt,
        workers: int | None,
        watch: Callable[[list[str]], object] | None,
        keywords: dict[str, Any],
    ) -> Job[list[Episode]]:
        _check_callback("watch", watch)
        if keywords.get("n") not in (None, 1):
            raise ArgumentError("n must be 1 for one episode; generate_episodes makes several")
        call = self._episode_call([prompt], keywords | {"workers": workers})
        texts = WorkerTexts(call.requests[0].workers)
        return Job(call, (lambda _: watch(texts())) if watch else None)

    def step(self, taken: list[Ticket]) -> list[Group]:
        state = self._state
        state.check_open()
        if state.tickets.need_a_step:
            state.check_ready()
            state.loop.step()
        return state.tickets.take_ended(taken)

    def collect(
        self,
        prompts: Iterable[Prompt],
        groups: int | None,
        keywords: dict[str, Any],
        taken: list[Entry],
        cut_short: Callable[[], object] = lambda: False,
    ) -> Collected:
        if "workers" in keywords:
            raise ArgumentError("collect does not apply to Hogwild! episodes; use submit_hogwild")
        SamplingParams.check_names((k for k in keywords if k not in _OF_COLLECT), _OF_COLLECT)
        bounds = {name: keywords.pop(name, None) for name in CollectOptions.field_names()}
        options = CollectOptions.from_keywords(bounds | {"groups": groups})
        accepts, data = keywords.pop("filter", None), keywords.pop("data", None)
        _check_callback("filter", accepts)
        self._state.check_ready()
        with phase("prompts"), interruptible():
            listed = as_list(prompts, "prompts", "generate_group")
            data = (
                [None] * len(listed)
                if data is None
                else one_for_each("data", data, len(listed), "prompts")
            )
            entries = list(map(Entry, self._receive(listed, keywords), data))
        return self._state.collector.collect(entries, options, taken, accepts, cut_short)

    def scoring(
        self,
        prompts: Iterable[Prompt],
        completions: Iterable[TokenIds],
        temperature: float,
        chat: dict[str, Any],
    ) -> Job[list[list[float]]]:
        self._state.check_ready()
        with phase("prompts"), interruptible():
            vocabulary, capacity = self._reception.vocabulary, self._reception.capacity
            return Job(ScoreCall(prompts, completions, temperature, vocabulary, capacity, **chat))

    def _episode_call(self, prompts: Iterable[Prompt], keywords: dict[str, Any]) -> EpisodeCall:
        self._state.check_ready()
        with phase("prompts"), interruptible():
            return EpisodeCall(EpisodeReception(self._reception, keywords).receive(prompts))

    def _receive(self, prompts: Iterable[Prompt], sampling: dict[str, Any]) -> list[Request]:
        self._state.collector.prepare_lanes(lenient=sampling.get("lenience") is not None)
        return self._reception.receive(prompts, sampling)


def _check_callback(name: str, callback: Any) -> None:
    if callback is not None and (not callable(callback) or iscoroutinefunction(callback)):
        raise wrong_type(name, "callable, and not with async def", callback)
