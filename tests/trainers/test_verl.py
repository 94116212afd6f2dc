"""verl's own trainer, through examples/trainers/with_verl.py, on SmolLM2."""

from verl_example import MISMATCH, OPTION, TWO_RANKS, train


def test_grpo_with_drafts_and_reuse(tmp_path):
    steps, reports = train(
        tmp_path,
        "data.train_max_samples=2",
        f"{OPTION}speculation=always",
        f"{OPTION}lenience=1.65",
    )
    assert len(steps) == 3 and max(step[MISMATCH] for step in steps) < 1e-4
    first, last = reports[1], reports[-1]
    assert first["accepted_tokens"] > 0 == first["reused_tokens"] < last["reused_tokens"]
    assert last["version"] >= 2 and last["groups"] < last["rollouts"]


def test_partial_rollouts_under_colocate_async(tmp_path):
    steps, reports = train(
        tmp_path,
        "trainer.v1.trainer_mode=colocate_async",
        "trainer.total_training_steps=2",
        # verl looks for finished groups every 2 s. A fast machine must still have work then.
        "trainer.v1.colocate_async.num_warmup_batches=16",
        "data.max_response_length=32",
        "actor_rollout_ref.rollout.max_num_seqs=6",  # so that the groups end at different times
    )
    assert len(steps) == 2 and steps[0][MISMATCH] < 1e-4  # later ones have older weights' tokens
    assert reports[-1]["resumed_rollouts"] > 0


def test_two_replicas_under_sharded_workers(tmp_path):
    steps, reports = train(tmp_path, *TWO_RANKS, "trainer.total_training_steps=2")
    assert max(step[MISMATCH] for step in steps) < 1e-4
    assert [report["rollouts"] for report in reports if report["version"] == 1] == [4, 4]


def test_fp8_on_both_sides(tmp_path):
    steps, _ = train(
        tmp_path,
        "actor_rollout_ref.model.external_lib=rollout_engine.adapters.verl.fp8",
        "trainer.total_training_steps=2",
    )
    assert all(1e-4 < step["training/rollout_probs_diff_mean"] < 0.05 for step in steps)
