"""OpenAI's `/v1/chat/completions`, with vLLM's additions."""

import json
import random
import string
from dataclasses import dataclass
from typing import Any

from fastapi import APIRouter, Request, Response

from rollout_engine.config import CONSTRAINTS, MAX_TOP_LOGPROBS
from rollout_engine.errors import ArgumentError
from rollout_engine.outputs import Group, Rollout, StreamEvent
from rollout_engine.server.chat_fields import call_schema, take_chat, take_tool_choice
from rollout_engine.server.errors import ApiError, bad_field
from rollout_engine.server.exchange import Exchange, Json
from rollout_engine.server.fields import Fields, read_fields
from rollout_engine.server.generation import Call
from rollout_engine.server.logprobs import Scored
from rollout_engine.server.metrics import finish_reason
from rollout_engine.server.sampling_fields import MAX_TOKENS, Sampling
from rollout_engine.server.service import Service, service_of
from rollout_engine.tokenization.responses import Reply, ReplyStream
from rollout_engine.validation import boolean, integer

router = APIRouter()

# Each with the values that ask for nothing.
_REFUSED: dict[str, tuple[Any, ...]] = {
    "echo": (False,),
    "include_reasoning": (True,),
    "functions": ([],),
    "function_call": ("none",),
    "modalities": (["text"],),
    "audio": (),
    "moderation": (),
    "web_search_options": (),
    "store": (False,),
    "service_tier": ("auto", "default"),
    "verbosity": ("medium",),
}
_LABELS = ("metadata", "safety_identifier", "prompt_cache_key")
_SPEED_HINTS = ("prediction", "prompt_cache_options", "prompt_cache_retention")
_ROLE = {"role": "assistant"}
_REMEDY = "start the server with --response-template, or send tool_choice 'none' or 'required'"


@router.post("/v1/chat/completions")
async def chat_completions(request: Request) -> Response:
    return await Chat(service_of(request), await read_fields(request)).respond(request)


@dataclass
class _Choice:
    """What is kept from one chunk of a choice to the next."""

    parser: ReplyStream | None
    tool_calls: int = 0


