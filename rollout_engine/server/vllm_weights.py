"""vLLM's routes for weights, and prime-rl's update from a folder."""

import logging
import re
from functools import partial

from fastapi import APIRouter, Request, Response

from rollout_engine.server.errors import bad_field
from rollout_engine.server.fields import Fields, read_fields
from rollout_engine.server.packing import Layout, TensorSpec, chunked, concatenated, one_by_one
from rollout_engine.server.responses import json_response
from rollout_engine.server.service import service_of
from rollout_engine.server.weight_fields import short_text, take_rendezvous, take_specs
from rollout_engine.server.weight_receiver import receiver_of
from rollout_engine.validation import boolean, integer

logger = logging.getLogger(__name__)
router = APIRouter()

_DEFAULT_BUFFER_BYTES = 2**30
_FIRST_CHUNKED = (0, 35)


@router.get("/get_world_size")
async def get_world_size() -> Response:
    """One process receives, and passes the weights on to any other ranks and replicas."""
    return json_response({"world_size": 1})


@router.post("/init_weight_transfer_engine")
async def init_weight_transfer_engine(request: Request) -> Response:
    fields = await read_fields(request)
    info = fields.nested("init_info")
    info.refuse("nccl_unique_id_b64", hint="give master_address and master_port")
    info.ignore("use_load_plan", "metadata")  # they only let vLLM load faster
    rendezvous = take_rendezvous(info, name=None)
    layout: Layout = one_by_one
    if buffer_bytes := _take_packing(info):
        layout = _packed_layout(service_of(request).settings.trainer_vllm_version, buffer_bytes)
    fields.finish()
    await receiver_of(request).join(rendezvous)
    request.app.state.vllm_layout = layout
    return json_response({"message": "joined the trainer's group"})


@router.post("/shutdown_weight_transfer_engine")
async def shutdown_weight_transfer_engine(request: Request) -> Response:
    (await read_fields(request)).finish()
    receiver_of(request).leave(None)
    await receiver_of(request).discard()
    return json_response({"message": "left the trainer's group"})


@router.post("/start_weight_update")
async def start_weight_update(request: Request) -> Response:
    fields = await read_fields(request)
    fields.refuse("is_checkpoint_format", True)
    fields.finish()
    await receiver_of(request).begin()
    return json_response({"message": "the update has started"})


@router.post("/update_weights")
async def update_weights(request: Request) -> Response:
    fields, receiver = await read_fields(request), receiver_of(request)
    if "update_info" not in fields:
        folder = fields.require("weight_dir", short_text)
        fields.finish()
        await receiver.load_folder(folder)
        return json_response({"status": "ok"})
    with receiver.leaving_on_refusal(None):
        info = fields.nested("update_info")
        specs, layout = _take_update(info, getattr(request.app.state, "vllm_layout", one_by_one))
        fields.finish()
    await receiver.receive(None, specs, layout)
    return json_response({"message": "the tensors are staged"})


@router.post("/finish_weight_update")
async def finish_weight_update(request: Request) -> Response:
    fields = await read_fields(request)
    label = fields.take("weight_version", short_text)
    fields.finish()
    await receiver_of(request).commit(label)
    return json_response({"message": "the new weights are served"})


@router.get("/weight_info")
@router.get("/get_weight_version")
async def weight_version(request: Request) -> Response:
    """The second path is SGLang's."""
    version = service_of(request).engine.version
    return json_response({"weight_version": receiver_of(request).label(version)})


def _take_update(info: Fields, layout: Layout) -> tuple[list[TensorSpec], Layout]:
    """`layout` is the one that the group was initialised with."""
    for name in ("ipc_handles", "ipc_handles_pickled"):
        if name in info:
            raise bad_field(info.full_name(name), "is not supported, since it is a pickle")
    info.refuse("src", 0)
    info.refuse("update_kind", "dense")
    if buffer_bytes := _take_packing(info):  # only vLLM before 0.28 says so here
        layout = partial(concatenated, buffer_bytes=buffer_bytes)
    return take_specs(info, "dtype_names"), layout


def _take_packing(info: Fields) -> int | None:
    """The size of the trainer's buffer, if it packs its tensors."""
    info.ignore("packed_num_buffers")  # how many broadcasts the trainer has under way
    size: int = info.take(
        "packed_buffer_size_bytes", integer, 1024, 2**40, default=_DEFAULT_BUFFER_BYTES
    )
    return size if info.take("packed", boolean) else None


def _packed_layout(vllm_version: str | None, buffer_bytes: int) -> Layout:
    """A guess could scramble the weights, and NCCL would not notice."""
    if vllm_version is None:
        error = bad_field(
            "init_info.packed",
            "needs a server that was started with --trainer-vllm-version: vLLM 0.35 changed how "
            "tensors are packed, and the request does not say which way it means",
        )
        logger.error("%s", error)  # TRL reads the answer only after it has waited for us to join
        raise error
    release = tuple(map(int, re.findall(r"\d+", vllm_version)[:2]))
    return partial(
        chunked if release >= _FIRST_CHUNKED else concatenated, buffer_bytes=buffer_bytes
    )
