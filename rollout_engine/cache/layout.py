"""Where a step's rows write and read the KV cache. Plain arrays, the same for every back end."""

from dataclasses import dataclass, field

import numpy as np

from rollout_engine.arrays import NO_INTS, Count, Ints, Records, ceil_div

PAGE_SIZE = 16


NO_SHIFT = -1
MAX_SHIFTED_READS = 16384  # of a segment by a row, in one step. A GPU keeps a result for each

# A run of pages and the consecutive rows that read it. A row at position p with shift s rotates its
# query to p - s and sees the keys at positions up to p - s. One softmax spans all of a row's
# segments, in the order in which they are listed.
SEGMENT = np.dtype(
    [
        ("first_page", np.int32),  # index into AttentionMetadata.pages
        ("first_position", np.int32),  # of the first key
        ("length", np.int32),  # in keys
        ("first_row", np.int32),
        ("rows", np.int32),
        (
            "first_shift",
            np.int32,
        ),  # index of `rows` entries of AttentionMetadata.shifts, or NO_SHIFT
    ]
)


@dataclass(frozen=True)
class AttentionMetadata:
    """All rows write their keys and values before any row reads."""

    positions: Ints  # [rows]
    slots: Ints  # [rows]: page * PAGE_SIZE + offset
    pages: Ints
    segments: Records
    shifts: Ints = field(default_factory=lambda: NO_INTS)
    rope_positions: Ints | None = None
    """[rows, 3]: where M-RoPE rotates each row's query and key, if that is not at `positions`,
    which still say what a row sees. Only a model with M-RoPE heeds them, and not with a shift."""


BEGUN = -1


@dataclass(frozen=True)
class StateMetadata:
    """Where a step's rows find the states of recurrent layers.

    A slot serves one page of one sequence. It holds the state at the start of that page, and what
    each of the page's tokens has added. A row reads the entries before its own and then writes its
    own, so a sequence may go back to any position within its slot's page.

    A row at the start of a page first begins that page in its slot: with zeros at position 0, and
    otherwise from the full slot of the page before, which may be the same slot. No run may touch a
    slot that another run of the step writes.
    """

    positions: Ints  # [rows]
    slots: Ints  # [rows]
    runs: Ints
    """[runs, (first row, rows, source)]: consecutive tokens of one sequence. The runs cover the
    rows in order. If a run's first row starts a page, `source` is the slot of the page before, or
    BEGUN if the row's slot has begun its page already."""


def pages_for(tokens: Count) -> Count:
    return ceil_div(tokens, PAGE_SIZE)
