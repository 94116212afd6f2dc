"""Who may use a server, its limits, clients that leave, and how it stops."""

import asyncio
import json
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import httpx
import openai
import pytest
from serving import MODEL, serving, wait_until
from tiny import core_of, make_model

from rollout_engine import RolloutEngine
from rollout_engine.cli.main import main
from rollout_engine.requests import sampling_setup
from rollout_engine.server import token_details
from rollout_engine.server.fields import MAX_JSON_DEPTH
from rollout_engine.server.logprobs import LogprobLayouts

PATH, KEY = "/v1/completions", "secret"
SHORT = {"prompt": [1, 2], "max_tokens": 3}
ENDLESS = {"prompt": [1, 2], "ignore_eos": True, "max_tokens": 2**16, "seed": 0}


@pytest.fixture(scope="module")
def engine(tokenizer):
    """Its context is so long that a request runs until a test ends it."""
    model = make_model(max_position_embeddings=2**16)
    with RolloutEngine.from_model(model, tokenizer, kv_cache_tokens=2**17) as engine:
        yield engine


@pytest.fixture(scope="module")
def served(engine):
    limits = {"max_body_bytes": 10_000, "max_queued_bytes": 15_000, "max_queued_rollouts": 4}
    with serving(engine, **limits) as served:
        yield served


def send(port, body):
    """A connection whose answer is still to be read."""
    connection = HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request("POST", PATH, json.dumps(body))
    return closing(connection)


def answer_of(connection):
    """The status, and the answer or the last chunk of a stream."""
    response = connection.getresponse()
    parts = response.read().decode().removesuffix("data: [DONE]\n\n").split("\n\ndata: ")
    return response.status, json.loads(parts[-1].removeprefix("data: "))


def wait_for_tokens(engine):
    before = engine.stats().generated_tokens
    wait_until(lambda: engine.stats().generated_tokens > before)


def wait_until_idle(served):
    wait_until(lambda: not served.control.unfinished and core_of(served.engine).idle)
    assert served.engine.stats().kv_tokens_in_use == 0
    core_of(served.engine).scheduler.audit()


def test_the_key_guards_every_route_but_health(engine):
    with serving(engine, api_key=KEY) as served:
        paths = served.http.get("/openapi.json").json()["paths"]
        routes = [(method, path) for path in paths for method in paths[path] if path != "/health"]
        routes += [("get", path) for path in ("/openapi.json", "/docs", "/health/", "/nothing")]
        assert ("post", PATH) in routes
        for method, path in routes:
            response = served.http.request(method, path, headers={"Authorization": ""})
            assert response.status_code == 401, path
        for wrong in (KEY, f"Bearer {KEY}x", "Bearer", "Basic !", "Bearer ü".encode()):
            assert served.http.get("/version", headers={"Authorization": wrong}).status_code == 401
        assert served.http.get("/health", headers={"Authorization": ""}).status_code == 200
        assert served.http.get("/version", auth=("anyone", KEY)).status_code == 200
        assert served.http.get("/version", headers={"Host": "node7:8000"}).status_code == 200
        with served.openai(api_key="wrong") as client, pytest.raises(openai.AuthenticationError):
            client.models.list()


@pytest.mark.parametrize(
    ("header", "value", "status"),
    [
        ("Host", "localhost:8000", 200),
        ("Host", "[::1]:8000", 200),
        ("Content-Type", "application/x-www-form-urlencoded", 200),  # as curl -d sends it
        ("Host", "page.example:8000", 403),
        ("Host", "127.0.0.1.page.example", 403),
        ("Host", "0.0.0.0:8000", 403),
        ("Origin", "http://page.example", 403),
        ("Origin", "http://localhost:3000", 403),
        ("Origin", "null", 403),
        ("Sec-Fetch-Site", "cross-site", 403),
        ("Content-Type", "text/plain", 415),
    ],
)
def test_a_web_page_cannot_drive_a_server_without_a_key(served, header, value, status):
    assert served.http.post(PATH, json=SHORT, headers={header: value}).status_code == status
    assert served.http.get("/version", headers={header: value}).status_code == status


