"""verifiers' evaluation and training clients, against our server."""

import asyncio
import json

import pytest
from serving import MODEL, serving
from tiny import EOS, make_model, make_tokenizer
from verifiers.v1.clients.client import resolve_client
from verifiers.v1.configs.client import EvalClientConfig, TrainClientConfig
from verifiers.v1.dialects import ChatDialect
from verifiers.v1.types import SamplingConfig

from rollout_engine import RolloutEngine

CHAT = [{"role": "user", "content": "What is 2 + 3?"}]
SAMPLING = {"temperature": 0.8, "top_k": 12, "seed": 4}
KEY_VARIABLE = "ROLLOUT_ENGINE_API_KEY"


@pytest.fixture(scope="module")
def served():
    engine = RolloutEngine.from_model(make_model(eos_token_id=EOS), make_tokenizer(), threads=1)
    with pytest.MonkeyPatch.context() as patch, serving(engine, api_key="a-key") as served:
        patch.setenv(KEY_VARIABLE, "a-key")
        patch.setenv("no_proxy", "127.0.0.1")
        yield served


def using(served, config_class, call, **settings):
    config = config_class(base_url=f"{served.url}/v1", api_key_var=KEY_VARIABLE, **settings)

    async def main():
        client = resolve_client(config)
        try:
            return await call(client)
        finally:
            await client.close()

    return asyncio.run(main())


def test_the_evaluation_client_whole_and_streamed(served):
    body = {"model": MODEL, "messages": CHAT, "max_tokens": 20} | SAMPLING

    async def call(client):
        whole = await client.get_response(ChatDialect(), body, SamplingConfig(), "session")
        reply = await client.relay(ChatDialect(), body | {"stream": True})
        return whole, [chunk.removeprefix(b"data: ") async for chunk in reply.chunks]

    response, (*chunks, _) = using(served, EvalClientConfig, call)
    group = served.engine.generate_group(CHAT, max_new_tokens=20, **SAMPLING)
    (rollout,) = group
    assert (response.message.content, response.finish_reason) == (
        rollout.text,
        rollout.finish_reason,
    )
    usage = response.usage.prompt_tokens, response.usage.completion_tokens
    assert usage == (len(group.prompt_ids), len(rollout.token_ids))
    deltas = [json.loads(chunk)["choices"][0]["delta"] for chunk in chunks]
    assert "".join(delta.get("content") or "" for delta in deltas) == rollout.text


def test_the_training_client_gets_the_librarys_tokens_and_masks(served, tmp_path):
    served.engine.tokenizer.save_pretrained(tmp_path)
    sampling = SamplingConfig(max_tokens=20, cache_salt="3", **SAMPLING)

    def call(client):
        return client.get_response(ChatDialect(), {"model": MODEL, "messages": CHAT}, sampling)

    tokens = using(served, TrainClientConfig, call, renderer_model_name=str(tmp_path)).tokens
    group = served.engine.generate_group(CHAT, max_new_tokens=20, sampling_mask=True, **SAMPLING)
    (rollout,) = group
    assert (tokens.prompt_ids, tokens.completion_ids) == (group.prompt_ids, rollout.token_ids)
    assert tokens.completion_logprobs == rollout.logprobs
    assert tokens.sampling_mask.ids.tolist() == [i for kept in rollout.sampling_mask for i in kept]
