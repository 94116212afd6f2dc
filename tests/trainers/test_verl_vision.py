"""Pictures and clips under verl: its agent loops and worker in this process, then its trainer."""

import io
from contextlib import contextmanager
from functools import cache
from itertools import count
from unittest.mock import patch

import pytest
import torch
from datasets import Dataset
from local_actors import get
from local_verl import OPTION, VLLM, columns, started
from local_workers import (
    EXACT,
    STOCK,
    assert_follows_the_actor,
    batch_of,
    logprobs,
    new_worker,
    one_rank,  # noqa: F401
    scored,
    sync,
    update,
)
from picture_models import save_picture_model
from pictures import END, IMAGE, QWEN, START, VIDEO, chat, clip, picture
from transformers import AutoModelForImageTextToText
from verl import DataProto
from verl.experimental.agent_loop import tool_agent_loop
from verl.experimental.agent_loop.tool_parser import FunctionCall, HermesToolParser
from verl.tools.schemas import ToolResponse
from verl.utils.dataset.rl_dataset import RLHFDataset
from verl.workers.engine.fsdp import FSDPEngineWithLMHead
from verl.workers.rollout import llm_server
from verl_example import MISMATCH, TWO_RANKS, train

from rollout_engine import ArgumentError
from rollout_engine.training.scorer import Scorer

# verl's own forward pass of Qwen2.5-VL fails on a micro-batch without a picture.
LONG = """
    rollout.prompt_length=160 actor.ppo_micro_batch_size_per_gpu=8
    rollout.log_prob_micro_batch_size_per_gpu=8
"""
FEATURE_CACHE = "rollout_engine.adapters.verl.feature_cache"
EAGER = "+model.override_config.text_config._experts_implementation=eager"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda kind="qwen3_vl": save_picture_model(tmp_path_factory.mktemp(kind), kind))


def video(seed, fps=2.0):
    """As a row of verl's data has it, for qwen-vl-utils."""
    size = {"resized_height": 16, "resized_width": 24}
    return {"type": "video", "video": clip(seed), "sample_fps": fps, **size}


def mixed():
    return [
        chat(picture(0), "What?"),
        chat("Is ", picture(1, (24, 48)), " like ", picture(2), "?"),
        chat(video(0), "And ", picture(3)),
        chat("No picture"),
    ]


def same_words(prompts=4):
    """Their tokens are the same. Each call makes new objects, as each epoch of a dataset does."""
    return [chat(picture(seed), "Count.") for seed in range(prompts)]


def tokens(outputs):
    return [tuple(output.response_ids) for output in outputs]


def generate(run, ids, **keywords):
    params = {"temperature": 0, "logprobs": True, **keywords.pop("params", {})}
    return get(run.servers[0].generate.remote("id", ids, sampling_params=params, **keywords))


@pytest.mark.parametrize("kind", QWEN)
def test_the_rollouts_follow_an_actor_whose_tower_learns(saved, kind):
    with started(saved(kind), f"{STOCK} {LONG} {EAGER}") as run:
        assert_follows_the_actor(run, mixed())
        assert run.total("groups") == 3 * 4 and run.total("encoded_media") == 3 * 5


@pytest.mark.parametrize(
    ("overrides", "encoded"),
    [("model.exclude_modules=.*visual.*", 5), ("rollout.load_format=safetensors", 3 * 5)],
)
def test_under_lora_a_frozen_tower_encodes_each_picture_once(saved, overrides, encoded):
    with started(saved("qwen2_5_vl"), f"{STOCK} {LONG} model.lora_rank=4 {overrides}") as run:
        assert_follows_the_actor(run, mixed())
        assert run.total("encoded_media") == encoded


def test_the_actors_frozen_tower_can_keep_its_features_too(saved):
    engine, frozen = FSDPEngineWithLMHead, "model.lora_rank=4 model.exclude_modules=.*visual.*"
    with (
        patch.object(engine, "_build_fsdp_module", engine._build_fsdp_module),  # for the import
        started(saved(), f"{STOCK} {LONG} {frozen} model.external_lib={FEATURE_CACHE}") as run,
    ):
        assert_follows_the_actor(run, mixed())
        caching = run.worker.actor.engine.feature_caching
    assert caching.encoded == 5 and caching.hits >= 8 * 5  # of three passes in each of three steps


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl"])
def test_clips_at_any_frame_rate(saved, kind):
    with started(saved(kind), f"{STOCK} {LONG}") as run:
        assert_follows_the_actor(run, [chat(video(1, fps), "?") for fps in (0.5, 1.0, 2.1, 8.0)])


def test_the_processors_settings_and_the_towers_config_are_verls(saved):
    settings = "/data.mm_processor_kwargs={min_pixels:64,max_pixels:256}"
    tower = "+model.override_config.vision_config.hidden_act=silu"
    with started(saved(), f"{STOCK} {LONG} {settings} {tower}") as run:
        assert run.step(1, same_words(1))[0].prompt_ids.count(IMAGE) <= 256 // 8**2
        assert_follows_the_actor(run, same_words())


