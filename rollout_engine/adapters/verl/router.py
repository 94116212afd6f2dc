"""Sends siblings to one replica. verl's own router spreads them, and each would prefill alone."""

from typing import Any

from cachetools import TTLCache
from verl.workers.rollout.router import GlobalRequestLoadBalancer

from rollout_engine.adapters.noise import digest

_SIBLING_SECONDS = 2
_MOST_EXTRA_LOAD = 32  # in requests, so that a few large groups still fill every replica


class SiblingRouter(GlobalRequestLoadBalancer):
    """With `home`, a prompt always has the same replica, which holds its earlier rollouts."""

    def __init__(self, servers: dict[str, Any], options: dict[str, Any]) -> None:
        super().__init__(servers, max_cache_size=1 << 18)
        self._home = options["home"]
        self._recent: TTLCache[int, str] = TTLCache(1 << 16, _SIBLING_SECONDS)

    def require_acquire_fields(self) -> list[str]:
        return ["prompt_ids"]

    def acquire_server(self, request_id: str, prompt_ids: list[int]) -> tuple[str, Any]:
        prompt, loads = digest(prompt_ids), self._inflight_requests
        if loads and request_id not in self._request_id_to_server:  # a later turn keeps its replica
            siblings = self._recent.get(prompt)
            if self._home:
                self._request_id_to_server[request_id] = sorted(loads)[prompt % len(loads)]
            elif siblings in loads and loads[siblings] < min(loads.values()) + _MOST_EXTRA_LOAD:
                self._request_id_to_server[request_id] = siblings
        self._recent[prompt], handle = super().acquire_server(request_id)
        return self._recent[prompt], handle
