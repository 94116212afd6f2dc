"""verl on a tiny Qwen3.5, whose checkpoint has a vision tower that a run on text leaves out."""

import json
from pathlib import Path

import pytest
from isolation import require_isolation
from pictures import picture
from safetensors import safe_open
from tiny import TOLERANCE, oracle_logits, picked
from verl_example import MISMATCH, OPTION, train
from verl_qwen3_5 import save_qwen3_5

require_isolation()

from local_actors import get  # noqa: E402
from local_verl import started  # noqa: E402
from transformers import AutoConfig, AutoModelForImageTextToText  # noqa: E402

from rollout_engine import ArgumentError  # noqa: E402

TWO_NODES = Path(__file__).with_name("verl_on_two_nodes.py")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_qwen3_5(folder := tmp_path_factory.mktemp("qwen3_5"))
    with safe_open(folder / "model.safetensors", "pt") as file:
        names = file.keys()
    assert "model.language_model.layers.0.linear_attn.A_log" in names
    assert any(name.startswith("model.visual.") for name in names)
    assert AutoConfig.from_pretrained(folder).architectures == ["Qwen3_5ForConditionalGeneration"]
    return folder


def train_three_steps(tmp_path, model, *overrides, **keywords):
    """Validation is greedy, so only other weights in the engine can change its texts."""
    steps, reports = train(
        tmp_path,
        f"actor_rollout_ref.model.path={model}",
        "actor_rollout_ref.actor.optim.lr=1e-2",
        "data.val_max_samples=4",
        "trainer.val_before_train=True",
        "trainer.test_freq=1",
        f"trainer.validation_data_dir={tmp_path}",
        f"{OPTION}speculation=always",
        *overrides,
        **keywords,
    )
    assert len(steps) == 3 == reports[-1]["version"]
    texts = set()
    for step in range(4):
        with open(tmp_path / f"{step}.jsonl") as lines:
            texts.add(frozenset((row["input"], row["output"]) for row in map(json.loads, lines)))
    assert len(texts) == 4 and len({frozenset(dict(pairs)) for pairs in texts}) == 1
    return steps


def test_verl_trains_it_for_three_steps(tmp_path, folder):
    assert max(step[MISMATCH] for step in train_three_steps(tmp_path, folder)) < 1e-4


def test_verl_trains_it_in_exact_mode(tmp_path, folder):
    exact = "actor_rollout_ref.model.external_lib=rollout_engine.adapters.verl.exact"
    steps = train_three_steps(tmp_path, folder, exact)
    assert [step["actor/rollout_log_probs_diff_max"] for step in steps] == [0, 0, 0]


def test_verl_trains_it_with_experts_spread_over_two_nodes(tmp_path):
    save_qwen3_5(model := tmp_path / "model", "qwen3_5_moe")
    steps = train_three_steps(
        tmp_path,
        model,
        "trainer.nnodes=2",
        "actor_rollout_ref.rollout.data_parallel_size=2",
        "actor_rollout_ref.rollout.expert_parallel_size=2",
        "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=4",
        "actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=4",
        "+actor_rollout_ref.model.override_config.text_config._experts_implementation=eager",
        script=TWO_NODES,
    )
    assert max(step[MISMATCH] for step in steps) < 1e-4


def generate(run, **keywords):
    params = {"temperature": 1.0, "logprobs": True, **keywords.pop("params", {})}
    call = run.servers[0].generate.remote("id", [5, 6, 7], sampling_params=params, **keywords)
    return get(call)


def test_the_text_models_config_is_the_one_that_verl_trains(folder):
    config = AutoConfig.from_pretrained(folder)
    config.text_config.rms_norm_eps = 0.1
    trained = AutoModelForImageTextToText.from_pretrained(folder, config=config)
    with started(folder, "+model.override_config.text_config.rms_norm_eps=0.1") as run:
        output = generate(run)
    logprobs = oracle_logits(trained, [5, 6, 7], output.token_ids).log_softmax(-1)
    assert output.log_probs == pytest.approx(picked(logprobs, output.token_ids), abs=TOLERANCE)

    # The trainer's text model would not see a field of the outer config.
    outer = "+model.override_config.max_position_embeddings=400"
    with pytest.raises(ArgumentError, match="which is no field"), started(folder, outer):
        pass


def test_without_a_processor_images_are_refused_and_their_options_alone_are_not(folder):
    with started(folder) as run:
        assert generate(run, image_data=None, mm_processor_kwargs={"max_pixels": 64}).token_ids
        with pytest.raises(ArgumentError, match="takes no image or video"):
            generate(run, image_data=[picture()])
