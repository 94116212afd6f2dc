"""Routes that describe the server."""

import time
from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

import rollout_engine
from rollout_engine.server.errors import ApiError
from rollout_engine.server.responses import json_response
from rollout_engine.server.service import Service, service_of

router = APIRouter()
# Of the protocol that we speak. Clients choose their routes and fields by it.
VLLM_VERSION = "0.35.0"
_STARTED = int(time.time())


@router.get("/health")
async def health(request: Request) -> Response:
    """A server that is paused or asleep is healthy."""
    if service_of(request).engine._core.model.closed:
        raise ApiError(503, "the engine has stopped")
    return json_response({"status": "ok"})


@router.get("/version")
async def version() -> Response:
    return json_response({"version": VLLM_VERSION, "rollout_engine": rollout_engine.__version__})


@router.get("/v1/models")
async def models(request: Request) -> Response:
    service = service_of(request)
    names = dict.fromkeys([service.settings.served_model_name, *service.adapters.loaded])
    return json_response({"object": "list", "data": [_model_card(service, name) for name in names]})


@router.get("/v1/models/{name:path}")
async def model(request: Request, name: str) -> Response:
    service = service_of(request)
    service.adapters.check(name)
    return json_response(_model_card(service, name))


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    return Response(service_of(request).metrics.render(), media_type=CONTENT_TYPE_LATEST)


def _model_card(service: Service, name: str) -> dict[str, Any]:
    served = service.settings.served_model_name
    return {
        "id": name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "rollout-engine",
        "root": name,
        "parent": None if name == served else served,
        "max_model_len": service.generation.context,
    }
