"""LoRA from verl's own training worker in this process, and then under its whole trainer."""

from unittest.mock import patch

import pytest
from local_verl import OPTION, started
from local_workers import (
    STOCK,
    assert_follows_the_actor,
    differences,
    new_worker,
    one_rank,  # noqa: F401
    saved,
    sync,
    undoing_the_fp8_library,
)
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from verl_example import MISMATCH, TWO_RANKS, train

from rollout_engine import ArgumentError, WeightError
from rollout_engine.adapters.buckets import Bucket

LORA = f"{STOCK} model.lora_rank=4 model.lora_alpha=12"
PRELOADED = "rollout.load_format=safetensors"
FP8 = "model.external_lib=rollout_engine.adapters.verl.fp8"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("model"), tie_word_embeddings=True)


@pytest.fixture
def updates():
    """For each update that a server gets, whether it has only LoRA's factors."""
    seen, names, opened = [], [], Bucket.opened

    def spy(bucket):
        names.extend(slot.name for slot in bucket.slots)
        if bucket.last:
            seen.append(all(".lora_" in name for name in names))
            names.clear()
        return opened(bucket)

    with patch.object(Bucket, "opened", spy):
        yield seen


@pytest.mark.parametrize(
    ("overrides", "base_syncs"),
    [
        ("", 1),
        (PRELOADED, 0),
        (f"{PRELOADED} rollout.layered_summon=True", 0),
        ("rollout.free_cache_engine=False rollout.tensor_model_parallel_size=2", 1),
        # Each tensor then has a bucket of its own.
        ("rollout.checkpoint_engine.update_weights_bucket_megabytes=0", 1),
    ],
)
def test_the_base_comes_at_most_once_and_then_only_the_adapter(
    folder, updates, overrides, base_syncs
):
    workers = 2 if "parallel" in overrides else 1
    with started(folder, f"{LORA} {overrides}", replicas=workers) as run:
        assert_follows_the_actor(run)
    assert updates == [False] * base_syncs + [True] * 3


@pytest.mark.parametrize("preloaded", ["", PRELOADED])
def test_lora_on_packed_experts(tmp_path, preloaded):
    adapted = "model.target_modules=[q_proj] "
    adapted += "model.target_parameters=[mlp.experts.gate_up_proj,mlp.experts.down_proj]"
    eager = "+model.override_config._experts_implementation=eager"
    with started(saved(tmp_path, "qwen3_moe"), f"{LORA} {adapted} {eager} {preloaded}") as run:
        assert_follows_the_actor(run)


def test_a_saved_adapter_has_its_own_scales(folder, tmp_path):
    own = {"use_rslora": True, "alpha_pattern": {"v_proj": 3}, "init_lora_weights": False}
    lora = LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=1, **own)
    get_peft_model(AutoModelForCausalLM.from_pretrained(folder), lora).save_pretrained(tmp_path)
    with started(folder, f"{LORA} {PRELOADED} model.lora_adapter_path={tmp_path}") as run:
        assert_follows_the_actor(run)


def test_a_merged_adapter_comes_as_whole_weights(folder, updates):
    with started(folder, f"{LORA} model.lora.merge=True") as run:
        before, after, _ = differences(run)
        assert not run.engine.adapters
    assert updates == [False] * 3
    assert before.mean() < after.mean() / 10  # verl rounds what it merges to bf16


def test_fp8_on_both_sides(folder):
    with undoing_the_fp8_library():
        with started(folder, f"{LORA} {FP8}") as run:
            assert run.engine.config.dtype == "fp8"
            before, after, _ = differences(run)
        merged = f"{LORA} {FP8} model.lora.merge=True"
        with pytest.raises(ArgumentError, match="leave LoRA unmerged"), started(folder, merged):
            pass
    mismatched = f"rollout.quantization=fp8 {OPTION}allow_fp8_mismatch=True"
    with started(folder, f"{LORA} {mismatched}") as run:
        unconverted = differences(run)[0]
    assert before.mean() < min(after.mean(), unconverted.mean()) / 3


def test_lora_on_a_tied_embedding_is_refused(folder):
    with (
        pytest.raises(ArgumentError, match="that are tied"),
        started(folder, f"{LORA} model.lora.merge=True model.target_modules=[embed_tokens,q_proj]"),
    ):
        pass


def test_an_adapter_that_cannot_come_alone_names_verls_remedy(tmp_path):
    with (
        started(saved(tmp_path, "deepseek_v3"), f"{LORA} model.target_modules=[kv_b_proj]") as run,
        pytest.raises(WeightError, match=r"model\.lora\.merge=True"),
    ):
        sync(run, new_worker(run.config, exact=False), 0)


def test_verl_trains_smollm2_on_two_ranks_with_the_base_as_its_reference(tmp_path):
    steps, reports = train(
        tmp_path,
        *TWO_RANKS,
        "actor_rollout_ref.model.lora_rank=16",
        "actor_rollout_ref.actor.optim.lr=1e-3",
        "actor_rollout_ref.actor.use_kl_loss=True",
        "actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu=4",
    )
    assert len(steps) == 3 == reports[-1]["version"]
    assert max(step[MISMATCH] for step in steps) < 1e-4
    assert steps[0]["actor/kl_loss"] < 1e-8 < 1e-4 < steps[2]["actor/kl_loss"]
