"""`sampling_mask=True` against transformers' logits warpers, and beside the other features."""

import pickle
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch
from tiny import EOS, TOLERANCE, make_model, oracle_logits, random_ids
from transformers import generation

from rollout_engine import RolloutEngine, _native
from rollout_engine.sampling.metadata import DRAW, LOGPROB_BYTES
from rollout_engine.sampling.rules import Rules
from rollout_engine.scheduler.output import Cursor, Delta
from rollout_engine.scheduler.sequence import Sequence

PROMPT = random_ids(19)
MASKED = {"sampling_mask": True, "top_p": 0.7, "max_new_tokens": 24, "seed": 3}
WARPERS = {
    "repetition_penalty": generation.RepetitionPenaltyLogitsProcessor,
    "temperature": generation.TemperatureLogitsWarper,
    "top_k": generation.TopKLogitsWarper,
    "top_p": generation.TopPLogitsWarper,
    "min_p": generation.MinPLogitsWarper,
}
SETTINGS = [
    {},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 1.6, "top_k": 20},
    {"min_p": 0.05},
    {"temperature": 3.0, "top_p": 0.99},
    {"temperature": 1.3, "top_k": 60, "top_p": 0.8, "min_p": 0.1},
    {"top_k": 9, "repetition_penalty": 1.7},
]


def assert_as_transformers(model, rollout, settings):
    tokens = rollout.token_ids
    logits = oracle_logits(model, PROMPT, tokens)
    assert len(rollout.sampling_mask) == len(tokens) > 0
    for position, kept in enumerate(rollout.sampling_mask):
        scores, seen = logits[position, None], torch.tensor([PROMPT + tokens[:position]])
        for name, warper in WARPERS.items():
            if name in settings:
                scores = warper(settings[name])(seen, scores)
        assert kept == scores[0].isfinite().nonzero().flatten().tolist()
        if "repetition_penalty" not in settings:
            over_mask = (logits[position, kept] / settings.get("temperature", 1)).log_softmax(0)
            expected = over_mask[kept.index(tokens[position])].item()
            assert rollout.logprobs[position] == pytest.approx(expected, abs=TOLERANCE)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_it_holds_what_transformers_keeps_and_changes_nothing(model, backend, settings):
    engine, other = (RolloutEngine.from_model(model, backend=backend) for _ in range(2))
    keywords = {"n": 2, "max_new_tokens": 12, "seed": 1, **settings}
    group = engine.generate_group(PROMPT, sampling_mask=True, **keywords)
    for rollout, plain in zip(group, other.generate_group(PROMPT, **keywords), strict=True):
        assert_as_transformers(model, rollout, settings)
        assert replace(rollout, sampling_mask=None) == plain


def test_the_triton_kernels_give_it_through_the_engine():
    model, settings = make_model(num_hidden_layers=1, num_key_value_heads=1), SETTINGS[5]
    engine = RolloutEngine.from_model(model, backend="cuda", device="cpu", speculation="off")
    for rollout in engine.generate_group(
        PROMPT, n=2, max_new_tokens=2, seed=1, sampling_mask=True, **settings
    ):
        assert_as_transformers(model, rollout, settings)


def test_a_greedy_token_is_its_own_mask(model, backend):
    engine = RolloutEngine.from_model(model, backend=backend)
    [rollout] = engine.generate_group(PROMPT, temperature=0, **MASKED)
    assert rollout.sampling_mask == [[token] for token in rollout.token_ids]


def test_banned_ids_are_left_out(tokenizer, backend):
    model = make_model(vocab_size=288, eos_token_id=EOS)  # the tokenizer has 258 ids
    engine = RolloutEngine.from_model(model, tokenizer, backend=backend)
    keywords = {"min_new_tokens": 1, "max_new_tokens": 2, "seed": 0}
    [rollout] = engine.generate_group(PROMPT, sampling_mask=True, **keywords)
    assert rollout.sampling_mask == [[*range(EOS), 257], [*range(258)]]


def test_without_truncation_it_does_not_list_the_vocabulary():
    size, tokens = 32_000, 100  # the size is a whole number of 32-bit words
    engine = RolloutEngine.from_model(make_model(vocab_size=size))
    tracemalloc.start()
    try:
        [rollout] = engine.generate_group([1], max_new_tokens=tokens, sampling_mask=True, seed=0)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert rollout.sampling_mask[-1] == list(range(size))
    assert peak < size * tokens / 8  # less than a bit for each id
    stored = pickle.dumps(rollout.sampling_mask)
    assert len(stored) < 100 * tokens and pickle.loads(stored) == rollout.sampling_mask


def test_it_reads_as_a_list_of_lists(engine):
    first, second = (r.sampling_mask for r in engine.generate_group(PROMPT, n=2, **MASKED))
    lists = list(first)
    assert first == lists and lists == first and first[-1] == lists[-1]
    assert first[2:5] == lists[2:5] and first[:3] + first[3:] == first
    assert first != second and first != lists[:-1] and first != [*lists[:-1], [0]]


