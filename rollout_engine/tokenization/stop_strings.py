"""Finds the token that completes a stop string."""

from collections.abc import Sequence
from itertools import islice, product
from os.path import commonprefix

from rollout_engine.arrays import Ints
from rollout_engine.errors import ArgumentError
from rollout_engine.tokenization.detokenizer import (
    CONTINUATION_BYTES,
    INCOMPLETE,
    context_of,
    continuation,
)
from rollout_engine.tokenization.vocabulary import Vocabulary

# Beyond a stop string's own bytes: the start of a window may cut a character or lose a space.
_MARGIN_TOKENS = 8


class StopStrings:
    """Stateless, so it gives the same answer for a rollout that was resumed or preempted."""

    def __init__(self, stops: Sequence[str], vocabulary: Vocabulary) -> None:
        if vocabulary.tokenizer is None:
            raise ArgumentError("stop needs a tokenizer, and this engine has none")
        for stop, special in product(stops, vocabulary.special_ids):
            if special in stop and special != stop:
                raise ArgumentError(
                    f"stop {stop!r} can never match: text leaves out the special token "
                    f"{special!r}. Stop at that token alone"
                )
        self._stops, self._vocabulary = stops, vocabulary
        self._decode, self._silent = vocabulary.decode, vocabulary.silent_ids
        self._window = max(len(stop.encode(errors="replace")) for stop in stops) + _MARGIN_TOKENS
        self._last_characters = {stop[-1] for stop in stops}
        if not all(map(str.isascii, self._last_characters)):
            self._last_characters.add(INCOMPLETE)
        self._can_end: dict[int, bool] = {}

    def __call__(self, prompt: Ints, completion: list[int]) -> bool:
        token = completion[-1]
        can_end = self._can_end.get(token)
        if can_end is None:
            # Decoded twice over, as a tokenizer may drop the first leading space.
            can_end = not self._last_characters.isdisjoint(self._decode([token, token]))
            self._can_end[token] = can_end
        return can_end and self.overhang(prompt, completion) > 0

    def overhang(self, prompt: Ints, completion: list[int]) -> int:
        """Characters from the start of a stop string that the last token completes to the end."""
        if not completion or completion[-1] in self._silent:
            return 0
        spoken = (token for token in reversed(completion) if token not in self._silent)
        window, context = list(islice(spoken, self._window))[::-1], []
        if len(window) < self._window:  # it follows the prompt, in which no stop string can start
            context = context_of(self._vocabulary, prompt[::-1])
            text = continuation(self._vocabulary, context, window)
        else:
            window, text = self._whole_characters(window)
        if not any(stop in text for stop in self._stops):
            return 0
        old = len(commonprefix([text, continuation(self._vocabulary, context, window[:-1])]))
        starts = (text.find(stop, max(0, old - len(stop) + 1)) for stop in self._stops)
        return max((len(text) - start for start in starts if start >= 0), default=0)

    def _whole_characters(self, window: list[int]) -> tuple[list[int], str]:
        """Drops a cut character from the start: byte fallback would spoil all bytes after it."""
        first = self._decode(window)
        if first.startswith(INCOMPLETE):
            for start in range(1, CONTINUATION_BYTES + 1):
                if not (text := self._decode(window[start:])).startswith(INCOMPLETE):
                    return window[start:], text
        return window, first
