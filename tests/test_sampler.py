"""The sampler against transformers' logits processors, exact distributions and `reference`."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from histories import histories_of
from scipy.stats import chisquare
from tiny import EOS, TOLERANCE, make_model, oracle_logits, picked, random_ids
from transformers import generation

from rollout_engine import NumericalError, RolloutEngine
from rollout_engine.kernels.cpu import CpuKernels
from rollout_engine.kernels.reference import ReferenceKernels
from rollout_engine.sampling.bitmask import NO_BITMASKS, bitmask_of
from rollout_engine.sampling.metadata import (
    DRAW,
    INVALID_TOKEN,
    LogitBias,
    Samples,
    SamplingMetadata,
)

PROMPT = random_ids(19)
SETTINGS = [
    {},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 1.6, "top_k": 20},
    {"min_p": 0.05},
    {"repetition_penalty": 1.7},
    {"presence_penalty": 1.5, "frequency_penalty": -0.9},
    {"temperature": 1.3, "top_k": 60, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 0.7},
    {"logit_bias": {5: 6.0, PROMPT[0]: 7.0, 159: -2.5}, "repetition_penalty": 1.3},
    {"allowed_token_ids": range(3, 200, 5), "top_p": 0.9},
]


def exact_logprobs(logits, completion, settings):
    """The distribution of the token after `completion`."""
    seen = torch.tensor([PROMPT + completion])
    scores = logits[None].clone()
    for token, bias in settings.get("logit_bias", {}).items():
        scores[0, token] += bias
    if allowed := settings.get("allowed_token_ids"):
        scores = generation.PrefixConstrainedLogitsProcessor(lambda *_: allowed, 1)(seen, scores)
    if "repetition_penalty" in settings:
        penalise = generation.RepetitionPenaltyLogitsProcessor(settings["repetition_penalty"])
        scores = penalise(seen, scores)
    for token in set(completion):
        scores[0, token] -= settings.get("presence_penalty", 0)
        scores[0, token] -= settings.get("frequency_penalty", 0) * completion.count(token)
    for name, warper in (
        ("temperature", generation.TemperatureLogitsWarper),
        ("top_k", generation.TopKLogitsWarper),
        ("top_p", generation.TopPLogitsWarper),
        ("min_p", generation.MinPLogitsWarper),
    ):
        if name in settings:
            scores = warper(settings[name])(seen, scores)
    return scores[0].log_softmax(-1)


def assert_fits(tokens, probabilities):
    counts = np.bincount(tokens, minlength=len(probabilities))
    expected = probabilities / probabilities.sum() * len(tokens)
    assert counts[expected == 0].sum() == 0
    common, rare = expected >= 10, (expected > 0) & (expected < 10)
    pooled = [
        np.append(x[common], x[rare].sum()) if rare.any() else x[common] for x in (counts, expected)
    ]
    assert chisquare(*pooled).pvalue > 1e-3


def draw(kernels, logits, history=(), counted_share=0, bitmasks=NO_BITMASKS, biases=(), **fields):
    rows = np.zeros(len(logits), DRAW)
    neutral = {"top_p": 1, "inverse_temperature": 1, "repetition_penalty": 1}
    for name, value in (neutral | {"key": range(len(logits))} | fields).items():
        rows[name] = value
    draws = SamplingMetadata(rows, histories_of(rows, history, counted_share), bitmasks, biases)
    samples = Samples.empty(draws)
    kernels.sample(logits, draws, np.zeros(0, np.int32), samples)
    return samples


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_the_three_logprobs(model, backend, settings):
    engine = RolloutEngine.from_model(model, backend=backend)
    for rollout in engine.generate_group(PROMPT, n=2, max_new_tokens=40, seed=1, **settings):
        tokens = rollout.token_ids
        logits = oracle_logits(model, PROMPT, tokens)
        sampled = [exact_logprobs(row, tokens[:i], settings) for i, row in enumerate(logits)]
        for got, expected in (
            (rollout.logprobs, torch.stack(sampled)),
            (rollout.raw_logprobs, logits.log_softmax(-1)),
            (rollout.tempered_logprobs, (logits / settings.get("temperature", 1)).log_softmax(-1)),
        ):
            assert got == pytest.approx(picked(expected, tokens), abs=TOLERANCE)


@pytest.mark.parametrize("temperature", [0, 1e-3, 0.6, 1])
def test_entropies_are_those_of_the_whole_tempered_distribution(model, backend, temperature):
    engine = RolloutEngine.from_model(model, backend=backend)
    keywords = {"n": 2, "max_new_tokens": 9, "temperature": temperature, "top_k": 5, "seed": 0}
    keywords |= {"logit_bias": {7: 3}, "min_new_tokens": 4}
    group = engine.generate_group(PROMPT, entropy=True, **keywords)
    engine.clear_cache()
    for rollout, plain in zip(group, engine.generate_group(PROMPT, **keywords), strict=True):
        logits = oracle_logits(model, PROMPT, rollout.token_ids) / (temperature or 1)
        expected = torch.distributions.Categorical(logits=logits).entropy().tolist()
        assert rollout.entropies == pytest.approx(expected, abs=TOLERANCE)
        assert replace(rollout, entropies=None) == plain
    assert group.to_tensors().entropies[1].tolist() == group[1].entropies


@pytest.mark.slow
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_counts_fit_the_exact_distribution(model, settings):
    engine = RolloutEngine.from_model(model)
    groups = engine.generate_groups(
        [PROMPT] * 200, n=200, seed=range(200), max_new_tokens=1, **settings
    )
    exact = exact_logprobs(oracle_logits(model, PROMPT, [0])[0], [], settings).exp().numpy()
    assert_fits([rollout.token_ids[0] for group in groups for rollout in group], exact)


def test_successive_tokens_fit_their_joint_distribution():
    model = make_model(vocab_size=7)
    group = RolloutEngine.from_model(model).generate_group(
        [1, 2], n=20_000, max_new_tokens=2, temperature=2.0, seed=0
    )
    steps = [(oracle_logits(model, [1, 2], [a, 0]) / 2).softmax(-1) for a in range(7)]
    joint = torch.cat([step[0, a] * step[1] for a, step in enumerate(steps)])
    assert_fits([r.token_ids[0] * 7 + r.token_ids[1] for r in group], joint.numpy())


def test_very_rare_tokens_get_their_share():
    """150,000 tokens, each 15 nats down: noise cut off near 17 would starve them."""
    logits = torch.full((100, 150_001), -15.0)
    logits[:, 0] = 0
    cpu = CpuKernels(2)
    tokens = np.concatenate([draw(cpu, logits, position=p).tokens for p in range(300)])
    assert_fits(np.sign(tokens), np.array([1, 150_000 * math.exp(-15)]))
    assert_fits(tokens[tokens > 0] // 15_001, np.ones(10))


@pytest.mark.parametrize("size", [1, 2, 37, 1000, 20_011])
def test_native_draws_equal_the_reference(instruction_set, size):
    rng = np.random.default_rng(size)
    rows = 150
    logits = rng.normal(size=(rows, size)) * rng.choice([0.1, 2, 8], (rows, 1))
    logits[::3] = logits[::3].round()  # ties

    def some_ids(share):
        return np.sort(rng.permutation(size)[: math.ceil(share * size)]).astype(np.int32)

    arguments = {
        "logits": torch.from_numpy(logits).float(),
        "history": rng.integers(size, size=(rows, 50), dtype=np.int32),
        "seen_row": rng.permutation(rows),
        "prompt_length": rng.integers(1, 20, rows),
        "position": rng.integers(30, size=rows),
        "key": rng.integers(2**64, size=rows, dtype=np.uint64),
        "bitmasks": np.stack([bitmask_of(some_ids(share), size) for share in (0.99, 0.5, 0.01)]),
        "bitmask": rng.choice([0, 0, 1, 2, 3], rows),
        "biases": [
            LogitBias(ids, rng.normal(0, 3, len(ids)).astype(np.float32))
            for ids in map(some_ids, (0.02, 1))
        ],
        "bias": rng.choice([0, 0, 1, 2], rows),
        "entropy": rng.choice([0, 1], rows),
        "inverse_temperature": rng.choice([0, 0.3, 1, 1, 2.5], rows),
        "top_k": rng.choice([0, 0, 1, 5, 300, 10**6], rows),
        "top_p": rng.choice([1, 1, 1e-9, 0.4321, 0.9321], rows),
        "min_p": rng.choice([0, 0, 0, 0.02, 1], rows),
        "repetition_penalty": rng.choice([1, 1, 1.3], rows),
        "presence_penalty": rng.choice([0, 0, 0.5], rows),
        "frequency_penalty": rng.choice([0, 0, -0.25], rows),
        "top_logprobs": rng.choice([0, 3, 40], rows),
        "sampling_mask": rng.choice([0, 1, 1], rows),
    }
    ours = draw(CpuKernels(2), counted_share=rng.choice([0, 0.3, 0.8, 1], rows), **arguments)
    theirs = draw(ReferenceKernels(), **arguments)
    assert ours.tokens.tolist() == theirs.tokens.tolist()
    assert ours.top_tokens.tolist() == theirs.top_tokens.tolist()
    np.testing.assert_equal(list(ours.masks), list(theirs.masks))
    np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=2e-6, rtol=1e-6)
    np.testing.assert_allclose(ours.top_logprobs, theirs.top_logprobs, atol=2e-6, rtol=1e-6)
    np.testing.assert_allclose(ours.entropies, theirs.entropies, atol=2e-6, rtol=1e-6)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_one_bad_logit_anywhere_is_noticed(instruction_set, value):
    logits = torch.zeros(131, 131).fill_diagonal_(value)
    for fields in ({}, {"inverse_temperature": 0}, {"top_k": 3}):
        assert (draw(CpuKernels(1), logits, **fields).tokens == INVALID_TOKEN).all()


@pytest.mark.parametrize(
    "fields",
    [
        {"bitmask": 1},
        {"bitmask": 1, "bitmasks": np.zeros((1, 0), np.uint32)},
        {"bias": 1},
        {"bias": 1, "biases": [LogitBias(np.array([9], np.int32), np.ones(1, np.float32))]},
        {"presence_penalty": 1, "history": [[0]], "position": 2},
        {"presence_penalty": 1, "history": [[0]], "position": 1, "seen_row": 1},
        {"presence_penalty": 1, "history": [[9]], "position": 1},
        {"presence_penalty": 1, "history": [[9]], "position": 1, "counted_share": 1},
        {"top_p": math.nan},
    ],
)
def test_the_sampler_checks_its_indices(fields):
    with pytest.raises(ValueError, match=r"outside|past|range|lacks its seen tokens"):
        draw(CpuKernels(1), torch.zeros(1, 9), **fields)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {"temperature": 1e-6},
        {"temperature": 5e-324},
        {"temperature": 1e-20, "top_p": 0.5},
        {"top_k": 1},
        {"top_p": 1e-9},
        {"min_p": 1.0},
    ],
    ids=str,
)
def test_extreme_settings_are_greedy(model, backend, settings):
    engine = RolloutEngine.from_model(model, backend=backend)
    rollout = engine.generate_group(PROMPT, max_new_tokens=20, **settings)[0]
    assert rollout.token_ids == oracle_logits(model, PROMPT, rollout.token_ids).argmax(-1).tolist()
    assert rollout.logprobs == [0.0] * len(rollout.token_ids)
    assert np.isfinite([rollout.raw_logprobs, rollout.tempered_logprobs]).all()


@pytest.mark.parametrize("top_k", [None, 0, -1, 10**6])
def test_ways_to_switch_top_k_off(engine, top_k):
    keywords = {"max_new_tokens": 9, "seed": 0}
    expected = engine.generate_group(PROMPT, **keywords)
    assert engine.generate_group(PROMPT, top_k=top_k, **keywords) == expected


def test_top_logprobs(engine, model):
    for rollout in engine.generate_group(PROMPT, n=2, max_new_tokens=9, top_logprobs=4, top_k=4):
        best = oracle_logits(model, PROMPT, rollout.token_ids).log_softmax(-1).topk(4)
        assert [list(top) for top in rollout.top_logprobs] == best.indices.tolist()
        values = [list(top.values()) for top in rollout.top_logprobs]
        np.testing.assert_allclose(values, best.values, atol=TOLERANCE)
        pairs = zip(rollout.top_logprobs, rollout.token_ids, strict=True)
        assert [top[token] for top, token in pairs] == rollout.raw_logprobs


def test_ids_that_the_tokenizer_lacks_are_never_drawn(tokenizer, backend):
    model = make_model(vocab_size=600, eos_token_id=EOS)
    engine = RolloutEngine.from_model(model, tokenizer, backend=backend)
    group = engine.generate_group(PROMPT, n=8, max_new_tokens=20, temperature=5.0, seed=0)
    assert max(token for rollout in group for token in rollout.token_ids) < len(tokenizer)
    tokens = group[0].token_ids
    logits = oracle_logits(model, PROMPT, tokens) / 5
    known = picked(logits[:, : len(tokenizer)].log_softmax(-1), tokens)
    assert group[0].logprobs == pytest.approx(known, abs=TOLERANCE)
    whole = picked(logits.log_softmax(-1), tokens)
    assert group[0].tempered_logprobs == pytest.approx(whole, abs=TOLERANCE)


@pytest.mark.parametrize("temperature", [0, 1.0])
@pytest.mark.parametrize("name", ["lm_head", "model.layers.0.self_attn.k_proj"])
def test_nan_weights_raise(backend, name, temperature):
    model = make_model()
    model.get_submodule(name).weight.data[3, 3] = math.nan
    engine = RolloutEngine.from_model(model, backend=backend)
    with pytest.raises(NumericalError, match="NaN"):
        engine.generate_group(PROMPT, max_new_tokens=2, temperature=temperature)
    assert engine.stats().kv_tokens_in_use == 0
