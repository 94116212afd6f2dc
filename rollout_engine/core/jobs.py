"""A call in flight."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, Generic, Protocol, TypeVar

from rollout_engine.outputs import Progress
from rollout_engine.requests.policy import Policy
from rollout_engine.scheduling.sequence import Sequence

Result = TypeVar("Result", covariant=True)
ProgressCallback = Callable[[Progress], object]


class Work(Protocol[Result]):
    """A checked call: its sequences, and what to make of them."""

    groups: list[list[Sequence]]
    spans_updates: bool
    """If not, it is finished before the weights change."""

    def unfinished_siblings(self) -> list[list[Sequence]]: ...

    def review(self, arrived: list[Sequence]) -> tuple[list[Sequence], list[Sequence]]:
        """After these have halted or ended: whom to prune, and whose `halt_at` has moved."""

    def rewind(self) -> None:
        """Brings the sequences back to their last whole token, after an exception."""

    def start_over(self) -> None:
        """Brings the sequences back to their first token."""

    def result(self, policy: Policy) -> Result: ...


@dataclass(eq=False)
class Job(Generic[Result]):
    work: Work[Result]
    progress: ProgressCallback | None = None
    on_end: Callable[["Job[Any]"], object] | None = None
    """After an exception it may be called a second time."""

    # The loop's.
    number: int = 0
    unfinished: int = 0
    generated_tokens: int = 0  # counted only for `progress`
    total: int = 0
    ended: bool = False
    value: Any = None
    error: BaseException | None = None

    def sequences(self) -> Iterator[Sequence]:
        return chain.from_iterable(self.work.groups)

    def rollout_groups(self) -> list[list[Sequence]]:
        """Neither scores nor episodes: those that drafts, the history and timelines are of."""
        groups = self.work.groups if self.work.spans_updates else []
        return [siblings for siblings in groups if not siblings[0].script]

    def has_tokens_of(self, version: int) -> bool:
        """From before the last weight update."""
        writers = (w for s in self.sequences() for w in (s.script.writers if s.script else [s]))
        return any(version in writer.earlier_versions for writer in writers)

    def result(self) -> Result:
        if self.error is not None:
            raise self.error
        value: Result = self.value
        return value
