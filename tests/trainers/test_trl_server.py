"""TRL's own clients for `vllm_mode="server"`, against our server.

They borrow vLLM's NCCL calls, which need a GPU. Here gloo carries the same broadcasts.
"""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from accelerate import PartialState
from broadcasting import Broadcaster, chunked
from datasets import Dataset
from peft import LoraConfig
from pictures import NO_PLACEHOLDERS, make_picture_model, make_processor
from serving import MODEL, serving
from sums import problems
from test_trl_vision import assert_on_policy, ragged, vision_trainer
from tiny import TOLERANCE, largest_error, make_tokenizer, random_ids
from trl.chat_template_utils import qwen3_chat_template
from trl.generation import vllm_client, vllm_generation
from trl_runs import MISMATCH, tiny_model, tiny_trainer

from rollout_engine import RolloutEngine
from rollout_engine.adapters.trl import lazy_vllm
from rollout_engine.adapters.trl.translation import TRL_HAS_SAMPLING_MASK

try:
    from trl import AsyncGRPOConfig, AsyncGRPOTrainer
    from trl.generation.async_vllm_client import AsyncVLLMClient
    from trl.trainer import async_grpo_trainer as tree_attention

    rollout_worker = tree_attention
except ImportError:  # their place in TRL 1.16
    from trl.experimental.async_grpo import AsyncGRPOConfig, AsyncGRPOTrainer
    from trl.experimental.async_grpo import async_rollout_worker as rollout_worker
    from trl.experimental.async_grpo import packing as tree_attention
    from trl.experimental.async_grpo.vllm_client import VLLMClient as AsyncVLLMClient

KEY = "a-key"
PROMPTS = [random_ids(7), random_ids(11, seed=1)]
SAMPLING = {"n": 2, "temperature": 0.8, "top_k": 9}


@pytest.fixture(scope="module")
def served():
    engine = RolloutEngine.from_model(tiny_model(), make_tokenizer(), threads=1)
    with serving(engine, api_key=KEY, trainer_vllm_version="0.35.0") as served:
        served.url_with_key = f"http://trl:{KEY}@127.0.0.1:{served.port}"
        yield served


@pytest.fixture(autouse=True)
def with_vllm(monkeypatch):
    for module in (
        vllm_client,
        vllm_generation,
        lazy_vllm,
        sys.modules["trl.trainer.grpo_trainer"],
        rollout_worker,
    ):
        monkeypatch.setattr(module, "is_vllm_available", lambda **_: True, raising=False)
    monkeypatch.setattr(vllm_client, "_HAS_STATEFUL_TRAINER_ENGINE", True)
    monkeypatch.setattr(vllm_client, "_HAS_RESET_PREFIX_CACHE_SUCCESS", True)
    monkeypatch.setattr(vllm_client, "packed_nccl_broadcast_producer", broadcast, raising=False)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def broadcast(iterator, group, src, post_iter_func):
    """It copies each tensor as it comes, as vLLM does, since TRL unmerges its adapters after."""
    group.broadcast(None, chunked([post_iter_func(each).clone() for each in iterator], 2**30))


def join(initialise):
    """With the `init_info` that TRL sends, and our `backend` beside it."""
    group = Broadcaster()
    info = {"master_address": "127.0.0.1", "master_port": group.listen(), "rank_offset": 1}
    info |= {"world_size": 2, "packed": True, "backend": "gloo"}
    with ThreadPoolExecutor(1) as executor:
        joined = executor.submit(initialise, info)
        group.connect(None)
        joined.result()
    return group


def init_communicator(client, device):
    assert client.get_server_info()["weight_transfer_config"] and client.get_world_size() == 1
    url = f"{client.base_url}/init_weight_transfer_engine"
    client.communicator = join(lambda info: client._post(url, json={"init_info": info}))


def sampled(output):
    logprobs = [[first for first, *_ in row] for row in output["logprobs"]]
    return list(zip(output["completion_ids"], logprobs, strict=True))


def expected(groups):
    return [(rollout.token_ids, rollout.logprobs) for group in groups for rollout in group]


def test_the_key_goes_in_the_url_or_in_a_netrc(served, monkeypatch, tmp_path):
    monkeypatch.setenv("NETRC", str(netrc := tmp_path / "netrc"))
    assert vllm_client.VLLMClient(base_url=served.url_with_key).model == MODEL
    with pytest.raises(Exception, match="401"):
        vllm_client.VLLMClient(base_url=served.url)
    netrc.write_text(f"machine 127.0.0.1 login trl password {KEY}")
    assert vllm_client.VLLMClient(base_url=served.url).model == MODEL


