"""Finds the response template by which transformers parses a model's replies."""

import inspect
import json
from collections.abc import Mapping, Sequence
from os.path import commonprefix
from types import SimpleNamespace
from typing import Any, NamedTuple

from rollout_engine.errors import ArgumentError
from rollout_engine.tokenization.vocabulary import Vocabulary
from rollout_engine.validation import wrong_type

TOOL_CALLS = "tool_calls"
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")

# Model types with Hermes' calls in JSON, and with Qwen3-Coder's in XML.
_WIDESPREAD_FORMATS = ("qwen2", "qwen3_5")
_PROBE_CALL = {"type": "function", "function": {"name": "probe", "arguments": {"key": "a value"}}}
_PROBE_CHAT: list[dict[str, Any]] = [
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "", TOOL_CALLS: [_PROBE_CALL | {"id": "call00001"}]},
]


class _Probe(NamedTuple):
    """A prompt, and a reply to it with a tool call, as a chat template writes them."""

    prompt: str
    header: str  # with which the prompt opens the reply
    reply: str

    @classmethod
    def of(cls, tokenizer: Any) -> "_Probe":
        bare, prompt, whole = (
            _rendered(tokenizer, _PROBE_CHAT[:count], opened)
            for count, opened in ((1, False), (1, True), (2, False))
        )
        header = prompt[len(commonprefix([bare, prompt])) :].partition("<think>")[0]
        return cls(prompt, header, whole[len(commonprefix([prompt, whole])) :])


def _rendered(tokenizer: Any, messages: list[dict[str, Any]], opened: bool) -> str:
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=opened)
    except Exception:  # a template is a program, and may raise anything
        return ""
    return str(text)


