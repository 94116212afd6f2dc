"""Importance weights and the mismatch report, against hand-worked and exact values."""

import math

import pytest
import torch
from tiny import random_ids

from rollout_engine.training import importance_weights, mismatch_report

ROLLOUT = torch.tensor([[0.1, 0.2, 0.4], [0.5, 0.5, 0.0]]).log()
TRAINER = torch.tensor([[0.3, 0.3, 0.1], [0.5, 0.0, math.nan]]).log()
MASK = torch.tensor([[1, 1, 1], [1, 1, 0]])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[2, 1.5, 0.25], [1, 0, 0]]),
        ({"lower": 0.5, "upper": math.inf}, [[3, 1.5, 0.5], [1, 0.5, 0]]),
        ({"mode": "mask"}, [[0, 1.5, 0.25], [1, 0, 0]]),
        ({"mode": "mask", "lower": 0.5, "upper": 4}, [[3, 1.5, 0], [1, 0, 0]]),
    ],
)
def test_weights(options, expected):
    weights = importance_weights(TRAINER.clone().requires_grad_(), ROLLOUT, MASK, **options)
    torch.testing.assert_close(weights, torch.tensor(expected))
    assert not weights.requires_grad


def test_lists_half_precision_and_overflow():
    assert importance_weights([0.0, -1.0], [-500.0, -1.0]).tolist() == [2, 1]
    half = torch.tensor([-1.0], dtype=torch.bfloat16)
    assert importance_weights(half, [-1.001]).item() == pytest.approx(math.exp(0.001))


def test_weights_and_report_recover_the_trainers_distribution():
    generator = torch.Generator().manual_seed(0)
    q, p = torch.tensor([0.5, 0.3, 0.2]), torch.tensor([0.3, 0.3, 0.4])
    tokens = q.multinomial(200_000, replacement=True, generator=generator)
    logprobs = p.log()[tokens], q.log()[tokens]
    weighted = tokens.bincount(importance_weights(*logprobs, upper=3)) / len(tokens)
    torch.testing.assert_close(weighted, p, atol=0.005, rtol=0)
    report = mismatch_report(*logprobs)
    assert report.kl == pytest.approx((q * (q / p).log()).sum().item(), rel=0.02)
    assert report.effective_share == pytest.approx(1 / (p * p / q).sum().item(), rel=0.02)
    assert (report.min_ratio, report.max_ratio) == pytest.approx((0.6, 2))


def test_the_report_ignores_padding():
    report = mismatch_report(TRAINER, ROLLOUT, torch.tensor([[1, 1, 1], [1, 0, 0]]).bool())
    assert report.tokens == 4
    assert report.mean_abs_difference == pytest.approx(math.log(3 * 1.5 * 4) / 4)
    assert report.max_abs_difference == pytest.approx(math.log(4))
    assert "4 tokens" in str(report)
    assert mismatch_report(TRAINER, ROLLOUT, MASK * 0).tokens == 0


def test_the_report_tells_agreement_from_a_stale_policy(engine, model, trained):
    batch = engine.generate_group(random_ids(9), n=4, max_new_tokens=30, seed=0).to_tensors()

    def report(trainer):
        logprobs = trainer(batch.input_ids).logits[:, 8:-1].log_softmax(-1)
        own = logprobs.gather(-1, batch.completion_ids[..., None])[..., 0]
        return mismatch_report(own, batch.tempered_logprobs, batch.completion_mask)

    assert report(model).mean_abs_difference < 1e-4 < 1 < report(trained).mean_abs_difference


@pytest.mark.parametrize(
    ("arguments", "options", "named"),
    [
        ((TRAINER, ROLLOUT[:, 1:], MASK), {}, r"rollout_logprobs.*\(2, 2\)"),
        ((TRAINER, ROLLOUT, MASK[0]), {}, "mask"),
        ((TRAINER, ROLLOUT), {}, "NaN"),
        (([[1.0], [1.0, 2.0]], ROLLOUT), {}, "trainer_logprobs"),
        ((TRAINER, ROLLOUT, MASK), {"mode": "clip"}, "mode"),
        ((TRAINER, ROLLOUT, MASK), {"upper": 0}, "upper"),
        ((TRAINER, ROLLOUT, MASK), {"lower": 3}, "lower"),
    ],
)
def test_bad_arguments_are_named(arguments, options, named):
    with pytest.raises((ValueError, TypeError), match=named):
        importance_weights(*arguments, **options)


def test_weights_for_whole_sequences():
    ratios = torch.tensor([[1.5, 1.2, 9.0], [4.0, 1.0, 1.0], [2.0, 2.0, 2.0]])
    mask = torch.tensor([[1, 1, 0], [1, 1, 1], [0, 0, 0]])
    for keywords, by_row in [
        ({"level": "sequence"}, [1.8, 2, 0]),
        ({"level": "sequence", "mode": "mask"}, [1.8, 0, 0]),
        ({"level": "geometric"}, [1.8 ** (1 / 2), 4 ** (1 / 3), 0]),
    ]:
        weights = importance_weights(ratios.log() - 3, torch.full((3, 3), -3.0), mask, **keywords)
        torch.testing.assert_close(weights, torch.tensor(by_row)[:, None] * mask)
    with pytest.raises(ValueError, match="both 0 and infinity"):
        importance_weights([-torch.inf, 0], [0, -torch.inf], level="sequence")
    with pytest.raises(ValueError, match="level"):
        importance_weights([0], [0], level="batch")
