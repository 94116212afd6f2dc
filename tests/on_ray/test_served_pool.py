"""A served pool of replicas against one engine, bit for bit."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from isolation import require_isolation, start_ray
from serving import serving, wait_until
from tiny import core_of, random_ids

from rollout_engine.cli.engines import open_engine

require_isolation()

PATH = "/v1/completions"
PROMPTS = [random_ids(5 + 7 * i, i) for i in range(4)]
FIELDS = {"max_tokens": 60, "seed": 3, "logprobs": 2, "return_token_ids": True}


@pytest.fixture(scope="module")
def served(tiny_folder):
    cluster = start_ray(num_cpus=8)
    options = {"threads": 1, "max_running": 6}
    with open_engine(str(tiny_folder), options, None, replicas=2) as pool, serving(pool) as served:
        yield served
    cluster.shutdown()


def test_separate_requests_have_the_bits_of_one_engine(served, engine):
    def ask(prompt, index):
        [choice] = served.post(PATH, prompt=prompt, first_index=index, **FIELDS)["choices"]
        return choice["token_ids"], choice["logprobs"]["token_logprobs"]

    with ThreadPoolExecutor(12) as threads:
        answers = [threads.submit(ask, prompt, i) for prompt in PROMPTS for i in range(3)]

    groups = engine.generate_groups(PROMPTS, n=3, max_new_tokens=60, seed=3)
    expected = [(rollout.token_ids, rollout.logprobs) for group in groups for rollout in group]
    assert served.engine.replicas == 2
    assert [answer.result() for answer in answers] == expected


def test_a_stream_and_an_echo(served, engine):
    prompt = PROMPTS[1]
    body = FIELDS | {"prompt": prompt, "stream": True, "echo": True}
    _, *chunks, _ = served.http.post(PATH, json=body).text.split("data: ")
    parts = [json.loads(chunk)["choices"][0]["logprobs"]["token_logprobs"] for chunk in chunks]

    [rollout] = engine.generate_group(prompt, max_new_tokens=60, seed=3)
    expected = [None, *engine.score(prompt[:1], prompt[1:]), *rollout.logprobs]
    assert [value for part in parts for value in part] == expected


def test_a_client_that_leaves_frees_the_replicas(served):
    body = {"prompt": PROMPTS, "n": 64, "max_tokens": 200, "ignore_eos": True, "stream": True}
    with served.http.stream("POST", PATH, json=body) as response:
        next(response.iter_lines())
    wait_until(lambda: not served.control.unfinished and core_of(served.engine).idle)

    assert served.post(PATH, prompt=[1], max_tokens=1)["choices"]
    assert 'vllm:num_requests_waiting{model_name="tiny"} 0.0' in served.http.get("/metrics").text
