"""TRL's own GRPOTrainer through the adapter."""

import json
import re

import pytest
import torch
from datasets import Dataset
from manual import run_samples
from peft import LoraConfig
from sums import problems
from trl_runs import MISMATCH, completions, in_two_processes, small_trainer, tiny_trainer, train

from rollout_engine import ArgumentError, ArgumentTypeError, Pruner
from rollout_engine.adapters.trl import use_rollout_engine
from rollout_engine.training import convert_to_fp8, group_advantages, survival_weights


def test_the_sample_in_the_docs_runs(tmp_path):
    run_samples("trainers.md", trainer=tiny_trainer(tmp_path, max_steps=1))


def test_smollm2_agrees_with_the_trainer_after_updates(tmp_path):
    trainer = small_trainer(tmp_path, max_steps=3, temperature=0.8)
    engine = use_rollout_engine(trainer, speculation="always")
    run = train(trainer)
    assert max(run[MISMATCH]) < 1e-4 and min(run["grad_norm"]) > 0 and engine.version == 3
    assert sum(run["rollout_engine/accepted_tokens"]) > 0
    assert min(run["sampling/importance_sampling_ratio/min"]) == pytest.approx(1, abs=1e-3)
    [first], *_ = run["groups"]
    now = engine.score(first.prompt_ids, first[0].token_ids, 0.8)
    assert now != pytest.approx(first[0].logprobs, abs=1e-2)  # so stale weights would have shown


@pytest.mark.slow
def test_smollm2_reuses_and_prunes(tmp_path):
    trainer = small_trainer(tmp_path)
    use_rollout_engine(trainer, lenience=1.65, pruner=Pruner(detect_at=3, warmup_steps=0))
    run = train(trainer)
    assert max(run[MISMATCH]) < 1e-4 and run["rollout_engine/reused_tokens"][1] > 0
    assert min(run["rollout_engine/pruned_rollouts"]) > 0


@pytest.mark.slow
def test_smollm2_in_fp8_on_both_sides(tmp_path):
    trainer = small_trainer(tmp_path)
    convert_to_fp8(trainer.model)
    assert use_rollout_engine(trainer).config.dtype == "fp8"
    run = train(trainer)
    assert max(run["sampling/sampling_logp_difference/mean"]) < 0.2 and min(run["grad_norm"]) > 0


@pytest.mark.parametrize(
    "changes", [{}, {"top_k": 5}, {"top_k": 5, "generation_kwargs": {"logit_bias": {17: 2.0}}}]
)
def test_a_regex_shapes_the_completions_and_leaves_the_ratios_at_one(tmp_path, changes):
    trainer = tiny_trainer(
        tmp_path, vllm_structured_outputs_regex="[0-9]{3}", max_steps=1, **changes
    )
    use_rollout_engine(trainer)
    run = train(trainer)
    assert all(re.fullmatch("[0-9]{3}", r.text) for group in run["groups"][0] for r in group)
    assert max(run[MISMATCH]) < 1e-4


def test_fp8_needs_a_converted_trainer_and_then_agrees_better(tmp_path):
    with pytest.raises(ArgumentError, match="convert_to_fp8"):
        use_rollout_engine(tiny_trainer(tmp_path), dtype="fp8")
    one_sided, both = tiny_trainer(tmp_path), tiny_trainer(tmp_path)
    use_rollout_engine(one_sided, dtype="fp8", allow_fp8_mismatch=True)
    convert_to_fp8(both.model)
    use_rollout_engine(both)
    gaps = [max(train(t)["sampling/sampling_logp_difference/mean"]) for t in (one_sided, both)]
    assert gaps[1] < gaps[0] / 2


@pytest.mark.parametrize(
    ("options", "distinct"), [({}, 48), ({"refresh": 0}, 16), ({"refresh": 0.25}, 24)]
)
def test_noise_is_new_unless_reuse_is_asked_for(tmp_path, options, distinct):
    trainer = tiny_trainer(tmp_path, learning_rate=0.0, generation_kwargs={"ignore_eos": True})
    use_rollout_engine(trainer, **options)
    assert len(set().union(*map(completions, train(trainer)["groups"]))) == distinct


def test_lenience_reuses_in_training_and_not_in_evaluation(tmp_path):
    trainer = tiny_trainer(tmp_path, eval_dataset=Dataset.from_list(problems(2)))
    use_rollout_engine(trainer, lenience=2.0)
    run = train(trainer)
    assert max(run[MISMATCH]) < 1e-4 and min(run["rollout_engine/reused_tokens"][1:]) > 0
    trainer.evaluate()
    assert not any(r.reused_tokens for group in trainer.vllm_generation.groups for r in group)


