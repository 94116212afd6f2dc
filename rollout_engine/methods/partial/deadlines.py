"""Plans a call of `collect` so that no group is worked on only to become too stale."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass


class Deadlines:
    """A group's deadline is the number of later calls that could still return it.

    Each call returns at most `groups` groups. So at most `groups * (k + 1)` may have a deadline of
    `k` or less when a call begins, and at most `groups * k` when it ends. This is scheduling by
    earliest deadline. A group without a bound on its staleness has an infinite deadline.
    """

    def __init__(self, groups: int | None, segmented: bool) -> None:
        self._groups = groups or math.inf
        self._segmented = segmented
        self._admitted = Counter[float]()
        self._accepted = Counter[float]()

    def admit(self, deadline: float, has_tokens: bool) -> bool:
        """Counts a group in, unless it could never be returned in time."""
        # Under `segment_tokens`, a call may return nothing before a deadline has come. All the
        # groups that begin together must then fit in the one call that is left to them.
        begins = self._segmented and not has_tokens and deadline < math.inf
        if begins and self._admitted[deadline] >= self._groups:
            return False
        self._admitted[deadline] += 1
        if any(k >= deadline and due > self._groups * (k + 1) for k, due, _ in self._totals()):
            self.set_aside(deadline)
            return False
        return True

    def set_aside(self, deadline: float) -> None:
        self._admitted[deadline] -= 1

    def accept(self, deadline: float) -> None:
        self._accepted[deadline] += 1

    @property
    def met(self) -> bool:
        """Whether the groups that this call would leave can all be returned in time."""
        return all(
            accepted >= (due - self._groups * k if k else due)
            for k, due, accepted in self._totals()
        )

    def _totals(self) -> Iterator[tuple[float, int, int]]:
        """For each finite deadline, the groups admitted and accepted with it or an earlier one."""
        admitted = accepted = 0
        for deadline in sorted(self._admitted.keys() - {math.inf}):
            admitted += self._admitted[deadline]
            accepted += self._accepted[deadline]
            yield deadline, admitted, accepted


@dataclass
class Pace:
    """How the weights' version moved around the last call. Plans assume the same again."""

    last_version: int | None = None  # when the last call began
    versions_per_call: int = 1
    versions_within_call: int = 0  # of those, the ones that came while the last call ran

    def begin_call(self, version: int) -> None:
        if self.last_version is not None and version > self.last_version:
            self.versions_per_call = version - self.last_version
        self.last_version = version

    def end_call(self, version: int) -> None:
        self.versions_within_call = max(version - (self.last_version or 0), 0)

    def deadline(self, spare_versions: int, version: int) -> int:
        """For a group that may still become staler by `spare_versions`."""
        still_expected = max(self.versions_within_call - (version - (self.last_version or 0)), 0)
        return max(spare_versions - still_expected, 0) // self.versions_per_call