class Chat(Exchange):
    id_prefix, answer_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, fields: Fields) -> None:
        self._chat, self._media = take_chat(fields)
        fields.refuse("add_generation_prompt", not self._chat["continue_final_message"])
        for name, neutral in _REFUSED.items():
            fields.refuse(name, *neutral)
        fields.ignore(*_LABELS, *_SPEED_HINTS)
        self._logprobs = fields.take("logprobs", boolean)
        top_logprobs = fields.take("top_logprobs", integer, 0, MAX_TOP_LOGPROBS)
        if top_logprobs and not self._logprobs:
            raise bad_field("top_logprobs", "needs logprobs to be true")
        older = fields.take("max_tokens", integer, 0, MAX_TOKENS)
        max_tokens = fields.take("max_completion_tokens", integer, 0, MAX_TOKENS, default=older)
        sampling = Sampling(fields)
        sampling.set("top_logprobs", top_logprobs)

        self._several_calls = fields.take("parallel_tool_calls", boolean, default=True)
        tool_choice = take_tool_choice(fields, self._chat["tools"] or [])
        constrained = any(name in sampling.keywords for name in CONSTRAINTS)
        if constrained and tool_choice != "none":
            reason = "must be 'none' beside response_format or structured_outputs"
            raise bad_field("tool_choice", f"{reason}, which leave no room for a call")
        self._forces_call = isinstance(tool_choice, list)
        if isinstance(tool_choice, list):
            sampling.set("json_schema", call_schema(tool_choice), "tools")
        self._parsed_tools = self._chat["tools"] if tool_choice == "auto" else None
        is_free = not (constrained or self._forces_call)
        self._parses = bool(self._parsed_tools) or (
            is_free and service.response_parser.reads_reasoning
        )

        super().__init__(service, fields, sampling, max_tokens, prompts=1)
        if self._parses and self.params.stop and self.params.min_new_tokens:
            raise bad_field("min_tokens", "cannot be combined with stop where replies are parsed")
        self._scored_prompt: Scored | None = None
        self._choices: dict[int, _Choice] = {}

    async def prepare(self, call: Call) -> None:
        self.prompts = await call.encode([self._chat], [self._media])
        if self._parsed_tools:
            try:
                self.service.response_parser.require_tool_calls(_REMEDY)
            except ArgumentError as error:
                raise ApiError(400, str(error), param="tool_choice") from None
        if self.prompt_logprobs is not None:
            [self._scored_prompt] = await self.score_prompts(call, self.prompt_logprobs)

    def answer_fields(self, groups: list[Group]) -> Json:
        choices = []
        for index, rollout in enumerate(groups[0]):
            message, choice = self._read(index, rollout)
            for call in message.get("tool_calls", ()):
                del call["index"]
            content = message.get("content") or (None if "tool_calls" in message else "")
            choices.append(choice | {"message": _ROLE | message | {"content": content}})
        scores = self._scored_prompt and self.layouts.prompt(self._scored_prompt)
        return {"choices": choices, "prompt_logprobs": scores} | self._prompt_ids()

    def chunk_fields(self, index: int, event: StreamEvent) -> Json:
        delta, choice = self._read(index, event)
        return {"choices": [choice | {"delta": delta}]}

    def opening_chunks(self) -> list[Json]:
        """They have no token, as the openai package counts a first chunk's logprobs twice."""
        empty = {"delta": _ROLE | {"content": ""}, "logprobs": None, "finish_reason": None}
        first, *rest = ({"choices": [{"index": i} | empty]} for i in range(self.params.n))
        return [first | self._prompt_ids(), *rest]

    def _prompt_ids(self) -> Json:
        return {"prompt_token_ids": self.prompts[0].ids} if self.return_token_ids else {}

    def _read(self, index: int, tokens: Rollout | StreamEvent) -> tuple[Json, Json]:
        """What the tokens add to the choice's message, and the choice's other fields."""
        message: Json = {}
        if index not in self._choices:
            self._choices[index] = _Choice(self._new_parser())
        state = self._choices[index]
        reply = self._reply(state, tokens)
        if reply.content:
            message["content"] = reply.content
        if reply.reasoning:  # vLLM has renamed it, and clients read either
            message["reasoning"] = message["reasoning_content"] = reply.reasoning
        for call in reply.tool_calls:
            if self._several_calls or not state.tool_calls:
                message.setdefault("tool_calls", []).append(_as_sent(call, state.tool_calls))
                state.tool_calls += 1
        reason = finish_reason(tokens)
        choice = {
            "index": index,
            "logprobs": self.layouts.chat(self.scored(tokens)) if self._logprobs else None,
            "finish_reason": "tool_calls" if state.tool_calls and reason == "stop" else reason,
        }
        return message, choice | ({"token_ids": tokens.token_ids} if self.return_token_ids else {})

    def _new_parser(self) -> ReplyStream | None:
        if not self._parses:
            return None
        parser = self.service.response_parser
        return parser.stream(self.prompts[0].ids, self._parsed_tools, self.params.stop)

    def _reply(self, state: _Choice, tokens: Rollout | StreamEvent) -> Reply:
        if state.parser:
            reply = state.parser.feed(tokens.token_ids)
            return reply + state.parser.finish() if tokens.finish_reason else reply
        if not self._forces_call:
            return Reply(tokens.text or "")
        rollout = tokens if isinstance(tokens, Rollout) else tokens.rollout
        return _forced_call(rollout.text or "") if rollout else Reply()


def _forced_call(text: str) -> Reply:
    try:
        return Reply(tool_calls=[{"function": json.loads(text)}])
    except (ValueError, RecursionError):  # a limit has cut it short
        return Reply(text)


def _as_sent(call: Json, index: int) -> Json:
    function = call["function"]
    arguments = json.dumps(function["arguments"], ensure_ascii=False)
    # Mistral's templates take only ids of nine letters and digits.
    new_id = "".join(random.SystemRandom().choices(string.ascii_letters + string.digits, k=9))
    return {
        "index": index,
        "id": call.get("id") or new_id,
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }
