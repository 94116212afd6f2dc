"""What the groups of one call have in common."""

from dataclasses import dataclass
from functools import cached_property
from os.path import commonprefix

from rollout_engine.pruning.judge import Judge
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
        text = self.vocabulary.decode(sequence.completion)
        if self.stop_strings and sequence.finish_reason == "stop":
            text = text[: len(text) - self.stop_strings.overhang(sequence.completion)]
        if self.prefix:
            # Decoded with the prefix, which may end inside a character or before a space.
            text = text[len(commonprefix([text, self._prefix_text])) :]
        return text

    @cached_property
    def _prefix_text(self) -> str:
        return self.vocabulary.decode(self.prefix)
