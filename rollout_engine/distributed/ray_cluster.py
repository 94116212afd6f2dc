"""Joins a running Ray cluster, or starts a local one that keeps to this machine."""

import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import ray
from ray._private import ray_constants, services, worker

_LOCAL_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this holds on Linux too. Ray's processes then take the loopback address
    # and listen only there, instead of looking for the route to a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


def start_ray(address: str | None = None, **options: Any) -> Any:
    """Like `ray.init`, but a cluster that it starts has no dashboard and contacts no other host."""
    if address != "local" and _names_a_cluster(address):
        return ray.init(address=address, **options)

    # Ray takes any /dev/accel or /dev/vfio for a TPU, and asks Google's metadata server about it.
    options["resources"] = {"TPU": 0} | (options.get("resources") or {})
    options["include_dashboard"] = False
    with (
        _environment(_LOCAL_ENVIRONMENT, also_restored=["PYTHONBREAKPOINT"]),  # Ray sets that
        _temporary_token(),
        # This process read the variable when it imported Ray.
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Even with the dashboard and usage statistics off, Ray starts the dashboard's process,
        # which probes three clouds' metadata servers. No option prevents that. Ray goes on without
        # the process when it fails to start, and this is the result that it gets then.
        patch.object(services, "start_api_server", return_value=(None, None)),
    ):
        return ray.init(address="local", **options)


def _names_a_cluster(address: str | None) -> bool:
    """Ray's own search: the address, `RAY_ADDRESS`, and the record that `ray start` leaves."""
    if address not in (None, "auto"):
        return True
    find: Any = services.get_ray_address_from_environment
    return find(address, None) not in (None, "local")


@contextmanager
def _temporary_token() -> Iterator[None]:
    """Newer Rays authenticate by default, and would write a token into the user's home."""
    loader: Any = getattr(ray._raylet, "AuthenticationTokenLoader", None)
    makes_tokens = hasattr(loader, "create_token_if_missing")
    if not makes_tokens or loader.instance().has_token(ignore_auth_mode=True):
        yield
        return

    # Ray caches the token in this process. A later cluster would not know it, so it must be
    # forgotten when this cluster ends.
    forget_token = loader.instance().reset_cache
    try:
        with _environment({"RAY_AUTH_TOKEN": secrets.token_hex(32)}):
            yield
    except BaseException:
        forget_token()
        raise
    node: Any = worker._global_node
    stop_node = node.kill_all_processes

    def stop_node_and_forget_token(*arguments: Any, **options: Any) -> None:
        stop_node(*arguments, **options)
        forget_token()

    node.kill_all_processes = stop_node_and_forget_token


@contextmanager
def _environment(variables: dict[str, str], also_restored: Sequence[str] = ()) -> Iterator[None]:
    """Unlike `patch.dict`, it leaves alone the variables that others set in the meantime."""
    names = [*variables, *also_restored]
    before = {name: os.environ[name] for name in names if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in names:
            os.environ.pop(name, None)
        os.environ.update(before)
