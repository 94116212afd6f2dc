"""Parses an assistant's reply, from its ids, into content, reasoning and tool calls."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rollout_engine.errors import ArgumentError
from rollout_engine.tokenization.detokenizer import Detokenizer
from rollout_engine.tokenization.messages import Message
from rollout_engine.tokenization.response_template import (
    REASONING_FIELDS,
    TOOL_CALLS,
    ResponseTemplate,
    why_nothing_parses,
)
from rollout_engine.tokenization.vocabulary import Vocabulary


@dataclass(frozen=True)
class Reply:
    """A whole reply, or what some tokens add to one."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    """Each is `{"type": "function", "function": {"name": str, "arguments": dict}}`."""

    def __add__(self, later: "Reply") -> "Reply":
        return Reply(
            self.content + later.content,
            self.reasoning + later.reasoning,
            self.tool_calls + later.tool_calls,
        )

    def __bool__(self) -> bool:
        return bool(self.content or self.reasoning or self.tool_calls)

    def message(self) -> Message:
        """As chat templates take it."""
        extra = {"reasoning_content": self.reasoning, TOOL_CALLS: self.tool_calls}
        present = {name: value for name, value in extra.items() if value}
        return {"role": "assistant", "content": self.content, **present}


class ResponseParser:
    """For one model. Without a response template, or given False, all of a reply is content."""

    def __init__(
        self, vocabulary: Vocabulary, response_template: Mapping[str, Any] | bool | None = None
    ) -> None:
        self._vocabulary = vocabulary
        self._template = ResponseTemplate.find(vocabulary, response_template)

    @property
    def reads_reasoning(self) -> bool:
        return self._template is not None and not {*self._template.fields}.isdisjoint(
            REASONING_FIELDS
        )

    def require_tool_calls(self, remedy: str = "pass a response_template") -> None:
        if self._template is not None and TOOL_CALLS in self._template.fields:
            return
        reason = why_nothing_parses(self._vocabulary.tokenizer) or (
            "neither the tokenizer nor transformers has a response template that reads the calls "
            "of this chat template"
        )
        raise ArgumentError(
            f"tools are given, but their calls cannot be parsed: {reason}; {remedy}"
        )

    def stream(
        self,
        prompt_ids: Sequence[int],
        tools: Sequence[Any] | None = None,
        stop: Sequence[str] = (),
    ) -> "ReplyStream":
        """Without `tools`, a tool call is content. Text ends before the first of `stop`."""
        return ReplyStream(self._vocabulary, self._template, prompt_ids, tools, stop)

    def parse(
        self,
        prompt_ids: Sequence[int],
        token_ids: Sequence[int],
        tools: Sequence[Any] | None = None,
        stop: Sequence[str] = (),
    ) -> Reply:
        stream = self.stream(prompt_ids, tools, stop)
        return stream.feed(token_ids) + stream.finish()


class ReplyStream:
    """The pieces add up to the same reply, however its tokens are divided among the calls."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        template: ResponseTemplate | None,
        prompt_ids: Sequence[int],
        tools: Sequence[Any] | None,
        stop: Sequence[str],
    ) -> None:
        self._vocabulary, self._template, self._tools = vocabulary, template, tools
        self._end: list[int] = []  # the last token so far, if it is an end token
        self._calls: list[dict[str, Any]] = []
        self._content, self._reasoning = _Text(stop), _Text(stop)
        if template is None:
            self._detokenizer = Detokenizer(vocabulary, prompt_ids)
            return
        self._parser = vocabulary.tokenizer.get_response_parser(
            template.regions, prefix=list(prompt_ids), token_ids=True
        )
        for name, spec in template.fields.items():
            if name != TOOL_CALLS:
                self._text_of(name).strips = spec.get("content_args", {}).get("strip", True)
        for event in self._parser.initial_events:  # the prompt may have begun the reply
            if event["type"] == "region_chunk" and event["text"].strip():
                self._text_of(event["field"]).begun = True

    def feed(self, token_ids: Sequence[int]) -> Reply:
        eos_ids = self._vocabulary.eos_ids
        if token_ids:
            self._end = [token_ids[-1]] if token_ids[-1] in eos_ids else []
        tokens = [token for token in token_ids if token not in eos_ids]
        if self._template is None:
            self._detokenizer.extend(tokens)
            self._content.add(self._detokenizer.settled_text)
            self._detokenizer.settled_text = ""
        else:
            self._read(self._parser.feed(tokens))
        return self._take(last=False)

    def finish(self) -> Reply:
        """What was held back, in case it began a delimiter or a character."""
        if self._template is None:
            self._content.add(self._detokenizer.unsettled_text)
        else:
            # The end token may close a field, but it is never text.
            events = self._parser.feed(self._end) + self._parser.finalize()[1]
            self._read(events, self._vocabulary.tokenizer.decode(self._end))
        return self._take(last=True)

    def _read(self, events: list[dict[str, Any]], end: str = "") -> None:
        for event in events:
            if event["field"] != TOOL_CALLS:
                self._text_of(event["field"]).add(event.get("text", "").removesuffix(end))
            elif event["type"] == "region_close":
                opening, body, closing = event["value"]
                text = opening + (body + closing if closing else body.removesuffix(end))
                # A call that the length limit cut may parse, with some of its arguments missing.
                calls = self._calls_in(text) if closing or end else []
                self._calls += calls
                self._content.add("" if calls else text.removesuffix(end))

    def _calls_in(self, text: str) -> list[dict[str, Any]]:
        assert self._template is not None
        return self._template.tool_calls(text, self._tools) if self._tools else []

    def _text_of(self, name: str) -> "_Text":
        return self._reasoning if name in REASONING_FIELDS else self._content

    def _take(self, last: bool) -> Reply:
        calls, self._calls = self._calls, []
        return Reply(self._content.take(last), self._reasoning.take(last), calls)


class _Text:
    """Holds back what may turn out to be a stop string, or the whitespace at the end."""

    def __init__(self, stop: Sequence[str]) -> None:
        self.strips = False
        self.begun = False
        self._stop = stop
        self._held = ""
        self._stopped = False

    def add(self, text: str) -> None:
        if not self._stopped:
            self._held += text

    def take(self, last: bool) -> str:
        held = self._held
        if starts := [start for stop in self._stop if (start := held.find(stop)) >= 0]:
            held, self._stopped = held[: min(starts)], True
        ready = held if last or self._stopped else held[: self._start_of_possible_stop(held)]
        if self.strips:
            ready = ready.rstrip()
        self._held = held[len(ready) :]
        if self.strips and not self.begun:
            ready = ready.lstrip()
        self.begun |= bool(ready)
        return ready

    def _start_of_possible_stop(self, text: str) -> int:
        longest = max(map(len, self._stop), default=0)
        for start in range(max(0, len(text) - longest), len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stop):
                return start
        return len(text)
