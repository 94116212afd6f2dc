"""SGLang's routes that pause an engine, put it to sleep and update its weights."""

from typing import Any

from fastapi import APIRouter, Request, Response

from rollout_engine.server.errors import bad_field
from rollout_engine.server.fields import Fields, read_fields, take_only, text
from rollout_engine.server.packing import Layout, concatenated, one_by_one
from rollout_engine.server.responses import json_response
from rollout_engine.server.service import service_of
from rollout_engine.server.status import health
from rollout_engine.server.weight_fields import short_text, take_rendezvous, take_specs
from rollout_engine.server.weight_receiver import receiver_of
from rollout_engine.validation import boolean, choice, items

router = APIRouter()
router.add_api_route("/health_generate", health)

_DEFAULT_GROUP = "weight_update_group"
_MEMORY_TAGS = ("weights", "kv_cache", "cuda_graph")
# An update always retires the cache, and writes into the memory that the graphs already read.
_UPDATE_HINTS = ("flush_cache", "torch_empty_cache", "recapture_cuda_graph", "token_step")


@router.post("/pause_generation")
async def pause_generation(request: Request) -> Response:
    """The buckets of weights between this and `/continue_generation` are one update."""
    fields, control = await read_fields(request), service_of(request).control
    mode = fields.take("mode", choice, ("abort", "retract", "in_place"), default="abort")
    fields.finish()
    await (control.abort() if mode == "abort" else control.pause())
    await receiver_of(request).discard()
    return _done("generation is paused")


@router.post("/continue_generation")
async def continue_generation(request: Request) -> Response:
    """After an update that is not whole it stays paused, and a second call resumes."""
    fields, receiver = await read_fields(request), receiver_of(request)
    fields.ignore("torch_empty_cache")
    fields.finish()
    if receiver.updating:
        await receiver.commit()
    await service_of(request).control.resume()
    return _done("generation goes on")


@router.post("/abort_request")
async def abort_request(request: Request) -> Response:
    fields = await read_fields(request)
    request_id, everything = fields.take("rid", text), fields.take("abort_all", boolean)
    fields.finish()
    if not (everything or request_id):
        raise bad_field("rid", "is required unless abort_all is true")
    count = await service_of(request).generation.abort(None if everything else request_id)
    return _done(f"requests aborted: {count}")


@router.get("/flush_cache")
@router.post("/flush_cache")
async def flush_cache(request: Request) -> Response:
    """It need not wait for running requests, so SGLang's `timeout` has nothing to limit."""
    await take_only(request, "timeout")
    await service_of(request).engine.clear_cache()
    return _done("the cache is empty")


@router.get("/v1/loads")
async def loads(request: Request) -> Response:
    """slime aborts again and again until this is 0."""
    count = service_of(request).control.unfinished
    return json_response({"loads": [{"dp_rank": 0, "num_total_reqs": count}]})


@router.post("/release_memory_occupation")
async def release_memory_occupation(request: Request) -> Response:
    """Without tags the weights stay, since a client may resume before it sends new ones."""
    level = 2 if "weights" in await _read_tags(request) else 1
    await service_of(request).control.sleep(level)
    return _done(f"asleep at level {level}")


@router.post("/resume_memory_occupation")
async def resume_memory_occupation(request: Request) -> Response:
    tags, control = await _read_tags(request), service_of(request).control
    if not tags or "kv_cache" in tags:
        await control.wake()
    return _done("asleep, and ready for weights" if control.engine.asleep else "awake")


@router.post("/update_weights_from_disk")
async def update_weights_from_disk(request: Request) -> Response:
    fields, service = await read_fields(request), service_of(request)
    folder = fields.require("model_path", short_text)
    fields.refuse("load_format", "auto", "safetensors")
    fields.refuse("is_async", False)
    fields.refuse("keep_pause", False, hint="call /pause_generation first")
    label, abort = _finish_update_fields(fields)
    if abort:
        await service.generation.abort()
    await receiver_of(request).load_folder(folder, label)
    return _done("the new weights are served")


@router.post("/init_weights_update_group")
async def init_weights_update_group(request: Request) -> Response:
    fields = await read_fields(request)
    rendezvous = take_rendezvous(fields, _take_group_name(fields))
    fields.finish()
    await receiver_of(request).join(rendezvous)
    return _done("joined the trainer's group")


@router.post("/update_weights_from_distributed")
async def update_weights_from_distributed(request: Request) -> Response:
    """No bucket says that it is the last, so outside a pause each must be a whole update."""
    fields, service, receiver = (
        await read_fields(request),
        service_of(request),
        receiver_of(request),
    )
    name = _take_group_name(fields)
    with receiver.leaving_on_refusal(name):
        specs = take_specs(fields, "dtypes")
        flattened = fields.take("load_format", choice, ("flattened_bucket",))
        fields.refuse("selector", "all")
        label, abort = _finish_update_fields(fields)
    layout: Layout = concatenated if flattened else one_by_one
    if abort:
        await service.generation.abort()
    if service.control.paused:
        if not receiver.updating:
            await receiver.begin()
        await receiver.receive(name, specs, layout, label)
        return _done("the tensors are staged until /continue_generation")
    await receiver.begin()
    try:
        await receiver.receive(name, specs, layout)
        await receiver.commit(label)
    finally:
        await receiver.discard()
    return _done("the new weights are served")


@router.post("/destroy_weights_update_group")
async def destroy_weights_update_group(request: Request) -> Response:
    fields = await read_fields(request)
    name = _take_group_name(fields)
    fields.finish()
    receiver_of(request).leave(name)
    return _done("left the trainer's group")


def _take_group_name(fields: Fields) -> str:
    return str(fields.take("group_name", short_text, default=_DEFAULT_GROUP))


def _finish_update_fields(fields: Fields) -> tuple[str | None, bool]:
    """The trainer's name for the weights, and whether requests are aborted first."""
    fields.ignore(*_UPDATE_HINTS)
    label = fields.take("weight_version", short_text)
    abort = fields.take("abort_all_requests", boolean, default=False)
    fields.finish()
    return label, abort


async def _read_tags(request: Request) -> list[Any]:
    fields = await read_fields(request)
    tags = fields.take("tags", items, len(_MEMORY_TAGS), default=[])
    fields.finish()
    return [choice("each of tags", tag, _MEMORY_TAGS) for tag in tags]


def _done(message: str) -> Response:
    return json_response({"success": True, "message": message})
