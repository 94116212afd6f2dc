"""The texts that `generate_hogwild` shows to `watch` after every step."""

from rollout_engine.requests.detokenizer import Detokenizer
from rollout_engine.requests.request import Request
from rollout_engine.scheduling.sequence import Sequence


class WorkerTexts:
    def __init__(self, workers: Request) -> None:
        self._workers = workers
        self._completions: list[list[int]] = []

    def __call__(self) -> list[str]:
        sequences, vocabulary = self._workers.sequences, self._workers.common.vocabulary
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
            return self._running[sequence].text(sequence.completion)
        if sequence not in self._final:
            self._final[sequence] = self._workers.common.text(sequence) or ""
        return self._final[sequence]
