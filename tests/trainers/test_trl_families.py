"""TRL's GRPOTrainer on a vision model's text, and on a router whose bias is a buffer."""

import pytest
from published import make_vision_model
from test_trl_exact import COMPARED, use_fsdp2
from tiny import EOS, TOLERANCE, largest_error
from trl_runs import MISMATCH, in_two_processes, tiny_model, tiny_trainer, train

from rollout_engine.adapters.trl import use_rollout_engine


@pytest.mark.parametrize("exact", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_qwen3_5_with_its_vision_tower(tmp_path, exact):
    model = make_vision_model("qwen3_5", eos_token_id=EOS, pad_token_id=EOS)
    top_p = 1.0 if exact else 0.9  # exact mode refuses a truncated policy
    trainer = tiny_trainer(tmp_path, model, max_steps=2, max_completion_length=8, top_p=top_p)
    engine = use_rollout_engine(trainer, exact=exact, dtype="float32")
    run = train(trainer)
    assert max(run[MISMATCH]) < 1e-4 and min(run["grad_norm"]) > 0 and engine.version == 2


def test_a_change_to_a_routers_bias_alone_reaches_the_engine(tmp_path):
    model = tiny_model("deepseek_v3")
    engine = use_rollout_engine(trainer := tiny_trainer(tmp_path, model))
    trainer.model.model.layers[1].mlp.gate.e_score_correction_bias.neg_()
    assert largest_error(model, engine.generate_group([1, 2, 3], max_new_tokens=9)) < TOLERANCE


@pytest.mark.slow
def test_a_sharded_vision_model_whose_bias_differs_from_its_checkpoints(tmp_path):
    model = make_vision_model("kimi_k25", eos_token_id=EOS, pad_token_id=EOS)
    model.save_pretrained(tmp_path / "model")
    in_two_processes(as_a_rank, str(tmp_path))


def as_a_rank(folder):
    model = make_vision_model("kimi_k25", seed=1, eos_token_id=EOS, pad_token_id=EOS)
    model.name_or_path = f"{folder}/model"
    trainer = tiny_trainer(folder, model, **COMPARED | {"prompts": 4})
    use_fsdp2(trainer)
    use_rollout_engine(trainer)
    trainer.train()
    assert max(step[MISMATCH] for step in trainer.state.log_history[:2]) < 1e-4
    assert all(hasattr(parameter, "full_tensor") for parameter in trainer.model.parameters())