class ResponseTemplate:
    """A template in transformers' format, with the tokenizer that it is for."""

    def __init__(self, tokenizer: Any, spec: Mapping[str, Any]) -> None:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        try:
            self._compiled = load_response_template(dict(spec))
        except (ValueError, TypeError) as error:
            raise ArgumentError(f"response_template is not valid: {error}") from None
        self._tokenizer = tokenizer
        self.fields: dict[str, dict[str, Any]] = spec["fields"]
        self._spec = {key: value for key, value in spec.items() if key != "defaults"}
        self.regions = load_response_template(
            self._spec | {"fields": {name: self._as_text(name) for name in self.fields}}
        )
        """Only finds where each field starts and ends, so no reply can make it raise."""
        calls_only = {name: field for name, field in self.fields.items() if name == TOOL_CALLS}
        self._calls = calls_only and load_response_template(self._spec | {"fields": calls_only})

    @classmethod
    def find(cls, vocabulary: Vocabulary, given: Any) -> "ResponseTemplate | None":
        """The given one, the tokenizer's, or one of transformers' that suits the chat template."""
        tokenizer = vocabulary.tokenizer
        if given is False:
            return None
        if given is not None and not isinstance(given, Mapping):
            raise wrong_type("response_template", "a mapping in transformers' format", given)
        if reason := why_nothing_parses(tokenizer):
            if given is not None:
                raise ArgumentError(f"response_template cannot be used: {reason}")
            return None
        if given is not None or (given := tokenizer.response_template) is not None:
            return cls(tokenizer, given)
        return cls._for_chat_template(tokenizer, vocabulary.model_type)

    @classmethod
    def _for_chat_template(cls, tokenizer: Any, model_type: str) -> "ResponseTemplate | None":
        """A fine-tuned model often has another format than its type's, so each is tried."""
        from transformers.cli.serving.utils import get_response_template

        probe, without_calls = _Probe.of(tokenizer), None
        for name in dict.fromkeys([model_type, *_WIDESPREAD_FORMATS]):
            config: Any = SimpleNamespace(model_type=name)
            if (spec := get_response_template(tokenizer, config)) is None:
                continue
            if not any(tag in str(tokenizer.chat_template) for tag in _reasoning_tags(spec)):
                # As for Qwen2.5, which reinforcement learning often teaches to write such tags.
                spec = _without(spec, REASONING_FIELDS)
            template = cls(tokenizer, spec)
            if not template._compiled.start_anchor_re.search(probe.prompt):
                if not probe.header:
                    continue
                template = cls(tokenizer, {"start_anchor": probe.header, "fields": spec["fields"]})
            elif name == model_type:
                without_calls = cls(tokenizer, _without(spec, [TOOL_CALLS]))
            if template._reads_call(probe.reply):
                return template
        return without_calls

    def tool_calls(self, text: str, tools: Sequence[Any] | None) -> list[dict[str, Any]]:
        """Those of one region with its delimiters. There are none if any is malformed."""
        try:
            message = self._tokenizer.parse_response(text, self._calls, prefix="", tools=tools)
            found = _flattened(message[TOOL_CALLS])
            # JSON's escapes can spell a lone surrogate, and Python's parser reads NaN.
            json.dumps(found, ensure_ascii=False, allow_nan=False).encode()
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
            return []
        calls = [_checked_call(call) for call in found]
        return calls if all(calls) else []

    def _reads_call(self, reply: str) -> bool:
        """Whether parsing the probe's reply gives its call back."""
        parser = self._tokenizer.get_response_parser(self.regions, prefix="")
        return any(
            self.tool_calls("".join(event["value"]), None) == [_PROBE_CALL]
            for event in parser.feed(reply) + parser.finalize()[1]
            if event["type"] == "region_close" and event["field"] == TOOL_CALLS
        )

    def _as_text(self, name: str) -> dict[str, Any]:
        """A region of tool calls gives its opening, its body and its closing."""
        field = {"content": "text", "content_args": {"strip": False}, "repeats": True}
        compiled = self._compiled.fields[name]
        if name != TOOL_CALLS:
            delimiters = ("open", "open_pattern", "close", "close_pattern")
            own = {key: value for key, value in self.fields[name].items() if key in delimiters}
            return field | own | {"transform": "{content}"}
        if compiled.open_re is None:
            raise ArgumentError(f"response_template needs an 'open' for its field {name!r}")
        # The empty group stands for the closing of a region that never closes.
        field["open_pattern"] = f"(?P<opening_text>{compiled.open_re.pattern})(?P<closing_text>)"
        if compiled.close_re is not None:
            field["close_pattern"] = f"(?P<closing_text>{compiled.close_re.pattern})"
        return field | {"transform": ["{opening_text}", "{content}", "{closing_text}"]}


def why_nothing_parses(tokenizer: Any) -> str | None:
    if tokenizer is None:
        return "this engine has no tokenizer"
    parser = getattr(tokenizer, "get_response_parser", None)
    if parser is None or "token_ids" not in inspect.signature(parser).parameters:
        return "this version of transformers cannot parse replies from their ids, as 5.27 can"
    return None if tokenizer.is_fast else "transformers parses ids only with a fast tokenizer"


def _reasoning_tags(spec: dict[str, Any]) -> list[str]:
    """A tag that is given as a pattern is listed as "", which every text has."""
    fields = (field for name, field in spec["fields"].items() if name in REASONING_FIELDS)
    return [tag if isinstance(tag := field.get("close"), str) else "" for field in fields]


def _without(spec: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return spec | {"fields": {k: field for k, field in spec["fields"].items() if k not in names}}


def _flattened(value: Any) -> list[Any]:
    if not isinstance(value, list):
        return [value]
    return [call for item in value for call in _flattened(item)]


def _checked_call(call: Any) -> dict[str, Any]:
    """Empty unless it has a name, and arguments by name."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict):
        return {}
    name, arguments = function.get("name"), function.get("arguments", {})
    if not isinstance(name, str) or not name or not isinstance(arguments, dict):
        return {}
    if "arguments" not in function and len(function) > 1:  # they are under another key
        return {}
    own_id = {"id": call["id"]} if isinstance(call.get("id"), str) else {}
    return own_id | {"type": "function", "function": {"name": name, "arguments": arguments}}
