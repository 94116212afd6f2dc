"""OpenAI's `/v1/completions`, with vLLM's additions."""

from typing import Any, NamedTuple

from fastapi import APIRouter, Request, Response

from rollout_engine.config import MAX_TOP_LOGPROBS
from rollout_engine.outputs import Group, Rollout, StreamEvent
from rollout_engine.server.exchange import Exchange, Json
from rollout_engine.server.fields import Fields, read_fields
from rollout_engine.server.generation import Call
from rollout_engine.server.logprobs import Scored
from rollout_engine.server.metrics import finish_reason
from rollout_engine.server.sampling_fields import MAX_TOKENS, Sampling
from rollout_engine.server.service import Service, service_of
from rollout_engine.server.token_details import check_answer_size
from rollout_engine.tokenization.prompts import encode_text
from rollout_engine.validation import boolean, integer, wrong_type

router = APIRouter()
_DEFAULT_MAX_TOKENS = 16  # OpenAI's


@router.post("/v1/completions")
async def completions(request: Request) -> Response:
    return await Completion(service_of(request), await read_fields(request)).respond(request)


class _Echo(NamedTuple):
    text: str
    logprobs: dict[str, list[Any]]
    characters: int


class Completion(Exchange):
    id_prefix, answer_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, service: Service, fields: Fields) -> None:
        self._given = fields.require("prompt", listed_prompts)
        self._add_special_tokens = fields.take("add_special_tokens", boolean, default=True)
        self._echo = fields.take("echo", boolean)
        self._logprobs = fields.take("logprobs", integer, 0, MAX_TOP_LOGPROBS)
        max_tokens = fields.take("max_tokens", integer, 0, MAX_TOKENS, default=_DEFAULT_MAX_TOKENS)
        sampling = Sampling(fields)
        sampling.set("top_logprobs", self._logprobs, "logprobs")
        fields.refuse("best_of", sampling.keywords.get("n", 1))
        fields.refuse("suffix", "")
        fields.refuse("prompt_embeds", [])
        super().__init__(service, fields, sampling, max_tokens, len(self._given))
        self._scored_prompts: list[Scored] = []
        self._echoes: dict[int, _Echo] = {}
        self._offsets: dict[int, int] = {}  # of the next token, for each choice that has begun

    async def prepare(self, call: Call) -> None:
        prompts = self._given
        if not self._add_special_tokens:
            prompts = await self.service.generation.tokenizing(self._without_special_tokens)
        self.prompts = await call.encode(prompts)
        asked = [self.prompt_logprobs, self._logprobs if self._echo else None]
        tops = [count for count in asked if count is not None]
        repeating = {  # these put the prompt into each choice
            "echo": self._echo,
            "prompt_logprobs": self.prompt_logprobs is not None,
            "return_token_ids": self.return_token_ids,
        }
        if name := next(filter(repeating.get, repeating), None):
            check_answer_size(name, sum(tops), self.params.n * sum(map(len, self.prompts)))
        if tops:
            self._scored_prompts = await self.score_prompts(call, max(tops))

    def answer_fields(self, groups: list[Group]) -> Json:
        choices: list[Json] = []
        for prompt_index, group in enumerate(groups):
            scores = None
            if self.prompt_logprobs is not None:
                scores = self.layouts.prompt(
                    self._scored_prompts[prompt_index].likeliest(self.prompt_logprobs)
                )
            for rollout in group:
                choices.append(self._choice(len(choices), rollout) | {"prompt_logprobs": scores})
        return {"choices": choices}

    def chunk_fields(self, index: int, event: StreamEvent) -> Json:
        return {"choices": [self._choice(index, event)]}

    def entries(self, index: int, event: StreamEvent) -> int:
        entries = super().entries(index, event)
        if index not in self._offsets and (self._echo or self.return_token_ids):
            entries += len(self.prompts[event.prompt_index]) * (1 + self.params.top_logprobs)
        return entries

    def _choice(self, index: int, tokens: Rollout | StreamEvent) -> Json:
        """The whole of it, or its next part."""
        prompt_index, begins = index // self.params.n, index not in self._offsets
        prompt = self.prompts[prompt_index].ids
        echo = self._echo_of(prompt_index) if begins and self._echo else None
        offset, logprobs = self._offsets.setdefault(index, echo.characters if echo else 0), None
        if self._logprobs is not None:
            logprobs = self.layouts.completion(self.scored(tokens), offset)
            self._offsets[index] = offset + self.layouts.characters(tokens.token_ids)
            if echo:
                logprobs = {name: echo.logprobs[name] + values for name, values in logprobs.items()}
        choice = {
            "index": index,
            "text": (echo.text if echo else "") + (tokens.text or ""),
            "logprobs": logprobs,
            "finish_reason": finish_reason(tokens),
        }
        if self.return_token_ids:
            choice |= {
                "token_ids": tokens.token_ids,
                "prompt_token_ids": prompt if begins else None,
            }
        return choice

    def _echo_of(self, prompt_index: int) -> _Echo:
        """Built once, for all of a prompt's choices."""
        if prompt_index not in self._echoes:
            prompt, logprobs, characters = self.prompts[prompt_index].ids, {}, 0
            if self._logprobs is not None:
                scored = self._scored_prompts[prompt_index].likeliest(self._logprobs)
                logprobs = self.layouts.echoed(prompt, scored)
                characters = self.layouts.characters(prompt)
            self._echoes[prompt_index] = _Echo(
                self._prompt_text(prompt_index), logprobs, characters
            )
        return self._echoes[prompt_index]

    def _prompt_text(self, prompt_index: int) -> str:
        given, tokenizer = self._given[prompt_index], self.service.engine.tokenizer
        if isinstance(given, str):
            return given
        return "" if tokenizer is None else str(tokenizer.decode(given))

    def _without_special_tokens(self) -> list[Any]:
        vocabulary, context = self.service.generation.vocabulary, self.service.generation.context
        return [
            encode_text(prompt, vocabulary, context, False) if isinstance(prompt, str) else prompt
            for prompt in self._given
        ]


def listed_prompts(name: str, value: Any) -> list[Any]:
    several = isinstance(value, list) and value and isinstance(value[0], str | list)
    prompts: list[Any] = value if several else [value]
    for prompt in prompts:
        is_ids = isinstance(prompt, list) and set(map(type, prompt)) <= {int}
        if not is_ids and not isinstance(prompt, str):
            raise wrong_type(name, "a string, a list of token ids, or a list of either", value)
    return prompts
