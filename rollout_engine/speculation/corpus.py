"""All that is known of one prompt's rollouts, as a source of drafts."""

from rollout_engine import _native
from rollout_engine.arrays import Ints

_CONTEXT = _native.SuffixIndex.LONGEST
# An index takes up to 800 bytes a token. It starts from a share each of the prompt, the earlier
# rollouts and the siblings' latest tokens, and starts again when it has grown to four.
_SHARE = 1 << 14


class DraftCorpus:
    """The index is built when a draft is first wanted, so a busy batch pays nothing for it."""

    def __init__(self, prompt: Ints, earlier: list[Ints]) -> None:
        self._prompt = prompt
        self._earlier = earlier  # newest first
        self._completions: list[list[int]] = []  # the live sequences' own lists
        self._indexed: list[int] = []  # of each, how many tokens
        self._index: _native.SuffixIndex | None = None
        self._size = 0
        self._ending: list[int] = prompt[-_CONTEXT:].tolist()

    def __len__(self) -> int:
        return len(self._completions)

    def adopt(self, completion: list[int]) -> None:
        self._indexed.append(0)
        self._completions.append(completion)

    def catch_up(self) -> None:
        if self._index is None or self._size > 4 * _SHARE:
            self._start_index()
        for i, completion in enumerate(self._completions):
            if (length := len(completion)) > self._indexed[i]:
                start = max(self._indexed[i], length - _SHARE // len(self))
                self._add(self._context(completion, start), completion[start:])
                self._indexed[i] = length

    def drop_index(self) -> None:
        self._index = None

    def draft(
        self, completion: list[int], limit: int, floor: float
    ) -> tuple[list[int], list[float]]:
        assert self._index
        return self._index.draft(self._context(completion, len(completion)), limit, floor)

    def _context(self, completion: list[int], end: int) -> list[int]:
        return (
            completion[end - _CONTEXT : end] if end >= _CONTEXT else self._ending + completion[:end]
        )

    def _start_index(self) -> None:
        self._index, self._size = _native.SuffixIndex(), 0
        for tokens in self._earlier:
            self._add(self._ending, tokens[: _SHARE - self._size].tolist())
        self._add([], self._prompt[-_SHARE:].tolist())
        self._indexed = [0] * len(self)

    def _add(self, context: list[int], tokens: list[int]) -> None:
        assert self._index
        self._index.add(context + tokens, len(context))
        self._size += len(tokens)
