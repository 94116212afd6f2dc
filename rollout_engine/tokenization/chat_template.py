"""Applies a tokenizer's chat template, and refuses what the template would ignore."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from jinja2 import Environment

from rollout_engine.errors import ArgumentError
from rollout_engine.tokenization.messages import TOOL_ROLES, Message
from rollout_engine.validation import Checked, boolean, items, wrong_type

# They pair a tool's result with its call, which most templates do by the order of the messages.
_PAIRING_FIELDS = ("tool_call_id", "name")
_MARKER = "Marker{}OfAMessage"


@dataclass(frozen=True, kw_only=True)
class ChatOptions(Checked):
    """They mean what they do in transformers. docs/sampling.md defines each."""

    tools: Sequence[Any] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    continue_final_message: bool | None = None

    def __post_init__(self) -> None:
        self._check_optional("tools", _tools)
        self._check_optional("chat_template_kwargs", _variables)
        self._check_optional("continue_final_message", boolean)

    def overridden_by(self, own: "ChatOptions") -> "ChatOptions":
        """What one prompt says goes before what its call says, variable by variable."""
        variables = {**(self.chat_template_kwargs or {}), **(own.chat_template_kwargs or {})}
        given = {name: value for name, value in vars(own).items() if value is not None}
        return replace(replace(self, **given), chat_template_kwargs=variables)

    def in_effect(self) -> list[str]:
        """The names of those that ask for something."""
        return [name for name, value in vars(self).items() if value]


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
    """For one call, whose chats mostly have the same roles and fields."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._checked: set[object] = set()

    def encode(self, messages: list[Message], options: ChatOptions) -> list[int]:
        self.check(messages, options)
        encoded = self._apply(
            messages, options, tokenize=True, return_dict=True, tokenizer_kwargs={"verbose": False}
        )
        return list(encoded["input_ids"])

    def render(self, messages: list[Message], options: ChatOptions) -> str:
        return str(self._apply(messages, options, tokenize=False))

    def check(self, messages: list[Message], options: ChatOptions) -> None:
        if not self._tokenizer.chat_template:
            raise ArgumentError("the tokenizer has no chat template; pass text or token ids")
        shape = (
            tuple((m["role"], *((k, type(v), bool(v)) for k, v in m.items())) for m in messages),
            tuple(options.in_effect()),
            repr(options.chat_template_kwargs),
        )
        if shape not in self._checked:
            self._check_all_is_read(messages, options)
            self._checked.add(shape)

    def _apply(self, messages: list[Message], options: ChatOptions, **output: Any) -> Any:
        continued = bool(options.continue_final_message)
        with _running_the_template():
            return self._tokenizer.apply_chat_template(
                messages,
                tools=options.tools,
                add_generation_prompt=not continued,
                continue_final_message=continued,
                **output,
                **(options.chat_template_kwargs or {}),
            )

    def _check_all_is_read(self, messages: list[Message], options: ChatOptions) -> None:
        with _running_the_template():
            names = _names_in(self._tokenizer.get_chat_template(tools=options.tools))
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


def _doubtful_fields(message: Message, names: frozenset[str]) -> Iterator[str]:
    """A template that names a field may choose to drop it, as Qwen3's does earlier reasoning."""
    for field, value in message.items():
        if field == "role" or value in ("", [], {}):
            continue
        if field == "content":
            doubtful = not isinstance(value, str)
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
