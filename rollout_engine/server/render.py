"""vLLM's `/v1/chat/completions/render`, which turns a chat into a request for its token route.

TRL sends its pictures here, and pairs the answer's `features` with token ids of its own. vLLM fills
those with pixel values. Ours hold the data URLs again, which are far smaller. Either way, the
server keeps nothing between the two requests.
"""

import uuid
from typing import Any

import numpy as np
from fastapi import APIRouter, Request, Response

from rollout_engine.config import MAX_TOP_LOGPROBS
from rollout_engine.media import PromptMedia
from rollout_engine.server.chat_fields import take_chat
from rollout_engine.server.data_urls import is_data_url
from rollout_engine.server.errors import bad_field
from rollout_engine.server.fields import Fields, read_fields, text
from rollout_engine.server.media_fields import SentMedia
from rollout_engine.server.responses import json_response, until_disconnected
from rollout_engine.server.sampling_fields import MAX_TOKENS, Sampling
from rollout_engine.server.service import service_of
from rollout_engine.tokenization.media_parts import MAX_ITEMS
from rollout_engine.validation import boolean, integer, items
from rollout_engine.vision.decoding import KINDS

router = APIRouter()


@router.post("/v1/chat/completions/render")
async def render(request: Request) -> Response:
    service, fields = service_of(request), await read_fields(request)
    generation = service.generation
    chat, sent = take_chat(fields)
    fields.refuse("add_generation_prompt", not chat["continue_final_message"])
    fields.refuse("tool_choice", "auto", "none", hint="the token route parses no calls")
    body = {
        "request_id": fields.take("request_id", text) or uuid.uuid4().hex,
        "model": service.take_model(fields),
        "stream": fields.take("stream", boolean, default=False),
        "sampling_params": _take_sampling(fields),
    }
    fields.finish()

    def answer() -> Response:
        prompt = generation.new_encoder().encode(chat, sent)
        features = prompt.media and _features(prompt.media, sent)
        return json_response(body | {"token_ids": prompt.ids, "features": features})

    with generation.place_in_queue(1):
        return await until_disconnected(request.receive, generation.tokenizing(answer, [sent]))


def take_features(fields: Fields, media: SentMedia) -> None:
    """Adds to `media` what `render` has put in a request's `features`."""
    if "features" not in fields:
        return
    if media.items:
        raise bad_field("features", "cannot be combined with content_parts")
    features = fields.nested("features")
    features.ignore("mm_hashes", "mm_placeholders")  # the content and the token ids decide
    media.take_settings(features)
    data = features.nested("kwargs_data")
    for kind in KINDS:
        name = data.full_name(kind)
        for number, url in enumerate(data.take(kind, items, MAX_ITEMS, default=[])):
            if not is_data_url(url):
                reason = "must be as this server's /v1/chat/completions/render gave it"
                raise bad_field(name, f"{reason}; vLLM's own pixel values are not read")
            media.add(f"{name}[{number}]", url, kind)
    if not media.items:
        raise bad_field("features", "has nothing in kwargs_data; a hash alone finds no picture")


def _take_sampling(fields: Fields) -> dict[str, Any]:
    older = fields.take("max_tokens", integer, 1, MAX_TOKENS)
    max_tokens = fields.take("max_completion_tokens", integer, 1, MAX_TOKENS, default=older)
    top = fields.take("top_logprobs", integer, 0, MAX_TOP_LOGPROBS, default=0)
    if not (logprobs := fields.take("logprobs", boolean)) and top:
        raise bad_field("top_logprobs", "needs logprobs to be true")
    own = {"max_tokens": max_tokens, "logprobs": top if logprobs else None}
    return Sampling(fields).as_fields() | own


def _features(media: PromptMedia, sent: SentMedia) -> dict[str, Any]:
    kinds = [kind for kind in KINDS if any(item.kind == kind for item in sent.items)]
    own = {kind: [item for item in media.items if item.content.kind == kind] for kind in kinds}
    return {
        "mm_hashes": {kind: [item.digest.hex() for item in own[kind]] for kind in kinds},
        # TRL wants one for each run of placeholders, and SmolVLM has a run for each tile.
        "mm_placeholders": {
            kind: [
                {"offset": int(run[0]), "length": len(run)}
                for item in own[kind]
                for run in np.split(item.positions, np.flatnonzero(np.diff(item.positions) > 1) + 1)
            ]
            for kind in kinds
        },
        "kwargs_data": {
            kind: [item.url for item in sent.items if item.kind == kind] for kind in kinds
        },
        "mm_processor_kwargs": sent.processor_settings,
        "media_io_kwargs": {"video": sent.clip_metadata},
    }
