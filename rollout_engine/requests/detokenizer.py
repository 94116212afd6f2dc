"""The text that tokens add to those before them.

Decoding a completion alone is not enough. SentencePiece drops the space before its first word, and
the prompt may end inside a character.
"""

from collections.abc import Iterable
from os.path import commonprefix

from rollout_engine.requests.vocabulary import Vocabulary

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"  # how part of a character decodes
CONTINUATION_BYTES = 3  # at most, in a character
_CONTEXT_TOKENS = 4


def context_of(vocabulary: Vocabulary, backwards: Iterable[int]) -> list[int]:
    """The last few tokens that have text, from the start of a character. Takes the last first."""
    context: list[int] = []
    for token in map(int, backwards):
        if token not in vocabulary.silent_ids:
            context.append(token)
            if len(context) >= _CONTEXT_TOKENS and INCOMPLETE not in vocabulary.decode([token])[:1]:
                break
    return context[::-1]


def continuation(vocabulary: Vocabulary, context: list[int], tokens: list[int]) -> str:
    """What `tokens` add to the text of `context`. A character counts where it is completed."""
    whole = vocabulary.decode(context + tokens)
    if not context:
        return whole
    before = [vocabulary.decode(context)]
    if before[0].endswith(INCOMPLETE):
        # Under byte fallback, an incomplete character also spoils the whole ones before it.
        before += (vocabulary.decode(context[:-cut]) for cut in range(1, CONTINUATION_BYTES + 1))
    return whole[max(len(commonprefix([whole, text])) for text in before) :]


class Detokenizer:
    """Follows a growing completion, and decodes each token only a few times."""

    def __init__(self, vocabulary: Vocabulary, prompt: Iterable[int]) -> None:
        self._vocabulary = vocabulary
        self._context = context_of(vocabulary, reversed(list(prompt)))
        self._text = ""
        self._decoded = 0  # the tokens that `_text` stands for

    def text(self, completion: list[int]) -> str:
        new = completion[self._decoded :]
        if not new:
            return self._text
        added = continuation(self._vocabulary, self._context, new)
        if added.endswith(INCOMPLETE):
            return self._text + added
        self._context = context_of(self._vocabulary, reversed(self._context + new))
        self._text, self._decoded = self._text + added, len(completion)
        return self._text
