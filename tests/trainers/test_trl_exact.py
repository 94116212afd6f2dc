"""`exact=True`: TRL's loss has the engine's bits, and the gradient that stock TRL would have."""

from dataclasses import dataclass
from functools import partial

import pytest
import torch
from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState
from datasets import Dataset
from peft import IA3Config, LoraConfig, get_peft_model
from sums import problems
from tiny import EOS
from transformers import GPT2Config, GPT2LMHeadModel, TrainerCallback
from trl import GRPOTrainer
from trl.trainer.utils import add_fused_lm_head
from trl_runs import (
    MISMATCH,
    in_two_processes,
    tiny_model,
    tiny_rloo_trainer,
    tiny_trainer,
    train,
    trainer_with_a_tool,
)

from rollout_engine import ArgumentError, ArgumentTypeError, Pruner
from rollout_engine.adapters.trl import exact_pass, use_rollout_engine
from rollout_engine.adapters.trl.translation import TRL_HAS_SAMPLING_MASK
from rollout_engine.training import exact_forward

RATIOS = [f"sampling/importance_sampling_ratio/{name}" for name in ("min", "mean", "max")]
# Completions then differ in length, which some of the losses depend on.
STOPS = [EOS, *range(24)]
ACCUMULATING = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 2}

lora = partial(LoraConfig, target_modules="all-linear")


@dataclass
class Pass:
    step: int
    learns: bool
    prompts: int  # how many different ones its rows have
    equal: bool  # whether its log-probabilities have the bits of the engine's last batch


def watch_passes(trainer, patch=setattr):
    """A list that gets each pass of exact mode."""
    passes = []

    def watched(model, ids, mask, *arguments, loss_mask, **keywords):
        output = exact_forward(model, ids, mask, *arguments, loss_mask=loss_mask, **keywords)
        engines = {
            (*group.prompt_ids, *rollout.token_ids): rollout.tempered_logprobs
            for group in trainer.vllm_generation.groups
            for rollout in group
        }
        scored = (loss_mask * mask[:, 1:]).bool()
        equal = [
            torch.equal(ours[at], torch.tensor(engines.get(tuple(row[real].tolist()), [])))
            for row, real, ours, at in zip(ids, mask.bool(), output.logprobs, scored, strict=True)
            if at.any()
        ]
        prompts = len(ids[:, : -int(loss_mask[0].sum())].unique(dim=0))
        step = trainer.state.global_step
        passes.append(Pass(step, torch.is_grad_enabled(), prompts, bool(equal) and all(equal)))
        return output

    patch(exact_pass, "exact_forward", watched)
    return passes


@pytest.fixture
def watch(monkeypatch):
    return partial(watch_passes, patch=monkeypatch.setattr)


def assert_exact(run, passes, steps=3):
    """Every pass of the run is one of the loss, so none has recomputed old log-probabilities."""
    assert {p.step for p in passes} == set(range(steps))
    assert all(p.learns and p.equal for p in passes)
    assert run[MISMATCH] == [0] * steps and all(run[name] == [1] * steps for name in RATIOS)
    assert min(run["grad_norm"]) > 0


def case(name, options=None, **changes):
    return pytest.param(changes, options or {}, id=name)


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        case("drafts", {"speculation": "always"}, temperature=0.7, **ACCUMULATING),
        case("a script for vLLM", use_vllm=True, vllm_mode="colocate", vllm_enable_sleep_mode=True),
        case("LoRA", peft_config=lora(), gradient_checkpointing=True),
        case("mixed precision", bf16=True, gradient_checkpointing=True),
        case("LoRA in mixed precision", peft_config=lora(), bf16=True),
        case("fp8", {"dtype": "fp8", "kv_dtype": "fp8"}),
        case("int8", {"dtype": "int8"}),
        case("bf16 inputs", {"dtype": "bfloat16", "compute_dtype": "bfloat16"}),
        case("truncation", top_k=9, top_p=0.9, vllm_importance_sampling_correction=False),
        case("a penalty", top_k=9, repetition_penalty=1.5),
        case("masked completions", mask_truncated_completions=True, pad_to_multiple_of=8),
    ],
)
def test_the_loss_has_the_engines_bits(tmp_path, watch, changes, options):
    model = tiny_model_that_stops(hidden_size=96, intermediate_size=64)  # sizes that int8 takes
    trainer = tiny_trainer(tmp_path, model, **changes)
    use_rollout_engine(trainer, exact=True, **options)
    passes = watch(trainer)
    assert_exact(train(trainer), passes)


