"""The ids between two of the model's turns, as the chat template writes them.

A template may rewrite earlier turns, and the model may have sampled other ids than the tokenizer
gives for their text. So the chat is rendered with a marker for the last reply, and only the text
after that marker is encoded.
"""

import re
import uuid
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from tokenizers import Tokenizer

from rollout_engine.errors import ArgumentError
from rollout_engine.tokenization.chat_template import ChatOptions, ChatTemplate
from rollout_engine.tokenization.messages import TOOL_ROLES, Message
from rollout_engine.tokenization.vocabulary import Vocabulary

_MARKER = f"M{uuid.uuid4().hex}"  # which no message has, and no template changes
_REPLY = f"{_MARKER}Reply"
_STAND_IN = {"role": "assistant", "content": _REPLY}
_ESCAPED = re.compile(rf"{_MARKER}T(\d+)T")
_STOP_CONTEXT_TOKENS = 8


class TurnEncoder:
    """For one call. Control tokens that a message spells out are encoded as ordinary text."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        tokenizer = self._tokenizer = vocabulary.tokenizer
        if not getattr(tokenizer, "is_fast", False):
            raise ArgumentError("conversations need a fast tokenizer, and this engine has none")
        self._vocabulary, self._template = vocabulary, ChatTemplate(vocabulary)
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
        self, prompt: list[Message], so_far: list[Message], new: list[Message], options: ChatOptions
    ) -> str:
        """From the end of the last reply's text to the start of the next reply's.

        `so_far` are the messages after the prompt, up to that reply. `new` follow it.
        """
        try:
            return self._after_marker(prompt, so_far[:-1], _STAND_IN, new, options)
        except ArgumentError:
            if new[0]["role"] not in TOOL_ROLES:
                raise
        # Some templates, such as Mistral's, take a tool's result only after a call.
        *since, reply = _with_calls([*so_far, *new])[: len(so_far)]
        marked = [
            call | {"function": call["function"] | {"arguments": {"a": _REPLY}}}
            for call in reply["tool_calls"]
        ]
        reply = {"role": "assistant", "content": "", "tool_calls": marked}
        after = self._after_marker(prompt, since, reply, new, options)
        ends = (after.find(self._spellings.get(id, _MARKER)) for id in self._vocabulary.eos_ids)
        if (end := min((place for place in ends if place >= 0), default=None)) is None:
            raise ArgumentError("the chat template writes no end token after a tool call")
        return after[end:]

    def encode(self, text: str, reply: list[int], stops: Sequence[str]) -> list[int]:
        """The ids of `text_after_reply`, less the end of the turn if the model sampled that."""
        spans = [match.span() for match in self._control.finditer(text.lstrip())]
        for ending in self._endings(reply, stops):
            splits_a_token = any(start < len(ending) < end for start, end in spans)
            if text.lstrip().startswith(ending) and not splits_a_token:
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

    def _after_marker(
        self,
        prompt: list[Message],
        since: list[Message],
        reply: Message,
        new: list[Message],
        options: ChatOptions,
    ) -> str:
        self._template.check([*prompt, reply, *new], options)
        text = self._template.render([*prompt, *since, reply, *self._escaped(new)], options)
        _, found, after = text.rpartition(_REPLY)
        if not found:
            raise ArgumentError("the chat template leaves out the assistant's last message")
        return after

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


def _with_calls(messages: list[Message]) -> list[Message]:
    """Each reply that tools answered, and that has no parsed call, gets one for each result."""
    changed = list(messages)
    for place, message in enumerate(messages):
        results = list(takewhile(lambda m: m["role"] in TOOL_ROLES, messages[place + 1 :]))
        if message["role"] == "assistant" and results and not message.get("tool_calls"):
            calls = [
                {
                    "id": result.get("tool_call_id", "call00000"),
                    "type": "function",
                    "function": {"name": result.get("name", "tool"), "arguments": {}},
                }
                for result in results
            ]
            changed[place] = {"role": "assistant", "content": "", "tool_calls": calls}
    return changed