def test_bodies_have_limits(served):
    def error_of(content):
        response = served.http.post(PATH, content=content)
        return response.status_code, response.json()["error"]["message"]

    assert error_of(b" " * 10_001)[0] == 413
    assert error_of(iter([b" " * 4000] * 3))[0] == 413  # chunked
    for broken in (b"{", b"[]", b"\xff", b'{"prompt": "a", "temperature": NaN}', b"9" * 5000):
        assert error_of(broken)[0] == 400
    deep = b'{"user": "\\\\", "a":' + b"[" * MAX_JSON_DEPTH + b"]" * MAX_JSON_DEPTH + b"}"
    assert error_of(deep) == (400, f"the body is nested more than {MAX_JSON_DEPTH} levels deep")
    assert served.post(PATH, prompt='"[' * 200, max_tokens=1)["choices"]
    assert served.refusal("/nothing", 404)["message"] == "POST /nothing: Not Found"


def test_a_full_queue_answers_429_until_a_place_is_free(served):
    with send(served.port, ENDLESS | {"n": 4}):
        wait_for_tokens(served.engine)
        response = served.http.post(PATH, json=SHORT)
        assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
        assert served.refusal(PATH, **SHORT, n=5)["param"] == "n"
    wait_until_idle(served)
    assert served.post(PATH, **SHORT, n=4)["choices"]


def test_waiting_bodies_and_alternatives_have_limits(served):
    large = {"user": "u" * 8000}
    with send(served.port, ENDLESS | large):
        wait_for_tokens(served.engine)
        assert "max_queued_bytes" in served.refusal(PATH, 429, **SHORT, **large)["message"]
    wait_until_idle(served)
    assert served.post(PATH, **SHORT, **large)["choices"]
    assert served.refusal(PATH, **ENDLESS, n=4, logprobs=1024)["param"] == "logprobs"


@pytest.mark.slow
def test_a_stream_that_nobody_reads_holds_up_no_other_and_loses_nothing(served):
    body = ENDLESS | {"max_tokens": 600, "logprobs": 258, "stream": True, "return_token_ids": True}
    with send(served.port, body) as connection:
        wait_until(lambda: served.control.unfinished)
        assert served.post(PATH, **SHORT)["choices"]
        wait_until(lambda: core_of(served.engine).idle)
        _, *chunks, _ = connection.getresponse().read().split(b"data: ")
    assert sum(len(json.loads(chunk)["choices"][0]["token_ids"]) for chunk in chunks) == 600


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("state", ["running", "frozen", "waiting"])
def test_a_client_that_leaves_frees_its_pages(served, stream, state):
    if state == "waiting":
        served.run(served.control.pause())
    with send(served.port, ENDLESS | {"n": 2, "stream": stream}):
        wait_until(lambda: served.control.unfinished)
        if state != "waiting":
            wait_for_tokens(served.engine)
        if state == "frozen":
            served.run(served.control.pause())
            assert served.engine.stats().kv_tokens_in_use
    wait_until_idle(served)
    served.run(served.control.resume())


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("waiting", [False, True])
def test_an_abort_by_id_ends_that_request_alone(served, stream, waiting):
    generation = served.server.service.generation
    body = ENDLESS | {"stream": stream, "stream_options": {"include_usage": False}}
    if waiting:
        served.run(served.control.pause())
    with send(served.port, body | {"request_id": "a"}) as connection:
        wait_until(lambda: served.control.unfinished)
        if not waiting:
            wait_for_tokens(served.engine)
        with send(served.port, ENDLESS | {"request_id": "b"}):
            wait_until(lambda: served.control.unfinished == 2)
            assert served.run(generation.abort("a")) == 1
            status, answer = answer_of(connection)
            wait_until(lambda: served.control.unfinished == 1)
    wait_until_idle(served)
    served.run(served.control.resume())

    assert (status, answer["choices"][0]["finish_reason"]) == (200, "abort")
    if not stream:
        assert bool(answer["usage"]["completion_tokens"]) != waiting


def test_a_bad_request_is_refused_at_once_while_asleep(served):
    served.run(served.control.sleep(1))
    with send(served.port, SHORT) as connection:
        assert "999" in served.refusal(PATH, prompt=[999])["message"]
        served.run(served.control.wake())
        assert answer_of(connection)[0] == 200


