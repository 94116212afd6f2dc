"""The ids between two of the model's turns, as the chat template writes them.

A template may rewrite earlier turns, and the model may have sampled other ids than the tokenizer
gives for their text. So the chat is rendered with a marker for the last reply, and only the text
after that marker is encoded.
"""

import re
import uuid
from collections.abc import Sequence
from typing import Any

from tokenizers import Tokenizer

from rollout_engine.errors import ArgumentError
from rollout_engine.tokenization.chat_template import ChatOptions, ChatTemplate
from rollout_engine.tokenization.messages import Message
from rollout_engine.tokenization.vocabulary import Vocabulary

_MARKER = f"M{uuid.uuid4().hex}"  # which no message has, and no template changes
_STAND_IN = {"role": "assistant", "content": f"{_MARKER}Reply"}
_ESCAPED = re.compile(rf"{_MARKER}T(\d+)T")
_STOP_CONTEXT_TOKENS = 8


class TurnEncoder:
    """For one call. Control tokens that a message spells out are encoded as ordinary text."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        tokenizer = self._tokenizer = vocabulary.tokenizer
        if not getattr(tokenizer, "is_fast", False):
            raise ArgumentError("conversations need a fast tokenizer, and this engine has none")
        self._vocabulary, self._template = vocabulary, ChatTemplate(tokenizer)
        added, source = tokenizer.added_tokens_decoder, str(tokenizer.chat_template)
        self._spellings = {id: token.content for id, token in added.items()}
        self._controls = {
            token.content: id
            for id, token in added.items()
            if token.special or (token.content.strip() and token.content in source)
        }
        longest_first = sorted(self._controls, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        # The tokenizer's own switch for this would change what other threads encode meanwhile.
        backend = tokenizer.backend_tokenizer
        self._plain = Tokenizer(backend.model)
        for step in ("normalizer", "pre_tokenizer"):
            if getattr(backend, step):
                setattr(self._plain, step, getattr(backend, step))

    def text_after_reply(
        self, prompt: list[Message], since: list[Message], new: list[Message], options: ChatOptions
    ) -> str:
        """From the end of the last reply's text to the start of the next reply's.

        `since` are the messages between the prompt and that reply, and `new` those that follow it.
        """
        self._template.check([*prompt, _STAND_IN, *new], options)
        text = self._template.render([*prompt, *since, _STAND_IN, *self._escaped(new)], options)
        _, found, after = text.rpartition(_STAND_IN["content"])
        if not found:
            raise ArgumentError("the chat template leaves out the assistant's last message")
        return after

    def encode(self, text: str, reply: list[int], stops: Sequence[str]) -> list[int]:
        """The ids of `text_after_reply`, less the end of the turn if the model sampled that."""
        for ending in self._endings(reply, stops):
            if text.lstrip().startswith(ending):
                text = text.lstrip().removeprefix(ending)
                break
        if _MARKER not in text:
            return self._encode_in_place(text)
        ids: list[int] = []
        for piece in filter(None, self._control.split(text)):
            if _MARKER in piece:
                piece = _ESCAPED.sub(lambda match: self._spellings[int(match[1])], piece)
                ids += self._plain.encode(piece, add_special_tokens=False).ids
            else:
                ids += self._encode_in_place(piece)
        return ids

    def _endings(self, reply: list[int], stops: Sequence[str]) -> list[str]:
        """Texts for which the end of the reply already stands."""
        eos_ids = self._vocabulary.eos_ids
        tokens = sorted(eos_ids) if reply[-1] in eos_ids else reply[-1:]
        endings = [self._spellings[token] for token in tokens if token in self._spellings]
        for stop in stops:
            tail = self._tokenizer.decode(reply[-len(stop.encode()) - _STOP_CONTEXT_TOKENS :])
            if (start := tail.rfind(stop)) >= 0:
                endings.append(tail[start:].lstrip())
        return [ending for ending in endings if ending.strip()]

    def _encode_in_place(self, text: str) -> list[int]:
        """After a special token, since SentencePiece puts a space at the start of a text."""
        before = self._tokenizer.eos_token or ""
        encoded = self._tokenizer(before + text, add_special_tokens=False, verbose=False)
        return list(encoded["input_ids"][bool(before) :])

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._control.sub(lambda match: f"{_MARKER}T{self._controls[match[0]]}T", value)
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        return list(map(self._escaped, value)) if isinstance(value, list) else value