def tiny_model_that_stops(kind="llama", **overrides):
    model = tiny_model(kind, **overrides)
    model.generation_config.eos_token_id = STOPS
    return model


def test_reused_tokens_and_a_pruners_survivors_are_exact(tmp_path, watch):
    trainer = tiny_trainer(tmp_path, **ACCUMULATING)
    pruner = Pruner(detect_at=4, warmup_steps=1, success_reward=-0.015, steering=5)
    use_rollout_engine(trainer, exact=True, lenience=2.0, pruner=pruner)
    passes, run = watch(trainer), train(trainer)
    assert_exact(run, passes)
    assert run["rollout_engine/reused_tokens"][2] > 0 < run["rollout_engine/pruned_rollouts"][2]


def test_turns_after_a_tool_call_are_exact_and_old(tmp_path, monkeypatch, watch):
    trainer = trainer_with_a_tool(
        tmp_path, monkeypatch, num_iterations=2, max_steps=2, learning_rate=0.0, epsilon=1e-7
    )
    use_rollout_engine(trainer, exact=True)
    passes = watch(trainer)
    trainer.train()
    first, second, _ = trainer.state.log_history
    assert first["tools/call_frequency"] == 1 and first[MISMATCH] == 0 < first["grad_norm"]
    assert [p.learns for p in passes] == [True, True] and second["clip_ratio/region_mean"] == 0


@pytest.mark.parametrize("make", [tiny_trainer, tiny_rloo_trainer])
def test_a_batch_that_serves_two_steps_keeps_the_engines_as_its_old_ones(tmp_path, watch, make):
    """With so small an epsilon, TRL clips every ratio that is not 1."""
    settings = {"num_iterations": 2, "max_steps": 6, "epsilon": 1e-7, "max_completion_length": 40}
    trainer = make(
        tmp_path, tiny_model_that_stops(), **settings | ACCUMULATING | {"num_generations": 8}
    )
    use_rollout_engine(trainer, exact=True)
    passes = watch(trainer)
    trainer.train()
    assert [(p.learns, p.equal) for p in passes] == [(True, i % 4 < 2) for i in range(12)]
    logs = trainer.state.log_history[:6]
    assert [log.get(MISMATCH) for log in logs] == [0, None] * 3
    assert [log["clip_ratio/region_mean"] > 0 for log in logs] == [False, True] * 3


def test_rloos_ratios_are_one_in_micro_batches_that_trl_has_trimmed(tmp_path):
    settings = {"per_device_train_batch_size": 2, "steps_per_generation": 4, "max_steps": 16}
    settings |= {"max_completion_length": 64, "learning_rate": 0.0, "epsilon": 1e-7}
    trainer = tiny_rloo_trainer(tmp_path, tiny_model_that_stops(), **settings)
    use_rollout_engine(trainer, exact=True)
    trainer.train()
    assert [log["clip_ratio/region_mean"] for log in trainer.state.log_history[:16]] == [0] * 16


def test_evaluation_is_exact_and_leaves_the_training_batch_alone(tmp_path, watch):
    evaluating = {"eval_strategy": "steps", "eval_steps": 1, "num_iterations": 2}
    trainer = tiny_trainer(tmp_path, eval_dataset=Dataset.from_list(problems(1)), **evaluating)
    use_rollout_engine(trainer, exact=True)
    passes = watch(trainer)
    trainer.train()
    assert [p.equal for p in passes if not p.learns] == [True] * 3
    logs = trainer.state.log_history
    assert [log[f"eval_{MISMATCH}"] for log in logs if "eval_loss" in log] == [0] * 3
    assert [log.get(MISMATCH) for log in logs if "grad_norm" in log] == [0, None, 0]


