"""Text, chats and ids, all to checked ids."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from rollout_engine.arrays import Ints
from rollout_engine.errors import ArgumentError, PromptWarning, warn
from rollout_engine.media import PromptMedia, overhang
from rollout_engine.tokenization.chat_template import ChatOptions, ChatTemplate
from rollout_engine.tokenization.encodings import is_encoding, unpadded
from rollout_engine.tokenization.media_parts import MEDIA_FIELDS, decoded_media, media_parts
from rollout_engine.tokenization.messages import Message, checked_messages
from rollout_engine.tokenization.tables import (
    from_arrow,
    is_media_part,
    is_missing,
    restored_tools,
    restored_variables,
    walk,
)
from rollout_engine.tokenization.vocabulary import Vocabulary
from rollout_engine.validation import is_list, wrong_type
from rollout_engine.vision.content import Content
from rollout_engine.vision.placeholders import (
    adopted,
    expanded_ids,
    expanded_text,
    locate,
    prompt_media,
)

TokenIds: TypeAlias = Sequence[int] | NDArray[Any] | Tensor | Mapping[str, Any]
Prompt: TypeAlias = str | Sequence[Mapping[str, Any]] | TokenIds

CHAT_KEYWORDS = tuple(ChatOptions.field_names())
# Text this much longer than the context is refused unread: tokenising it could take minutes.
MAX_CHARACTERS_PER_TOKEN = 64

_CLOSED = (
    "a chat ends with a message from the assistant, which was closed, so the model starts another. "
    "Pass continue_final_message=True to have it go on with that message, or False to accept this"
)
_GUESSED = (
    "a chat's tools, tool calls or variables seem to come from a table such as a Parquet file, "
    "which gives all rows the same keys in one order, and may turn 3 into 3.0. Nulls were left "
    "out, and pandas' whole numbers read as integers, but the prompt may still differ from the "
    "one that was written. To keep it exactly, store each chat as JSON text"
)


class EncodedPrompt(NamedTuple):
    ids: Ints  # with every placeholder
    media: PromptMedia | None


class PromptEncoder:
    """For the prompts of one call. `keywords` are those of CHAT_KEYWORDS that it was given."""

    def __init__(self, vocabulary: Vocabulary, context: int, keywords: Mapping[str, Any]) -> None:
        self._vocabulary, self._context = vocabulary, context
        self._options = self._checked_options(keywords)
        self._template = ChatTemplate(vocabulary)
        self._warned_of_closing = False

    def encode(self, prompt: Any, instruction: str = "") -> Ints:
        """For a caller that could not pass pictures on."""
        ids, media = self.encode_with_media(prompt, instruction)
        if media:
            raise ArgumentError("images and video are not supported here")
        return ids

    def encode_with_media(
        self, prompt: Any, instruction: str = "", scored: Sequence[int] = ()
    ) -> EncodedPrompt:
        """In a chat, `instruction` joins the last message that the model does not continue.

        A prompt's own 'media' may reach into the ids that are `scored` after it.
        """
        prompt, beside, options = self._split(prompt)
        if is_chat(prompt):
            given, options = self._chat_and_options(prompt, options)
            tokens, contents = self._encode_chat(given, options, instruction, beside)
        else:
            contents = self._contents([], beside, options)
            tokens = self._encode_text_or_ids(prompt, contents)
        if len(tokens) == 0:
            raise ArgumentError("the prompt is empty once tokenised")
        self._check_room(len(tokens))
        ids = checked_ids("the prompt", tokens, self._vocabulary)
        media: PromptMedia | None = None
        if "media" in beside:
            media = self._checked_media(beside["media"], np.append(ids, np.array(scored, np.int32)))
        elif (processor := self._vocabulary.media) and processor.has_processor:
            media = prompt_media(processor, locate(processor, ids, contents))
        self._check_room(len(ids), overhang(media))
        return EncodedPrompt(ids, media)

    def chat(self, prompt: Any) -> tuple[list[Message], ChatOptions]:
        """The messages of a chat as its template gets them, and its options."""
        prompt, _, options = self._split(prompt)
        given, options = self._chat_and_options(prompt, options)
        with _within_the_recursion_limit():
            return checked_messages(given)[0], options

    def _split(self, prompt: Any) -> tuple[Any, dict[str, Any], ChatOptions]:
        """A prompt without what concerns its media; its MEDIA_FIELDS; and the options for it."""
        if not isinstance(prompt := from_arrow(prompt), Mapping):
            return prompt, {}, self._options
        fields = {name: from_arrow(value) for name, value in prompt.items()}
        says_none = "media" in fields and is_encoding(fields)  # so any placeholder was sampled
        beside = {name: v for name in MEDIA_FIELDS if not is_missing(v := fields.pop(name, None))}
        beside = beside or ({"media": None} if says_none else {})
        if "media" in beside and (len(beside) > 1 or not is_encoding(fields)):
            raise ArgumentError("'media' goes with 'input_ids', in place of 'images' and 'videos'")
        options = self._options
        if not is_missing(settings := fields.pop("mm_processor_kwargs", None)):
            options = options.overridden_by(ChatOptions(mm_processor_kwargs=settings))
        return fields["prompt"] if fields.keys() == {"prompt"} else fields, beside, options

    def _contents(
        self, messages: list[Message], beside: Mapping[str, Any], options: ChatOptions
    ) -> list[Content]:
        """It stops at the first item that the context has no room for."""
        if any(media_parts(messages)):  # before any complaint about a picture itself
            self._vocabulary.require_media()
        contents, tokens = [], 0
        for decoded in decoded_media(messages, beside):
            processor = self._vocabulary.require_media()
            contents.append(processor.content(decoded, options.mm_processor_kwargs))
            if (tokens := tokens + len(processor.expansion(contents[-1]).ids)) >= self._context:
                raise ArgumentError(
                    f"its images and video take {tokens:,} tokens or more, which leaves no room in "
                    f"the context of {self._context} (max_model_len); mm_processor_kwargs can "
                    "make them smaller"
                )
        return contents

    def _checked_media(self, media: Any, ids: Ints) -> PromptMedia | None:
        if media is None:
            return None
        if not isinstance(media, PromptMedia):
            raise wrong_type("'media'", "the `media` of a group or a conversation", media)
        processor = self._vocabulary.require_media()
        for item in media.items:
            placeholder = processor.vision.placeholder_id(item.content.kind)
            if item.positions[-1] >= len(ids) or (ids[item.positions] != placeholder).any():
                raise ArgumentError("its input_ids lack the placeholders that its 'media' fills")
        return adopted(processor, media)

    def _check_room(self, tokens: int, further_positions: int = 0) -> None:
        if tokens + further_positions >= self._context:
            clip = f", and {further_positions:,} more positions for its video's duration,"
            raise ArgumentError(
                f"its {tokens} tokens{clip * bool(further_positions)} leave no room in the "
                f"context of {self._context} (max_model_len)"
            )

    def _encode_text_or_ids(self, prompt: Any, contents: list[Content]) -> Any:
        prompt = unpadded(prompt)
        if not isinstance(prompt, str) and not _is_ordered(prompt):
            raise wrong_type(
                "a prompt",
                "a string, a list of chat messages, token ids, "
                "or a mapping with 'messages', 'prompt' or 'input_ids'",
                prompt,
            )
        if len(prompt) == 0:
            raise ArgumentError("the prompt is empty")
        if asked := self._options.in_effect():
            form = "a string" if isinstance(prompt, str) else "token ids"
            raise ArgumentError(f"{asked[0]} applies only to chat messages, not to {form}")
        if isinstance(prompt, str):
            return self._encode_text(prompt, contents)
        if not contents:
            return prompt
        ids = checked_ids("the prompt", prompt, self._vocabulary)
        return expanded_ids(self._vocabulary.require_media(), ids, contents)

    def _encode_text(self, prompt: str, contents: list[Content]) -> Any:
        _check_text([prompt], self._context)
        if contents:
            prompt = expanded_text(self._vocabulary.require_media(), prompt, contents)
        # A chat that was rendered to text has its special tokens already.
        bos = _tokenizer(self._vocabulary).bos_token
        rendered = bool(bos) and prompt.lstrip().startswith(bos)
        return encode_text(prompt, self._vocabulary, self._context, not rendered)

    def _chat_and_options(self, prompt: Any, options: ChatOptions) -> tuple[list[Any], ChatOptions]:
        if not isinstance(prompt, Mapping):
            return list(prompt), options
        fields = dict(prompt)
        messages = fields.pop("messages")
        if not _is_ordered(messages):
            raise wrong_type("'messages'", "a list of chat messages", messages)
        if len(messages) == 0:
            raise ArgumentError("the prompt is empty")
        fields = {name: value for name, value in fields.items() if not is_missing(value)}
        for name in fields:
            if name not in CHAT_KEYWORDS:
                raise ArgumentError(
                    f"the field {name!r} beside 'messages' is not supported; "
                    f"a prompt may have {', '.join(CHAT_KEYWORDS)}, images and videos"
                )
        if isinstance(variables := fields.get("chat_template_kwargs"), Mapping):
            by_pandas = isinstance(messages, np.ndarray)
            fields["chat_template_kwargs"], guessed = restored_variables(variables, by_pandas)
            if guessed:
                self._warn_of_guess()
        return list(messages), options.overridden_by(self._checked_options(fields))

    def _checked_options(self, keywords: Mapping[str, Any]) -> ChatOptions:
        options = ChatOptions.from_keywords(keywords)
        if not options.tools:
            return options
        with _within_the_recursion_limit():
            tools, guessed = restored_tools(keywords["tools"])
        if guessed:
            self._warn_of_guess()
        return replace(options, tools=tools)

    def _encode_chat(
        self, given: list[Any], options: ChatOptions, instruction: str, beside: Mapping[str, Any]
    ) -> tuple[list[int], list[Content]]:
        _tokenizer(self._vocabulary)
        with _within_the_recursion_limit():
            messages, guessed = checked_messages(given)
            values = walk([messages, options.tools, options.chat_template_kwargs])
            _check_text([value for _, value in values if isinstance(value, str)], self._context)
        if instruction:
            _add_instruction(messages, instruction, options)
        contents = self._contents(messages, beside, options)
        if contents or self._template.needs_processor(messages):
            self._template.check(messages, options)
            ids = self._encode_text(self._template.render(messages, options), contents)
        else:
            ids = self._template.encode(messages, options)

        if guessed:
            self._warn_of_guess()
        closed = messages[-1]["role"] == "assistant" and options.continue_final_message is None
        if closed and not self._warned_of_closing:
            self._warned_of_closing = True
            warn(_CLOSED, PromptWarning)
        return ids, contents

    def _warn_of_guess(self) -> None:
        if _GUESSED not in self._vocabulary.warnings_given:
            self._vocabulary.warnings_given.add(_GUESSED)
            warn(_GUESSED, PromptWarning)


def split_chat_keywords(keywords: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of CHAT_KEYWORDS, and the others."""
    chat = {name: value for name, value in keywords.items() if name in CHAT_KEYWORDS}
    return chat, {name: value for name, value in keywords.items() if name not in chat}


