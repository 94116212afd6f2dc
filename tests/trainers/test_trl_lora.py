"""Under PEFT, TRL sends the engine only the adapter, and the engine's base is never stale."""

from types import SimpleNamespace

import pytest
import torch
from lora_models import adapted
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import Linear
from peft.utils.other import fsdp_auto_wrap_policy
from test_trl_exact import COMPARED, lora, saved_model, use_fsdp2
from test_trl_policy import EVALUATION, error, sample
from tiny import TOLERANCE, make_model
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from transformers import TrainerCallback
from transformers.models.qwen2.modeling_qwen2 import Qwen2DecoderLayer
from trl_runs import MISMATCH, in_two_processes, tiny_model, tiny_rloo_trainer, tiny_trainer, train

from rollout_engine import ArgumentError, RolloutEngine
from rollout_engine.adapters.trl import use_rollout_engine
from rollout_engine.adapters.trl.fingerprint import fingerprint
from rollout_engine.adapters.trl.gathering import gathered
from rollout_engine.adapters.trl.lora import plain_lora
from rollout_engine.training import convert_to_fp8

ADAPTER, WHOLE = "the adapter", "the whole model"
QUICK = {"per_device_train_batch_size": 8, "max_completion_length": 8, "learning_rate": 1e-2}


def watch_updates(engine):
    """A list that says what each update has brought."""
    updates, update = [], engine.update_weights

    def watched(source, *arguments, **keywords):
        if isinstance(source, torch.nn.Module):
            updates.append(WHOLE)
        else:
            source = [(name, tensor.clone()) for name, tensor in source]
            updates.append(ADAPTER if all(".lora_" in name for name, _ in source) else WHOLE)
        return update(source, *arguments, **keywords)

    engine.update_weights = watched
    return updates


def forbid_merging(patch=setattr):
    patch(Linear, "merge", lambda *_, **__: pytest.fail("the trainer's model was merged"))


@pytest.mark.parametrize(
    ("changes", "exact"),
    [
        ({"vllm_enable_sleep_mode": True}, False),
        ({"beta": 0.1}, True),
        ({"peft_config": lora(use_rslora=True, rank_pattern={"v_proj": 3})}, True),
    ],
    ids=["asleep", "exact with a KL term", "exact with rsLoRA"],
)
def test_each_step_sends_only_the_adapter(tmp_path, monkeypatch, changes, exact):
    trainer = tiny_trainer(tmp_path, **QUICK | {"peft_config": lora()} | changes)
    forbid_merging(monkeypatch.setattr)
    engine = use_rollout_engine(trainer, exact=exact)
    updates, run = watch_updates(engine), train(trainer)
    assert set(updates) == {ADAPTER} and engine.version == 3
    assert max(run[MISMATCH]) <= (0 if exact else 1e-4)
    engine.wake()
    assert (
        error(trainer.model, sample(engine)) < TOLERANCE < error(trainer.model, run["groups"][-1])
    )
    base = [engine.generate_group([1, 2, 3], max_new_tokens=8, adapter=None)]
    assert error(tiny_model(), base) < TOLERANCE


def test_rloo_sends_its_adapter_and_not_the_references(tmp_path):
    model = get_peft_model(tiny_model(), lora(init_lora_weights=False))
    trainer = tiny_rloo_trainer(tmp_path, model, beta=0.1)
    assert set(model.peft_config) == {"default", "ref"}
    engine = use_rollout_engine(trainer)
    updates = watch_updates(engine)
    trainer.train()
    assert updates == [ADAPTER] * 2 and error(model, sample(engine)) < TOLERANCE


@pytest.mark.slow
def test_the_adapter_goes_on_top_of_fp8_weights(tmp_path):
    gaps = []
    for converted in (False, True):
        trainer = tiny_trainer(tmp_path, peft_config=lora(), **QUICK)
        if converted:
            convert_to_fp8(trainer.model)
        engine = use_rollout_engine(trainer, dtype="fp8", allow_fp8_mismatch=not converted)
        updates = watch_updates(engine)
        gaps.append(max(train(trainer)["sampling/sampling_logp_difference/mean"]))
        assert updates == [ADAPTER] * 3
    assert gaps[1] < gaps[0] / 2


class AfterTheFirstStep(TrainerCallback):
    def __init__(self, change):
        self.change = change

    def on_step_end(self, args, state, control, **_):
        if state.global_step == 1:
            self.change()


def edit_the_base(model, engine):
    model.base_model.model.model.layers[0].mlp.up_proj.base_layer.weight.data.mul_(-1)


def replace_the_engines_weights(model, engine):
    RolloutEngine.update_weights(engine, make_model(seed=1))


def drop_the_engines_weights(model, engine):
    engine.sleep(level=2)


