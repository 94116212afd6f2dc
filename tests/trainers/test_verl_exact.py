"""Exact mode under verl: its workers in this process, and then its whole trainer on Ray."""

import random
from itertools import chain
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from local_verl import OPTION, VLLM, configured, started
from local_workers import (
    EXACT,
    LIBRARY,
    batch_of,
    logprobs,
    new_worker,
    one_rank,  # noqa: F401
    saved,
    scored,
    sync,
    undoing_the_fp8_library,
    update,
)
from peft import LoraConfig, get_peft_model
from transfer_queue import KVBatchMeta
from transformers import AutoModelForCausalLM
from verl.trainer.ppo.v1 import get_trainer_cls
from verl.utils import tensordict_utils
from verl_example import MISMATCH, train

from rollout_engine import ArgumentError
from rollout_engine.adapters.verl.exact import siblings, trainer
from rollout_engine.training.scorer import Scorer

LORA = "model.lora_rank=4"
MERGED = f"{LORA} model.lora.merge=True"
DYNAMIC = "actor.use_dynamic_bsz=True actor.ppo_max_token_len_per_gpu"
DIFFERENCE = "rollout_log_probs_diff_max"
PROMPTS = ["one", "two", "three", "four"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"hidden_size": 96, "intermediate_size": 64}  # int8 needs multiples of 32
    return saved(tmp_path_factory.mktemp("model"), tie_word_embeddings=True, **sizes)


@pytest.fixture
def passes():
    """The rows that each of exact mode's passes has computed."""
    seen, run = [], Scorer.run
    with patch.object(Scorer, "run", lambda s, rows, *a: seen.append(rows) or run(s, rows, *a)):
        yield seen


@pytest.mark.parametrize(
    "overrides",
    [
        "model.use_remove_padding=False model.enable_gradient_checkpointing=False",
        f"rollout.dtype=bfloat16 {VLLM}kv_cache_dtype=fp8 {DYNAMIC}=100",
        f"rollout.dtype=bfloat16 {OPTION}compute_dtype=bfloat16 actor.fsdp_config.model_dtype=bf16",
        "rollout.dtype=auto +actor.fsdp_config.mixed_precision.param_dtype=fp16",
        "rollout.quantization=fp8 actor.fsdp_config.param_offload=True",
        f"{OPTION}dtype=int8 {OPTION}lenience=1.65",
        LORA,
        f"{LORA} rollout.quantization=fp8",
        f"{LORA} rollout.dtype=bfloat16 rollout.load_format=safetensors",
        f"{MERGED} rollout.dtype=bfloat16",
        f"{MERGED} model.target_modules=[kv_b_proj,o_proj]",
        "rollout.tensor_model_parallel_size=2",
    ],
)
def test_the_actor_has_the_rollouts_bits_after_every_sync(folder, tmp_path, overrides):
    if "kv_b_proj" in overrides:  # the engine merges its adapter
        folder = saved(tmp_path, "deepseek_v3")
    with started(folder, f"{EXACT} {overrides}", replicas=2) as run:
        worker = new_worker(run.config)
        for step in (1, 2, 3):
            sync(run, worker, step - 1)
            batch = batch_of(run.step(step, PROMPTS), minibatch=8)
            sampled = scored(batch, batch["rollout_log_probs"])
            assert torch.equal(logprobs(worker.compute_log_prob, batch), sampled)
            assert update(worker, batch.copy())[DIFFERENCE] == 0
            assert not torch.equal(logprobs(worker.compute_log_prob, batch), sampled)


def test_the_metric_sees_one_bit(folder):
    with started(folder, EXACT) as run:
        batch = batch_of(run.step(1, PROMPTS))
        last = batch["rollout_log_probs"].values()[-1:]
        last.copy_(last.nextafter(torch.zeros(1)))
        assert 0 < update(new_worker(run.config), batch)[DIFFERENCE] < 1e-6


