"""How sequences sample and stop, in the form that the scheduler and the samplers read."""

from collections.abc import Callable
from dataclasses import dataclass

from rollout_engine.adapter_slots import POLICY_HANDLE, AdapterHandle
from rollout_engine.arrays import Ints, Records
from rollout_engine.sampling.bitmask import Bitmask
from rollout_engine.sampling.constraint import Constraint
from rollout_engine.sampling.metadata import LogitBias

# The temperature, the truncations and the penalties, and a digest of any bias or constraint.
Distribution = tuple[float, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Rules:
    draw: Records  # a DRAW with the fields that are the same for all of its sequences
    stop_ids: frozenset[int] = frozenset()
    min_new_tokens: int = 0
    ends_in_stop_string: Callable[[Ints, list[int]], bool] | None = None
    distribution: Distribution = ()
    penalised: bool = False
    bias: LogitBias | None = None
    constraint: Constraint | None = None  # if there is one, it includes the two bitmasks below
    bitmask: Bitmask | None = None  # of `allowed_token_ids`
    early_bitmask: Bitmask | None = None  # in its place below `min_new_tokens`
    details: tuple[str, ...] = ()  # the keys of TOKEN_DETAILS that are recorded
    adapter: AdapterHandle = POLICY_HANDLE

    @property
    def edits_every_draw(self) -> bool:
        return bool(self.bias or self.constraint) or self.bitmask is not None

    def bitmask_at(self, position: int) -> Bitmask | None:
        return self.early_bitmask if position < self.min_new_tokens else self.bitmask
