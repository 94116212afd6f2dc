"""The groups of one call, as work for the loop."""

from itertools import chain

from rollout_engine.outputs import Group
from rollout_engine.requests.policy import Policy
from rollout_engine.requests.request import Request
from rollout_engine.scheduling.sequence import Sequence


class Call:
    spans_updates = True

    def __init__(self, requests: list[Request]) -> None:
        self.requests = requests
        self.groups = [request.sequences for request in requests]
        self._judged = {s: r for r in requests if r.common.judge for s in r.sequences}

    def unfinished_siblings(self) -> list[list[Sequence]]:
        """The sequences to run, gathered by prompt so that a repeated one is prefilled once."""
        siblings: dict[bytes, list[Sequence]] = {}
        for request in self.requests:
            if unfinished := request.settle():
                siblings.setdefault(request.prompt.tobytes(), []).extend(unfinished)
        return list(siblings.values())

    def review(self, arrived: list[Sequence]) -> tuple[list[Sequence], list[Sequence]]:
        waiting = dict.fromkeys(self._judged[s] for s in arrived if s in self._judged)
        decided = [request for request in waiting if request.decide()]
        pruned = [sequence for request in decided for sequence in request.pruned()]
        return pruned, [sequence for request in decided for sequence in request.sequences]

    def rewind(self) -> None:
        for sequence in chain.from_iterable(self.groups):
            sequence.drop_partial_token()

    def start_over(self) -> None:
        for request in self.requests:
            request.start_over()

    def result(self, policy: Policy) -> list[Group]:
        return [request.group(policy) for request in self.requests]
