"""vLLM's routes to the tokenizer."""

from collections.abc import Callable
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response

from rollout_engine.server.chat_fields import take_chat
from rollout_engine.server.errors import ApiError, bad_field
from rollout_engine.server.fields import Fields, read_fields, text
from rollout_engine.server.generation import Generation
from rollout_engine.server.media_fields import SentMedia
from rollout_engine.server.responses import json_response, until_disconnected
from rollout_engine.server.service import Service, service_of
from rollout_engine.tokenization.chat_template import ChatTemplate
from rollout_engine.tokenization.prompts import checked_ids, encode_text
from rollout_engine.validation import boolean, items

router = APIRouter()
MAX_DETOKENIZED = 2**21


@router.post("/tokenize")
async def tokenize(request: Request) -> Response:
    service, fields = service_of(request), await read_fields(request)
    tokenizer, generation = _tokenizer(service), service.generation
    service.take_model(fields)
    if "messages" in fields:
        chat, media = take_chat(fields)
        encode = _chat_encoder(generation, fields, chat, media)
    else:
        encode, media = _text_encoder(generation, fields), SentMedia()
    with_strings = fields.take("return_token_strs", boolean)
    fields.finish()

    def answer() -> dict[str, Any]:
        ids = encode()
        return {
            "count": len(ids),
            "max_model_len": generation.context,
            "tokens": ids,
            "token_strs": tokenizer.convert_ids_to_tokens(ids) if with_strings else None,
        }

    return await _in_turn(request, answer, media)


@router.post("/detokenize")
async def detokenize(request: Request) -> Response:
    service, fields = service_of(request), await read_fields(request)
    tokenizer = _tokenizer(service)
    service.take_model(fields)
    given = fields.require("tokens", items, MAX_DETOKENIZED)
    fields.finish()

    def answer() -> dict[str, Any]:
        ids = checked_ids("tokens", given, service.generation.vocabulary)
        return {"prompt": tokenizer.decode(ids.tolist())}

    return await _in_turn(request, answer)


@router.get("/tokenizer_info")
async def tokenizer_info(request: Request) -> Response:
    """With it, lm-eval needs no copy of the tokenizer."""
    tokenizer = _tokenizer(service_of(request))
    names = ("bos_token", "eos_token", "pad_token", "unk_token", "chat_template")
    info = {name: getattr(tokenizer, name) for name in names}
    return json_response(info | {"tokenizer_class": type(tokenizer).__name__})


async def _in_turn(
    request: Request, answer: Callable[[], dict[str, Any]], *media: SentMedia
) -> Response:
    generation = service_of(request).generation
    with generation.place_in_queue(1):
        work = generation.tokenizing(lambda: json_response(answer()), media)
        return await until_disconnected(request.receive, work)


def _tokenizer(service: Service) -> Any:
    if service.engine.tokenizer is None:
        raise ApiError(400, "this model has no tokenizer")
    return service.engine.tokenizer


def _text_encoder(generation: Generation, fields: Fields) -> Callable[[], list[int]]:
    prompt = fields.require("prompt", text)
    add_special_tokens = fields.take("add_special_tokens", boolean, default=True)
    vocabulary, context = generation.vocabulary, generation.context
    return partial(encode_text, prompt, vocabulary, context, add_special_tokens)


def _chat_encoder(
    generation: Generation, fields: Fields, chat: dict[str, Any], media: SentMedia
) -> Callable[[], list[int]]:
    continues = chat["continue_final_message"]
    opens_a_turn = fields.take("add_generation_prompt", boolean, default=not continues)
    if opens_a_turn and continues:
        raise bad_field("add_generation_prompt", "cannot be combined with continue_final_message")

    def encode() -> list[int]:
        # Clients count a chat's tokens to learn whether it fits, so it may exceed the context.
        vocabulary, context = generation.vocabulary, 4 * generation.context
        encoder = generation.new_encoder(context)
        ids = encoder.encode(chat, media).ids
        if opens_a_turn or continues:
            return ids
        closed = ChatTemplate(vocabulary).render(*encoder.library.chat(chat), opens_a_turn=False)
        if media.items:
            return encoder.encode(closed, media).ids
        return list(encode_text(closed, vocabulary, context, add_special_tokens=False))

    return encode
