"""Draws as the sampler's kernels read them, and their results as the scheduler does."""

from dataclasses import dataclass

import numpy as np
import triton
import triton.language as tl

from rollout_engine.arrays import Ints, Records
from rollout_engine.kernels.cuda.language import Pointer, Scalar
from rollout_engine.kernels.cuda.records import word, words
from rollout_engine.sampling.metadata import (
    DRAW,
    INVALID_TOKEN,
    Samples,
    SamplingMetadata,
    is_penalised,
)

DRAW_WORDS, KEY, POSITION = words(DRAW), word(DRAW, "key"), word(DRAW, "position")
INVERSE_TEMPERATURE, ACCEPT_THRESHOLD = (
    word(DRAW, "inverse_temperature"),
    word(DRAW, "accept_threshold"),
)
TRY_REUSE, REUSE_TOKEN = word(DRAW, "try_reuse"), word(DRAW, "reuse_token")
TOP_K, TOP_P, MIN_P = word(DRAW, "top_k"), word(DRAW, "top_p"), word(DRAW, "min_p")
REPETITION = word(DRAW, "repetition_penalty")
PRESENCE, FREQUENCY = word(DRAW, "presence_penalty"), word(DRAW, "frequency_penalty")
PROMPT_LENGTH, SEEN = word(DRAW, "prompt_length"), word(DRAW, "seen_row")
BITMASK, BIAS = word(DRAW, "bitmask"), word(DRAW, "bias")
COUNTED, DISTINCT = word(DRAW, "counted"), word(DRAW, "distinct")
SAMPLING_MASK, ENTROPY = word(DRAW, "sampling_mask"), word(DRAW, "entropy")

# A result is the token, its three log-probabilities, the raw softmax's peak and log-total, and the
# entropy. The top tokens and their logits follow.
RESULT_WORDS = 7


# `lists` starts with the ids that are always banned: a range, then how many others, then those.
BANNED_FROM, BANNED_UNTIL, OTHERS_BANNED, FIRST_OTHER = map(tl.constexpr, range(4))


@dataclass(frozen=True)
class PackedDraws:
    """`seen_row` and `bias` are indices into `lists`.

    Seen tokens lie there as the `distinct` tokens, their counts, and then the rest. A bias lies
    there once for all its draws, as its length, its tokens and its values.
    """

    rows: Records
    lists: Ints  # the ids that are always banned, the biases, and the seen tokens
    bitmasks: Ints  # [bitmasks, words], a view of the scheduler's

    @classmethod
    def of(cls, draws: SamplingMetadata, always_banned: Ints) -> "PackedDraws":
        """`always_banned` comes from `pack_banned`."""
        rows = draws.rows.view(np.int32).copy().view(DRAW)  # records copy slowly
        lists = [always_banned]
        if draws.biases:
            sizes = [1 + 2 * len(bias.tokens) for bias in draws.biases]
            rows["bias"] = np.cumsum([0, len(always_banned), *sizes])[rows["bias"]]
            for tokens, values in draws.biases:
                lists += np.array([len(tokens)]), tokens, values.view(np.int32)
        if draws.seen_tokens and (reads := is_penalised(rows)).any():
            needed, index = np.unique(rows["seen_row"][reads], return_inverse=True)
            lengths = np.zeros(len(needed), np.int32)
            np.maximum.at(lengths, index, (rows["prompt_length"] + rows["position"])[reads])
            start, fields = sum(map(len, lists)), []
            for row, length in zip(needed.tolist(), lengths.tolist(), strict=True):
                counted, tokens, counts, rest = draws.seen_tokens[row]
                lists += tokens, counts, rest[: length - counted]
                fields.append((start, counted, len(tokens)))
                start += 2 * len(tokens) + length - counted
            starts, counted_tokens, distinct = np.array(fields)[index].T
            rows["seen_row"][reads] = starts
            rows["counted"][reads], rows["distinct"][reads] = counted_tokens, distinct
        return cls(rows, np.concatenate(lists, dtype=np.int32), draws.bitmasks.view(np.int32))

    @property
    def has_edits(self) -> bool:
        """Whether a draw has a bias or a penalty, or ids beside the range are always banned."""
        return bool(len(self.lists) > FIRST_OTHER.value)

    @property
    def arrays(self) -> tuple[Ints, Ints, Ints]:
        return self.rows.view(np.int32), self.lists, self.bitmasks


def pack_banned(ids: Ints) -> Ints:
    """The last run of consecutive ids is a vocabulary's padding, which two comparisons can ban."""
    gaps = np.flatnonzero(ids[1:] != ids[:-1] + 1)
    others = gaps[-1] + 1 if len(gaps) else 0
    head = (ids[others], ids[-1] + 1, others) if len(ids) else (0, 0, 0)
    return np.concatenate([head, ids[:others]], dtype=np.int32)


def unpack_results(results: Ints, rows: Records, out: Samples) -> None:
    floats = results.view(np.float32)
    out.tokens[:], out.logprobs[:] = results[:, 0], floats[:, 1:4]
    if out.entropies is not None:
        out.entropies[:] = floats[:, 6]
    if top := out.top_tokens.shape[1]:
        logits = floats[:, RESULT_WORDS + top :]
        wanted = (np.arange(top) < rows["top_logprobs"][:, None]) & (logits > -np.inf)
        wanted &= (out.tokens != INVALID_TOKEN)[:, None]
        np.copyto(out.top_tokens, results[:, RESULT_WORDS : RESULT_WORDS + top], where=wanted)
        with np.errstate(invalid="ignore"):
            np.copyto(out.top_logprobs, logits - floats[:, 4:5] - floats[:, 5:6], where=wanted)


@triton.jit
def field(at: Pointer, dtype: tl.constexpr) -> Scalar:
    """Of a draw, where it is not an int32."""
    return tl.load(at.to(tl.pointer_type(dtype)))