def test_the_logged_ratios_come_from_a_comparison(tmp_path):
    trainer = tiny_trainer(tmp_path, max_steps=1, num_iterations=2)
    use_rollout_engine(trainer, exact=True)
    score = trainer._calculate_rewards

    def change_a_weight_and_score(*arguments):
        trainer.model.lm_head.weight.data.mul_(1.001)
        return score(*arguments)

    trainer._calculate_rewards = change_a_weight_and_score
    with pytest.warns(RuntimeWarning, match="differ from the engine's"):
        run = train(trainer)
    assert run[MISMATCH][0] > 0 and run[RATIOS[0]][0] < 1 < run[RATIOS[2]][0]


def test_other_tokens_are_computed_even_while_a_batch_is_made(tmp_path, watch):
    trainer = tiny_trainer(tmp_path, max_steps=1)
    use_rollout_engine(trainer, exact=True)
    passes, score, ids = watch(trainer), trainer._calculate_rewards, torch.tensor([[1, 2, 3, 4]])

    @torch.no_grad()
    def ask_and_score(*arguments):
        ours, *_ = trainer._get_per_token_logps_and_entropies(trainer.model, ids, ids > 0, 2)
        assert torch.equal(ours, exact_forward(trainer.model, ids).logprobs[:, 1:])
        return score(*arguments)

    trainer._calculate_rewards = ask_and_score
    trainer.train()
    assert [p.learns for p in passes] == [False, True]


def saved_model(folder):
    tiny_model(tie_word_embeddings=True).save_pretrained(folder / "model")
    return str(folder / "model")


@pytest.mark.parametrize("make", [tiny_trainer, tiny_rloo_trainer])
@pytest.mark.parametrize("reference", ["a model", "adapters off", "an adapter"])
def test_the_kl_starts_at_exactly_zero(tmp_path, watch, make, reference):
    if reference == "a model":
        trainer = make(tmp_path, saved_model(tmp_path), beta=0.1, max_steps=2)
    elif reference == "adapters off":
        trainer = make(tmp_path, peft_config=lora(), beta=0.1, max_steps=2)
    else:
        model = get_peft_model(tiny_model(), lora(init_lora_weights=False))
        trainer = make(tmp_path, model, beta=0.1, max_steps=2)
    use_rollout_engine(trainer, exact=True, dtype="fp8")
    passes, run = watch(trainer), train(trainer)
    assert run["kl"][0] == 0 != run["kl"][1]
    assert_exact(run, [p for p in passes if p.learns], steps=2)
    assert [p.equal for p in passes if not p.learns] == [True, False]


def test_a_reference_model_of_another_kind_goes_through_trls_pass(tmp_path, watch):
    trainer = tiny_trainer(tmp_path, saved_model(tmp_path), beta=0.1, max_steps=1)
    config = GPT2Config(vocab_size=258, n_embd=16, n_layer=1, n_head=2)
    trainer.ref_model = GPT2LMHeadModel(config).eval()
    add_fused_lm_head(trainer.ref_model)
    use_rollout_engine(trainer, exact=True)
    passes, run = watch(trainer), train(trainer)
    assert_exact(run, passes, steps=1)
    assert run["kl"][0] > 0


class Gradients(TrainerCallback):
    def __init__(self, trainer):
        self.steps = []
        trainer.add_callback(self)

    def on_pre_optimizer_step(self, *_, model, **__):
        gradients = [p.grad for p in model.parameters() if p.requires_grad]
        whole = [g.full_tensor() if hasattr(g, "full_tensor") else g for g in gradients]
        self.steps.append(torch.cat([gradient.flatten() for gradient in whole]))


def compare_with_stock_trl(ours, stock, watch):
    """Trains both on the engine's completions, and returns the passes of exact mode."""
    sampled = []
    use_rollout_engine(ours, exact=True)
    generation, generate = ours.vllm_generation, ours._generate_single_turn

    def record(*arguments):
        sampled.append(generate(*arguments))
        return sampled[-1]

    ours._generate_single_turn = record
    stock._generate_single_turn = lambda *_: sampled.pop(0)
    passes, gradients, logs = watch(ours), [], []
    for trainer in (ours, stock):
        gradients.append(Gradients(trainer).steps)
        torch.manual_seed(0)  # for TRL's shuffle
        trainer.train()
        logs.append([log for log in trainer.state.log_history if "grad_norm" in log])
    assert len({len(r.token_ids) for group in generation.groups for r in group}) > 2
    assert len(gradients[0]) == ours.args.max_steps
    for actual, expected in zip(*gradients, strict=True):
        assert (actual - expected).norm() < 1e-4 * expected.norm()
    for actual, expected in zip(*logs, strict=True):
        assert actual["loss"] == pytest.approx(expected["loss"], rel=1e-4, abs=1e-5)
    return passes


