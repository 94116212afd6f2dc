"""Finds the slot in which the model keeps each of an engine's LoRA adapters."""

import weakref
from dataclasses import dataclass
from itertools import count

from rollout_engine.errors import ArgumentError

POLICY = "default"
"""The name of the policy's own adapter, as in PEFT. While it has none, that is the base model."""
NO_ADAPTER = -1  # the slot of a row that takes the base model
MAX_ADAPTERS = 1024


@dataclass(frozen=True, eq=False)
class AdapterHandle:
    """What a sequence knows of its adapter. It stays the same when the adapter is replaced."""

    name: str | None
    slot: int
    serial: int
    """It stands for the adapter in the prefix cache. Unlike a slot, it is never used again."""


POLICY_HANDLE = AdapterHandle(POLICY, 0, 0)
BASE_HANDLE = AdapterHandle(None, NO_ADAPTER, 1)


class AdapterSlots:
    """An adapter that is unloaded keeps its slot until no unfinished rollout has its handle."""

    def __init__(self) -> None:
        self.base_is_lost: str | None = None
        """Why the engine's weights are not the base model's, if the policy has changed them."""
        self._named: dict[str, AdapterHandle] = {}
        self._unloaded: dict[int, weakref.ref[AdapterHandle]] = {}  # by slot
        self._serials = count(BASE_HANDLE.serial + 1)

    @property
    def names(self) -> list[str]:
        """Without the policy's."""
        return list(self._named)

    def find(self, name: str | None) -> AdapterHandle:
        if name == POLICY:
            return POLICY_HANDLE
        if self.base_is_lost:
            raise ArgumentError(f"adapter={name!r} needs the base model, but {self.base_is_lost}")
        if name is None:
            return BASE_HANDLE
        if name not in self._named:
            loaded = ", ".join(map(repr, self._named)) or "none"
            raise ArgumentError(f"no adapter is named {name!r}; load_adapter has loaded {loaded}")
        return self._named[name]

    def handle_for(self, name: str) -> AdapterHandle:
        """The one that it has, or else one with a free slot, which counts only after `add`."""
        if known := POLICY_HANDLE if name == POLICY else self._named.get(name):
            return known
        if len(self._named) >= MAX_ADAPTERS:
            raise ArgumentError(f"an engine holds up to {MAX_ADAPTERS:,} adapters; unload one")
        taken = {*self._unloaded, *(handle.slot for handle in self._named.values())}
        slot = next(slot for slot in count(POLICY_HANDLE.slot + 1) if slot not in taken)
        return AdapterHandle(name, slot, next(self._serials))

    def add(self, handle: AdapterHandle) -> None:
        if handle.name is not None and handle is not POLICY_HANDLE:
            self._named[handle.name] = handle

    def remove(self, name: str) -> None:
        handle = self._named.pop(name)
        self._unloaded[handle.slot] = weakref.ref(handle)

    def take_vacated(self) -> list[int]:
        """The slots of unloaded adapters that nobody uses any more. They are free from now on."""
        vacated = [slot for slot, handle in self._unloaded.items() if handle() is None]
        for slot in vacated:
            del self._unloaded[slot]
        return vacated
