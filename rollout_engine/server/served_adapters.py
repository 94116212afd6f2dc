"""The names by which clients choose a LoRA adapter, and how long each stays in the engine."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from rollout_engine.adapter_slots import POLICY
from rollout_engine.engine.async_engine import AsyncRolloutEngine
from rollout_engine.server.errors import ApiError, bad_field


def engine_name(name: str, served_model_name: str) -> str:
    """Clients know the policy by the served name, so that name and the engine's trade places.

    A client's adapter may thus be called "default" and leave the policy alone. The trade is its own
    inverse.
    """
    return {served_model_name: POLICY, POLICY: served_model_name}.get(name, name)


class ServedAdapters:
    """It takes and gives the clients' names. The served model's own name is always one of them."""

    def __init__(self, engine: AsyncRolloutEngine, served_model_name: str) -> None:
        self._engine, self._served = engine, served_model_name
        self._requests: Counter[str] = Counter()
        self._retiring: set[str] = set()  # unloaded, but earlier requests still need them
        self._unloads: set[asyncio.Task[None]] = set()
        self._lock = asyncio.Lock()

    @property
    def loaded(self) -> list[str]:
        """With the served model's name, if the policy has an adapter of its own."""
        names = map(self.in_engine, self._engine.adapters)
        return [name for name in names if name not in self._retiring]

    def in_engine(self, name: str) -> str:
        return engine_name(name, self._served)

    def check(self, name: str, field: str = "model") -> None:
        if name != self._served and name not in self.loaded:
            message = (
                f"the model {name[:200]!r} is not served here; {self._served!r} is, and "
                "/v1/models lists its adapters"
            )
            raise ApiError(404, message, param=field, code="model_not_found")

    @contextmanager
    def in_use(self, names: Iterable[str]) -> Iterator[None]:
        """Around a whole request, which may wait through a pause before the engine sees it."""
        used = Counter(set(names))
        for name in used:
            self.check(name)
        self._requests += used
        try:
            yield
        finally:
            self._requests -= used
            if self._unused():
                self._unloads.add(task := asyncio.create_task(self._unload_unused()))
                task.add_done_callback(self._unloads.discard)

    async def load(self, name: str, folder: str, replace: bool) -> None:
        async with self._lock:
            if name in self.loaded and not replace:
                reason = "is loaded already; unload it first, or set vLLM's load_inplace"
                raise bad_field("lora_name", f"{name[:200]!r} {reason}")
            await self._engine.load_adapter(self.in_engine(name), folder)
            self._retiring.discard(name)

    async def unload(self, name: str) -> None:
        """It does not wait for the requests that have the adapter, since they may be paused."""
        async with self._lock:
            if name not in self.loaded:
                message = f"no adapter named {name[:200]!r} is loaded"
                raise ApiError(404, message, param="lora_name", code="model_not_found")
            if name == self._served:  # its requests go on with the base model, as after an update
                return await self._engine.unload_adapter(POLICY)
            self._retiring.add(name)
        await self._unload_unused()

    def _unused(self) -> set[str]:
        return self._retiring - self._requests.keys()

    async def _unload_unused(self) -> None:
        async with self._lock:
            for name in self._unused():
                await self._engine.unload_adapter(self.in_engine(name))
                self._retiring.remove(name)
