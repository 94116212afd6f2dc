"""Sends siblings to one replica. verl's own router spreads them, and each would prefill alone."""

from typing import Any

from cachetools import LRUCache
from verl.workers.rollout.router import GlobalRequestLoadBalancer

from rollout_engine.adapters.noise import digest
from rollout_engine.adapters.samples import Sample
from rollout_engine.adapters.verl.config import SAMPLE_KEY

_MOST_EXTRA_LOAD = 32  # in requests, so that a few large groups still fill every replica


class SiblingRouter(GlobalRequestLoadBalancer):
    """With `home`, a prompt always has the same replica, which holds its earlier rollouts."""

    def __init__(self, servers: dict[str, Any], options: dict[str, Any]) -> None:
        super().__init__(servers, max_cache_size=1 << 18)
        self._home = options["home"]
        self._groups: LRUCache[Sample, str] = LRUCache(1 << 16)
        self._prompts: LRUCache[int, str] = LRUCache(1 << 16)

    def require_acquire_fields(self) -> list[str]:
        return ["prompt_ids", "sampling_params"]

    def acquire_server(
        self, request_id: str, prompt_ids: list[int], sampling_params: dict[str, Any]
    ) -> tuple[str, Any]:
        sample, loads = sampling_params.get(SAMPLE_KEY), self._inflight_requests
        prompt = sample.prompt_key if sample else digest(prompt_ids)
        if not any(loads.values()):
            self._prompts.clear()  # a new batch is spread afresh
        # A replica draws a whole group once one sibling is there, so the others must follow it.
        memory, key = (
            (self._groups, sample.group) if sample and sample.siblings else (self._prompts, prompt)
        )
        if loads and request_id not in self._request_id_to_server:  # a later turn keeps its replica
            if self._home:
                self._request_id_to_server[request_id] = sorted(loads)[prompt % len(loads)]
            elif (earlier := memory.get(key)) in loads:
                has_room = loads[earlier] < min(loads.values()) + _MOST_EXTRA_LOAD
                if has_room or memory is self._groups:
                    self._request_id_to_server[request_id] = earlier
        memory[key], handle = super().acquire_server(request_id)
        return memory[key], handle