@pytest.mark.parametrize(
    ("overrides", "padding"), [("", 5), (f"{DYNAMIC}=100 actor.entropy_coeff=0.1", 0), (LORA, 0)]
)
def test_the_loss_and_the_gradient_are_verls(folder, overrides, padding):
    stock_settings = "+actor.fsdp_config.mixed_precision.param_dtype=fp32"
    stock_settings += " model.use_remove_padding=False"
    with started(folder, f"{EXACT} {stock_settings} {overrides}") as run:
        outputs, results = run.step(1, PROMPTS), []
        for exact in (True, False):
            torch.manual_seed(0)
            worker, gradients = new_worker(run.config, exact=exact), []
            engine = worker.actor.engine
            learners = [p for p in engine.module.parameters() if p.requires_grad]
            engine.optimizer.register_step_pre_hook(
                lambda *_, kept=gradients, learners=learners: kept.extend(
                    p.grad.full_tensor().flatten().clone() for p in learners
                )
            )
            metrics = update(worker, batch_of(outputs, padding=padding))
            results.append((metrics, torch.cat(gradients)))
    (ours, gradient), (theirs, expected) = results
    assert DIFFERENCE not in theirs and (gradient - expected).norm() < 1e-4 * expected.norm()
    for name in ("loss", "grad_norm", "actor/entropy_loss"):
        assert ours[name] == pytest.approx(theirs[name], rel=1e-4)


@pytest.mark.parametrize("overrides", ["", f"{DYNAMIC}=90"])
def test_shuffled_micro_batches_compute_a_prompt_once_and_score_only_responses(
    folder, passes, overrides
):
    with started(folder, f"{EXACT} rollout.ignore_eos=True {overrides}") as run:
        outputs = run.step(1, PROMPTS)
        metrics = update(new_worker(run.config), batch_of(outputs, 8, shuffle=True, epochs=3))
    prompts = [outputs[first].prompt_ids for first in (0, 4, 8, 12)]
    order = []
    for rows in passes:
        [prompt] = [p for p in prompts if rows.tokens[: len(p)].tolist() == p]
        assert len(rows.tokens) <= len(prompt) + 4 * 11 and len(rows.targets) <= 4 * 11
        order.append(prompts.index(prompt))
    minibatches = [frozenset(order[first : first + 2]) for first in range(0, 12, 2)]
    assert sorted(order) == sorted([0, 1, 2, 3] * 3) and len(set(minibatches)) > 2
    assert metrics["shared_token_fraction"] > 0.45


def test_dynamic_micro_batches_keep_within_their_tokens(folder, passes):
    with started(folder, f"{EXACT} {DYNAMIC}=50") as run:
        outputs = run.step(1, PROMPTS)
        assert update(new_worker(run.config), batch_of(outputs))[DIFFERENCE] == 0
    assert max(len(rows.tokens) for rows in passes) <= 50 and len(passes) < 16
    with pytest.raises(ArgumentError, match="tokens with max_token_len_per_gpu=20"):
        update(new_worker(configured(folder, f"{EXACT} {DYNAMIC}=20")), batch_of(outputs))


@pytest.mark.parametrize("lora", ["", LORA])
def test_the_actor_replays_the_routes_and_the_reference_chooses_its_own(tmp_path, lora):
    replay = "rollout.enable_rollout_routing_replay=True actor.use_kl_loss=True"
    adapted = "model.target_modules=[q_proj,v_proj]"
    with started(saved(tmp_path, "qwen3_moe"), f"{EXACT} {replay} {lora} {adapted}") as run:
        actor = new_worker(run.config)
        sync(run, actor, 0)
        batch = batch_of(run.step(1, PROMPTS), padding=1)
        sampled = scored(batch, batch["rollout_log_probs"])
        assert torch.equal(logprobs(actor.compute_log_prob, batch), sampled)
        batch["routed_experts"].values().add_(1).remainder_(7)
        assert not torch.equal(logprobs(actor.compute_log_prob, batch), sampled)
        if lora:
            tensordict_utils.assign_non_tensor(batch, no_lora_adapter=True)
            reference = actor.compute_log_prob
        else:
            reference = new_worker(run.config, "ref").compute_ref_log_prob
        assert torch.equal(logprobs(reference, batch), sampled)