@contextmanager
def with_a_tool(folder, overrides):
    """After each turn of five tokens, verl's tool agent gets a picture that depends on them."""

    async def call(parser, ids, tools=None):
        return "", [FunctionCall(name="look", arguments="{}")]

    async def look(loop, call, keywords, data):
        return ToolResponse(image=[picture(sum(data.response_ids), (16, 16))]), 0.0, {}

    agent = "rollout.agent.default_agent_loop=tool_agent rollout.multi_turn.max_assistant_turns=3"
    generating = tool_agent_loop.ToolAgentLoop._handle_generating_state
    with (
        patch.object(HermesToolParser, "extract_tool_calls", call),
        patch.multiple(
            tool_agent_loop.ToolAgentLoop,
            _call_tool=look,
            _handle_generating_state=lambda loop, data, params: generating(
                loop, data, params | {"max_tokens": 5}
            ),
        ),
        started(folder, f"{overrides} {agent} rollout.response_length=120") as run,
    ):
        yield run


def test_a_tool_returns_pictures(saved):
    with with_a_tool(saved(), f"{STOCK} {LONG}") as run:
        outputs = assert_follows_the_actor(run, mixed())
    assert {output.response_ids.count(START) for output in outputs} >= {2}


def test_a_run_repeats_and_prompts_with_the_same_tokens_are_told_apart(saved):
    weights = AutoModelForImageTextToText.from_pretrained(saved())
    with started(saved(), f"{LONG} {OPTION}refresh=0") as run:
        first = tokens(run.step(1, same_words(8)))
    assert len(set(first)) == 32
    with started(saved(), f"{LONG} {OPTION}refresh=0", replicas=2, arrival=1) as run:
        assert tokens(run.step(1, same_words(8))) == first
        assert all(server.instance._server._counts["groups"] for server in run.servers)
        run.send_weights(weights, 1)
        assert sorted(tokens(run.step(2, same_words(8)[:3:-1]))) == sorted(first[16:])
        assert run.total("encoded_media") == 8


def test_the_legacy_trainer_draws_the_same_rollouts(saved):
    with started(saved(), f"{LONG} rollout.ignore_eos=True") as run:
        expected = tokens(run.step(1, same_words()))
    with started(saved(), f"{LONG} rollout.ignore_eos=True", v1=False) as run:
        batch = DataProto(non_tensor_batch=columns(same_words()), meta_info={"global_steps": 1})
        output = run.manager.generate_sequences(batch.repeat(4))
        assert list(map(tuple, output.batch["responses"].tolist())) == expected
        assert run.total("groups") == 4


def test_siblings_whose_pictures_differ_each_get_their_own(saved):
    seeds = count()

    async def cropped_at_random(messages, **_):
        return [picture(next(seeds))], None, None

    with (
        patch.object(RLHFDataset, "process_multi_modal_info", cropped_at_random),
        started(saved(), f"{STOCK} {LONG}") as run,
    ):
        assert_follows_the_actor(run, same_words())
    assert next(seeds) == 3 * 16


def test_an_aborted_request_goes_on_with_its_pictures(saved):
    long = f"{LONG} rollout.response_length=200 rollout.ignore_eos=True {OPTION}speculation=off"
    with started(saved(), long) as run:
        expected = tokens(run.step(1, same_words(2)))
    with started(saved(), long, 2, client=llm_server.FullyAsyncLLMServerClient) as run:
        run.submit(1, same_words(2))
        run.abort_after(tokens=16)
        assert tokens(run.results()) == expected and run.total("resumed_rollouts") > 0


def test_placeholders_come_expanded_or_not_and_are_never_sampled(saved):
    with started(saved(), LONG) as run:
        given = {"image_data": [picture()], "params": {"logit_bias": {IMAGE: 100, VIDEO: 100}}}
        expanded = generate(run, [5, START, *[IMAGE] * 15, END, 6], **given)
        assert generate(run, [5, START, IMAGE, END, 6], **given) == expanded
        assert not {IMAGE, VIDEO} & set(expanded.token_ids)
        with pytest.raises(ArgumentError, match="it has 7 image placeholders"):
            generate(run, [5, START, *[IMAGE] * 7, END, 6], **given)
        with pytest.raises(ArgumentError, match="does not support audio_data"):
            generate(run, [5, 6], audio_data=[torch.zeros(4)])


@pytest.mark.parametrize("place", [OPTION, VLLM])
def test_the_tower_can_be_left_out(saved, place):
    with started(saved(), f"{STOCK} {LONG} {place}language_model_only=True") as run:
        assert_follows_the_actor(run, ["one", "two", "three", "four"])
        with pytest.raises(ArgumentError, match="language_model_only is set"):
            generate(run, [START, IMAGE, END], image_data=[picture()])


