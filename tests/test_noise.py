"""Seeds keep their meaning across releases. Nothing pinned here may ever change."""

import hashlib
import math

import numpy as np
import pytest
import torch
from tiny import make_model

from rollout_engine import RolloutEngine
from rollout_engine.sampling.noise import gumbel, philox, rollout_keys, token_noise

ONES = 0xFFFFFFFF
# Of seed 7 and the prompt [1, 2, 256]: the key of index 5, and the tokens of indices 4 and 5.
KEY = 0xBF293DC34B004AB0
GOLDEN = [[387, 2159, 1954, 4146, 1327, 155], [3522, 3874, 4665, 3702, 1695, 1818]]


@pytest.mark.parametrize(
    ("key", "counter", "words"),
    [  # The known answers that Philox's authors publish with Random123.
        (0, [0, 0, 0, 0], [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        (2**64 - 1, [ONES] * 4, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            0x299F31D0_A4093822,
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_philox(key, counter, words):
    assert philox(key, np.array([counter], np.uint64)).tolist() == [words]


def test_the_key_is_the_documented_hash():
    message = bytes.fromhex("0700000000000000 01000000 02000000 00010000 0500000000000000")
    expected = int.from_bytes(hashlib.blake2b(message, digest_size=8).digest(), "little")
    assert rollout_keys(7, np.array([1, 2, 256], np.int32), [5]) == [expected] == [KEY]


def test_the_noise_is_the_documented_formula():
    words = philox(KEY, np.array([[0, 9, 0, 0], [0, 9, 1, 0]], np.uint64)).ravel().tolist()
    expected = [-math.log(-math.log1p(-(word + 0.5) / 2**32)) for word in words[:6]]
    assert token_noise(KEY, 9, 6).tolist() == pytest.approx(expected, abs=1e-14)


def test_the_noise_is_finite_and_has_a_long_tail():
    highest, lowest = gumbel(np.array([0, ONES], np.uint64))
    assert highest == pytest.approx(33 * math.log(2))
    assert lowest == pytest.approx(-math.log(33 * math.log(2)))


@torch.no_grad()
def test_golden_tokens(backend):
    """With all logits equal, the noise alone picks the tokens."""
    model = make_model(vocab_size=5003)
    model.lm_head.weight.zero_()
    engine = RolloutEngine.from_model(model, backend=backend)
    group = engine.generate_group([1, 2, 256], n=2, first_index=4, max_new_tokens=6, seed=7)
    assert [rollout.token_ids for rollout in group] == GOLDEN
    assert group[1].token_ids == [token_noise(KEY, p, 5003).argmax() for p in range(6)]


def test_renewals_follow_the_index_in_the_key():
    def key(*words):
        message = b"".join(value.to_bytes(size, "little") for value, size in words)
        return int.from_bytes(hashlib.blake2b(message, digest_size=8).digest(), "little")

    keys = rollout_keys(7, np.array([5], np.int32), [0, 2], epoch=2, refresh=1 / 3)
    assert keys == [key((7, 8), (5, 4), (0, 8)), key((7, 8), (5, 4), (2, 8), (1, 8))]
