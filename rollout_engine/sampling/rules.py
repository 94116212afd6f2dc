"""How sequences sample and stop, in the form that the scheduler and the samplers read."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from rollout_engine.arrays import Ints, Records

Distribution = tuple[float, ...]  # the temperature, the truncations and the penalties


class LogitMask(Protocol):
    """Bans tokens, depending only on the completion so far, so that a sequence can restart.

    It is asked after the forward pass has been submitted, so its time overlaps the device's.
    """

    @property
    def until(self) -> int:
        """The length of the completion from which it bans nothing."""

    def banned(self, completion: Ints) -> frozenset[int]: ...


@dataclass(frozen=True)
class NoEarlyStop:
    """The mask of `min_new_tokens`."""

    until: int
    stop_ids: frozenset[int]

    def banned(self, completion: Ints) -> frozenset[int]:
        return self.stop_ids


@dataclass(frozen=True, eq=False, slots=True)
class Rules:
    draw: Records  # a DRAW with the fields that are the same for all of its sequences
    stop_ids: frozenset[int] = frozenset()
    min_new_tokens: int = 0
    ends_in_stop_string: Callable[[Ints, list[int]], bool] | None = None
    distribution: Distribution = ()
    penalised: bool = False
    mask: LogitMask | None = None
    details: tuple[str, ...] = ()  # the keys of TOKEN_DETAILS that are recorded