def test_completions_chats_and_scores_have_the_librarys_bits(served):
    client, engine = vllm_client.VLLMClient(base_url=served.url_with_key), served.engine
    seeded = {"max_tokens": 8, "generation_kwargs": {"seed": 1}} | SAMPLING
    library = partial(engine.generate_groups, max_new_tokens=8, seed=1, **SAMPLING)
    output = client.generate(PROMPTS, **seeded)
    assert output["prompt_ids"] == PROMPTS and sampled(output) == expected(library(PROMPTS))
    chat = [{"role": "user", "content": "Hi"}]
    assert sampled(client.chat([chat], **seeded)) == expected(library([chat]))
    output = client.generate(["a"], structured_outputs_regex="[0-9]{3}", **seeded)
    assert sampled(output) == expected(library(["a"], regex="[0-9]{3}"))

    scores = client.get_sequence_logprobs(PROMPTS[:1], [3], top_logprobs=4)
    context, rest = PROMPTS[0][:3], PROMPTS[0][3:]
    assert [value for (value,) in scores["actual_logprobs"][0]] == engine.score(context, rest)
    tops = zip(scores["logprob_token_ids"][0], scores["logprobs"][0], strict=True)
    assert [dict(zip(*top, strict=True)) for top in tops] == engine.score_top(context, rest, 4)


@pytest.mark.skipif(not TRL_HAS_SAMPLING_MASK, reason="this TRL takes no sampling mask")
@pytest.mark.parametrize("from_vllm_0_32", [False, True])
def test_the_sampling_mask(served, monkeypatch, from_vllm_0_32):
    monkeypatch.setattr(vllm_client, "_HAS_GENERATE_LOGPROBS", from_vllm_0_32)
    output = vllm_client.VLLMClient(base_url=served.url_with_key).generate(
        PROMPTS[:1], generation_kwargs={"seed": 1}, return_sampling_mask=True, **SAMPLING
    )
    group = served.engine.generate_group(
        PROMPTS[0], max_new_tokens=16, seed=1, sampling_mask=True, **SAMPLING
    )
    assert sampled(output) == expected([group])
    assert output["sampling_mask"] == [list(rollout.sampling_mask) for rollout in group]


def test_the_asynchronous_client_pauses_and_updates(served):
    PartialState(cpu=True)  # its logger needs one
    client, model = AsyncVLLMClient(served.url_with_key), tiny_model(seed=3)
    client.wait_for_server_ready()
    assert (client.get_max_model_len(), client.get_dtype()) == (256, "torch.float32")
    assert client.get_world_size() == 1
    group = join(client.init_weight_transfer_engine)
    names, tensors = zip(*model.named_parameters(), strict=True)
    info = {"names": names, "dtype_names": ["float32"] * len(names)}
    client.pause()
    client.start_weight_update()
    with ThreadPoolExecutor(1) as executor:
        executor.submit(broadcast, tensors, group, 0, lambda tensor: tensor)
        client.update_weights(info | {"shapes": [list(tensor.shape) for tensor in tensors]})
    client.finish_weight_update()
    client.resume()
    fresh = RolloutEngine.from_model(model, threads=1)
    assert served.engine.score(*PROMPTS) == fresh.score(*PROMPTS)


@pytest.mark.skipif(not TRL_HAS_SAMPLING_MASK, reason="this TRL takes no sampling mask")
@pytest.mark.parametrize("top_k", [0, 9])
def test_the_asynchronous_trainers_rollout_loop(served, top_k):
    import aiohttp
    from trl.trainer.async_grpo_trainer import AsyncRolloutLoop

    loop = object.__new__(
        type("Loop", (AsyncRolloutLoop,), {"_request_model": MODEL, "model_version": 0})
    )
    loop.config = SimpleNamespace(
        temperature=0.8,
        top_p=1.0,
        top_k=top_k,
        min_p=None,
        max_completion_length=6,
        vllm_server_timeout=30,
    )
    loop.vllm_server_url, loop.sampling_replay = served.url_with_key, top_k > 0
    loop.num_sampler_logprobs, loop.eos_token_ids = 0, []

    async def one_turn():
        async with aiohttp.ClientSession() as loop.session:
            await loop._check_sampling_replay()
            return await loop.generate_one_turn(PROMPTS[0])

    turn = asyncio.run(one_turn())
    if top_k:
        assert [len(kept) for kept in turn.output_sampling_mask] == [9] * len(turn.output_ids)
    else:
        assert turn.output_log_probs == served.engine.score(PROMPTS[0], turn.output_ids, 0.8)


def test_grpo_trains_in_server_mode(served, monkeypatch, tmp_path):
    monkeypatch.setattr(vllm_client.VLLMClient, "init_communicator", init_communicator)
    trainer = tiny_trainer(
        tmp_path,
        tiny_model(seed=4),
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=served.url_with_key,
        temperature=0.8,
        **({"top_p": 0.9, "top_k": 50} if TRL_HAS_SAMPLING_MASK else {}),
    )
    version = served.engine.version
    trainer.train()
    logs = [log for log in trainer.state.log_history if "grad_norm" in log]
    assert served.engine.version == version + 3 and min(log["grad_norm"] for log in logs) > 0
    assert max(log[MISMATCH] for log in logs) < 1e-4


