"""The text that tokens add to those before them.

Decoding a completion alone is not enough. SentencePiece drops the space before its first word, and
the prompt may end inside a character.
"""

import re
from collections.abc import Iterable
from os.path import commonprefix

from rollout_engine.tokenization.vocabulary import Vocabulary

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"  # how part of a character decodes
CONTINUATION_BYTES = 3  # at most, in a character
_CONTEXT_TOKENS = 4
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_BEFORE_CLEAN_UP = re.compile(r" (n'?|'[vr]?)?$")  # transformers may yet remove this space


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
        self._unsettled: list[int] = []
        self.settled_text = ""
        """No later token can change it."""
        self.unsettled_text = ""
        self.tokens = 0

    def extend(self, tokens: list[int]) -> None:
        if not tokens:
            return
        self.tokens += len(tokens)
        self._unsettled += (token for token in tokens if token not in self._vocabulary.silent_ids)
        self.unsettled_text = continuation(self._vocabulary, self._context, self._unsettled)
        if self._unsettled and not self._may_change():
            self._context = context_of(self._vocabulary, reversed(self._context + self._unsettled))
            self.settled_text += self.unsettled_text
            self._unsettled, self.unsettled_text = [], ""

    def _may_change(self) -> bool:
        tokenizer, ending = self._vocabulary.tokenizer, self.unsettled_text[-3:]
        # Under byte fallback, one bad byte spoils the whole run of bytes that it belongs to.
        is_byte = _BYTE_TOKEN.fullmatch(tokenizer.convert_ids_to_tokens(self._unsettled[-1]) or "")
        cleans_up = tokenizer.clean_up_tokenization_spaces and _BEFORE_CLEAN_UP.search(ending)
        return bool(ending.endswith(INCOMPLETE) or is_byte or cleans_up)
