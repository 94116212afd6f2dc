"""TRL's trainers on prompts with pictures. TRL's own pass is the oracle of the rollouts."""

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from pictures import IMAGE, VIDEO, chat, clip, make_picture_model, make_processor, picture
from test_trl_exact import COMPARED, RATIOS, STOPS, Gradients, use_fsdp2
from test_trl_lora import ADAPTER, WHOLE, watch_updates
from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer
from trl.chat_template_utils import qwen3_vl_chat_template
from trl_runs import MISMATCH, completions, in_two_processes, train

from rollout_engine import ArgumentError, Pruner
from rollout_engine.adapters.trl import exact_pass, use_rollout_engine
from rollout_engine.adapters.trl.translation import TRL_HAS_SAMPLING_MASK
from rollout_engine.training import exact_forward

QUESTION = [{"role": "user", "content": "What is it?"}]
DECODER = r".*(text|language)_model.*_proj"
TURN_FIELDS = 2 + TRL_HAS_SAMPLING_MASK  # of what TRL's `_generate_single_turn` returns


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def same_ids(count=2):
    """Nothing but their pixels tells these prompts apart."""
    return [{"prompt": QUESTION, "image": picture(seed)} for seed in range(count)]


def ragged():
    """TRL itself fails on a batch in which only some rows have pictures."""
    pictures = [[picture(), picture(1, (24, 56)), picture()], [picture(2, (16, 16))], [picture(3)]]
    return [{"prompt": QUESTION, "images": own} for own in pictures]


def first_token(completion_ids, **_):
    return [float(ids[0]) for ids in completion_ids]


def vision_trainer(folder, kind="smolvlm", rows=None, rloo=False, lora=None, **changes):
    """`lora` has the modules to adapt. Without it, all of the model is trained."""
    model = changes.pop("model", None) or make_picture_model(kind)
    processor = changes.pop("processor", None) or make_processor(kind)
    processor.tokenizer.padding_side = "left"  # as TRL demands
    parts = {"processing_class": processor}
    parts |= {name: changes.pop(name) for name in ("tools", "eval_dataset") if name in changes}
    parts["peft_config"] = lora and LoraConfig(target_modules=lora)
    rows = rows or same_ids()
    settings = {"use_cpu": True, "bf16": False, "logging_steps": 1, "report_to": "none"}
    settings |= {"num_generations": 4, "per_device_train_batch_size": 4 * len(rows), "beta": 0.0}
    settings |= {"max_completion_length": 6, "learning_rate": 1e-2, "max_steps": 2}
    settings |= {"save_strategy": "no", "gradient_checkpointing": False}
    trainer, config = (RLOOTrainer, RLOOConfig) if rloo else (GRPOTrainer, GRPOConfig)
    arguments = config(str(folder), **settings | changes)
    return trainer(model, first_token, arguments, Dataset.from_list(rows), **parts)


def assert_on_policy(run, exact=False):
    limit = 0 if exact else 1e-4
    assert max(run[MISMATCH]) <= limit and min(run["grad_norm"]) > 0
    assert max(abs(ratio - 1) for name in RATIOS for ratio in run[name]) <= 2 * limit


def count_towers_passes(model):
    calls = []
    for name, module in model.named_modules():
        if name.endswith(("patch_embedding", "patch_embed")):
            module.register_forward_hook(lambda *_: calls.append(1))
            return calls
    raise AssertionError("the model has no tower")


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(
    "kind",
    ["smolvlm", "qwen3_vl", *map(slow, ["idefics3", "qwen2_5_vl", "qwen3_vl_moe", "qwen3_5"])],
)
def test_the_whole_model_learns_from_rows_with_any_number_of_pictures(tmp_path, kind, exact):
    settings = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 4}
    trainer = vision_trainer(tmp_path, kind, ragged(), **settings)
    before = {name: p.clone() for name, p in trainer.model.named_parameters() if "patch" in name}
    engine = use_rollout_engine(trainer, exact=exact)
    assert_on_policy(train(trainer), exact)
    assert engine.stats().encoded_media == 2 * 4  # each step has a new tower
    assert not any(torch.equal(trainer.model.get_parameter(n), p) for n, p in before.items())