def assert_has_the_rollouts_bits(run, prompts):
    """Returns the metrics of the actor's last step."""
    worker = new_worker(run.config)
    for step in (1, 2):
        sync(run, worker, step - 1)
        batch = batch_of(run.step(step, prompts), run=run)
        sampled = scored(batch, batch["rollout_log_probs"])
        assert torch.equal(logprobs(worker.compute_log_prob, batch), sampled)
        metrics = update(worker, batch.copy())
        assert not torch.equal(logprobs(worker.compute_log_prob, batch), sampled)
    return metrics


@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        ("qwen2_5_vl", "model.lora_rank=4"),
        ("qwen3_vl", "rollout.dtype=bfloat16"),
        ("qwen3_vl_moe", "rollout.enable_rollout_routing_replay=True"),
        ("qwen3_5", "model.lora_rank=4 model.exclude_modules=.*visual.*"),
    ],
)
def test_exact_mode(saved, kind, overrides):
    with started(saved(kind), f"{EXACT} {LONG} {overrides}") as run:
        assert_has_the_rollouts_bits(run, [chat(video(1, fps=0.5), "?"), *mixed()[1:]])


def test_exact_mode_with_a_tools_pictures(saved):
    with with_a_tool(saved(), f"{EXACT} {LONG}") as run:
        assert_has_the_rollouts_bits(run, mixed())


def test_exact_modes_budget_counts_prompts_that_differ_only_in_their_pictures(saved):
    dynamic = "actor.use_dynamic_bsz=True actor.ppo_max_token_len_per_gpu=180"
    sizes, score = [], Scorer.run
    with (
        patch.object(
            Scorer, "run", lambda s, r, *a: sizes.append(len(r.tokens)) or score(s, r, *a)
        ),
        started(saved(), f"{EXACT} {LONG} {dynamic} rollout.ignore_eos=True") as run,
    ):
        metrics = update(new_worker(run.config), batch_of(run.step(1, same_words()), run=run))
    assert 90 < max(sizes) <= 180 and metrics["shared_token_fraction"] > 0.5


def write_parquet(path):
    """In the layout of verl's geo3k data."""

    def png(seed):
        picture(seed).save(file := io.BytesIO(), "PNG")
        return {"bytes": file.getvalue(), "path": None}

    rows = [
        {
            "prompt": [{"role": "user", "content": "<image>" * shown + "How many?"}],
            "images": [png(2 * row + number) for number in range(shown)],
            "data_source": "sums",
            "reward_model": {"style": "rule", "ground_truth": "3"},
        }
        for row, shown in enumerate((1, 2))
    ]
    Dataset.from_list(rows).to_parquet(path)
    return path


def train_on_pictures(tmp_path, model, *overrides):
    data = write_parquet(tmp_path / "pictures.parquet")
    return train(
        tmp_path,
        f"actor_rollout_ref.model.path={model}",
        "actor_rollout_ref.actor.optim.lr=1e-2",
        f"data.train_files={data}",
        f"data.val_files={data}",
        *overrides,
    )


def test_verl_trains_the_whole_model_on_a_parquet_file(tmp_path, saved):
    steps, reports = train_on_pictures(tmp_path, saved())
    assert len(steps) == 3 and max(step[MISMATCH] for step in steps) < 1e-4
    assert reports[-1]["encoded_media"] == 3 * 3 and reports[-1]["groups"] == 3 * 2


def test_verl_trains_lora_with_a_kl_term_beside_a_frozen_tower(tmp_path, saved):
    steps, reports = train_on_pictures(
        tmp_path,
        saved("qwen2_5_vl"),
        "actor_rollout_ref.model.lora_rank=4",
        "actor_rollout_ref.model.exclude_modules=.*visual.*",
        f"actor_rollout_ref.model.external_lib={FEATURE_CACHE}",
        "actor_rollout_ref.actor.use_kl_loss=True",
        "actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu=4",
        *TWO_RANKS,
    )
    assert len(steps) == 3 and max(step[MISMATCH] for step in steps) < 1e-4
    assert steps[0]["actor/kl_loss"] < 1e-8 < 1e-4 < steps[2]["actor/kl_loss"]
    assert max(report["encoded_media"] for report in reports) <= 3  # on each of the replicas


def test_verl_trains_on_pictures_in_exact_mode_on_two_ranks(tmp_path, saved):
    steps, _ = train_on_pictures(
        tmp_path,
        saved(),
        "actor_rollout_ref.model.external_lib=rollout_engine.adapters.verl.exact",
        *TWO_RANKS,
    )
    assert [step["actor/rollout_log_probs_diff_max"] for step in steps] == [0, 0, 0]
