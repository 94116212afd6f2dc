"""Imported before Ray is: refuses to go on outside isolated.sh."""

import os
import socket
from pathlib import Path

import psutil


def require_isolation():
    up = [name for name, state in psutil.net_if_stats().items() if state.isup]
    prepared = (Path.home() / "ray_bootstrap_config.yaml").exists()
    if up != ["lo"] or not prepared or os.environ.get("RAY_USAGE_STATS_ENABLED") != "0":
        raise RuntimeError("start Ray's tests through tests/on_ray/isolated.sh")


def start_ray(**options):
    require_isolation()
    import ray

    ray.init(address="local", include_dashboard=False, object_store_memory=2 << 30, **options)
    return ray


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
