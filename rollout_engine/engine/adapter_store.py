"""The LoRA adapters that an engine has loaded, and what its executor holds of them."""

from rollout_engine.adapter_slots import POLICY, POLICY_HANDLE, AdapterSlots
from rollout_engine.kernels.lora import AdapterFactors, Factors
from rollout_engine.worker.executor import Executor


class AdapterStore:
    """`keeps_copies` is for an engine whose type may change, which empties the executor's slots.

    That happens only in a whole update, which brings the policy's adapter itself.
    """

    def __init__(self, keeps_copies: bool) -> None:
        self.slots = AdapterSlots()
        self.policy_has_adapter = False
        self._copies: dict[int, AdapterFactors] | None = {} if keeps_copies else None

    def __contains__(self, name: str) -> bool:
        return self.policy_has_adapter if name == POLICY else name in self.slots.names

    def write(self, executor: Executor, name: str, factors: AdapterFactors) -> None:
        """Whole or not at all. Without factors, the policy is the base model."""
        self._empty_vacated(executor)
        handle = self.slots.handle_for(name)
        if handle is POLICY_HANDLE:
            if factors or self.policy_has_adapter:
                executor.write_adapter(handle.slot, factors)
            self.policy_has_adapter = bool(factors)
            return
        if self._copies is not None:
            factors = {n: Factors(a.clone(), b.clone(), s) for n, (a, b, s) in factors.items()}
        executor.write_adapter(handle.slot, factors)
        if self._copies is not None:
            self._copies[handle.slot] = factors
        self.slots.add(handle)

    def remove(self, executor: Executor, name: str) -> None:
        self.slots.remove(name)
        self._empty_vacated(executor)

    def write_again(self, executor: Executor) -> None:
        """After the executor's type has changed."""
        for slot, factors in (self._copies or {}).items():
            executor.write_adapter(slot, factors)

    def _empty_vacated(self, executor: Executor) -> None:
        for slot in self.slots.take_vacated():
            (self._copies or {}).pop(slot, None)
            executor.write_adapter(slot, {})
