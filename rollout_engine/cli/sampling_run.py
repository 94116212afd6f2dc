"""Sample a group for each prompt, and hand the groups out as they finish."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Container, Iterator
from hashlib import blake2b
from typing import TYPE_CHECKING, Any

from rollout_engine.cli.errors import InputError
from rollout_engine.cli.picture_store import with_pictures_read
from rollout_engine.errors import GroupError, PromptError
from rollout_engine.outputs import Group, Progress

if TYPE_CHECKING:
    from rollout_engine.engine.sync_engine import RolloutEngine

# The scheduler sorts this many batches at a time by expected length, so as many are kept waiting.
_WAITING_BATCHES = 8
MAX_PIXEL_BYTES = 2**30  # of the decoded pictures of unfinished groups; one more prompt may pass it


class SamplingRun:
    """Gives the groups of one `generate_groups` call, whichever of them are left out.

    Making it checks every prompt. `places` name the prompts in error messages.
    """

    def __init__(
        self, engine: RolloutEngine, prompts: list[Any], places: list[str], keywords: dict[str, Any]
    ) -> None:
        self.engine, self._prompts, self._places = engine, prompts, places
        self._keywords, self._size = keywords, keywords.get("n", 1)
        self._first_indices, self._pixel_bytes = [], []
        copies: Counter[bytes] = Counter()
        whole = blake2b(digest_size=8)
        for position in range(len(prompts)):
            digest, pixel_bytes = self._check(position)
            self._pixel_bytes.append(pixel_bytes)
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
        waiting = pixel_bytes = 0
        while queue or engine.busy:
            while queue and waiting < most_waiting and pixel_bytes < MAX_PIXEL_BYTES:
                position = queue.popleft()
                keywords = self._keywords | {"first_index": self._first_indices[position]}
                positions[self._submit(position, keywords)] = position
                pixel_bytes += self._pixel_bytes[position]
                waiting += self._size
            try:
                groups = engine.step()
            except GroupError as error:
                raise InputError(f"{self._places[positions[error.ticket]]}: {error}") from error
            pixel_bytes -= sum(self._pixel_bytes[positions[group.ticket]] for group in groups)
            yield from ((positions.pop(group.ticket), group) for group in groups)
            stats = engine.stats()
            waiting = stats.waiting_sequences
            if progress:
                unfinished = len(queue) * self._size + waiting + stats.running_sequences
                progress(Progress(total - unfinished, total, stats.generated_tokens))

    def _submit(self, position: int, keywords: dict[str, Any]) -> int:
        try:
            return self.engine.submit(with_pictures_read(self._prompts[position]), **keywords)
        except PromptError as error:
            raise InputError(f"{self._places[position]}: {error.reason}") from error

    def _check(self, position: int) -> tuple[bytes, int]:
        """A digest of the prompt as the model sees it, and the memory that its pictures hold."""
        # A group that is aborted before its first step has been checked, and costs no pass.
        self.engine.abort(self._submit(position, self._keywords | {"n": 1, "seed": None}))
        [group] = self.engine.step()
        digest, pixel_bytes = blake2b(str(group.prompt_ids).encode(), digest_size=16), 0
        for item in group.media.items if group.media else ():
            digest.update(item.digest)
            pixel_bytes += item.content.nbytes
        return digest.digest(), pixel_bytes
