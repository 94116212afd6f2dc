"""The engine samples from the policy that TRL trains, and TRL's ratios say so."""

import inspect

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from sums import problems
from tiny import EOS, TOLERANCE, make_model, make_tokenizer, oracle_logits, picked
from trl.generation.vllm_generation import VLLMGeneration
from trl_runs import (
    MISMATCH,
    completions,
    tiny_rloo_trainer,
    tiny_trainer,
    train,
    trainer_with_a_tool,
)
from with_trl import make_trainer

from rollout_engine import ArgumentError, Pruner
from rollout_engine.adapters.trl import use_rollout_engine
from rollout_engine.adapters.trl.fingerprint import device_checksum, fingerprint

TRL_TAKES_MASKS = "return_sampling_mask" in inspect.signature(VLLMGeneration).parameters
EVALUATION = {"eval_dataset": Dataset.from_list(problems(1))}


def error(model, groups):
    """How far the groups' log-probabilities are from those of the model as it is now."""
    errors = []
    for group in groups:
        for rollout in group:
            logits = oracle_logits(model, group.prompt_ids, rollout.token_ids)
            expected = picked(logits.log_softmax(-1), rollout.token_ids)
            errors += [abs(a - b) for a, b in zip(expected, rollout.raw_logprobs, strict=True)]
    return max(errors)


def sample(engine):
    return [engine.generate_group([1, 2, 3], n=2, max_new_tokens=8)]


@pytest.mark.parametrize(
    "sampling",
    [
        {"top_p": 0.9, "temperature": 0.8},
        {"top_k": 5},
        {"generation_kwargs": {"min_p": 0.2}},
        {"top_p": 0.9, "repetition_penalty": 1.5},
    ],
    ids=str,
)
def test_importance_ratios_are_one_under_truncation(tmp_path, sampling):
    trainer = tiny_trainer(tmp_path, max_steps=2, **sampling)
    use_rollout_engine(trainer)
    run = train(trainer)
    assert max(run[MISMATCH]) < 1e-4 and min(run["grad_norm"]) > 0
    assert min(run["sampling/importance_sampling_ratio/min"]) == pytest.approx(1, abs=1e-3)
    [rollout, *_], _ = run["groups"][0]
    assert rollout.logprobs != pytest.approx(rollout.tempered_logprobs, abs=1e-2)
    masked = TRL_TAKES_MASKS and "repetition_penalty" not in sampling
    assert (rollout.sampling_mask is not None) == masked


def test_a_mask_that_could_fill_the_memory_is_not_sent(tmp_path, monkeypatch):
    monkeypatch.setattr("rollout_engine.adapters.trl.translation._MOST_MASK_ENTRIES", 1000)
    trainer = tiny_trainer(tmp_path, max_steps=1, top_p=0.9)
    use_rollout_engine(trainer)
    run = train(trainer)
    assert max(run[MISMATCH]) < 1e-4 and run["groups"][0][0][0].sampling_mask is None


def test_the_engine_follows_the_best_model_at_the_end(tmp_path):
    best_is_first = {"metric_for_best_model": "step", "greater_is_better": False}
    saving = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    trainer = tiny_trainer(
        tmp_path, load_best_model_at_end=True, **best_is_first, **saving, **EVALUATION
    )
    # A metric of the test's own, by which the first checkpoint is the best.
    evaluate = trainer.evaluate
    trainer.evaluate = lambda **keywords: (
        evaluate(**keywords) | {"eval_step": trainer.state.global_step}
    )
    engine = use_rollout_engine(trainer)
    last = train(trainer)["groups"][-1]
    assert error(trainer.model, last) > 0.1  # so the weights did go back
    assert error(trainer.model, sample(engine)) < TOLERANCE
    trainer.evaluate()
    assert error(trainer.model, trainer.vllm_generation.groups) < TOLERANCE


@pytest.mark.parametrize("lora", [False, True])
def test_the_engine_follows_the_model_after_training(tmp_path, lora):
    adapter = {"peft_config": LoraConfig(target_modules="all-linear")} if lora else {}
    trainer = tiny_trainer(tmp_path, max_steps=2, learning_rate=1e-2, **adapter, **EVALUATION)
    engine, model = use_rollout_engine(trainer), trainer.model
    trainer.train()
    trained = sample(engine)
    assert error(model, trained) < TOLERANCE

    updates = engine.stats().weight_updates
    trainer.evaluate()
    assert engine.stats().weight_updates == updates  # nothing has changed
    if lora:
        with model.disable_adapter():
            assert error(model, sample(engine)) < TOLERANCE < 0.01 < error(model, trained)
    model.get_input_embeddings().weight.data.mul_(-1)
    trainer.evaluate()
    assert error(model, trainer.vllm_generation.groups) < TOLERANCE < 0.1 < error(model, trained)

    engine.update_weights(make_model(seed=1))
    trainer.evaluate()
    assert error(model, trainer.vllm_generation.groups) < TOLERANCE


def test_a_training_step_syncs_once_and_takes_no_fingerprint(tmp_path, monkeypatch):
    trainer, taken_at = tiny_trainer(tmp_path), []
    engine = use_rollout_engine(trainer)

    def watched(model):
        taken_at.append(trainer.state.global_step)
        return fingerprint(model)

    monkeypatch.setattr("rollout_engine.adapters.trl.weight_sync.fingerprint", watched)
    trainer.train()
    assert taken_at == [0, 3] and engine.stats().weight_updates == 3


