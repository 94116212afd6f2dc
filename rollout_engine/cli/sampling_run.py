"""Sample a group for each prompt, and hand the groups out as they finish."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Container, Iterator
from hashlib import blake2b
from typing import TYPE_CHECKING, Any

from rollout_engine.cli.errors import InputError
from rollout_engine.errors import NumericalError, PromptError
from rollout_engine.outputs import Group, Progress

if TYPE_CHECKING:
    from rollout_engine.engine.sync_engine import RolloutEngine

# The scheduler sorts this many batches at a time by expected length, so as many are kept waiting.
_WAITING_BATCHES = 8


class SamplingRun:
    """Gives the groups of one `generate_groups` call, whichever of them are left out.

    Making it checks every prompt. `places` name the prompts in error messages.
    """

    def __init__(
        self, engine: RolloutEngine, prompts: list[Any], places: list[str], keywords: dict[str, Any]
    ) -> None:
        self.engine, self._prompts, self._places = engine, prompts, places
        self._keywords, self._size = keywords, keywords.get("n", 1)
        self._first_indices = []
        copies: Counter[bytes] = Counter()
        whole = blake2b(digest_size=8)
        for position in range(len(prompts)):
            digest = blake2b(str(self._checked_ids(position)).encode(), digest_size=16).digest()
            # As within one call, a repeated prompt continues the indices of its earlier copies.
            self._first_indices.append(keywords.get("first_index", 0) + copies[digest] * self._size)
            copies[digest] += 1
            whole.update(digest)
        self.token_digest = whole.hexdigest()

    def groups(
        self, finished: Container[int], progress: Callable[[Progress], object] | None
    ) -> Iterator[tuple[int, Group]]:
        """Yields (position, group) for the prompts whose position is not in `finished`."""
        engine = self.engine
        queue = deque(i for i in range(len(self._prompts)) if i not in finished)
        most_waiting = _WAITING_BATCHES * (engine.config.max_running or 1)
        total = len(queue) * self._size
        positions: dict[int | None, int] = {}  # by ticket
        waiting = 0
        while queue or engine.busy:
            while queue and waiting < most_waiting:
                position = queue.popleft()
                keywords = self._keywords | {"first_index": self._first_indices[position]}
                positions[engine.submit(self._prompts[position], **keywords)] = position
                waiting += self._size
            try:
                groups = engine.step()
            except NumericalError as error:
                raise InputError(f"{self._places[positions[error.ticket]]}: {error}") from error
            yield from ((positions.pop(group.ticket), group) for group in groups)
            stats = engine.stats()
            waiting = stats.waiting_sequences
            if progress:
                unfinished = len(queue) * self._size + waiting + stats.running_sequences
                progress(Progress(total - unfinished, total, stats.generated_tokens))

    def _checked_ids(self, position: int) -> list[int]:
        """A group that is aborted before its first step has been checked, and costs no pass."""
        keywords: dict[str, Any] = self._keywords | {"n": 1, "seed": None}
        try:
            self.engine.abort(self.engine.submit(self._prompts[position], **keywords))
        except PromptError as error:
            raise InputError(f"{self._places[position]}: {error.reason}") from error
        [group] = self.engine.step()
        return group.prompt_ids