def is_chat(prompt: Any) -> bool:
    prompt = from_arrow(prompt)
    if isinstance(prompt, Mapping):
        return "messages" in prompt and not is_encoding(prompt)
    if isinstance(prompt, Tensor) or not _is_ordered(prompt):
        return False
    return isinstance(next(iter(prompt), None), Mapping)


def has_media(prompt: Any) -> bool:
    """Without decoding anything."""
    if isinstance(prompt := from_arrow(prompt), Mapping):
        given: list[Any] = [prompt.get(name) for name in MEDIA_FIELDS]
        if any(len(v) if is_list(v) else not is_missing(v) for v in given):
            return True
    with _within_the_recursion_limit():
        return is_chat(prompt) and any(is_media_part(value) for _, value in walk(prompt))


def checked_ids(name: str, values: Any, vocabulary: Vocabulary) -> Ints:
    try:
        ids = np.asarray(values.tolist() if isinstance(values, Tensor) else values)
    except (TypeError, ValueError):
        raise wrong_type(name, "a flat list of integer token ids", values) from None
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise wrong_type(name, "a flat list of integer token ids", values)
    outside = ids[(ids < 0) | (ids >= vocabulary.size)]
    if len(outside):
        raise ArgumentError(
            f"token id {outside[0]} in {name} is out of range: "
            f"the vocabulary has {vocabulary.size} ids"
        )
    return ids.astype(np.int32)