@contextmanager
def held_up(served, monkeypatch, owner, name, body):
    """Holds a request in its first call of a function, while another request must get through."""
    function, calls, go_on = getattr(owner, name), [], threading.Event()

    def held(*arguments):
        calls.append(arguments)
        if len(calls) == 1:
            go_on.wait()
        return function(*arguments)

    monkeypatch.setattr(owner, name, held)
    with send(served.port, body) as connection:
        try:
            wait_until(lambda: calls)
            assert served.http.post(PATH, json=SHORT, timeout=10).is_success
        finally:
            go_on.set()
        yield answer_of(connection), calls


def test_a_grammar_that_compiles_holds_up_no_other_request(served, monkeypatch):
    body = SHORT | {"guided_regex": "ab"}
    with held_up(served, monkeypatch, sampling_setup, "constraint_of", body) as ((_, answer), _):
        assert answer["choices"][0]["text"] == "ab"


@pytest.mark.parametrize("stream", [False, True])
def test_a_large_echo_is_built_once_and_holds_up_no_other_request(served, monkeypatch, stream):
    body = {"prompt": [1] * 50, "n": 3, "echo": True, "logprobs": 100, "max_tokens": 0}
    body["stream"] = stream
    with held_up(served, monkeypatch, LogprobLayouts, "echoed", body) as ((_, answer), calls):
        assert len(answer["choices"][-1]["logprobs"]["tokens"]) == 50 and len(calls) == 1


def test_a_prompt_counts_once_for_each_choice_that_repeats_it(served, monkeypatch):
    monkeypatch.setattr(token_details, "MAX_ALTERNATIVES", 100)
    for asked in ({"echo": True}, {"prompt_logprobs": 0}, {"return_token_ids": True}):
        body = {"prompt": [1] * 40, "max_tokens": 0} | asked
        assert served.post(PATH, **body, n=2)["choices"]
        assert served.refusal(PATH, **body, n=3)["param"] in asked
    body = {"input_ids": [1] * 40, "return_logprob": True, "logprob_start_len": 0}
    error = served.refusal("/generate", **body, sampling_params={"n": 3, "max_new_tokens": 0})
    assert error["param"] == "logprob_start_len"


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_what_the_model_cannot_obey_has_the_clients_name(served, max_tokens):
    schema = {"type": "nothing"}
    for name, value in {
        "guided_json": schema,
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
        "guided_regex": "(",
        "logit_bias": {"99999": 1},
    }.items():
        error = served.refusal(PATH, prompt="a", max_tokens=max_tokens, **{name: value})
        assert error["param"] == name and name in error["message"]
    params = {"regex": "(", "max_new_tokens": max_tokens}
    assert served.refusal("/generate", text="a", sampling_params=params)["param"] == "regex"


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    ("path", "body"), [("/abort_requests", {"request_ids": []}), ("/pause", {}), ("/sleep", {})]
)
def test_an_abort_ends_the_wait_of_a_sleep(served, frozen, path, body):
    with ThreadPoolExecutor() as threads, send(served.port, ENDLESS) as connection:
        wait_for_tokens(served.engine)
        if frozen:
            served.post("/pause?mode=keep")
        sleep = threads.submit(served.post, "/sleep?mode=wait")
        wait_until(lambda: "asleep" in served.control._holds)
        wait_for_tokens(served.engine)
        served.post("/reset_prefix_cache")
        served.post(path, **body)
        assert answer_of(connection)[1]["choices"][0]["finish_reason"] == "abort"
        assert sleep.result() and served.engine.asleep
    served.post("/wake_up")
    served.post("/resume")


def test_the_later_of_two_opposite_calls_wins(served):
    control = served.control

    async def together(*calls):
        await asyncio.gather(*calls)

    served.run(together(control.pause(), control.resume(), control.pause()))
    assert control.paused
    served.run(together(control.sleep(1), control.resume()))
    served.run(together(control.wake(), control.sleep(1)))
    with send(served.port, SHORT) as connection:
        wait_until(lambda: control._waiting, seconds=10)
        assert served.engine.asleep
        served.run(control.wake())
        assert answer_of(connection)[0] == 200


def test_an_aborting_pause_answers_a_request_that_is_scoring(served):
    served.run(served.control.engine.pause())  # so that the request is admitted, and stays
    with send(served.port, SHORT | {"echo": True, "logprobs": 1}) as connection:
        wait_until(lambda: not core_of(served.engine).idle)
        served.post("/pause")
        assert answer_of(connection)[0] == 503
    wait_until_idle(served)
    served.post("/resume")