@pytest.mark.parametrize(
    ("kind", "exact"),
    [("smolvlm", False), ("qwen2_5_vl", True), slow("smolvlm", True), slow("qwen3_vl", False)],
)
def test_a_frozen_tower_encodes_a_picture_once_for_all_epochs_and_passes(tmp_path, kind, exact):
    trainer = vision_trainer(tmp_path, kind, lora=DECODER, beta=0.1, vllm_enable_sleep_mode=True)
    engine = use_rollout_engine(trainer, exact=exact)
    updates, passes = watch_updates(engine), count_towers_passes(trainer.model)
    run = train(trainer)
    assert_on_policy(run, exact)
    assert set(updates) == {ADAPTER} and list(map(len, run["groups"][0])) == [4, 4]
    assert engine.stats().encoded_media == 2 and not passes
    assert trainer.vllm_generation.feature_caching.encoded == 0


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "exact"), [("smolvlm", False), ("qwen3_vl", True)])
def test_an_adapter_on_the_tower_goes_alone_too(tmp_path, kind, exact):
    trainer = vision_trainer(tmp_path, kind, lora="all-linear", beta=0.1)
    engine = use_rollout_engine(trainer, exact=exact)
    updates = watch_updates(engine)
    assert_on_policy(train(trainer), exact)
    assert updates == [ADAPTER] * 2 and engine.stats().encoded_media == 4
    factors = (p for n, p in trainer.model.named_parameters() if ".vis" in n and "lora_B" in n)
    assert next(factors).any()


@pytest.mark.slow
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("kind", ["smolvlm", "qwen3_vl"])
def test_trls_defaults_with_a_pruner_and_an_evaluation(tmp_path, kind, exact):
    settings = {"bf16": True, "gradient_checkpointing": True, "per_device_eval_batch_size": 4}
    settings["eval_dataset"] = Dataset.from_list(ragged())
    trainer = vision_trainer(tmp_path, kind, lora=DECODER, **settings)
    use_rollout_engine(trainer, exact=exact, pruner=Pruner(detect_at=3, warmup_steps=0))
    run, gap = train(trainer), "sampling/sampling_logp_difference/mean"
    assert sum(run["rollout_engine/pruned_rollouts"]) > 0 and min(run["grad_norm"]) > 0
    assert max(*run[gap], trainer.evaluate()[f"eval_{gap}"]) <= (0 if exact else 0.05)  # of bf16


@pytest.mark.slow
@pytest.mark.parametrize("cached", [True, False])
def test_a_frozen_tower_beside_a_whole_decoder_and_its_reference_model(tmp_path, cached):
    make_picture_model("smolvlm").save_pretrained(model := str(tmp_path / "model"))
    trainer = vision_trainer(tmp_path, model=model, beta=0.1)
    trainer.model.model.vision_model.requires_grad_(False)
    trainer.model.model.connector.requires_grad_(False)
    engine = use_rollout_engine(trainer, **{} if cached else {"feature_cache_bytes": 0})
    passes = list(map(count_towers_passes, (trainer.model, trainer.ref_model)))
    assert_on_policy(train(trainer))
    assert [bool(own) for own in passes] == [not cached] * 2
    assert (engine.stats().encoded_media == 2) == cached


@pytest.mark.parametrize("exact", [slow(False), True])
def test_rloo(tmp_path, exact):
    """With so small an epsilon, TRL clips the ratios that are not 1."""
    trainer = vision_trainer(tmp_path, "qwen3_vl", rloo=True, epsilon=1e-7 if exact else 1e-3)
    use_rollout_engine(trainer, exact=exact)
    score, gaps = trainer._get_per_token_logps_and_entropies, []

    def compare(*arguments, **keywords):
        scores = score(*arguments, **keywords)
        if not torch.is_grad_enabled():
            for ours, theirs in zip(
                trainer.vllm_generation.sampled.logprobs, scores[0], strict=True
            ):
                gaps.append((torch.tensor(ours) - theirs[: len(ours)]).abs().max())
        return scores

    trainer._get_per_token_logps_and_entropies = compare
    run = train(trainer)
    assert len(gaps) == 16 and max(gaps) <= (0 if exact else 1e-4)
    assert run["clip_ratio/region_mean"] == [0, 0] and min(run["grad_norm"]) > 0