def test_only_the_calls_that_ask_get_it_or_pay_for_it(engine, monkeypatch):
    plain = MASKED | {"sampling_mask": False}
    expected = [engine.generate_group(PROMPT, n=40, **each).rollouts for each in (plain, MASKED)]
    tickets = [engine.submit(PROMPT, n=40, **each) for each in (plain, MASKED)]
    together = {}
    while engine.busy:
        together |= {group.ticket: group.rollouts for group in engine.step()}
    assert [together[ticket] for ticket in tickets] == expected
    assert all(r.sampling_mask for r in expected[1])

    mask_bits, sample = [], _native.sample
    monkeypatch.setattr(_native, "sample", lambda *a: (mask_bits.append(a[-1]), sample(*a)))
    assert engine.generate_group(PROMPT, **plain)[0].sampling_mask is None
    assert {bits.size for bits in mask_bits} == {0}


@pytest.mark.parametrize("swap_tokens", [0, 256])
def test_drafts_and_preemption_change_no_mask(model, swap_tokens):
    options = {"kv_cache_tokens": 96, "swap_tokens": swap_tokens, "chunk_tokens": 1}
    engine = RolloutEngine.from_model(model, speculation="always", **options)
    for _ in range(2):  # the second call drafts from the first
        group = engine.generate_group(PROMPT, n=5, **MASKED | {"max_new_tokens": 40})
    assert engine.stats().accepted_tokens and engine.stats().preemptions
    for rollout in group:
        assert_as_transformers(model, rollout, {"top_p": 0.7})


def test_a_prefix_and_a_partial_rollout_give_the_same_masks(engine):
    [whole] = engine.generate_group(PROMPT, **MASKED)
    [rest] = engine.generate_group(PROMPT, prefix=whole.token_ids[:5], **MASKED)
    assert len(rest.sampling_mask) > 5 and rest.sampling_mask == whole.sampling_mask[5:]
    [[resumed]] = engine.collect([PROMPT], segment_tokens=5, **MASKED) + engine.drain()
    assert resumed == whole


def test_tokens_that_lenience_keeps_have_the_masks_of_the_current_weights(model):
    engine, later = RolloutEngine.from_model(model), make_model(eos_token_id=EOS)
    later.lm_head.weight.data *= 1.1
    engine.generate_group(PROMPT, n=3, **MASKED | {"sampling_mask": False})
    engine.update_weights(later)
    group = engine.generate_group(PROMPT, n=3, lenience=1.2, **MASKED)
    assert any(0 < rollout.reused_tokens < len(rollout.token_ids) for rollout in group)
    for rollout in group:
        assert_as_transformers(later, rollout, {"top_p": 0.7})


def test_hogwild_workers_have_masks(engine):
    keywords = {"workers": 2, "preamble": "", "max_new_tokens": 8, "seed": 0, "top_k": 4}
    episode = engine.generate_hogwild(PROMPT, sampling_mask=True, top_logprobs=4, **keywords)
    for worker in episode:
        assert worker.token_ids
        assert worker.sampling_mask == [sorted(top) for top in worker.top_logprobs]


def test_masks_come_back_from_a_saved_state(model, tmp_path):
    old, new = (RolloutEngine.from_model(model, speculation="off") for _ in range(2))
    old.submit(PROMPT, n=2, **MASKED)
    for _ in range(5):
        assert not old.step()
    old.submit(PROMPT[1:], **MASKED)  # it has no token yet
    old.save_state(tmp_path / "state")
    new.load_state(tmp_path / "state")
    groups = [[], []]
    for engine, finished in zip((old, new), groups, strict=True):
        while engine.busy:
            finished += engine.step()
        finished.sort(key=lambda group: group.prompt_ids != PROMPT)
    assert [group.rollouts for group in groups[0]] == [group.rollouts for group in groups[1]]
    assert new.stats().generated_tokens < old.stats().generated_tokens
    for rollout in groups[1][0]:
        assert_as_transformers(model, rollout, {"top_p": 0.7})
    assert len(groups[1][1][0].sampling_mask) == len(groups[1][1][0].token_ids)


def test_a_replica_reports_the_masks_that_its_copy_gained():
    pools, replicas = (
        Sequence(np.zeros(1, np.int32), Rules(np.zeros((), DRAW)), 0, 9, []) for _ in range(2)
    )
    masks = [np.array([token, token + 1], np.int32) for token in range(3)]
    pools.details, replicas.details = {"sampling_mask": masks[:1]}, {"sampling_mask": masks}
    pools.packed_logprobs += bytes(LOGPROB_BYTES)
    Delta.since(Cursor.at_end(pools), replicas).apply_to(pools)
    np.testing.assert_array_equal(pools.details["sampling_mask"], masks)
