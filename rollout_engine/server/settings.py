"""Options of a server, checked when they are made."""

import ipaddress
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rollout_engine.config import MAX_ROLLOUTS_PER_CALL
from rollout_engine.errors import ArgumentError
from rollout_engine.validation import Checked, boolean, choice, integer, real, wrong_type

API_KEY_VARIABLE = "ROLLOUT_ENGINE_API_KEY"
LOGPROBS_MODES = ("processed_logprobs", "tempered_logprobs", "raw_logprobs")


@dataclass(frozen=True, kw_only=True)
class ServerSettings(Checked):
    """docs/server.md defines each."""

    served_model_name: str
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    allow_unauthenticated: bool = False
    """Lets a server without a key listen beyond the loopback address. The command lacks it."""
    control_routes: bool = True
    logprobs_mode: str = "processed_logprobs"
    response_template: Mapping[str, Any] | None = None
    mm_processor_kwargs: Mapping[str, Any] | None = None
    max_body_bytes: int = 64 * 2**20
    max_queued_bytes: int = 4 * 2**30
    max_queued_pixels: int = 2**31
    max_request_rollouts: int = 2**14
    max_queued_rollouts: int = 2**16
    drain_seconds: float = 30.0
    weight_timeout: float = 300.0
    trainer_vllm_version: str | None = None
    return_sampling_mask: bool = True

    def __post_init__(self) -> None:
        self._check("served_model_name", _text)
        self._check("host", _text)
        self._check("port", integer, 0, 2**16 - 1)
        self._check_optional("api_key", _key)
        self._check("allow_unauthenticated", boolean)
        self._check("control_routes", boolean)
        self._check("logprobs_mode", choice, LOGPROBS_MODES)
        self._check("max_body_bytes", integer, 1, 2**40)
        self._check("max_queued_bytes", integer, self.max_body_bytes, 2**50)
        self._check("max_queued_pixels", integer, 1, 2**50)
        self._check("max_request_rollouts", integer, 1, MAX_ROLLOUTS_PER_CALL)
        self._check("max_queued_rollouts", integer, 1, MAX_ROLLOUTS_PER_CALL)
        self._check("drain_seconds", real, 0, math.inf)
        self._check("weight_timeout", real, 0, 24 * 3600, above=True)
        self._check_optional("trainer_vllm_version", _release)
        self._check("return_sampling_mask", boolean)
        if not (is_loopback(self.host) or self.api_key or self.allow_unauthenticated):
            raise ArgumentError(
                f"the host {self.host!r} is not a loopback address, so it needs an API key: "
                "whoever reaches the server can replace its weights"
            )


def is_loopback(host: str) -> bool:
    """No name is looked up, since whoever owns a name chooses its address."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise wrong_type(name, "a string that is not empty", value)
    return value


def _release(name: str, value: Any) -> str:
    if not re.match(r"\d+\.\d+", _text(name, value)):
        raise ArgumentError(f"{name} must be a release such as 0.35.0, got {value!r}")
    return str(value)


def _key(name: str, value: Any) -> str:
    """Its errors do not show it."""
    if not isinstance(value, str) or not value or not all("!" <= c <= "~" for c in value):
        raise ArgumentError(f"{name} must be printable ASCII without spaces, and not empty")
    return value