# Plain SGD, since Adam's first steps would magnify the rounding errors of small gradients.
COMPARED = {"optim": "sgd", "learning_rate": 0.02, "max_steps": 2, "max_grad_norm": 0}
COMPARED |= ACCUMULATING | {"num_generations": 8, "max_completion_length": 16}


@pytest.mark.parametrize(
    "changes",
    [
        *({"loss_type": name} for name in ("dapo", "grpo", "dr_grpo", "cispo", "sapo", "vespo")),
        {"loss_type": "luspo", "importance_sampling_level": "sequence", "temperature": 0.8},
        {"peft_config": lora(), "beta": 0.1, "gradient_checkpointing": True},
        {"num_iterations": 2},
        {"steps_per_generation": 2, "gradient_accumulation_steps": 4},
        {"rloo": True},
    ],
    ids=lambda changes: " ".join(f"{k}={v}"[:32] for k, v in changes.items()),
)
def test_siblings_share_and_the_gradient_is_stock_trls(tmp_path, watch, changes):
    settings = COMPARED | changes
    make = tiny_rloo_trainer if settings.pop("rloo", False) else tiny_trainer
    ours, stock = (make(tmp_path, tiny_model_that_stops(), **settings) for _ in range(2))
    assert {p.prompts for p in compare_with_stock_trl(ours, stock, watch)} == {1}


@pytest.mark.parametrize(
    ("steps_per_generation", "num_iterations", "accumulation"), [(4, 1, 2), (3, 1, 2), (3, 2, 4)]
)
def test_rows_stay_in_the_optimiser_step_that_trl_gave_them(
    tmp_path, watch, steps_per_generation, num_iterations, accumulation
):
    """Where the batch does not divide into steps, an epoch's last step is a short one."""
    settings = COMPARED | {"max_steps": 4, "gradient_accumulation_steps": accumulation}
    settings |= {"steps_per_generation": steps_per_generation, "num_iterations": num_iterations}
    ours, stock = (
        tiny_trainer(tmp_path, tiny_model_that_stops(), prompts=steps_per_generation, **settings)
        for _ in range(2)
    )
    passes = compare_with_stock_trl(ours, stock, watch)
    assert passes[0].prompts + passes[1].prompts <= steps_per_generation + 1


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"loss_type": "bnpo"}),
        ("llama", {"entropy_coef": 0.5}),
        ("llama", {"top_entropy_quantile": 0.5}),
        ("qwen3_moe", {"router_aux_loss_coef": 1.0}),
    ],
    ids=str,
)
def test_a_loss_that_depends_on_its_micro_batches_keeps_trls(tmp_path, watch, kind, changes):
    ours, stock = (
        tiny_trainer(tmp_path, tiny_model_that_stops(kind), **COMPARED | changes) for _ in range(2)
    )
    assert {p.prompts for p in compare_with_stock_trl(ours, stock, watch)} == {2}


@pytest.mark.slow
@pytest.mark.parametrize("parallelism", ["DDP", "FSDP2", "FSDP2 with LoRA"])
def test_two_processes(tmp_path, parallelism):
    in_two_processes(as_a_rank, str(tmp_path), saved_model(tmp_path), parallelism)


def as_a_rank(folder, model, parallelism):
    def make():
        settings = COMPARED | {"prompts": 4, "max_steps": 3, "beta": 0.1}
        settings |= {"gradient_checkpointing": True, "generation_kwargs": {"stop_token_ids": STOPS}}
        adapter = {"peft_config": lora()} if "LoRA" in parallelism else {}
        return tiny_trainer(folder, model, **settings, **adapter)

    ours, stock = make(), make()
    if "FSDP2" in parallelism:
        use_fsdp2(ours, stock)
    passes = compare_with_stock_trl(ours, stock, watch_passes)
    assert [(p.equal, p.prompts) for p in passes if p.learns] == [(True, 1)] * 6
    assert [log[MISMATCH] for log in ours.state.log_history[:3]] == [0] * 3
    assert ours.state.log_history[0]["kl"] == 0
    sharded = [hasattr(parameter, "full_tensor") for parameter in ours.model.parameters()]
    assert set(sharded) == {"FSDP2" in parallelism}


