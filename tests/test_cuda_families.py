"""Each family through the engine on the interpreted Triton kernels, and recurrent states there."""

from functools import cache

import numpy as np
import pytest
import torch
from tiny import TOLERANCE, largest_error, make_model, random_ids

from rollout_engine import CheckpointError, RolloutEngine
from rollout_engine.cache.layout import BEGUN, StateMetadata
from rollout_engine.kernels.cuda.state_plan import NO_SLOT, plan_states
from rollout_engine.kernels.delta_rule import RecurrentShape
from rollout_engine.kernels.quantised import FP8
from rollout_engine.selftest.subject import Subject
from rollout_engine.worker.cuda_runner import CudaModelRunner

# The interpreter takes its time for each head and each expert.
RECURRENT = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_value_head_dim": 13,
}
SMALLER = {
    "qwen3_5_text": RECURRENT,
    "qwen3_5_moe_text": RECURRENT | {"num_experts": 3, "num_experts_per_tok": 2},
    "qwen3_next": RECURRENT
    | {
        "num_experts": 3,
        "num_experts_per_tok": 2,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "glm4_moe": {"num_hidden_layers": 1, "first_k_dense_replace": 0},
    "glm4_moe_lite": {},
    "deepseek_v3": {"num_hidden_layers": 1, "first_k_dense_replace": 0, "q_lora_rank": None},
    "gemma3_text": {"sliding_window": 9},
    "smollm3": {},
}
PROMPT, CALL = random_ids(14), {"n": 2, "max_new_tokens": 5, "seed": 0}


@cache
def model_of(kind):
    return make_model(kind, **SMALLER[kind])


def interpreted(kind="qwen3_5_text", **options):
    options = {"speculation": "off", "kv_cache_tokens": 256} | options
    return RolloutEngine.from_model(model_of(kind), backend="cuda", device="cpu", **options)


@cache
def plain_group():
    """Its rollouts fork inside a page, and then begin the next."""
    return interpreted().generate_group(PROMPT, **CALL)


def test_a_recurrent_model_has_the_log_probabilities_of_transformers():
    assert largest_error(model_of("qwen3_5_text"), plain_group()) < TOLERANCE


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", list(SMALLER)[1:])
def test_a_family_has_the_log_probabilities_of_transformers(kind):
    group = interpreted(kind).generate_group(random_ids(15), **CALL | {"max_new_tokens": 3})
    assert largest_error(model_of(kind), group) < TOLERANCE


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["qwen3_next", "deepseek_v3", "gemma3_text"])
def test_a_family_runs_on_cublas_and_in_fp8(kind):
    def on_reference(**options):
        return RolloutEngine.from_model(model_of(kind), backend="reference", **options)

    def error(engine):
        return np.abs(exact - engine.score(PROMPT[:1], PROMPT[1:])).mean()

    exact = np.array(on_reference().score(PROMPT[:1], PROMPT[1:]))
    assert error(interpreted(kind, batch_invariant=False)) < TOLERANCE
    # A GPU rounds to bf16 first, so its codes are not the reference's, but their error is as large.
    assert error(interpreted(kind, dtype="fp8")) < 2 * error(on_reference(dtype="fp8"))


@pytest.mark.exhaustive
def test_recurrent_rollouts_are_the_same_alone_in_chunks_and_in_a_score():
    engine = interpreted(cuda_graphs=False, max_step_tokens=9, chunk_tokens=1)
    [alone] = engine.generate_group(PROMPT, first_index=1, **CALL | {"n": 1})
    assert alone == plain_group()[1]
    assert engine.score(PROMPT, alone.token_ids) == alone.tempered_logprobs


@pytest.mark.exhaustive
def test_recurrent_rollouts_are_the_same_when_planned_ahead_and_after_sleep():
    engine = interpreted(async_scheduling=True)
    with torch.inference_mode():
        engine.generate_group([1], max_new_tokens=1)
    engine.sleep()
    engine.wake()
    assert engine.generate_group(PROMPT, **CALL) == plain_group()


@pytest.mark.exhaustive
def test_recurrent_rollouts_are_the_same_with_right_and_wrong_drafts():
    engine = interpreted(speculation="always")
    engine.generate_group(PROMPT, **CALL, temperature=0.6)
    for _ in range(2):  # each call has the last one's tokens as its drafts
        assert engine.generate_group(PROMPT, **CALL) == plain_group()
    assert 0 < engine.stats().accepted_tokens < engine.stats().drafted_tokens


@pytest.mark.exhaustive
def test_recurrent_rollouts_are_the_same_after_a_swap(monkeypatch):
    copies, forward = [], CudaModelRunner.forward

    def watched(runner, batch):
        copies.extend(batch.states.copies.tolist())
        forward(runner, batch)

    monkeypatch.setattr(CudaModelRunner, "forward", watched)
    engine = interpreted(kv_cache_tokens=48, swap_tokens=64, chunk_tokens=1, state_slots=4)
    assert engine.generate_group(PROMPT, **CALL) == plain_group()
    assert (np.max(copies, axis=0) >= 4).all()  # a state went to the host, and one came back


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["qwen3_next", "deepseek_v3", "gemma3_text"])
def test_two_ranks_have_the_bits_of_one(kind):
    call = CALL | {"max_new_tokens": 4}
    with interpreted(kind, dtype="bfloat16", tensor_parallel_size=2) as two:
        one = interpreted(kind, dtype="bfloat16")
        assert two.generate_group(PROMPT, **call) == one.generate_group(PROMPT, **call)


def test_the_plan_keeps_only_the_last_page_in_each_slot():
    positions = np.array([7, *range(15, 49), 32], np.int32)
    slots = np.array([5, 1, *[2] * 16, *[1] * 16, 3, 4], np.int32)
    runs = np.array([[0, 1, BEGUN], [1, 34, BEGUN], [35, 1, 0]], np.int32)
    rows, runs = plan_states(StateMetadata(positions, slots, runs), 40)
    assert rows[:, 2].tolist() == [5, *[1] * 34, 0, *[NO_SLOT] * 4]
    assert rows[:, 3].tolist() == [5, NO_SLOT, *slots[2:], *[NO_SLOT] * 4]
    assert runs[:2].tolist() == [[3, 0, 0, 0, 0], [1, 34, 15, 1, 0]]
    assert sorted(runs[2:4].tolist()) == [[0, 1, 7, 5, 0], [35, 1, 32, 0, 1]]


def test_a_state_that_the_kernels_lack_is_refused():
    with pytest.raises(CheckpointError, match="up to 256; the model has 512 and 16"):
        Subject("cuda", "cpu").kernels(FP8).new_states(RecurrentShape(1, 1, 1, 512, 16, 4), 1)