@pytest.mark.parametrize("kind", ["qwen3_vl", slow("smolvlm")])
def test_siblings_share_their_picture_and_the_gradient_is_stock_trls(tmp_path, monkeypatch, kind):
    settings = COMPARED | {"generation_kwargs": {"stop_token_ids": STOPS}, "max_steps": 1}
    ours, stock = (vision_trainer(tmp_path, kind, **settings) for _ in range(2))
    use_rollout_engine(ours, exact=True)
    generate, sampled, pictures = ours._generate_single_turn, [], []

    def watched(model, ids, *arguments, vision_inputs, **keywords):
        pictures.append(len(vision_inputs["pixel_values"].view(len(ids), -1).unique(dim=0)))
        return exact_forward(model, ids, *arguments, vision_inputs=vision_inputs, **keywords)

    monkeypatch.setattr(exact_pass, "exact_forward", watched)
    ours._generate_single_turn = lambda *given: sampled.append(generate(*given)) or sampled[-1]
    stock._generate_single_turn = lambda *_: sampled.pop()
    gradients = [Gradients(trainer).steps for trainer in (ours, stock)]
    ours.train()
    stock.train()
    [actual], [expected] = gradients
    assert pictures == [1, 1] and (actual - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.slow
@pytest.mark.parametrize("exact", [False, True])
def test_batches_of_text_alternate_with_batches_of_pictures(tmp_path, exact):
    rows = [{"prompt": QUESTION, "images": own} for own in ([picture()], [])]
    trainer = vision_trainer(tmp_path, "qwen3_vl", rows, per_device_train_batch_size=4)
    use_rollout_engine(trainer, exact=exact)
    run = train(trainer)
    assert_on_policy(run, exact)
    assert {group.media is None for [group] in run["groups"]} == {False, True}


@pytest.mark.slow
def test_each_picture_has_its_own_history(tmp_path):
    trainer = vision_trainer(tmp_path, lora=DECODER, learning_rate=0.0, max_steps=4)
    use_rollout_engine(trainer, refresh=0)
    epochs = train(trainer)["groups"]
    assert len({groups[0].media.digest for groups in epochs}) == 2  # their order has changed
    assert len(set().union(*map(completions, epochs))) == 8


@pytest.mark.parametrize("top_k", [slow(0), 5])
def test_no_placeholder_is_sampled_and_that_costs_no_sampling_mask(tmp_path, top_k):
    trainer = vision_trainer(tmp_path, "qwen3_vl", max_steps=1, top_k=top_k)
    head = trainer.model.lm_head.weight.data
    head[IMAGE], head[VIDEO] = 3 * head[0], -3 * head[0]
    engine = use_rollout_engine(trainer)
    run = train(trainer)
    assert_on_policy(run)
    rollouts = [rollout for group in run["groups"][0] for rollout in group]
    assert not {IMAGE, VIDEO} & {token for r in rollouts for token in r.token_ids}
    assert (rollouts[0].sampling_mask is not None) == bool(top_k and TRL_HAS_SAMPLING_MASK)
    free = engine.generate_group(chat(picture(), "What is it?"), n=8, max_new_tokens=6, seed=0)
    assert {IMAGE, VIDEO} & {token for r in free for token in r.token_ids}


def look(seed: int) -> list:
    """Shows a picture.

    Args:
        seed: Which one.
    """
    return [{"type": "image", "image": picture(seed, (16, 24))}, {"type": "text", "text": "Here."}]


def trainer_whose_tool_shows_pictures(folder, monkeypatch, kind, rows):
    """A random model calls no tool, so some of its first ten turns are read as calls."""
    calls = [{"function": {"name": "look", "arguments": {"seed": seed}}} for seed in range(10)]
    turns = (
        {"tool_calls": [call | {"type": "function"}]} if seed % 4 else {}
        for seed, call in enumerate(calls)
    )
    monkeypatch.setattr(
        "trl.trainer.grpo_trainer.parse_response",
        lambda *_, **__: {"role": "assistant", "content": "x"} | next(turns, {}),
    )
    processor, template = make_processor(kind), qwen3_vl_chat_template
    if kind == "smolvlm":
        template = template.replace("<|vision_start|><|image_pad|><|vision_end|>", "<image>")
    processor.chat_template = processor.tokenizer.chat_template = template
    processor.tokenizer.add_special_tokens({"eos_token": "<|im_end|>"})
    processor.tokenizer.response_template = {}
    model = make_picture_model(kind, vocab_size=263, max_position_embeddings=2048)
    settings = {"max_completion_length": 400, "generation_kwargs": {"max_tokens": 4}}
    settings |= {"model": model, "processor": processor, "tools": [look], "max_steps": 1}
    return vision_trainer(folder, kind, rows, **settings)


@pytest.mark.parametrize(
    ("rows", "exact"),
    [(same_ids, False), slow(same_ids, True), slow(lambda: [{"prompt": QUESTION}] * 2, True)],
)
def test_a_tool_returns_pictures(tmp_path, monkeypatch, rows, exact):
    trainer = trainer_whose_tool_shows_pictures(tmp_path, monkeypatch, "qwen3_vl", rows())
    engine = use_rollout_engine(trainer, exact=exact)
    run = train(trainer)
    assert_on_policy(run, exact)
    assert run["tools/call_frequency"] == [7 / 8] and engine.stats().encoded_media >= 7


@pytest.mark.slow
def test_trl_cannot_train_smolvlm_on_a_tools_pictures(tmp_path, monkeypatch):
    stock = trainer_whose_tool_shows_pictures(tmp_path, monkeypatch, "smolvlm", same_ids())
    stock._generate_single_turn = lambda ids, *_, **__: ([[1]] * len(ids), None, None)[:TURN_FIELDS]
    with pytest.raises(IndexError):
        stock.train()
    ours = trainer_whose_tool_shows_pictures(tmp_path, monkeypatch, "smolvlm", same_ids())
    use_rollout_engine(ours)
    with pytest.raises(ArgumentError, match="a tool's pictures with SmolVLM"):
        ours.train()


def test_what_the_engine_cannot_see_is_refused(tmp_path):
    trainer = vision_trainer(tmp_path, "qwen3_vl")
    use_rollout_engine(trainer, language_model_only=True)
    with pytest.raises(ArgumentError, match="language_model_only"):
        trainer.train()
    trainer = vision_trainer(tmp_path, "qwen3_vl")
    use_rollout_engine(trainer)
    with pytest.raises(ArgumentError, match=r"video placeholders .* but 0 videos"):
        trainer._generate([chat(clip(), "What is it?")])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parallelism", "options"),
    [
        ("DDP", {"refresh": 0.5}),
        ("DDP", {"exact": True}),
        ("FSDP2", {}),
        ("FSDP2 without LoRA", {}),
        ("FSDP2", {"exact": True}),
    ],
    ids=str,
)
def test_two_processes_share_a_group_and_its_picture(tmp_path, parallelism, options):
    make_picture_model("qwen3_vl").save_pretrained(tmp_path / "model")
    in_two_processes(as_a_rank, str(tmp_path), parallelism, options)


