"""Applies a tokenizer's chat template, and refuses what the template would ignore."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from jinja2 import Environment

from rollout_engine.errors import ArgumentError
from rollout_engine.tokenization.media_parts import media_parts
from rollout_engine.tokenization.messages import TOOL_ROLES, Message
from rollout_engine.tokenization.tables import is_media_part
from rollout_engine.tokenization.vocabulary import Vocabulary
from rollout_engine.validation import Checked, boolean, items, wrong_type
from rollout_engine.vision.processor import checked_settings

# They pair a tool's result with its call, which most templates do by the order of the messages.
_PAIRING_FIELDS = ("tool_call_id", "name")
_MARKER = "Marker{}OfAMessage"


@dataclass(frozen=True, kw_only=True)
class ChatOptions(Checked):
    """They mean what they do in transformers. docs/sampling.md defines each."""

    tools: Sequence[Any] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    continue_final_message: bool | None = None
    mm_processor_kwargs: Mapping[str, Any] | None = None  # as in vLLM

    def __post_init__(self) -> None:
        self._check_optional("tools", _tools)
        self._check_optional("chat_template_kwargs", _variables)
        self._check_optional("continue_final_message", boolean)
        self._check_optional("mm_processor_kwargs", checked_settings)

    def overridden_by(self, own: "ChatOptions") -> "ChatOptions":
        """What one prompt says goes before what its call says, variable by variable."""
        variables = {**(self.chat_template_kwargs or {}), **(own.chat_template_kwargs or {})}
        given = {name: value for name, value in vars(own).items() if value is not None}
        settings = {**(self.mm_processor_kwargs or {}), **(own.mm_processor_kwargs or {})}
        merged = replace(self, **given)
        return replace(merged, chat_template_kwargs=variables, mm_processor_kwargs=settings)

    def in_effect(self) -> list[str]:
        """The names of those that ask something of the template."""
        return [name for name, v in vars(self).items() if v and name != "mm_processor_kwargs"]


def _tools(name: str, value: Any) -> list[Any]:
    tools = items(name, value, MAX_TOOLS)
    for tool in tools:
        if not isinstance(tool, Mapping) and not callable(tool):
            raise wrong_type(f"each of {name}", "a JSON schema in a mapping, or a function", tool)
    return tools


def _variables(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise wrong_type(name, "a mapping from the template's variables to their values", value)
    return dict(value)


class ChatTemplate:
    """For one call, whose chats mostly have the same roles and fields.

    A chat of text alone takes the tokenizer's template if there is one, and so needs no processor.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self._tokenizer = vocabulary, vocabulary.tokenizer
        self._checked: set[object] = set()
        self._wants_parts: dict[int, bool] = {}

    def needs_processor(self, messages: list[Message]) -> bool:
        media = self._vocabulary.media
        only_there = bool(media and media.has_processor) and not self._tokenizer.chat_template
        return only_there or any(media_parts(messages))

    def encode(self, messages: list[Message], options: ChatOptions) -> list[int]:
        """For a chat that needs no processor."""
        self.check(messages, options)
        encoded = self._apply(
            messages, options, tokenize=True, return_dict=True, tokenizer_kwargs={"verbose": False}
        )
        return list(encoded["input_ids"])

    def render(
        self, messages: list[Message], options: ChatOptions, opens_a_turn: bool = True
    ) -> str:
        return str(self._apply(messages, options, opens_a_turn, tokenize=False))

    def check(self, messages: list[Message], options: ChatOptions) -> None:
        if not (owner := self._owner(messages)).chat_template:
            name = "tokenizer" if owner is self._tokenizer else "processor"
            raise ArgumentError(f"the {name} has no chat template; pass text or token ids")
        shape = (
            tuple((m["role"], *((k, type(v), bool(v)) for k, v in m.items())) for m in messages),
            tuple(options.in_effect()),
            repr(options.chat_template_kwargs),
        )
        if shape not in self._checked:
            self._check_all_is_read(messages, options)
            self._checked.add(shape)

    def _apply(
        self,
        messages: list[Message],
        options: ChatOptions,
        opens_a_turn: bool = True,
        **output: Any,
    ) -> Any:
        continued, owner = bool(options.continue_final_message), self._owner(messages)
        as_parts = self._reads_only_parts(owner)
        with _running_the_template():
            return owner.apply_chat_template(
                [_for_template(message, as_parts) for message in messages],
                tools=options.tools,
                add_generation_prompt=opens_a_turn and not continued,
                continue_final_message=continued,
                **output,
                **(options.chat_template_kwargs or {}),
            )

    def _owner(self, messages: list[Message]) -> Any:
        if self.needs_processor(messages):
            return self._vocabulary.require_media().processor
        return self._tokenizer

    def _reads_only_parts(self, owner: Any) -> bool:
        """SmolVLM's template prints nothing for content that is a string."""

        def shows(as_parts: bool) -> bool:
            message = _for_template({"role": "user", "content": _MARKER}, as_parts)
            with suppress(Exception):  # a template may refuse so short a chat
                return _MARKER in owner.apply_chat_template([message], tokenize=False)
            return False

        if (key := id(owner)) not in self._wants_parts:
            mentions_parts = "image" in str(owner.chat_template)
            self._wants_parts[key] = mentions_parts and not shows(False) and shows(True)
        return self._wants_parts[key]

    def _check_all_is_read(self, messages: list[Message], options: ChatOptions) -> None:
        template = self._owner(messages).chat_template
        with _running_the_template():
            if not isinstance(template, str):  # it has several, by name
                template = template.get("tool_use" if options.tools else "") or template["default"]
            names = _names_in(template)
        if options.tools and "tools" not in names:
            raise ArgumentError("tools are given, but the chat template never reads them")
        self._check_variables(options, names)
        options = replace(options, continue_final_message=False)
        self._check_texts(messages, options)
        for number, message in enumerate(messages):
            for field in _doubtful_fields(message, names):
                if not self._shows(messages, number, field, options):
                    raise ArgumentError(
                        f"the chat template never reads the {field!r} of message {number}; "
                        "leave it out, or put it in the message's content as text"
                    )

    def _check_variables(self, options: ChatOptions, names: frozenset[str]) -> None:
        parameters = inspect.signature(self._tokenizer.apply_chat_template).parameters
        for name in options.chat_template_kwargs or ():
            if name in ChatOptions.field_names():
                raise ArgumentError(f"{name} is a keyword of its own, not of chat_template_kwargs")
            if name == "messages" or (name in parameters and name != "documents"):
                raise ArgumentError(f"chat_template_kwargs cannot set {name!r}")
            if name not in names:
                raise ArgumentError(
                    f"chat_template_kwargs has {name!r}, but the chat template never reads it"
                )

    def _check_texts(self, messages: list[Message], options: ChatOptions) -> None:
        """Many templates skip a message whose role they do not know."""
        markers = {
            number: _MARKER.format(number)
            for number, message in enumerate(messages)
            # Some formats have no place for text beside a tool call.
            if isinstance(message.get("content"), str) and not message.get("tool_calls")
        }
        marked = [
            message | {"content": message["content"] + markers[number]}
            if number in markers
            else message
            for number, message in enumerate(messages)
        ]
        text = self._apply(marked, options, tokenize=False)
        for number, marker in markers.items():
            if marker not in text and messages[number]["content"]:
                raise ArgumentError(
                    f"the chat template leaves out message {number}, "
                    f"whose role is {messages[number]['role']!r}"
                )

    def _shows(
        self, messages: list[Message], number: int, field: str, options: ChatOptions
    ) -> bool:
        """Whether the prompt would be another without this field."""
        without = [dict(message) for message in messages]
        del without[number][field]
        without[number].setdefault("content", "")
        text = self._apply(messages, options, tokenize=False)
        try:
            return bool(self._apply(without, options, tokenize=False) != text)
        except ArgumentError:  # the template cannot do without it
            return True


