"""One call for Hogwild! episodes, as work for the loop."""

from collections import Counter
from dataclasses import dataclass

from rollout_engine.hogwild.options import HogwildOptions
from rollout_engine.hogwild.team import Team
from rollout_engine.outputs import Episode, FinishReason, Pass
from rollout_engine.requests.policy import Policy
from rollout_engine.requests.request import Request
from rollout_engine.scheduling.sequence import Sequence


@dataclass(frozen=True)
class EpisodeRequest:
    host: Sequence
    team: Team
    workers: Request
    conclusion: Request | None
    options: HogwildOptions  # with their wording filled in

    def episode(self, policy: Policy) -> Episode:
        performance, passes = self.team.passes(), list[Pass]()
        drawn, writers = Counter[int](), self.team.writers
        for one in performance:
            drawn.update(number for write in one.writes for number in write.draws)
            passes.append(one)
            if any(count > len(writers[number].completion) for number, count in drawn.items()):
                break  # it was aborted before this pass had all its tokens
        cut_short: FinishReason = "aborted" if self.host.finish_reason == "aborted" else "stop"
        for writer in writers:
            writer.finish_reason = writer.finish_reason or cut_short
        concluded = self.conclusion and self.conclusion.group(policy)[0]
        return Episode(
            **vars(self.workers.group(policy)),
            answer=performance.answer,
            conclusion=concluded if concluded and concluded.token_ids else None,
            passes=passes,
        )


class EpisodeCall:
    spans_updates = True

    def __init__(self, requests: list[EpisodeRequest]) -> None:
        self.requests = requests
        # Each alone: they find their prompt's pages through the prefix index.
        self.groups = [[request.host] for request in requests]

    def unfinished_siblings(self) -> list[list[Sequence]]:
        return [[host] for [host] in self.groups if not host.finish_reason]

    def review(self, arrived: list[Sequence]) -> tuple[list[Sequence], list[Sequence]]:
        return [], []

    def rewind(self) -> None:
        for request in self.requests:
            for writer in request.team.writers:
                writer.drop_partial_token()
                writer.check_finished()

    def start_over(self) -> None:
        """Goes back to before the first token. The scheduler must be reset before the next step."""
        for request in self.requests:
            for sequence in (request.host, *request.team.writers):
                sequence.start_over()

    def result(self, policy: Policy) -> list[Episode]:
        return [request.episode(policy) for request in self.requests]


def in_groups(episodes: list[Episode], n: int | None) -> list[list[Episode]]:
    size = int(n or 1)
    return [episodes[first : first + size] for first in range(0, len(episodes), size)]