def test_ranks_get_equally_many_rows_and_whole_groups_where_they_fit():
    draw = random.Random(0)
    lengths = [draw.randint(1, 100) for _ in range(256)]

    def tokens(rows):
        return sum(lengths[row] for row in rows)

    groups = siblings.groups_of([str(row % 64) for row in range(256)])
    shares = siblings.dealt_to_ranks(groups, tokens, 4)
    assert [len({row % 64 for row in share}) for share in shares] == [16] * 4
    assert max(map(tokens, shares)) < 1.02 * min(map(tokens, shares))
    assert all(share[::4] == sorted(share[::4]) for share in shares)

    uneven = siblings.groups_of("aaaaabbbbbcd")
    shares = siblings.dealt_to_ranks(uneven, len, 4)
    assert list(map(len, shares)) == [3] * 4 and sorted(chain(*shares)) == list(range(12))


def test_the_trainer_deals_whole_groups_and_fills_up_with_padding():
    keys = [f"{uid}_{session}_0" for session in range(3) for uid in "ab"]
    tag = {"prompt_len": 9, "response_len": 1, "seq_len": 10}

    def stock(_, batch, metrics):
        padded = [*reversed(batch.keys), "pad_0_0", "pad_1_0"]
        tags = [tag | {"is_padding": key.startswith("pad")} for key in padded]
        return KVBatchMeta(keys=padded, tags=tags, partition_id="train")

    state = SimpleNamespace(actor_rollout_wg=SimpleNamespace(world_size=2))
    batch = KVBatchMeta(keys=keys, tags=[tag] * 6, partition_id="train")
    dealt = trainer._balance_batch(state, stock, batch, {})
    assert "".join(key[0] for key in dealt.keys) == "aaapbbbp"


def test_a_rank_that_needs_more_micro_batches_cuts_between_groups_first():
    uids, whole = "aaaaaabb", [list(range(8))]
    assert siblings.split_into(2, whole, uids) == [[0, 1, 2, 3, 4, 5], [6, 7]]
    assert siblings.split_into(3, whole, uids) == [[0, 1, 2], [3, 4, 5], [6, 7]]


def test_a_difference_is_reported_and_brings_back_the_pass_for_old_logprobs():
    state = SimpleNamespace(global_steps=5, local_trigger_step=0, rollouts_have_differed=False)
    batch = KVBatchMeta(keys=["a_0_0"], tags=[{"min_global_steps": 4}], partition_id="train")
    metrics = {"actor/entropy_loss": 1.0, f"actor/{DIFFERENCE}": 0.25}
    with pytest.warns(UserWarning, match="differ from the rollouts' by up to 0.25"):
        trainer._update_actor(state, lambda *_: batch, batch, metrics)
    assert trainer._compute_old_log_prob(state, lambda *_: "recomputed", batch, {}) == "recomputed"


REFUSED = {
    "actor.strategy=fsdp": "actor.strategy=fsdp ",
    "actor.use_kl_loss=True ref.fsdp_config.offload_policy=True": "ref.fsdp_config.offload_policy",
    "actor.ulysses_sequence_parallel_size=2": "actor.ulysses_sequence_parallel_size above 1",
    "actor.calculate_sum_pi_squared=True": "actor.calculate_sum_pi_squared",
    "/distillation.enabled=True": "distillation.enabled",
    "model.external_lib=[rollout_engine.adapters.verl.exact,rollout_engine.adapters.verl.fp8]": (
        "model.external_lib=rollout_engine.adapters.verl.fp8"
    ),
    "model.override_config.attention_dropout=0.1": "attention_dropout=0.1",
    "model.enable_activation_offload=True": "model.enable_activation_offload",
    "model.mtp.enable=True": "model.mtp.enable",
    "model.lora_rank=4 model.lora.type=dora": "unmerged model.lora.type=dora",
    "rollout.name=vllm": "rollout.name=vllm",
    "rollout.calculate_log_probs=False": "rollout.calculate_log_probs=False",
    "rollout.logprobs_mode=raw_logprobs": "rollout.logprobs_mode=raw_logprobs",
    "rollout.checkpoint_engine.backend=mooncake": "checkpoint_engine.backend=mooncake",
    f"{VLLM}hf_overrides.rms_norm_eps=0.1": "hf_overrides",
    f"{OPTION}batch_invariant=False": "batch_invariant=False",
    f"{OPTION}backend=reference": "backend=reference",
    f"{OPTION}device=cuda": "device=cuda with trainer.device=cpu",
    f"{OPTION}dtype=auto": "dtype=auto",
}


