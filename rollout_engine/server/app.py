"""The ASGI application: every route, behind the guard."""

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from rollout_engine.server import (
    chat,
    completions,
    lora_routes,
    render,
    sglang_control,
    sglang_generate,
    status,
    tokenizer_routes,
    vllm_control,
    vllm_generate,
    vllm_weights,
)
from rollout_engine.server.control import EngineControl
from rollout_engine.server.errors import ApiError, bad_field
from rollout_engine.server.guard import Guard
from rollout_engine.server.responses import error_response
from rollout_engine.server.service import Service
from rollout_engine.server.settings import ServerSettings

# A request tries the routes in this order, so the busiest come first.
GENERATION_ROUTERS = [
    completions.router,
    chat.router,
    vllm_generate.router,
    sglang_generate.router,
    render.router,
    tokenizer_routes.router,
    status.router,
]
CONTROL_ROUTERS = [
    vllm_control.router,
    vllm_weights.router,
    sglang_control.router,
    lora_routes.router,
]


def create_app(control: EngineControl, settings: ServerSettings) -> FastAPI:
    # Clients look routes up in /openapi.json. The docs pages would load scripts from the web.
    app = FastAPI(title="rollout-engine", docs_url=None, redoc_url=None, redirect_slashes=False)
    app.state.service = Service(control, settings)
    for router in GENERATION_ROUTERS + (CONTROL_ROUTERS if settings.control_routes else []):
        app.include_router(router)
    app.add_exception_handler(HTTPException, _no_such_route)
    app.add_exception_handler(RequestValidationError, _bad_parameter)
    app.add_middleware(Guard, settings=settings)
    return app


async def _no_such_route(request: Request, error: Exception) -> Response:
    known = ApiError.of(error)
    message = f"{request.method} {request.scope['path'][:200]}: {known}"
    return error_response(ApiError(known.status, message, headers=known.headers))


async def _bad_parameter(request: Request, error: Exception) -> Response:
    assert isinstance(error, RequestValidationError)
    first = error.errors()[0]
    return error_response(bad_field(str(first["loc"][-1]), f"is not valid: {first['msg']}"))
