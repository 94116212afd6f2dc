"""The running sequences as arrays, so that planning a step has no loop over them."""

from array import array
from bisect import bisect_left
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollout_engine.kernels.layout import PAGE_SIZE, Ints, Records, pages_for
from rollout_engine.kernels.sampling import DRAW, TokenHistory
from rollout_engine.scheduling.sequence import Sequence
from rollout_engine.scheduling.token_counts import TokenCounts

Slots = NDArray[np.intp]  # the type that indexes without a conversion

_rank_of = attrgetter("rank")


class Batch:
    """A sequence is a count of computed tokens catching up with its known tokens.

    Arrays are indexed by a sequence's slot, and grow as sequences get more or longer.
    """

    def __init__(self) -> None:
        self.sequences: list[Sequence] = []  # by rank, which keeps siblings together
        self.roster = 0  # changes whenever they do
        self._order = array("i")
        self._as_array: tuple[int, Slots] = 0, np.zeros(0, np.intp)
        self._free_slots: list[int] = []
        self._token_counts: dict[int, TokenCounts] = {}  # by slot, for those with a penalty

        self.tokens: Ints = np.zeros((0, 0), np.int32)
        self.pages: Ints = np.zeros((0, 0), np.int32)
        self.page_count: Ints = np.zeros(0, np.int32)
        self.length: Ints = np.zeros(0, np.int32)  # known tokens
        self.computed: Ints = np.zeros(0, np.int32)  # tokens whose KV is in the pages
        self.scheduled: Ints = np.zeros(0, np.int32)  # tokens in the current step
        self.stem_length: Ints = np.zeros(0, np.int32)
        self.unscored: Ints = np.zeros(0, np.int32)  # 0 unless it is scored, not sampled
        self.hosting = np.zeros(0, bool)  # an episode, so it draws nothing itself
        self.min_length: Ints = np.zeros(0, np.int32)  # below it, stop ids are banned
        self.max_length: Ints = np.zeros(0, np.int32)
        self.started_at: Ints = np.zeros(0, np.int32)  # its length when it joined the batch
        self.draws: Records = np.zeros(0, DRAW)

    def __len__(self) -> int:
        return len(self.sequences)

    @property
    def order(self) -> Slots:
        """The slots of `sequences`. Read-only."""
        if self._as_array[0] != self.roster:
            self._as_array = self.roster, np.array(self._order, np.intp)
        return self._as_array[1]

    def add(self, sequence: Sequence, pages: list[int], computed: int) -> None:
        if not self._free_slots:
            self._add_slots()
        self._widen(len(pages))
        slot = sequence.slot = self._free_slots.pop()
        place = bisect_left(self.sequences, sequence.rank, key=_rank_of)
        self.sequences.insert(place, sequence)
        self._order.insert(place, slot)
        self.roster += 1

        self.tokens[slot, : sequence.length] = sequence.tokens()
        self.pages[slot, : len(pages)] = pages
        self.page_count[slot] = len(pages)
        self.length[slot] = sequence.length
        self.computed[slot] = computed
        self.stem_length[slot] = sequence.stem_length
        self.unscored[slot] = sequence.unscored
        self.hosting[slot] = sequence.script is not None
        self.min_length[slot] = len(sequence.prompt) + sequence.rules.min_new_tokens
        self.max_length[slot] = sequence.max_length
        self.started_at[slot] = sequence.length
        self.draws[slot] = sequence.rules.draw
        self.draws["key"][slot] = sequence.key
        self.draws["prompt_length"][slot] = len(sequence.prompt)
        self.draws["history_row"][slot] = slot
        if sequence.rules.penalised:
            self._token_counts[slot] = TokenCounts(sequence)

    def remove(self, sequence: Sequence) -> None:
        place = bisect_left(self.sequences, sequence.rank, key=_rank_of)
        del self.sequences[place], self._order[place]
        self.roster += 1
        self._free_slots.append(sequence.slot)
        self._token_counts.pop(sequence.slot, None)
        sequence.slot = -1

    def histories(self) -> dict[int, TokenHistory]:
        """By slot. They see the tokens that are appended, until a sequence or a page is added."""
        counts = self._token_counts.items()
        return {slot: each.history(self.tokens[slot]) for slot, each in counts}

    def pages_of(self, sequence: Sequence) -> list[int]:
        pages: list[int] = self.pages[sequence.slot, : self.page_count[sequence.slot]].tolist()
        return pages

    def slots_without_room(self) -> Slots:
        """Those whose newest token starts a page."""
        order = self.order
        slots: Slots = order[self.length[order] > self.page_count[order] * PAGE_SIZE]
        return slots

    def pages_to_grow(self, tokens: int) -> int:
        """Those that its sequences lack for up to `tokens` more each."""
        order = self.order
        length = self.length[order]
        reach = length + np.minimum(self.max_length[order] - length, tokens)
        return int((pages_for(reach) - self.page_count[order]).sum())

    def append_pages(self, slots: Slots, pages: list[int]) -> None:
        self._widen(int(self.page_count[slots].max()) + 1)
        self.pages[slots, self.page_count[slots]] = pages
        self.page_count[slots] += 1

    def append_tokens(self, slots: Slots, tokens: Ints) -> None:
        length = self.length[slots]
        self.tokens[slots, length] = tokens
        self.length[slots] = length + 1

    def add_draft(self, sequence: Sequence, tokens: list[int], pages: list[int]) -> None:
        """Behind its known tokens, where penalties find them too."""
        slot, count = sequence.slot, self.page_count[sequence.slot]
        self._widen(count + len(pages))
        self.pages[slot, count : count + len(pages)] = pages
        self.page_count[slot] += len(pages)
        self.tokens[slot, sequence.length : sequence.length + len(tokens)] = tokens
        self.scheduled[slot] += len(tokens)

    def settle_draft(self, sequence: Sequence) -> list[int]:
        """Catches up with what the sequence accepted. Returns the pages that it does not need."""
        slot, length, needed = sequence.slot, sequence.length, pages_for(sequence.length)
        self.length[slot], self.computed[slot] = length, length - 1
        self.tokens[slot, length - 1] = sequence.completion[-1]
        spare: list[int] = self.pages[slot, needed : self.page_count[slot]].tolist()
        self.page_count[slot] -= len(spare)
        return spare

    def _add_slots(self) -> None:
        old = len(self.length)
        new = max(8, 2 * old)
        for name, value in vars(self).items():
            if isinstance(value, np.ndarray):
                setattr(self, name, _grown(value, (new, *value.shape[1:])))
        self._free_slots += reversed(range(old, new))

    def _widen(self, pages: int) -> None:
        # One page more, for a sampled token that has no page yet.
        if pages >= self.pages.shape[1]:
            slots, width = len(self.pages), pages + 1 + pages // 2
            self.pages = _grown(self.pages, (slots, width))
            self.tokens = _grown(self.tokens, (slots, width * PAGE_SIZE))


def _grown(old: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    grown = np.zeros(shape, old.dtype)
    grown[tuple(map(slice, old.shape))] = old
    return grown