def test_a_sleep_that_waits_does_not_delay_the_end_of_a_drain(engine):
    with (
        serving(engine, drain_seconds=0) as served,
        ThreadPoolExecutor() as threads,
        send(served.port, ENDLESS) as connection,
    ):
        wait_for_tokens(engine)
        sleep = threads.submit(served.post, "/sleep?mode=wait")
        wait_until(lambda: "asleep" in served.control._holds)
        wait_for_tokens(engine)
        served.run(served.server.stop())
        assert answer_of(connection)[0] == 503 and sleep.result()
    engine.wake()


def test_a_drain_lets_requests_finish(engine):
    with serving(engine) as served, send(served.port, ENDLESS | {"max_tokens": 500}) as connection:
        wait_until(lambda: served.control.unfinished)
        served.run(served.server.stop())
        assert answer_of(connection)[1]["usage"]["completion_tokens"] == 500
        with pytest.raises(httpx.ConnectError):
            served.http.get("/health")


@pytest.mark.parametrize("state", ["paused", "asleep", "out of time"])
def test_a_drain_that_cannot_finish_answers_with_errors(engine, state):
    with serving(engine, drain_seconds=0 if state == "out of time" else 600) as served:
        if state == "asleep":
            served.run(served.control.sleep(1))
        with (
            send(served.port, ENDLESS) as whole,
            send(served.port, ENDLESS | {"stream": True}) as streamed,
            ThreadPoolExecutor() as threads,
        ):
            wait_until(lambda: served.control.unfinished == 2)
            if state == "paused":
                served.run(served.control.pause())
            answers = threads.map(answer_of, (whole, streamed))
            served.run(served.server.stop())
            assert [answer["error"]["code"] for _, answer in answers] == ["shutting_down"] * 2
        wait_until_idle(served)
    engine.wake()


def test_the_command_checks_its_address_before_it_loads_a_model(capsys, monkeypatch):
    def error_of(*flags):
        assert main(["serve", "--model", "/no/such/folder", *flags]) == 1
        return capsys.readouterr().err

    monkeypatch.delenv("ROLLOUT_ENGINE_API_KEY", raising=False)
    for host in ("0.0.0.0", "::", "node7"):
        assert "needs an API key" in error_of("--host", host)
    assert "api_key must be" in error_of("--api-key", "")
    assert "logprobs_mode" in error_of("--logprobs-mode", "logits")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in error_of("--port", str(taken.getsockname()[1]))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:deprecated")  # openai, of its completions
def test_the_command_serves_until_sigterm(tiny_folder, monkeypatch):
    monkeypatch.setenv("ROLLOUT_ENGINE_API_KEY", KEY)
    command = [sys.executable, "-m", "rollout_engine.cli", "serve", "--model", tiny_folder]
    command += ["--port", "0", "--served-model-name", MODEL]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1]
            assert httpx.get(f"{url}/v1/models", trust_env=False).status_code == 401
            http = openai.DefaultHttpxClient(trust_env=False)
            with openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, http_client=http) as client:
                chunks = client.completions.create(
                    model=MODEL, prompt="a", n=64, max_tokens=200, stream=True
                )
                process.send_signal(signal.SIGTERM)
                reasons = [chunk.choices[0].finish_reason for chunk in chunks]
            assert reasons.count("stop") + reasons.count("length") == 64
            assert process.wait(60) == 0
        finally:
            process.kill()


SERVE_BESIDE_A_TRANSFER = """
import sys, torch
from rollout_engine.cli.main import main
from rollout_engine.server.weight_group import Rendezvous, WeightGroup

def keep_returning_from_torch():
    store = torch.distributed.HashStore()
    while True:
        store.set("key", "value")

place = Rendezvous("127.0.0.1", 0, 1, 2, "gloo", None)
WeightGroup(place, torch.device("cpu"), 1)._start_thread(keep_returning_from_torch)
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.slow
def test_a_transfer_that_returns_during_the_exit_does_not_abort_the_process(tiny_folder):
    command = [sys.executable, "-c", SERVE_BESIDE_A_TRANSFER]
    command += ["serve", "--model", tiny_folder, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 0
        finally:
            process.kill()