def as_a_rank(folder, parallelism, options):
    settings = {"model": f"{folder}/model", "per_device_train_batch_size": 6}
    lora = None if "without LoRA" in parallelism else DECODER
    trainer = vision_trainer(folder, "qwen3_vl", same_ids(3), lora=lora, beta=0.1, **settings)
    if "FSDP2" in parallelism:
        use_fsdp2(trainer)
    engine = use_rollout_engine(trainer, **options)
    updates, run = watch_updates(engine), train(trainer)
    assert_on_policy(run, options.get("exact"))
    assert updates == [WHOLE] * ("FSDP2" in parallelism) + [ADAPTER if lora else WHOLE] * 2
    assert [list(map(len, groups)) for groups in run["groups"]] == [[4, 4, 4]] * 2


@pytest.mark.slow
@pytest.mark.parametrize("exact", [False, True])
def test_the_example_trains_smolvlm_with_lora(tmp_path, exact):
    from with_trl_vision import make_trainer

    trainer = make_trainer(steps=2, output_dir=str(tmp_path))
    engine = use_rollout_engine(trainer, exact=exact)
    updates, passes = watch_updates(engine), count_towers_passes(trainer.model)
    run = train(trainer)
    assert max(abs(ratio - 1) for name in RATIOS for ratio in run[name]) <= (0 if exact else 1e-3)
    assert min(run["grad_norm"]) > 0 and updates == [ADAPTER] * 2
    assert engine.stats().encoded_media == 4 and not passes
    group = run["groups"][0][0]
    prompt = {"input_ids": group.prompt_ids, "media": group.media}
    now = engine.score(prompt, group[0].token_ids)
    assert now != pytest.approx(group[0].logprobs, abs=1e-2)  # so a stale adapter would have shown
