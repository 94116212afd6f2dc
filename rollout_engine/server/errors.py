"""Errors as HTTP responses, in OpenAI's shape."""

import logging
from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException

from rollout_engine.errors import (
    ArgumentError,
    ArgumentTypeError,
    CheckpointError,
    ConstraintError,
    EngineStateError,
    RolloutEngineError,
)

logger = logging.getLogger(__name__)

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(RolloutEngineError):
    """`param` is the field of the request that is at fault."""

    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code, self.headers = status, param, code, headers

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        """Also logs what is not the client's fault."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, HTTPException):
            return cls(error.status_code, error.detail, headers=error.headers)
        if isinstance(error, ArgumentError | ArgumentTypeError | CheckpointError | ConstraintError):
            return cls(400, str(error))
        if isinstance(error, EngineStateError):
            return cls(409, str(error))
        logger.error("a request failed", exc_info=error)
        if isinstance(error, RolloutEngineError):
            return cls(500, str(error))
        return cls(500, f"{type(error).__name__} in the server, whose log has the details")

    def body(self) -> dict[str, Any]:
        general = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, general)
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}


class ClientDisconnectedError(RolloutEngineError):
    """Nobody is left to answer."""


def bad_field(name: str, reason: str) -> ApiError:
    """The reason goes on from the name, as in "is not supported"."""
    return ApiError(400, f"{name} {reason}", param=name)


def queue_full(capacity: str) -> ApiError:
    message = f"the queue is full: it holds {capacity}"
    return ApiError(429, message, code="queue_full", headers={"Retry-After": "1"})