@pytest.mark.parametrize(
    ("kind", "lora"),
    [("smolvlm", "all-linear"), pytest.param("qwen3_vl", None, marks=pytest.mark.slow)],
)
def test_grpo_trains_on_pictures_in_server_mode(monkeypatch, tmp_path, kind, lora):
    monkeypatch.setattr(vllm_client.VLLMClient, "init_communicator", init_communicator)
    model = make_picture_model(kind, seed=1)  # so the tower's weights must arrive too
    engine = RolloutEngine.from_model(model, make_processor(kind), threads=1)
    with serving(
        engine, trainer_vllm_version="0.35.0", logprobs_mode="tempered_logprobs"
    ) as served:
        settings = {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": served.url}
        settings["generation_kwargs"] = {"logit_bias": NO_PLACEHOLDERS}
        trainer = vision_trainer(tmp_path, kind, ragged(), lora=lora, **settings)
        trainer.train()
    logs = trainer.state.log_history[:2]
    assert_on_policy({name: [log[name] for log in logs] for name in logs[0]})
    assert engine.version == 2 and engine.stats().encoded_media == 2 * 4


def attend_in_segments(query, key, value, cu_seqlens_q, cu_seqlens_k, *_, softmax_scale, **__):
    """Stands in for FlashAttention in the trainer's own pass, which needs a GPU."""
    outputs = []
    splits = zip((query, key, value), (cu_seqlens_q, cu_seqlens_k, cu_seqlens_k), strict=True)
    segments = [rows.transpose(0, 1).split(ends.diff().tolist(), 1) for rows, ends in splits]
    for q, k, v in zip(*segments, strict=True):
        mask = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
        outputs.append(
            torch.nn.functional.scaled_dot_product_attention(
                q, k, v, mask, scale=softmax_scale, enable_gqa=True
            )
        )
    return torch.cat(outputs, 1).transpose(0, 1)


def first_token(completion_ids, **_):
    return [float(ids[0]) for ids in completion_ids]


@pytest.mark.slow
def test_the_asynchronous_trainer_sends_only_its_adapter(monkeypatch, tmp_path):
    kernels = SimpleNamespace(flash_attn_varlen_func=attend_in_segments)
    monkeypatch.setattr(tree_attention, "_flash_attn", lambda: kernels)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a CPU")  # for its peak rate
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    tiny_model().save_pretrained(folder := str(tmp_path / "model"))
    engine, alive = RolloutEngine.from_model(tiny_model(), make_tokenizer(), threads=1), []
    load, base = engine.load_adapter, engine.score(*PROMPTS)

    def load_and_count(*arguments, **keywords):
        load(*arguments, **keywords)
        alive.append(len(engine.adapters))

    monkeypatch.setattr(engine, "load_adapter", load_and_count)
    tokenizer = make_tokenizer()
    tokenizer.chat_template = qwen3_chat_template  # TRL parses responses only under one it knows
    with serving(engine, served_model_name=folder) as served:
        settings = {"use_cpu": True, "bf16": False, "logging_steps": 1, "report_to": "none"}
        settings |= {"num_generations": 4, "per_device_train_batch_size": 4, "max_steps": 5}
        settings |= {"max_completion_length": 8, "learning_rate": 3e-2, "save_strategy": "no"}
        settings |= {"vllm_server_base_url": served.url, "max_staleness": 2}
        trainer = AsyncGRPOTrainer(
            model=folder,
            reward_funcs=first_token,
            args=AsyncGRPOConfig(str(tmp_path / "run"), **settings),
            train_dataset=Dataset.from_list(problems(64)),
            processing_class=tokenizer,
            peft_config=LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False),
        )
        trainer.train()
        listed = [card["id"] for card in served.http.get("/v1/models").json()["data"]]
    logs = [log for log in trainer.state.log_history if "grad_norm" in log]
    versions = range(trainer.model_version - 2, trainer.model_version + 1)
    assert listed == [folder, *(f"trl-policy-v{version}" for version in versions)]
    assert max(alive) >= 4 and min(log["grad_norm"] for log in logs) > 0
    first = logs[0]  # later batches are a step or two old. TRL 1.16 logs only a mean ratio
    assert (first[MISMATCH] if MISMATCH in first else abs(first["ratio"] - 1)) < 1e-4
    assert engine.score(*PROMPTS) == base
    trainer.model.set_attn_implementation("sdpa")
    earlier, last = (
        largest_error(trainer.model, engine.generate_group(PROMPTS[0], max_new_tokens=8, adapter=n))
        for n in (listed[1], listed[-1])
    )
    assert last < TOLERANCE < earlier
