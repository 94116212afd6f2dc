"""Finds the token that completes a stop string."""

from collections.abc import Sequence
from itertools import islice, product
from os.path import commonprefix

from rollout_engine.errors import ArgumentError
from rollout_engine.requests.vocabulary import Vocabulary

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"  # how part of a character decodes
# Beyond a stop string's own bytes: the start of a window may cut a character or lose a space.
_MARGIN_TOKENS = 8
_CONTINUATION_BYTES = 3  # at most, in a character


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
        self._stops = stops
        self._decode = vocabulary.decode
        self._silent = set(vocabulary.special_ids.values())
        self._window = max(len(stop.encode(errors="replace")) for stop in stops) + _MARGIN_TOKENS
        self._last_characters = {stop[-1] for stop in stops}
        if not all(map(str.isascii, self._last_characters)):
            self._last_characters.add(_INCOMPLETE)
        self._can_end: dict[int, bool] = {}

    def __call__(self, completion: list[int]) -> bool:
        token = completion[-1]
        can_end = self._can_end.get(token)
        if can_end is None:
            # Decoded twice over, as a tokenizer may drop the first leading space.
            can_end = not self._last_characters.isdisjoint(self._decode([token, token]))
            self._can_end[token] = can_end
        return can_end and self.overhang(completion) > 0

    def overhang(self, completion: list[int]) -> int:
        """Characters from the start of a stop string that the last token completes to the end."""
        if not completion or completion[-1] in self._silent:
            return 0
        spoken = (token for token in reversed(completion) if token not in self._silent)
        window, text = self._whole_characters(list(islice(spoken, self._window))[::-1])
        if not any(stop in text for stop in self._stops):
            return 0
        old = len(commonprefix([text, self._decode(window[:-1])]))
        starts = (text.find(stop, max(0, old - len(stop) + 1)) for stop in self._stops)
        return max((len(text) - start for start in starts if start >= 0), default=0)

    def _whole_characters(self, window: list[int]) -> tuple[list[int], str]:
        """Drops a cut character from the start: byte fallback would spoil all bytes after it."""
        first = self._decode(window)
        if first.startswith(_INCOMPLETE) and len(window) == self._window:
            for start in range(1, _CONTINUATION_BYTES + 1):
                if not (text := self._decode(window[start:])).startswith(_INCOMPLETE):
                    return window[start:], text
        return window, first
