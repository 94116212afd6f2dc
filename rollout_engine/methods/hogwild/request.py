"""Hogwild! episodes on their way, and their results."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rollout_engine.methods.hogwild.options import HogwildOptions
from rollout_engine.methods.hogwild.script import EpisodeScript
from rollout_engine.outputs import Episode, FinishReason, Pass
from rollout_engine.requests.arguments import overriding
from rollout_engine.requests.generation import GroupState
from rollout_engine.requests.request import Policy, Request
from rollout_engine.scheduler.sequence import Sequence
from rollout_engine.tokenization.detokenizer import Detokenizer


@dataclass(frozen=True)
class EpisodeState:
    host: Sequence
    script: EpisodeScript
    workers: GroupState
    conclusion: GroupState | None
    options: HogwildOptions  # with their wording filled in

    def build_episode(self, policy: Policy) -> Episode:
        iterator, passes = self.script.passes(), list[Pass]()
        drawn, writers = Counter[int](), self.script.writers
        for one in iterator:
            drawn.update(number for write in one.writes for number in write.draws)
            passes.append(one)
            if any(count > len(writers[number].completion) for number, count in drawn.items()):
                break  # it was aborted before this pass had all its tokens
        cut_short: FinishReason = "aborted" if self.host.finish_reason == "aborted" else "stop"
        for writer in writers:
            writer.finish_reason = writer.finish_reason or cut_short
        concluded = self.conclusion and self.conclusion.build_group(policy)[0]
        return Episode(
            **vars(self.workers.build_group(policy)),
            answer=iterator.answer,
            conclusion=concluded if concluded and concluded.token_ids else None,
            passes=passes,
        )


class EpisodeRequest(Request[list[Episode]]):
    def __init__(self, states: list[EpisodeState]) -> None:
        # Each is queued alone. They find their prompt's pages through the prefix index.
        super().__init__([[state.host] for state in states])
        self.states = states

    def unfinished_siblings(self) -> list[list[Sequence]]:
        return [[host] for host in self.sequences() if not host.finish_reason]

    def build_result(self, policy: Policy) -> list[Episode]:
        return [state.build_episode(policy) for state in self.states]

    def drop_partial_tokens(self) -> None:
        for state in self.states:
            for writer in state.script.writers:
                writer.drop_partial_token()
                writer.check_finished()


def in_groups(episodes: list[Episode], keywords: Mapping[str, Any]) -> list[list[Episode]]:
    size = int(overriding(keywords.get("sampling_params"), keywords).get("n") or 1)
    return [episodes[first : first + size] for first in range(0, len(episodes), size)]


class WorkerTexts:
    def __init__(self, workers: GroupState) -> None:
        self._workers = workers
        self._completions: list[list[int]] = []

    def __call__(self) -> list[str]:
        sequences, vocabulary = self._workers.sequences, self._workers.setup.vocabulary
        if vocabulary.tokenizer is None:
            return [""] * len(sequences)
        # An episode that starts over gets new lists.
        if not self._completions or self._completions[0] is not sequences[0].completion:
            self._completions = [sequence.completion for sequence in sequences]
            self._running = {s: Detokenizer(vocabulary, s.prompt) for s in sequences}
            self._final: dict[Sequence, str] = {}
        return list(map(self._text, sequences))

    def _text(self, sequence: Sequence) -> str:
        if not sequence.finish_reason:
            decoder = self._running[sequence]
            decoder.extend(sequence.completion[decoder.tokens :])
            return decoder.settled_text + decoder.unsettled_text
        if sequence not in self._final:
            self._final[sequence] = self._workers.setup.text(sequence) or ""
        return self._final[sequence]
