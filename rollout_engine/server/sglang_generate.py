"""SGLang's `/generate`."""

import base64
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, chain
from typing import Any

import numpy as np
from fastapi import APIRouter, Request, Response

from rollout_engine.config import MAX_TOP_LOGPROBS, SamplingParams
from rollout_engine.outputs import Rollout
from rollout_engine.server.completions import listed_prompts
from rollout_engine.server.errors import bad_field
from rollout_engine.server.exchange import Json
from rollout_engine.server.fields import Fields, read_fields, text
from rollout_engine.server.generation import Call, empty_groups
from rollout_engine.server.logprobs import Scored, finite
from rollout_engine.server.media_fields import take_sglang_media
from rollout_engine.server.prompt_scores import score_prompts
from rollout_engine.server.prompts import ServedPrompt
from rollout_engine.server.responses import choices_response, json_response, until_disconnected
from rollout_engine.server.rollout_text import final_stop, rollout_text
from rollout_engine.server.sampling_fields import MAX_TOKENS, Sampling
from rollout_engine.server.service import Service, service_of
from rollout_engine.server.token_details import (
    check_answer_size,
    has_alternatives,
    masks_fit,
    most_new_tokens,
    truncates,
)
from rollout_engine.server.weight_receiver import WeightReceiver, receiver_of
from rollout_engine.validation import MAX_INT32, boolean, integer

router = APIRouter()

_DEFAULT_MAX_NEW_TOKENS = 128  # SGLang's
_OWN_NAMES = {
    "sampling_seed": "seed",
    **{name: name for name in ("min_new_tokens", "json_schema", "regex")},
}
# Each with the values that ask for nothing.
_REFUSED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("audio_data", "token_ids_logprob"), ([],)),
    **dict.fromkeys(("input_embeds", "custom_logit_processor", "session_params"), ()),
    **dict.fromkeys(("stream", "return_hidden_states", "return_text_in_logprobs"), (False,)),
    **dict.fromkeys(("return_sampling_mask", "return_entropy"), (False,)),
    "priority": (0,),
}


@router.post("/generate")
async def generate(request: Request) -> Response:
    exchange = _Generate(service_of(request), await read_fields(request), receiver_of(request))
    return await until_disconnected(request.receive, exchange.answer())


