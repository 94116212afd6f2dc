"""What the groups of one call have in common."""

from dataclasses import dataclass
from itertools import chain

from rollout_engine.pruning.judge import Judge
from rollout_engine.requests.detokenizer import context_of, continuation
from rollout_engine.requests.stop_strings import StopStrings
from rollout_engine.requests.vocabulary import Vocabulary
from rollout_engine.scheduling.sequence import Rules, Sequence


@dataclass(frozen=True, eq=False)
class Common:
    vocabulary: Vocabulary
    rules: Rules
    stop_strings: StopStrings | None
    prefix: list[int]
    judge: Judge | None
    route_shape: tuple[int, int] | None

    def text(self, sequence: Sequence) -> str | None:
        if self.vocabulary.tokenizer is None:
            return None
        completion, start = sequence.completion, sequence.prefix_length
        stem = chain(reversed(completion[:start]), sequence.prompt[::-1])
        text = continuation(self.vocabulary, context_of(self.vocabulary, stem), completion[start:])
        if self.stop_strings and sequence.finish_reason == "stop":
            overhang = self.stop_strings.overhang(sequence.prompt, completion)
            text = text[: max(0, len(text) - overhang)]  # it may start in the prefix
        return text
