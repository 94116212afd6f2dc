"""A replica's HTTP address, from which verl's generation server asks for chats."""

import os
from importlib.util import find_spec
from ipaddress import IPv4Address
from typing import Any

import ray

from rollout_engine import ArgumentError
from rollout_engine.adapters.verl.config import HTTP_OPTION, own_options, rollout_setting
from rollout_engine.errors import needing_extra
from rollout_engine.server.control import EngineControl
from rollout_engine.server.settings import API_KEY_VARIABLE, ServerSettings
from rollout_engine.validation import choice

_CHOICES = ("loopback", "node", "node_without_key", "off")
_SERVER_MODULES = ("fastapi", "prometheus_client", "uvicorn")


def http_settings(rollout: Any, model: Any, replica_rank: int) -> ServerSettings | None:
    """Runs on the replica's own node. None means that nothing is served."""
    # Training never uses the address, so it does not need the `serve` extra.
    default = "loopback" if all(map(find_spec, _SERVER_MODULES)) else "off"
    where = choice(HTTP_OPTION, own_options(rollout).get(HTTP_OPTION, default), _CHOICES)
    if where == "off":
        return None
    # The key is not an option, since verl logs its whole configuration.
    key = None if where == "node_without_key" else os.environ.get(API_KEY_VARIABLE) or None
    if where == "node" and key is None:
        raise ArgumentError(
            f"{HTTP_OPTION}=node needs an API key in {API_KEY_VARIABLE}, on every node. To let "
            f"anyone who reaches the nodes sample the model, set {HTTP_OPTION}=node_without_key"
        )
    # verl tells replicas apart by address, and two nodes may pick the same port.
    own_loopback = str(IPv4Address("127.0.0.1") + replica_rank)
    raw = rollout_setting(rollout, "logprobs_mode") == "raw_logprobs"
    return ServerSettings(
        served_model_name=model.path,
        host=own_loopback if where == "loopback" else ray.util.get_node_ip_address(),
        port=0,
        api_key=key,
        allow_unauthenticated=where == "node_without_key",
        control_routes=False,  # verl pauses and updates the engine through Ray
        logprobs_mode="raw_logprobs" if raw else "tempered_logprobs",
    )


async def start_http(control: EngineControl, settings: ServerSettings) -> Any:
    with needing_extra("serve", f"the option {HTTP_OPTION}"):
        from rollout_engine.server.http_server import HttpServer

    server = HttpServer(control, settings)
    await server.start()
    return server
