"""One conversation on its way: the turns that it has had, and how the next one begins."""

from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from rollout_engine.arrays import Ints
from rollout_engine.errors import ArgumentError
from rollout_engine.media import PromptMedia, overhang
from rollout_engine.methods.conversations.options import Respond
from rollout_engine.methods.conversations.transcript import Transcript
from rollout_engine.outputs import Chat, Conversation, ConversationFinishReason
from rollout_engine.requests.generation import GroupState
from rollout_engine.scheduler.sequence import Sequence
from rollout_engine.tokenization.chat_template import ChatOptions
from rollout_engine.tokenization.media_parts import decoded_media
from rollout_engine.tokenization.messages import Message, checked_messages
from rollout_engine.tokenization.prompts import MAX_CHARACTERS_PER_TOKEN, checked_ids
from rollout_engine.tokenization.responses import ResponseParser
from rollout_engine.tokenization.tables import plain, walk
from rollout_engine.tokenization.turns import TurnEncoder
from rollout_engine.validation import wrong_type
from rollout_engine.vision.content import Content
from rollout_engine.vision.decoding import Decoded
from rollout_engine.vision.placeholders import expanded_text, locate, prompt_media

_numbers = count(1)


@dataclass(frozen=True)
class Opening:
    """What the conversations of one prompt share."""

    prompt_index: int
    messages: list[Message]
    chat_options: ChatOptions
    first_turn: GroupState
    respond: Respond
    max_turns: int
    max_length: int  # of a conversation with its prompt
    parser: ResponseParser
    encoder: TurnEncoder


class Response(NamedTuple):
    """A copy of what `respond` returned, since its owner may change that."""

    messages: list[Message]
    media: list[Decoded]


class ConversationState:
    """A turn is the rollout of a prompt of all the ids so far, under one seed and one index.

    Call `end_turn` when `sequence` has ended, and then `go_on` with what `respond` returned.
    """

    def __init__(self, opening: Opening, sequence: Sequence) -> None:
        self.opening, self.group, self.sequence = opening, opening.first_turn, sequence
        self.number = sequence.conversation = next(_numbers)
        self.transcript = Transcript(sequence.index, sequence.rules.details)
        self.finish_reason: ConversationFinishReason | None = None
        self.error: BaseException | None = None
        self._messages: list[Message] = []  # after the prompt's
        self._media = self.group.media  # of the turns in the transcript
        self._calls = count(1)
        # They join the conversation together with the first token of the next turn.
        self._new_messages: list[Message] = []
        self._new_ids: list[int] = []

    def end_turn(self, version: int) -> None:
        opening, rollout = self.opening, self.group.build_rollout(self.sequence, version)
        if not rollout.token_ids:  # it was aborted
            return
        context = self._new_ids or self.group.prompt.tolist()
        tools, stop = opening.chat_options.tools, self.group.setup.params.stop
        reply = opening.parser.parse(context, rollout.token_ids, tools, stop).message()
        for call in reply.get("tool_calls", ()):
            call.setdefault("id", f"call{next(self._calls):05}")  # Mistral's has nine characters
        self.transcript.add(self._new_ids, rollout)
        self._messages += [*self._new_messages, reply]
        self._media = self.group.media

    def chat(self) -> Chat:
        chat = Chat(plain(self.opening.messages + self._messages))
        chat.prompt_index, chat.rollout_index = self.opening.prompt_index, self.sequence.index
        chat.turns = self.transcript.turns.copy()
        return chat

    def go_on(self, response: Response) -> ConversationFinishReason | None:
        """Makes the next turn's `group` and `sequence`, or returns why there is none."""
        opening, last = self.opening, self.sequence
        if not (new := response.messages):
            return "stop" if last.finish_reason == "stop" else "length"
        if len(self.transcript.turns) >= opening.max_turns:
            return "max_turns"
        room = opening.max_length - last.length
        vocabulary, settings = self.group.setup.vocabulary, opening.chat_options.mm_processor_kwargs
        contents = [vocabulary.require_media().content(each, settings) for each in response.media]
        if not room or (ids := self._ids_between(new, contents, room)) is None:
            return "length"
        first, index = opening.first_turn, last.index
        prompt = np.concatenate([last.tokens(), np.array(ids, np.int32)])
        media = self._media_with(prompt, contents)
        if (budget := min(first.budget, room - len(ids) - overhang(media))) < 1:
            return "length"
        self.group = GroupState(
            first.setup, prompt, first.seed, range(index, index + 1), budget, first.lane, media
        )
        [self.sequence] = self.group.sequences
        self.sequence.conversation, self.sequence.later_turn = self.number, True
        self.sequence.routes = last.routes  # so each token keeps those that it was sampled with
        self._new_messages, self._new_ids = new, ids
        return None

    def result(self) -> Conversation:
        assert self.finish_reason
        messages = plain(self.opening.messages) + self._messages
        return self.transcript.conversation(messages, self.finish_reason, self.error, self._media)

    def _media_with(self, prompt: Ints, contents: list[Content]) -> PromptMedia | None:
        """A placeholder that the model has sampled is an ordinary token."""
        if not contents:
            return self._media
        processor = self.group.setup.vocabulary.require_media()
        new = locate(processor, prompt, contents, start=self.sequence.length)
        return prompt_media(processor, [*(self._media.items if self._media else ()), *new])

    def _ids_between(
        self, new: list[Message], contents: list[Content], room: int
    ) -> list[int] | None:
        """None if they leave no room for a token."""
        opening, setup = self.opening, self.group.setup
        characters = sum(len(value) for _, value in walk(new) if isinstance(value, str))
        if characters > MAX_CHARACTERS_PER_TOKEN * opening.max_length:  # too long to tokenise
            return None
        text = opening.encoder.text_after_reply(
            opening.messages, self._messages, new, opening.chat_options
        )
        text.encode()  # names a lone surrogate, which the tokenizer's error does not
        if contents:
            text = expanded_text(setup.vocabulary.require_media(), text, contents)
        stops = setup.params.stop if self.sequence.finish_reason == "stop" else ()
        ids = opening.encoder.encode(text, self.sequence.completion, stops)
        checked_ids("the messages", ids, setup.vocabulary)
        return ids if len(ids) < room else None


def checked_response(response: Any) -> Response:
    if (response := plain(response)) is None:
        return Response([], [])
    given = [response] if isinstance(response, dict) else response
    if not isinstance(given, list):
        raise wrong_type("what respond returns", "a list of messages, or None", response)
    messages = checked_messages(given)[0] if given else []
    if any(message["role"] == "assistant" for message in messages):
        raise ArgumentError("respond returned a message of the assistant; return only the new ones")
    return Response(messages, list(decoded_media(messages, {})))
