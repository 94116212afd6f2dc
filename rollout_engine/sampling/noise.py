"""Addressed noise, as docs/sampling.md defines it. Users' seeds depend on every detail."""

import hashlib
import struct
from collections.abc import Iterable
from fractions import Fraction
from math import floor

import numpy as np
from numpy.typing import NDArray

from rollout_engine.arrays import Ints, ceil_div

TOKEN_STREAM, LENIENCE_STREAM, PRUNING_STREAM = 0, 1, 2
_LOW = 0xFFFFFFFF


def rollout_keys(
    seed: int,
    prompt_ids: Ints,
    indices: Iterable[int],
    epoch: int = 0,
    refresh: float | None = None,
    media_digests: bytes = b"",
) -> list[int]:
    """The 64-bit Philox key of each rollout."""
    group = hashlib.blake2b(struct.pack("<Q", seed), digest_size=8)
    group.update(prompt_ids.astype("<u4").tobytes() + media_digests)
    keys, share = [], refresh_share(refresh)
    for index in indices:
        rollout = group.copy()
        rollout.update(struct.pack("<Q", index))
        if share and (count := renewals(index, epoch, share)):
            rollout.update(struct.pack("<Q", count))
        keys.append(int.from_bytes(rollout.digest(), "little"))
    return keys


def refresh_share(refresh: float | None) -> Fraction:
    return Fraction(refresh or 0).limit_denominator(10**6)


def renewals(index: int, epoch: int, share: Fraction) -> int:
    """How often a rollout has had new noise by `epoch`."""
    return floor((epoch + index) * share) - floor(index * share)


def philox(key: int, counters: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Philox4x32-10 on [count, 4] counters. Words are 32-bit, held in 64 for the products."""
    c0, c1, c2, c3 = counters.T
    k0, k1 = key & _LOW, key >> 32
    for _ in range(10):
        p0, p1 = c0 * np.uint64(0xD2511F53), c2 * np.uint64(0xCD9E8D57)
        c0, c1, c2, c3 = (p1 >> 32) ^ c1 ^ k0, p1 & _LOW, (p0 >> 32) ^ c3 ^ k1, p0 & _LOW
        k0, k1 = (k0 + 0x9E3779B9) & _LOW, (k1 + 0xBB67AE85) & _LOW
    return np.stack([c0, c1, c2, c3], axis=1)


def uniform(words: NDArray[np.uint64]) -> NDArray[np.float64]:
    return (words.astype(np.float64) + 0.5) * 2.0**-32


def gumbel(words: NDArray[np.uint64]) -> NDArray[np.float64]:
    return -np.log(-np.log1p(-uniform(words)))


def position_uniforms(key: int, stream: int, positions: int) -> NDArray[np.float64]:
    counters = np.zeros((positions, 4), np.uint64)
    counters[:, 0], counters[:, 1] = stream, np.arange(positions)
    return uniform(philox(key, counters)[:, 0])


def token_noise(key: int, position: int, vocab_size: int) -> NDArray[np.float64]:
    counters = np.zeros((ceil_div(vocab_size, 4), 4), np.uint64)
    counters[:, 0], counters[:, 1], counters[:, 2] = TOKEN_STREAM, position, range(len(counters))
    return gumbel(philox(key, counters).ravel()[:vocab_size])
