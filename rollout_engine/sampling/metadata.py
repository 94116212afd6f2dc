"""What a sampler takes and returns. Plain arrays, the same for every back end."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollout_engine.arrays import Ints, Records
from rollout_engine.sampling.bitmask import NO_BITMASKS, Bitmask

INVALID_TOKEN = -1  # drawn from logits that hold NaN or infinity
LOGPROB_BYTES = 12  # of a row of Samples.logprobs
_PACKED = np.dtype(f"V{LOGPROB_BYTES}")

# For each draw, its sampling mask as masks.py describes it, or None if it does not ask for one.
Masks = NDArray[np.object_]

# One token to draw. Its size is a multiple of 16 bytes, or Triton would compile more variants.
DRAW = np.dtype(
    [
        ("key", np.uint64),  # of the rollout's noise
        ("top_p", np.float64),
        ("min_p", np.float64),
        ("inverse_temperature", np.float32),  # 0 is greedy
        ("repetition_penalty", np.float32),
        ("presence_penalty", np.float32),
        ("frequency_penalty", np.float32),
        ("top_k", np.int32),  # 0 is off
        ("top_logprobs", np.int32),
        ("position", np.int32),  # in the completion
        ("prompt_length", np.int32),
        ("seen_row", np.int32),  # key into SamplingMetadata.seen_tokens
        ("bitmask", np.int32),  # 0 is none, and 1 is the first of SamplingMetadata.bitmasks
        ("bias", np.int32),  # likewise for SamplingMetadata.biases
        # With `try_reuse`, the draw is `reuse_token` if its log-probability reaches the threshold.
        ("try_reuse", np.int32),
        ("reuse_token", np.int32),
        ("accept_threshold", np.float32),
        ("sampling_mask", np.int32),  # 1 asks for the ids that it was drawn from
        ("entropy", np.int32),  # 1 asks for that of the tempered distribution
        ("counted", np.int32),  # this and the next are filled in by the CUDA sampler's PackedDraws
        ("distinct", np.int32),
    ],
    align=True,
)


class SeenTokens(NamedTuple):
    """A prompt and the completion so far, for penalties. Its first `counted` tokens come as counts.

    A draw therefore reads little more than the distinct ids, however long its sequence is.
    """

    counted: int
    tokens: Ints  # the distinct ids among those
    counts: Ints  # how often each of them occurs there after the prompt
    rest: Ints  # the later tokens, one by one. It may go on beyond the draw's position

    @classmethod
    def of(cls, tokens: Ints, prompt_length: int = 0, counted: int = 0) -> "SeenTokens":
        distinct, places = np.unique(tokens[:counted], return_inverse=True)
        counts = np.bincount(places[prompt_length:], minlength=len(distinct)).astype(np.int32)
        return cls(counted, distinct, counts, tokens[counted:])


class LogitBias(NamedTuple):
    """It is added to the logits before the penalties."""

    tokens: Ints  # distinct, in ascending order
    values: NDArray[np.float32]


@dataclass(frozen=True)
class SamplingMetadata:
    rows: Records
    seen_tokens: Mapping[int, SeenTokens]  # by `seen_row`; only penalised draws need one
    bitmasks: Bitmask = field(default_factory=lambda: NO_BITMASKS)  # [bitmasks, words]
    biases: Sequence[LogitBias] = ()
    watched: Sequence[int] = ()  # the draws whose hidden states come back too
    has_details: bool = True  # False promises that no draw asks for any of TOKEN_DETAILS

    @property
    def most_top_logprobs(self) -> int:
        return int(self.rows["top_logprobs"].max(initial=0)) if self.has_details else 0

    @property
    def asks_for_masks(self) -> bool:
        return self.has_details and bool(self.rows["sampling_mask"].any())

    @property
    def asks_for_entropies(self) -> bool:
        return self.has_details and bool(self.rows["entropy"].any())


@dataclass(frozen=True)
class Samples:
    tokens: Ints  # [rows]
    logprobs: NDArray[np.float32]  # [rows, 3]: sampled, raw, tempered
    top_tokens: Ints  # [rows, largest top_logprobs], padded with INVALID_TOKEN
    top_logprobs: NDArray[np.float32]
    masks: Masks | None = None  # [rows], if any draw asks for its sampling mask
    entropies: NDArray[np.float32] | None = None  # [rows], if any draw asks for its own
    hidden_states: NDArray[np.float32] | None = None  # a runner's, for the watched draws
    routes: Ints | None = None  # a runner's, for all rows, as `Decoder.new_routes` has them

    @classmethod
    def empty(
        cls,
        draws: SamplingMetadata,
        hidden_states: NDArray[np.float32] | None = None,
        routes: Ints | None = None,
    ) -> "Samples":
        rows, top = len(draws.rows), draws.most_top_logprobs
        return cls(
            _invalid_tokens((rows,)),
            np.zeros((rows, 3), np.float32),
            _invalid_tokens((rows, top)),
            np.zeros((rows, top), np.float32),
            np.full(rows, None) if draws.asks_for_masks else None,
            np.zeros(rows, np.float32) if draws.asks_for_entropies else None,
            hidden_states,
            routes,
        )

    def packed_logprobs(self) -> list[bytes]:
        rows: list[bytes] = self.logprobs.view(_PACKED).ravel().tolist()
        return rows

    def top_of(self, row: int) -> dict[int, float]:
        top = dict(zip(self.top_tokens[row].tolist(), self.top_logprobs[row].tolist(), strict=True))
        top.pop(INVALID_TOKEN, None)
        return top

    def mask_of(self, row: int) -> Ints:
        assert self.masks is not None
        mask: Ints = self.masks[row]
        return mask

    def entropy_of(self, row: int) -> float:
        assert self.entropies is not None
        return float(self.entropies[row])

    def __getitem__(self, rows: slice) -> "Samples":
        return Samples(
            self.tokens[rows],
            self.logprobs[rows],
            self.top_tokens[rows],
            self.top_logprobs[rows],
            None if self.masks is None else self.masks[rows],
            None if self.entropies is None else self.entropies[rows],
        )


def _invalid_tokens(shape: tuple[int, ...]) -> Ints:
    tokens = np.empty(shape, np.int32)
    tokens.fill(INVALID_TOKEN)  # np.full takes twice as long
    return tokens


# What a sequence can record for each token beside its log-probabilities. Each name is a keyword of
# `SamplingParams` and a field of `DRAW`, and its function reads one draw's value.
TOKEN_DETAILS: dict[str, Callable[[Samples, int], Any]] = {
    "top_logprobs": Samples.top_of,
    "sampling_mask": Samples.mask_of,
    "entropy": Samples.entropy_of,
}


def is_penalised(rows: Records) -> NDArray[np.bool_]:
    penalised: NDArray[np.bool_] = rows["repetition_penalty"] != 1
    penalised |= (rows["presence_penalty"] != 0) | (rows["frequency_penalty"] != 0)
    return penalised