class _Generate:
    _params: SamplingParams
    _mode: str

    def __init__(self, service: Service, fields: Fields, receiver: WeightReceiver) -> None:
        self._service, self._receiver = service, receiver
        for name, neutral in _REFUSED.items():
            fields.refuse(name, *neutral)
        fields.ignore("log_metrics", "no_logs", "routing_key", "cache_salt", "extra_key")
        if "text" in fields and "input_ids" in fields:
            raise bad_field("text", "cannot be combined with input_ids")
        name = "text" if "text" in fields else "input_ids"
        given = fields.require(name)
        self._prompts = listed_prompts(name, given)
        self._is_batch = self._prompts is given
        self._media = take_sglang_media(fields, len(self._prompts), self._is_batch)
        self._models = self._take_models(fields)
        self._request_id = fields.take("rid", text)
        self._take_sampling(fields.nested("sampling_params"))
        self._logprobs = fields.take("return_logprob", boolean)
        start = fields.take("logprob_start_len", integer, -1, MAX_INT32, default=-1)
        self._scored_from: int | None = start if self._logprobs and start >= 0 else None
        top = fields.take("top_logprobs_num", integer, 0, MAX_TOP_LOGPROBS, default=0)
        self._params = replace(self._params, top_logprobs=top)
        if top and not has_alternatives(self._params, self._mode):
            raise bad_field("top_logprobs_num", "cannot be combined with return_top_p_token_ids")
        self._experts = fields.take("return_routed_experts", boolean)
        self._experts_from = fields.take(
            "routed_experts_start_len", integer, 0, MAX_INT32, default=0
        )
        if self._experts and not service.engine.config.routed_experts:
            raise bad_field("return_routed_experts", "needs a server started with --routed-experts")
        fields.finish()

    def _take_models(self, fields: Fields) -> list[str]:
        """For each prompt. Whatever its name says, `lora_path` has the names of adapters."""
        given, served = fields.take("lora_path"), self._service.settings.served_model_name
        listed = given if isinstance(given, list) else [given] * len(self._prompts)
        if len(listed) != len(self._prompts):
            raise bad_field("lora_path", "must be one name, or a list with one for each prompt")
        names = [served if name in (None, "") else text("lora_path", name) for name in listed]
        for name in set(names):
            self._service.adapters.check(name, "lora_path")
        return names

    def _take_sampling(self, sampling: Fields) -> None:
        self._skip_special = sampling.take("skip_special_tokens", boolean, default=True)
        self._keep_stop = sampling.take("no_stop_trim", boolean, default=False)
        for name in ("stop_regex", "ebnf", "structural_tag"):
            sampling.refuse(name)
        wants_mask = sampling.nested("custom_params").take("return_top_p_token_ids", boolean)
        self._max_tokens = sampling.take(
            "max_new_tokens", integer, 0, MAX_TOKENS, default=_DEFAULT_MAX_NEW_TOKENS
        )
        self._sampling = Sampling(sampling)
        for name, keyword in _OWN_NAMES.items():
            self._sampling.set(keyword, sampling.take(name), name)
        self._sampling.set("max_new_tokens", self._max_tokens or None)
        params = self._sampling.params()
        self._params = replace(params, sampling_mask=bool(wants_mask) and truncates(params))
        # SGLang's have the temperature alone, unless slime asks for the ids that top-p kept.
        self._mode = "processed_logprobs" if self._params.sampling_mask else "tempered_logprobs"

    async def answer(self) -> Response:
        generation, n = self._service.generation, self._params.n
        adapters = self._service.adapters
        with (
            adapters.in_use(self._models),
            generation.call(len(self._prompts) * n, self._request_id) as call,
        ):
            by_model = {
                name: replace(self._params, adapter=adapters.in_engine(name))
                for name in set(self._models)
            }
            params = [by_model[name] for name in self._models]
            with self._sampling.in_clients_words():
                await call.check(self._params, generates=self._max_tokens > 0)
            prompts = await call.encode(self._prompts, self._media)
            self._check_size(prompts)
            scores = await self._score(call, prompts, params)
            if self._max_tokens:
                groups = await call.generate(prompts, params)
            else:
                groups = empty_groups(prompts, self._params, "length")

            def respond() -> Response:
                masks = self._params.sampling_mask and masks_fit(chain(*groups))
                outputs: list[Json] = []
                for prompt, group, scored in zip(prompts, groups, scores, strict=True):
                    shared = {"id": call.request_id} | self._prompt_fields(prompt.ids, scored)
                    outputs += [self._output(shared, rollout, masks) for rollout in group]
                if self._is_batch or n > 1:
                    return choices_response(outputs)
                return json_response(outputs[0])

            return await generation.answering(respond)

    def _check_size(self, prompts: list[ServedPrompt]) -> None:
        params, tokens = self._params, 0
        if self._scored_from is not None:
            tokens = params.n * sum(max(len(each) - self._scored_from, 0) for each in prompts)
        if self._max_tokens and params.top_logprobs:
            tokens += most_new_tokens(params, prompts, self._service.generation.context)
        name = "top_logprobs_num" if params.top_logprobs else "logprob_start_len"
        check_answer_size(name, params.top_logprobs, tokens)

    async def _score(
        self, call: Call, prompts: list[ServedPrompt], params: list[SamplingParams]
    ) -> Sequence[Scored | None]:
        if self._scored_from is None:
            return [None] * len(prompts)
        engine, top = self._service.engine, self._params.top_logprobs
        adapters = [each.adapter for each in params]
        return await score_prompts(engine, call, prompts, adapters, top, self._scored_from or 1)

    def _prompt_fields(self, prompt: list[int], scored: Scored | None) -> Json:
        """Only a prompt's first token has no log-probability."""
        fields: Json = {"prompt_tokens": len(prompt)}
        if scored:
            first = [[None, prompt[0], None]] if self._scored_from == 0 else []
            fields["input_token_logprobs"] = first + _triples(scored.token_ids, scored.logprobs)
            if top := self._params.top_logprobs:
                tops = _top_triples(scored.likeliest(top).tops)
                fields["input_top_logprobs"] = [None] * len(first) + tops
        return fields

    def _output(self, shared: Json, rollout: Rollout, mask: bool) -> Json:
        engine, ids = self._service.engine, rollout.token_ids
        meta: Json = {
            **shared,
            "finish_reason": self._finish_reason(rollout),
            "completion_tokens": len(ids),
            "weight_version": self._receiver.label((rollout.versions or [engine.version])[-1]),
        }
        if self._logprobs:
            sampled = Scored.sampled(rollout, self._params, self._mode)
            meta["output_token_logprobs"] = _triples(ids, sampled.logprobs)
            if self._params.top_logprobs:
                meta["output_top_logprobs"] = _top_triples(sampled.tops)
        if mask:
            kept = list(rollout.sampling_mask or ())
            meta["top_p_token_ids"] = _int32(list(chain(*kept)))
            meta["top_p_token_offsets"] = _int32(list(accumulate(map(len, kept), initial=0)))
        if self._experts and rollout.routed_experts is not None:
            meta["routed_experts"] = _int32(rollout.routed_experts[self._experts_from :])
            meta["routed_experts_start_len"] = self._experts_from
        text = ""
        if engine.tokenizer is not None:
            stops = self._params.stop
            text = rollout_text(
                rollout, engine.tokenizer, stops, self._skip_special, self._keep_stop
            )
        return {"text": text, "output_ids": ids, "meta_info": meta}

    def _finish_reason(self, rollout: Rollout) -> Json:
        ids, stops = rollout.token_ids, self._params.stop
        if rollout.finish_reason == "length":
            return {"type": "length", "length": len(ids)}
        if rollout.finish_reason == "aborted":  # AReaL looks for the second message
            return {"type": "abort", "message": "Aborted" if ids else "Abort before prefill"}
        tokenizer = self._service.engine.tokenizer
        found = stops and final_stop(tokenizer.decode(ids), tokenizer.decode(ids[:-1]), stops)
        return {"type": "stop", "matched": found[1] if found else ids[-1]}


def _triples(token_ids: list[int], logprobs: list[float]) -> list[list[Any]]:
    return [[logprob, token, None] for token, logprob in zip(token_ids, logprobs, strict=True)]


def _top_triples(tops: list[dict[int, float]]) -> list[Any]:
    return [_triples([*top], finite([*top.values()])) for top in tops]


def _int32(values: Any) -> str:
    return base64.b64encode(np.asarray(values, "<i4").tobytes()).decode()