@pytest.mark.parametrize(
    "change", [edit_the_base, replace_the_engines_weights, drop_the_engines_weights]
)
def test_a_base_that_the_engine_lacks_is_sent_once(tmp_path, change):
    trainer = tiny_trainer(tmp_path, peft_config=lora(), **QUICK | {"max_steps": 2})
    engine = use_rollout_engine(trainer)
    trainer.add_callback(AfterTheFirstStep(lambda: change(trainer.model, engine)))
    updates, run = watch_updates(engine), train(trainer)
    assert updates == [WHOLE, ADAPTER] and max(run[MISMATCH]) < 1e-4


@pytest.mark.parametrize(
    "settings",
    [
        {"modules_to_save": ["lm_head"]},
        {"target_modules": ["q_proj", "embed_tokens"]},
        pytest.param({"use_dora": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_what_cannot_go_alone_goes_whole(tmp_path, settings):
    changes = QUICK | {"max_steps": 2, "vllm_enable_sleep_mode": True}
    trainer = tiny_trainer(tmp_path, peft_config=lora(**settings), **changes)
    engine = use_rollout_engine(trainer)
    updates, run = watch_updates(engine), train(trainer)
    assert set(updates) == {WHOLE} and max(run[MISMATCH]) < 1e-4
    engine.wake()
    with pytest.raises(ArgumentError, match="needs the base model"):
        engine.generate_group([1, 2, 3], adapter=None)


def test_scales_and_second_adapters_that_no_config_tells_of_reach_the_engine(tmp_path):
    model = get_peft_model(tiny_model(), lora(init_lora_weights=False))
    trainer = tiny_trainer(tmp_path, model, **EVALUATION)
    engine, layer = use_rollout_engine(trainer), model.base_model.model.model.layers[0].mlp.up_proj

    def check():
        for _ in range(2):  # the second time, only a factor has changed
            before = sample(engine)
            layer.lora_B["default"].weight.data.mul_(-1)
            assert error(model, sample(engine)) < TOLERANCE < error(model, before)

    layer.scale_layer(3)
    check()
    layer.unscale_layer()
    model.add_adapter("second", LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "second"])
    check()


@pytest.mark.slow
@pytest.mark.parametrize("parallelism", ["DDP", "FSDP2", "FSDP2 in exact mode"])
def test_two_processes(tmp_path, parallelism):
    in_two_processes(as_a_rank, str(tmp_path), saved_model(tmp_path), parallelism)


def as_a_rank(folder, model, parallelism):
    settings = COMPARED | {"prompts": 4, "max_steps": 4, "vllm_enable_sleep_mode": True}
    trainer = tiny_trainer(folder, model, peft_config=lora(init_lora_weights=False), **settings)
    if "FSDP2" in parallelism:
        use_fsdp2(trainer)
    forbid_merging()
    engine = use_rollout_engine(trainer, exact="exact" in parallelism)
    updates = watch_updates(engine)

    def edit_the_last_ranks_share():
        weight = trainer.model.base_model.model.model.norm.weight.data
        if "FSDP2" not in parallelism:
            weight.mul_(1.5)
        elif trainer.accelerator.is_last_process:
            weight.to_local().mul_(1.5)

    trainer.add_callback(AfterTheFirstStep(edit_the_last_ranks_share))
    trainer.train()
    assert max(step[MISMATCH] for step in trainer.state.log_history[:4]) < 1e-4
    assert updates[1:] == [WHOLE] + [ADAPTER] * 3

    engine.wake()
    base = engine.score([1, 2, 3], [4, 5], adapter=None)
    assert engine.score([1, 2, 3], [4, 5]) != base
    with trainer.model.disable_adapter():
        trainer.vllm_generation.sync_weights()
        assert engine.score([1, 2, 3], [4, 5]) == base


@pytest.mark.slow
def test_fsdp1_gathers_the_adapter_with_or_without_its_base():
    in_two_processes(as_a_rank_of_fsdp1)


def as_a_rank_of_fsdp1():
    """Accelerate starts FSDP1 only on GPUs, so this wraps the model as it would."""
    torch.distributed.init_process_group("gloo")
    cpu, whole = torch.device("cpu"), adapted()
    for use_orig_params in (False, True):
        model = adapted()
        by_layer = ModuleWrapPolicy([Qwen2DecoderLayer])
        model = FullyShardedDataParallel(
            model,
            auto_wrap_policy=by_layer if use_orig_params else fsdp_auto_wrap_policy(model),
            use_orig_params=use_orig_params,
            device_id=cpu,
        )
        adapter, engine = plain_lora(model), RolloutEngine.from_model(make_model("qwen2", seed=1))
        before = fingerprint(model)
        for wanted in (adapter.uses, adapter.owns):
            weights = gathered(model, wanted, SimpleNamespace(), cpu)
            engine.update_weights(weights, peft_config=adapter.config, lora_merged=False)
            assert error(whole, sample(engine)) < TOLERANCE
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data.neg_()
        after = fingerprint(model)
        assert after.the_rest == before.the_rest and after.factors != before.factors