def test_the_trainer_refuses_every_obstacle_at_once_before_it_starts_a_worker(folder):
    config = configured(folder, " ".join([EXACT, *REFUSED]))
    with (
        undoing_the_fp8_library(),
        pytest.raises(ArgumentError) as refusal,
    ):
        get_trainer_cls("sync")(config).init()
    assert [name for name in REFUSED.values() if name not in str(refusal.value)] == []


def test_another_trainer_is_refused(folder):
    with (
        patch("local_workers.configure"),  # only verl's default trainer calls it
        pytest.raises(ArgumentError, match=r"trainer\.use_v1=False"),
    ):
        new_worker(configured(folder, EXACT))


def test_an_adapter_with_dropout_is_refused(folder, tmp_path):
    lora = LoraConfig(task_type="CAUSAL_LM", r=4, lora_dropout=0.1)
    get_peft_model(AutoModelForCausalLM.from_pretrained(folder), lora).save_pretrained(tmp_path)
    with pytest.raises(ArgumentError, match="lora_dropout"):
        new_worker(configured(folder, f"{EXACT} {LORA} model.lora_adapter_path={tmp_path}"))


def train_exactly(folder, overrides):
    """Each step's metrics."""
    listed = f"{LIBRARY} rollout.temperature=0.8 rollout.top_p=0.9 {overrides}".split()
    in_full = [f"++{o[1:]}" if o[0] == "/" else f"++actor_rollout_ref.{o}" for o in listed]
    return train(folder, *in_full)[0]


def assert_exact_and_shared(steps):
    assert [step[f"actor/{DIFFERENCE}"] for step in steps] == [0, 0, 0]
    for step in steps:
        assert MISMATCH not in step  # verl logs it whenever it computes old log-probabilities
        assert step["actor/shared_token_fraction"] > 0.55 and step["actor/entropy"] > 0


def test_grpo_on_smollm2_with_a_reference_policy(tmp_path):
    steps = train_exactly(
        tmp_path,
        "actor.ppo_mini_batch_size=1 actor.ppo_micro_batch_size_per_gpu=4 actor.shuffle=True "
        "actor.use_kl_loss=True ref.log_prob_micro_batch_size_per_gpu=4",
    )
    assert_exact_and_shared(steps)
    assert all(step["actor/kl_loss"] > 0 and step["actor/ppo_kl"] != 0 for step in steps)


def test_two_sharded_ranks_with_lora_and_dynamic_micro_batches(folder, tmp_path):
    steps = train_exactly(
        tmp_path,
        f"model.path={folder} /trainer.n_gpus_per_node=2 /data.max_prompt_length=128 "
        f"/data.train_batch_size=8 actor.ppo_mini_batch_size=4 actor.shuffle=True {DYNAMIC}=200 "
        f"{LORA} actor.optim.lr=1e-2 model.use_remove_padding=True "
        "model.enable_gradient_checkpointing=True rollout.quantization=fp8",
    )
    assert_exact_and_shared(steps)


def test_stale_rollouts_get_their_old_logprobs_from_the_actor(folder, tmp_path):
    first, *later = train_exactly(
        tmp_path,
        f"model.path={folder} /data.max_prompt_length=128 actor.optim.lr=1e-2 "
        "/trainer.v1.trainer_mode=colocate_async /trainer.v1.colocate_async.num_warmup_batches=4",
    )
    assert first[f"actor/{DIFFERENCE}"] == 0 and MISMATCH not in first
    for step in later:
        assert step[MISMATCH] > 0 and step[f"actor/{DIFFERENCE}"] > 0 == step["actor/ppo_kl"]