def test_an_adapter_that_only_peft_can_apply(tmp_path):
    adapter = LoraConfig(target_modules="all-linear", use_dora=True)
    trainer = tiny_trainer(tmp_path, max_steps=1, learning_rate=0.05, peft_config=adapter)
    engine, model = use_rollout_engine(trainer), trainer.model
    trainer.train()
    trained = sample(engine)
    assert error(model, trained) < TOLERANCE
    with model.disable_adapter():
        assert error(model, sample(engine)) < TOLERANCE < 0.01 < error(model, trained)
    model.merge_adapter()
    assert error(model, sample(engine)) < TOLERANCE
    assert model.get_model_status().merged_adapters == ["default"]


def test_an_engine_that_trl_put_to_sleep_wakes_with_the_models_weights(tmp_path):
    trainer = tiny_trainer(tmp_path, vllm_enable_sleep_mode=True, **EVALUATION)
    engine = use_rollout_engine(trainer)
    trainer.evaluate()
    engine.wake()
    assert error(trainer.model, sample(engine)) < TOLERANCE


def test_a_second_run_and_an_evaluation_have_noise_of_their_own(tmp_path):
    long = {"generation_kwargs": {"ignore_eos": True}, "temperature": 2.0}
    trainer = tiny_trainer(
        tmp_path,
        prompts=1,
        per_device_train_batch_size=8,
        max_steps=1,
        learning_rate=0.0,
        **long,
        **EVALUATION,
    )
    use_rollout_engine(trainer)
    drawn = set()
    for call in (trainer.evaluate, trainer.train, trainer.train):
        call()
        drawn |= completions(trainer.vllm_generation.groups)
    assert len(drawn) == 24


def test_the_engine_computes_in_the_trainers_type(tmp_path):
    assert use_rollout_engine(tiny_trainer(tmp_path)).config.dtype == "float32"
    model = make_model(eos_token_id=EOS).to(torch.bfloat16)
    trainer = make_trainer(model, processing_class=make_tokenizer(), output_dir=str(tmp_path))
    assert use_rollout_engine(trainer).config.dtype == "bfloat16"


def test_settings_that_a_script_changes_are_obeyed(tmp_path):
    trainer = tiny_trainer(tmp_path, **EVALUATION)
    use_rollout_engine(trainer)
    trainer.vllm_generation.top_k = 1
    trainer.evaluate()
    assert len(completions(trainer.vllm_generation.groups)) == 1


def test_stop_ids_of_the_script_stop_beside_the_end_token(tmp_path):
    stops = list(range(100))
    trainer = tiny_trainer(tmp_path, generation_kwargs={"stop_token_ids": stops}, **EVALUATION)
    use_rollout_engine(trainer)
    trainer.evaluate()
    [group] = trainer.vllm_generation.groups
    assert all(r.token_ids[-1] in [*stops, EOS] and r.finish_reason == "stop" for r in group)


def test_a_script_that_asks_for_vllm_runs(tmp_path):
    trainer = tiny_trainer(tmp_path, max_steps=2, use_vllm=True, vllm_mode="colocate", top_k=9)
    use_rollout_engine(trainer)
    assert max(train(trainer)[MISMATCH]) < 1e-4
    with pytest.raises(ArgumentError, match="call use_rollout_engine once"):
        use_rollout_engine(trainer)
    with pytest.raises(ArgumentError, match=r"vllm_mode='server'.*use 'colocate'"):
        tiny_trainer(tmp_path, use_vllm=True, vllm_mode="server")


@pytest.mark.parametrize("use_vllm", [False, True])
def test_rloo(tmp_path, use_vllm):
    trainer = tiny_rloo_trainer(tmp_path, use_vllm=use_vllm, vllm_mode="colocate")
    model = trainer.model
    with pytest.raises(ArgumentError, match="a pruner with RLOOTrainer"):
        use_rollout_engine(trainer, pruner=Pruner())
    engine, errors = use_rollout_engine(trainer), []
    score = trainer._calculate_rewards

    def check_and_score(*arguments):
        errors.append(error(model, trainer.vllm_generation.groups))
        return score(*arguments)

    trainer._calculate_rewards = check_and_score
    run = train(trainer)
    assert len(errors) == 2 and max(errors) < TOLERANCE and min(run["grad_norm"]) > 0
    assert error(model, sample(engine)) < TOLERANCE < 0.1 < error(model, run["groups"][0])


def checksum_as_on_a_gpu(model):
    return device_checksum(model.lm_head.weight.data, torch.Generator().manual_seed(0)).item()


@pytest.mark.parametrize("take", [fingerprint, checksum_as_on_a_gpu])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_fingerprint_sees_one_bit_and_a_swap(dtype, take):
    model = make_model().to(dtype)
    seen, weight = [take(model)], model.lm_head.weight.data
    assert take(model) == seen[0]
    weight.view(torch.int16)[3, 4] ^= 1
    seen.append(take(model))
    weight[[0, 1]] = weight[[1, 0]]
    seen.append(take(model))
    weight[:, [0, 1]] = weight[:, [1, 0]]
    seen.append(take(model))
    assert len(set(map(repr, seen))) == 4


def test_a_turn_after_a_tool_call_agrees_too(tmp_path, monkeypatch):
    trainer = trainer_with_a_tool(tmp_path, monkeypatch, top_k=5, vllm_enable_sleep_mode=True)
    engine = use_rollout_engine(trainer)
    run = train(trainer)
    assert run["tools/call_frequency"] == [1] and engine.stats().generated_tokens == 2 * 8 * 6
    assert max(run[MISMATCH]) < 1e-4 and engine.asleep
