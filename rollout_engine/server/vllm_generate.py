"""vLLM's token-in, token-out route."""

import base64
import io
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
from fastapi import APIRouter, Request, Response

from rollout_engine.config import MAX_TOP_LOGPROBS
from rollout_engine.outputs import Group, Rollout, StreamEvent
from rollout_engine.server.errors import bad_field
from rollout_engine.server.exchange import Exchange, Json
from rollout_engine.server.fields import Fields, read_fields
from rollout_engine.server.generation import Call
from rollout_engine.server.logprobs import finite
from rollout_engine.server.media_fields import SentMedia, take_content_parts
from rollout_engine.server.metrics import finish_reason
from rollout_engine.server.render import take_features
from rollout_engine.server.sampling_fields import MAX_TOKENS, Sampling
from rollout_engine.server.service import Service, service_of
from rollout_engine.server.settings import ServerSettings
from rollout_engine.server.token_details import has_alternatives, masks_fit, truncates
from rollout_engine.server.weight_receiver import WeightReceiver, receiver_of
from rollout_engine.validation import MAX_INT32, integer, wrong_type

router = APIRouter()

# The first four concern the text, which this route does not return, and the others vLLM's insides.
_HINTS = (
    "skip_special_tokens",
    "include_stop_str_in_output",
    "detokenize",
    "spaces_between_special_tokens",
    "output_kind",
    "skip_clone",
    "flat_logprobs",
)


@router.post("/inference/v1/generate")
async def generate(request: Request) -> Response:
    exchange = TokenGeneration(
        service_of(request), await read_fields(request), receiver_of(request)
    )
    return await exchange.respond(request)


def returns_sampling_mask(settings: ServerSettings) -> bool:
    """A trainer that gets a mask takes the log-probabilities to be normalised over it."""
    return settings.return_sampling_mask and settings.logprobs_mode == "processed_logprobs"


class TokenGeneration(Exchange):
    id_prefix, answer_object, chunk_object = "generate", "token_completion", "token_completion"

    def __init__(self, service: Service, fields: Fields, receiver: WeightReceiver) -> None:
        self._receiver = receiver
        self._given = fields.require("token_ids", _ids)
        self._media = SentMedia()
        take_content_parts(fields, self._media)
        take_features(fields, self._media)
        self._media.take_settings(fields)
        fields.refuse("output_mode", "tokens", hint="/v1/completions returns text too")
        sampling = fields.nested("sampling_params")
        sampling.ignore(*_HINTS)
        sampling.refuse("extra_args", {})
        self._logprobs = sampling.take("logprobs", integer, 0, MAX_TOP_LOGPROBS)
        prompt_logprobs = sampling.take("prompt_logprobs", integer, 0, MAX_TOP_LOGPROBS)
        self._experts_start = sampling.take(
            "routed_experts_prompt_start", integer, 0, MAX_INT32, default=0
        )
        max_tokens = sampling.take("max_tokens", integer, 1, MAX_TOKENS)
        if prompt_logprobs is not None and "stream" in fields:
            fields.refuse("stream", False, hint="prompt_logprobs cannot be streamed")
        fields.refuse("prompt_logprobs", hint="it belongs in sampling_params")
        super().__init__(service, fields, Sampling(sampling), max_tokens, prompts=1)
        self.prompt_logprobs = prompt_logprobs
        self._prompt_scores: list[Any] | None = None
        self.params = replace(
            self.params,
            top_logprobs=self._alternatives(),
            sampling_mask=truncates(self.params) and returns_sampling_mask(service.settings),
        )

    async def prepare(self, call: Call) -> None:
        self.prompts = await call.encode([self._given], [self._media])
        self._own_fields: Json = {"request_id": call.request_id}
        if self.prompt_logprobs is not None:
            (scored,) = await self.score_prompts(call, self.prompt_logprobs)
            self._prompt_scores = self.layouts.prompt(scored)

    def answer_fields(self, groups: list[Group]) -> Json:
        masks = masks_fit(groups[0])
        return self._own_fields | {
            "choices": [
                self._choice(i, each) | self._details(each, masks)
                for i, each in enumerate(groups[0])
            ],
            "prompt_logprobs": self._prompt_scores,
            "prompt_token_ids": self.prompts[0].ids if self.return_token_ids else None,
        }

    def chunk_fields(self, index: int, event: StreamEvent) -> Json:
        choice = self._choice(index, event)
        if event.rollout:
            choice |= self._details(event.rollout, masks_fit([event.rollout]))
        return self._own_fields | {"choices": [choice]}

    def entries(self, index: int, event: StreamEvent) -> int:
        entries = super().entries(index, event)
        if event.rollout and event.rollout.sampling_mask:
            entries += len(event.rollout.token_ids) * self.service.generation.vocabulary.size
        return entries

    def _alternatives(self) -> int:
        """A trainer would take values from before a truncation for the sampler's own."""
        if has_alternatives(self.params, self.service.settings.logprobs_mode):
            return self._logprobs or 0
        if (self._logprobs or 0) > 1:  # verifiers asks for 1, and reads only the sampled token
            raise bad_field(
                "sampling_params.logprobs",
                "cannot be above 1 with a truncation, a penalty or a constraint, unless the "
                "server has --logprobs-mode tempered_logprobs or raw_logprobs",
            )
        return 0

    def _choice(self, index: int, tokens: Rollout | StreamEvent) -> Json:
        logprobs = None
        if self._logprobs is not None:
            logprobs = {"content": list(map(_position, *self.scored(tokens)))}
        return {
            "index": index,
            "finish_reason": finish_reason(tokens),
            "token_ids": tokens.token_ids,
            "logprobs": logprobs,
        }

    def _details(self, rollout: Rollout, mask: bool) -> Json:
        spans, start = [], 0
        for version, tokens in groupby(rollout.versions):
            end = start + len(list(tokens))
            spans.append({"version": self._receiver.label(version), "start": start, "end": end})
            start = end
        experts = rollout.routed_experts
        return {
            "sampling_mask": list(rollout.sampling_mask or ())
            if mask and self.params.sampling_mask
            else None,
            "routed_experts": None if experts is None else _npy(experts[self._experts_start :]),
            "weight_versions": spans,
        }


def _ids(name: str, value: Any) -> list[int]:
    if not isinstance(value, list) or not set(map(type, value)) <= {int}:
        raise wrong_type(name, "a list of token ids", value)
    return value


def _position(token: int, logprob: float, top: dict[int, float]) -> Json:
    """The sampled token comes first in `top_logprobs`, and then the others by their rank."""
    own = _entry(token, logprob)
    others = [
        _entry(*pair) for pair in zip(top, finite([*top.values()]), strict=True) if pair[0] != token
    ]
    return own | {"top_logprobs": [own, *others]}


def _entry(token: int, logprob: float) -> Json:
    """Clients read `token` from vLLM before 0.32, and `token_id` from later ones."""
    return {"token": f"token_id:{token}", "token_id": token, "logprob": logprob}


def _npy(array: Any) -> str:
    np.save(file := io.BytesIO(), array, allow_pickle=False)
    return base64.b64encode(file.getvalue()).decode()