def use_fsdp2(*trainers):
    """Accelerate starts FSDP only on GPUs, though the rest of its code runs on a CPU too."""
    state = trainers[0].accelerator.state
    state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
    state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap"
    )
    for trainer in trainers:
        trainer.is_fsdp_enabled = True


@pytest.mark.parametrize(
    ("changes", "options", "names"),
    [
        (
            {"neftune_noise_alpha": 5.0, "cast_lm_head_to_fp32": True},
            {"batch_invariant": False, "device": "cuda", "dtype": "auto"},
            [
                "neftune",
                "cast_lm_head",
                "batch_invariant",
                "on cuda and a trainer on cpu",
                "'auto'",
            ],
        ),
        (
            {
                "generation_kwargs": {"temperature": 0.5},
                "vllm_importance_sampling_correction": False,
            },
            {"backend": "reference"},
            ["temperature 0.5", "backend='reference'"],
        ),
        (
            {"peft_config": lora(use_dora=True, lora_dropout=0.1), "torch_compile": True},
            {},
            ["plain LoRA", "disable_dropout=True", "torch_compile"],
        ),
        ({"peft_config": IA3Config(), "loss_type": "bnpo"}, {"pruner": Pruner()}, ["LoRA", "bnpo"]),
    ],
)
def test_all_obstacles_are_named_at_once(tmp_path, changes, options, names):
    trainer = tiny_trainer(tmp_path, **changes)
    with pytest.raises(ArgumentError) as refusal:
        use_rollout_engine(trainer, exact=True, **options)
    assert [name for name in names if name not in str(refusal.value)] == []
    assert not trainer.use_vllm and "compute_loss" not in vars(trainer)


def test_what_cannot_run_on_a_cpu_is_refused_too(tmp_path, monkeypatch):
    class WithItsOwnPass(GRPOTrainer):
        def _get_per_token_logps_and_entropies(self):
            raise AssertionError

    trainer = tiny_trainer(tmp_path, tiny_model(attention_dropout=0.1))
    trainer.__class__ = WithItsOwnPass
    trainer.args.use_liger_kernel = trainer.is_deepspeed_enabled = trainer.model.is_quantized = True
    plugin = FullyShardedDataParallelPlugin(fsdp_version=1, sync_module_states=False)
    monkeypatch.setattr(trainer.accelerator.state, "fsdp_plugin", plugin, raising=False)
    names = r"DeepSpeed.*FSDP1.*QLoRA.*overrides _get_per_token.*attention_dropout.*liger"
    with pytest.raises(ArgumentError, match=names):
        use_rollout_engine(trainer, exact=True)


def test_dropout_that_trl_has_disabled_is_no_obstacle(tmp_path):
    trainer = tiny_trainer(tmp_path, peft_config=lora(lora_dropout=0.1), disable_dropout=True)
    with pytest.raises(ArgumentTypeError, match="exact"):
        use_rollout_engine(trainer, exact="yes")
    use_rollout_engine(trainer, exact=True)


@pytest.mark.skipif(not TRL_HAS_SAMPLING_MASK, reason="this TRL trains only the whole policy")
def test_the_truncated_policy_is_refused(tmp_path):
    with pytest.raises(ArgumentError, match="vllm_importance_sampling_correction=False"):
        use_rollout_engine(tiny_trainer(tmp_path, top_k=5), exact=True)


def test_a_temperature_that_changes_on_one_side_is_refused(tmp_path):
    trainer = tiny_rloo_trainer(tmp_path)
    use_rollout_engine(trainer, exact=True)
    trainer.vllm_generation.temperature = 0.5
    with pytest.raises(ArgumentError, match=r"temperature 0\.5"):
        trainer.train()