def encode_text(text: str, vocabulary: Vocabulary, context: int, add_special_tokens: bool) -> Any:
    _check_text([text], context)
    encoded = _tokenizer(vocabulary)(text, add_special_tokens=add_special_tokens, verbose=False)
    return encoded["input_ids"]


@contextmanager
def _within_the_recursion_limit() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise ArgumentError("the chat is nested too deeply, or contains itself") from None


def _is_ordered(value: Any) -> bool:
    return is_list(value) and not isinstance(value, set | frozenset)


def _tokenizer(vocabulary: Vocabulary) -> Any:
    if vocabulary.tokenizer is None:
        raise ArgumentError("text needs a tokenizer, and this engine has none; pass token ids")
    return vocabulary.tokenizer


def _check_text(texts: list[str], context: int) -> None:
    if (count := sum(map(len, texts))) > (limit := MAX_CHARACTERS_PER_TOKEN * context):
        raise ArgumentError(
            f"its {count:,} characters exceed the limit of {limit:,} "
            f"({MAX_CHARACTERS_PER_TOKEN} for each token of the context of {context})"
        )
    try:
        for text in texts:
            text.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(f"the text has a lone surrogate at character {error.start}") from None


def _add_instruction(messages: list[Message], instruction: str, options: ChatOptions) -> None:
    finished = messages[:-1] if options.continue_final_message else messages
    if not finished or not isinstance(finished[-1].get("content"), str):
        raise ArgumentError("the preamble joins the last message, which must be text")
    finished[-1]["content"] += instruction
