"""Checks the chats of a call, and makes what each prompt's conversations share."""

from collections.abc import Mapping
from typing import Any

from rollout_engine.errors import ArgumentError, about_prompt
from rollout_engine.methods.conversations.options import (
    ConversationOptions,
    respond_for_each,
    unsupported,
)
from rollout_engine.methods.conversations.state import Opening
from rollout_engine.requests.arguments import Capacity
from rollout_engine.requests.generation import GroupState
from rollout_engine.tokenization.chat_template import ChatOptions
from rollout_engine.tokenization.messages import Message
from rollout_engine.tokenization.prompts import PromptEncoder, is_chat, split_chat_keywords
from rollout_engine.tokenization.responses import ResponseParser
from rollout_engine.tokenization.turns import TurnEncoder
from rollout_engine.tokenization.vocabulary import Vocabulary

_REMEDY = "pass a response_template, or response_template=False to read the calls from the text"


class ConversationInputs:
    def __init__(
        self,
        vocabulary: Vocabulary,
        capacity: Capacity,
        prompts: list[Any],
        respond: Any,
        options: ConversationOptions,
        keywords: Mapping[str, Any],
    ) -> None:
        self._options = options
        self._longest = capacity.limits.longest_sequence(capacity.context)
        self._responds = respond_for_each(respond, len(prompts))
        self._encoder = TurnEncoder(vocabulary)
        self._parser = ResponseParser(vocabulary, options.response_template)
        encoder = PromptEncoder(vocabulary, capacity.context, split_chat_keywords(keywords)[0])
        self._chats = [_chat(index, prompt, encoder) for index, prompt in enumerate(prompts)]
        if options.response_template is not False and any(own.tools for _, own in self._chats):
            self._parser.require_tool_calls(_REMEDY)

    def openings(self, first_turns: list[GroupState]) -> list[Opening]:
        options = self._options
        return [
            Opening(
                index,
                *self._chats[index],
                first,
                self._responds[index],
                options.max_turns,
                min(self._longest, len(first.prompt) + options.max_conversation_tokens),
                self._parser,
                self._encoder,
            )
            for index, first in enumerate(first_turns)
        ]


def _chat(index: int, prompt: Any, encoder: PromptEncoder) -> tuple[list[Message], ChatOptions]:
    with about_prompt(index):
        if not is_chat(prompt):
            raise ArgumentError("a conversation begins with a list of chat messages")
        messages, options = encoder.chat(prompt)
        if options.continue_final_message:
            raise unsupported("continue_final_message")
        return messages, options