def test_the_loss_has_the_pruners_weights_and_the_pruner_the_rewards(tmp_path):
    trainer = tiny_trainer(tmp_path, scale_rewards="none", save_strategy="steps", save_steps=3)
    pruner = Pruner(detect_at=4, warmup_steps=1, success_reward=-0.015, steering=5)
    use_rollout_engine(trainer, pruner=pruner)
    run = train(trainer)
    assert run["rollout_engine/pruned_rollouts"][0] == 0 < run["rollout_engine/pruned_rollouts"][2]
    saved = Pruner.load(tmp_path / "checkpoint-3" / "pruner").snapshot()
    assert saved.steps == 3 and saved.head is not None

    trainer.model.train()
    batch = trainer._generate_and_score_completions([p for p in problems(2) for _ in range(8)])
    groups = trainer.vllm_generation.groups
    rewards = torch.tensor(list(trainer._logs["rewards"]["rewards"])).view(2, 8).nan_to_num()
    weights = torch.cat([survival_weights(group) for group in groups])
    plain = [
        group_advantages(g, r.tolist(), normalize=False)
        for g, r in zip(groups, rewards, strict=True)
    ]
    assert len(set(weights.tolist())) > 2
    torch.testing.assert_close(batch["advantages"], weights * torch.cat(plain))
    lengths = torch.tensor([len(r.token_ids) for group in groups for r in group])
    assert torch.equal(batch["completion_mask"].sum(1), lengths * (weights > 0))
    assert batch["num_items_in_batch"] == pytest.approx((lengths * weights).sum())


@pytest.mark.parametrize(
    "changes",
    [
        {"peft_config": LoraConfig(target_modules="all-linear", use_dora=True)},
        {"vllm_enable_sleep_mode": True, "num_iterations": 2, "max_steps": 4},
    ],
)
def test_adapters_and_sleep(tmp_path, changes):
    trainer = tiny_trainer(tmp_path, **changes)
    engine = use_rollout_engine(trainer)
    trainer.train()
    gaps = [log[MISMATCH] for log in trainer.state.log_history if MISMATCH in log]
    assert len(gaps) >= 2 and max(gaps) < 1e-4
    assert engine.asleep == trainer.args.vllm_enable_sleep_mode


@pytest.mark.slow
def test_two_processes_share_whole_groups(tmp_path):
    in_two_processes(as_a_rank, str(tmp_path))
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first["sizes"] == second["sizes"] == [[8, 8, 8]] * 3
    assert first["generated"] > 0 < second["generated"] and first["pruned"] > 0
    assert first["distinct"] == 72 and first["mismatch"] < 1e-4


def as_a_rank(folder):
    sampling = {"generation_kwargs": {"ignore_eos": True}, "temperature": 2.0}
    trainer = tiny_trainer(folder, prompts=3, per_device_train_batch_size=12, **sampling)
    engine = use_rollout_engine(trainer, pruner=Pruner(detect_at=6, warmup_steps=1))
    run = train(trainer)
    result = {
        "sizes": [list(map(len, groups)) for groups in run["groups"]],
        "distinct": len(set().union(*map(completions, run["groups"]))),
        "generated": engine.stats().generated_tokens,
        "pruned": engine.stats().pruned_rollouts,
        "mismatch": max(run[MISMATCH]),
    }
    with open(f"{folder}/{trainer.accelerator.process_index}.json", "w") as file:
        json.dump(result, file)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"generation_kwargs": {"num_beams": 2}}, {}, "the sampling parameter 'num_beams'"),
        ({"generation_kwargs": {"entropy": True}}, {}, "the sampling parameter 'entropy'"),
        ({"loss_type": "bnpo"}, {"pruner": Pruner()}, "a pruner with loss_type='bnpo'"),
        ({"generation_kwargs": {"temperature": 0.5}}, {}, "at temperature 0.5 while .* assumes 1"),
        ({}, {"lenence": 2}, "did you mean 'lenience'"),
    ],
)
def test_refusals_leave_the_trainer_as_it_was(tmp_path, changes, options, message):
    trainer = tiny_trainer(tmp_path, **changes)
    with pytest.raises((ArgumentError, ArgumentTypeError), match=message):
        use_rollout_engine(trainer, **options)
    assert not trainer.use_vllm


def test_an_untested_version_is_refused(monkeypatch):
    monkeypatch.setattr("rollout_engine.adapters.settings.version", lambda _: "1.15.2")
    with pytest.raises(ArgumentError, match=r"supports trl>=1\.16,<1\.21, not 1\.15\.2"):
        use_rollout_engine(None)
