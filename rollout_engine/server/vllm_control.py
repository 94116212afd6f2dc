"""vLLM's routes that pause an engine, put it to sleep and describe it."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response

from rollout_engine.adapter_slots import MAX_ADAPTERS
from rollout_engine.kernels.formats import dtype_name
from rollout_engine.kernels.lora import MAX_RANK
from rollout_engine.server.errors import ApiError
from rollout_engine.server.fields import read_fields, take_only, text
from rollout_engine.server.responses import json_response
from rollout_engine.server.service import Service, service_of
from rollout_engine.server.vllm_generate import returns_sampling_mask
from rollout_engine.validation import items

router = APIRouter()

_MAX_REQUEST_IDS = 2**16
_NO_PICKLES = (
    "its payload is a pickle or a call into the process; send weights by a group or folder"
)
_REFUSED_ROUTES = {
    "/load_lora_adapter_from_tensors": _NO_PICKLES,
    "/collective_rpc": _NO_PICKLES,
    "/update_weights_from_tensor": _NO_PICKLES,
    "/update_weights_from_ipc": _NO_PICKLES,
    "/init_broadcaster": "prime-rl's broadcast is pickled; use its filesystem broadcast",
}


@router.post("/pause")
async def pause(
    request: Request, mode: Literal["abort", "wait", "keep"] = "abort", clear_cache: bool = True
) -> Response:
    await take_only(request, "mode", "clear_cache")
    control = service_of(request).control
    await {"abort": control.abort, "wait": control.pause_when_idle, "keep": control.pause}[mode]()
    if clear_cache:
        await control.engine.clear_cache()
    return json_response({"status": "paused"})


@router.post("/resume")
async def resume(request: Request) -> Response:
    await take_only(request)
    await service_of(request).control.resume()
    return json_response({"status": "resumed"})


@router.get("/is_paused")
async def is_paused(request: Request) -> Response:
    return json_response({"is_paused": service_of(request).control.paused})


@router.post("/abort_requests")
async def abort_requests(request: Request) -> Response:
    """As in vLLM, an empty list means all, as no list does."""
    fields = await read_fields(request)
    given = fields.take("request_ids", items, _MAX_REQUEST_IDS, default=[])
    ids = {text("each of request_ids", each) for each in given}
    fields.finish()
    counts = [await service_of(request).generation.abort(each) for each in ids or [None]]
    return json_response({"status": "aborted", "aborted": sum(counts)})


@router.post("/sleep")
async def sleep(
    request: Request,
    level: Annotated[int, Query(ge=1, le=2)] = 1,
    mode: Literal["abort", "wait"] = "abort",
) -> Response:
    await take_only(request, "level", "mode", "reset_connector")
    await service_of(request).control.sleep(level, abort=mode == "abort")
    return json_response({"status": "sleeping", "level": level})


@router.post("/wake_up")
async def wake_up(
    request: Request,
    tags: Annotated[list[Literal["weights", "kv_cache"]] | None, Query()] = None,
) -> Response:
    """The engine takes weights in its sleep, so that tag alone has nothing to do."""
    await take_only(request, "tags")
    control = service_of(request).control
    if not tags or "kv_cache" in tags:
        await control.wake()
    return json_response({"status": "sleeping" if control.engine.asleep else "awake", "tags": tags})


@router.get("/is_sleeping")
async def is_sleeping(request: Request) -> Response:
    return json_response({"is_sleeping": service_of(request).engine.asleep})


@router.post("/reset_prefix_cache")
async def reset_prefix_cache(request: Request) -> Response:
    """Running requests never hold an older version's cache, so they need no reset."""
    await take_only(request, "reset_running_requests", "reset_external")
    await service_of(request).engine.clear_cache()
    return json_response({"success": True})


@router.get("/server_info")
@router.get("/get_server_info")
async def server_info(request: Request) -> Response:
    """SGLang has the same route. Its clients count a group's members by `tp_size`."""
    service = service_of(request)
    name = service.settings.served_model_name
    return json_response(
        {
            "vllm_config": _vllm_config(service),
            "model_path": name,
            "served_model_name": name,
            "context_length": service.generation.context,
            **dict.fromkeys(("tp_size", "pp_size", "dp_size"), 1),
        }
    )


async def _refuse_route(request: Request) -> Response:
    path = request.scope["route"].path
    raise ApiError(400, f"{path} is not supported: {_REFUSED_ROUTES[path]}")


for _path in _REFUSED_ROUTES:
    router.add_api_route(_path, _refuse_route, methods=["POST"], include_in_schema=False)


def _vllm_config(service: Service) -> dict[str, Any]:
    settings, model = service.settings, service.engine._core.model.config
    return {
        "model_config": {
            "model": settings.served_model_name,
            "served_model_name": settings.served_model_name,
            "dtype": f"torch.{dtype_name(model.unquantised_dtype)}",
            "max_model_len": service.generation.context,
            "logprobs_mode": settings.logprobs_mode,
            "return_sampling_mask": returns_sampling_mask(settings),
            "enable_return_routed_experts": service.engine.config.routed_experts,
        },
        "parallel_config": {
            "tensor_parallel_size": service.engine.config.tensor_parallel_size,
            "data_parallel_size": 1,
        },
        "weight_transfer_config": {"backend": "nccl"},
        "lora_config": {"max_lora_rank": MAX_RANK, "max_loras": MAX_ADAPTERS},
    }