def _for_template(message: Message, as_parts: bool) -> Message:
    """Without the pictures themselves, which transformers might copy."""
    content = message.get("content")
    if isinstance(content, str) and as_parts:
        return message | {"content": [{"type": "text", "text": content}]}
    if any(media_parts([message])):
        bare = [{"type": p["type"]} if is_media_part(p) else p for p in message["content"]]
        return message | {"content": bare}
    return message


def _doubtful_fields(message: Message, names: frozenset[str]) -> Iterator[str]:
    """A template that names a field may choose to drop it, as Qwen3's does earlier reasoning."""
    for field, value in message.items():
        if field == "role" or value in ("", [], {}):
            continue
        if field == "content":
            doubtful = not isinstance(value, str) and not any(media_parts([message]))
        elif field in _PAIRING_FIELDS and message["role"] in TOOL_ROLES:
            doubtful = False
        else:
            doubtful = field not in names or field == "name"  # which a tool has too
        if doubtful:
            yield field


@lru_cache(maxsize=16)
def _names_in(template: str) -> frozenset[str]:
    """Its variables, attributes and quoted keys."""
    tokens = Environment().lex(template)
    return frozenset(text.strip("'\"") for _, kind, text in tokens if kind in ("name", "string"))


@contextmanager
def _running_the_template() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a template is a program, and may raise anything
        raise ArgumentError(f"the chat template refused the messages: {error}") from error


MAX_TOOLS = 2**16
