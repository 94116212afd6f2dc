"""vLLM's and SGLang's routes that load and unload LoRA adapters."""

from functools import partial

from fastapi import APIRouter, Request, Response

from rollout_engine.config import adapter_name
from rollout_engine.server.fields import Fields, read_fields
from rollout_engine.server.responses import json_response
from rollout_engine.server.service import service_of
from rollout_engine.server.weight_fields import short_text
from rollout_engine.server.weight_receiver import check_folder, receiver_of
from rollout_engine.validation import boolean

router = APIRouter()


@router.post("/v1/load_lora_adapter")
@router.post("/load_lora_adapter")
async def load_lora_adapter(request: Request) -> Response:
    """The second path is SGLang's."""
    fields, adapters = await read_fields(request), service_of(request).adapters
    name, folder = _take_name(fields), fields.require("lora_path", short_text)
    replace = fields.take("load_inplace", boolean, default=False)
    # No adapter is ever evicted, and the factors' shapes show how those of experts are laid out.
    fields.ignore("pinned", "is_3d_lora_weight")
    fields.finish()
    check_folder(folder)
    await receiver_of(request).in_turn(partial(adapters.load, name, folder, replace))
    return _done(request, f"the adapter {name!r} is loaded")


@router.post("/v1/unload_lora_adapter")
@router.post("/unload_lora_adapter")
async def unload_lora_adapter(request: Request) -> Response:
    fields, adapters = await read_fields(request), service_of(request).adapters
    name = _take_name(fields)
    fields.finish()
    await receiver_of(request).in_turn(partial(adapters.unload, name))
    return _done(request, f"the adapter {name!r} is unloaded")


def _take_name(fields: Fields) -> str:
    fields.ignore("lora_int_id", "lora_id")  # the name alone decides, as in vLLM and SGLang
    return adapter_name("lora_name", fields.require("lora_name", short_text))


def _done(request: Request, message: str) -> Response:
    loaded = service_of(request).adapters.loaded
    return json_response({"success": True, "message": message, "loaded_adapters": loaded})
