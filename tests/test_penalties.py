"""Penalties over rollouts long enough for their running counts to matter."""

import numpy as np
import pytest
import torch
from tiny import TOLERANCE, make_model, oracle_logits, picked, random_ids

from rollout_engine import RolloutEngine
from rollout_engine.kernels.cpu import CpuKernels
from rollout_engine.kernels.cuda.draws import PackedDraws, pack_banned

PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.2}
CALL = {"seed": 0, "ignore_eos": True, **PENALTIES}


def assert_follows_the_definition(model, prompt, tokens, logprobs):
    logits = oracle_logits(model, prompt, tokens).clone()
    for position, row in enumerate(logits):
        seen = list({*prompt, *tokens[:position]})
        row[seen] = torch.where(row[seen] > 0, row[seen] / 1.3, row[seen] * 1.3)
        counts = torch.tensor(tokens[:position], dtype=torch.long).bincount(minlength=len(row))
        row -= 0.4 * (counts > 0) + 0.2 * counts
    expected = picked(logits.log_softmax(-1), tokens)[-len(logprobs) :]
    assert logprobs == pytest.approx(expected, abs=TOLERANCE)


@pytest.mark.parametrize("prompt_length", [5, 70])
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_long_rollouts(model, backend, prompt_length):
    prompt, prefix = random_ids(prompt_length), [7] * 3
    engine = RolloutEngine.from_model(model, backend=backend)
    for rollout in engine.generate_group(prompt, n=2, prefix=prefix, max_new_tokens=170, **CALL):
        assert_follows_the_definition(model, prompt, prefix + rollout.token_ids, rollout.logprobs)


def test_drafts_and_preemption_leave_the_counts_right(model):
    options = {"kv_cache_tokens": 320, "swap_tokens": 0, "chunk_tokens": 1}
    engine, prompt = RolloutEngine.from_model(model, speculation="always", **options), random_ids(9)
    first, second = (engine.generate_group(prompt, n=4, max_new_tokens=170, **CALL) for _ in "12")
    assert engine.stats().accepted_tokens and engine.stats().preemptions and first == second
    for rollout in second:
        assert_follows_the_definition(model, prompt, rollout.token_ids, rollout.logprobs)


@pytest.mark.parametrize("hogwild", [False, True])
def test_ten_times_the_tokens_cost_about_ten_times_the_reads(monkeypatch, hogwild):
    """Counts the numbers that the sampler gets for its penalties, and those sorted into counts."""
    model = make_model(vocab_size=32, num_hidden_layers=1, max_position_embeddings=4096)
    reads, sample, unique = [], CpuKernels.sample, np.unique

    def counting_sample(kernels, logits, draws, always_banned, out):
        reads[-1] += len(PackedDraws.of(draws, pack_banned(always_banned)).lists)
        sample(kernels, logits, draws, always_banned, out)

    def counting_unique(numbers, **keywords):
        reads[-1] += len(numbers)
        return unique(numbers, **keywords)

    monkeypatch.setattr(CpuKernels, "sample", counting_sample)
    monkeypatch.setattr(np, "unique", counting_unique)
    for length in (300, 3000):
        reads.append(0)
        engine = RolloutEngine.from_model(model, speculation="off")
        if hogwild:
            [rollout] = engine.generate_hogwild(
                [1], workers=1, preamble="", max_new_tokens=length, **CALL
            )
        else:
            [rollout] = engine.generate_group([1], max_new_tokens=length, **CALL)
        assert len(rollout.token_ids) == length
    assert 9 < reads[1] / reads[0] < 13
