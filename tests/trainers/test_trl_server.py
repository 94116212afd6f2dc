"""TRL's own clients for `vllm_mode="server"`, against our server.

They borrow vLLM's NCCL calls, which need a GPU. Here gloo carries the same broadcasts.
"""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
from accelerate import PartialState
from broadcasting import Broadcaster, chunked
from serving import MODEL, serving
from tiny import make_tokenizer, random_ids
from trl.generation import vllm_client, vllm_generation
from trl_runs import MISMATCH, tiny_model, tiny_trainer

from rollout_engine import RolloutEngine
from rollout_engine.adapters.trl import lazy_vllm
from rollout_engine.adapters.trl.translation import TRL_HAS_SAMPLING_MASK

try:
    from trl.generation.async_vllm_client import AsyncVLLMClient
except ModuleNotFoundError:  # its place in TRL 1.16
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
    ):
        monkeypatch.setattr(module, "is_vllm_available", lambda **_: True, raising=False)
    monkeypatch.setattr(vllm_client, "_HAS_STATEFUL_TRAINER_ENGINE", True)
    monkeypatch.setattr(vllm_client, "_HAS_RESET_PREFIX_CACHE_SUCCESS", True)
    monkeypatch.setattr(vllm_client, "packed_nccl_broadcast_producer", broadcast, raising=False)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def broadcast(iterator, group, src, post_iter_func):
    group.broadcast(None, chunked(list(map(post_iter_func, iterator)), 2**30))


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
    assert client.get_world_size() == 1 and client.get_server_info()["lora_config"] is None
    with pytest.raises(Exception, match="does not serve LoRA"):
        client.load_lora_adapter("name", "folder")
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
