"""LoRA adapters behind the server, against PEFT and the library."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch
from lora_models import adapted
from serving import MODEL, serving, wait_until
from tiny import TOLERANCE, make_model, make_tokenizer, oracle_logits, picked, random_ids

from rollout_engine import RolloutEngine
from rollout_engine.cli.main import main

PROMPT = random_ids(40)
TOKENS, LOAD, UNLOAD = "/inference/v1/generate", "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def models():
    return {"a": adapted(seed=1), "b": adapted(seed=2, r=8)}


@pytest.fixture(scope="module")
def folders(models, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    for name, model in models.items():
        model.save_pretrained(root / name)
    return {name: str(root / name) for name in models}


@pytest.fixture(scope="module")
def library(models):
    engine = new_engine()
    for name, model in models.items():
        engine.load_adapter(name, model)
    return engine


@pytest.fixture
def served(folders):
    with serving(new_engine()) as served:
        served.post(LOAD, lora_name="a", lora_path=folders["a"], load_inplace=False)
        served.post("/load_lora_adapter", lora_name="b", lora_path=folders["b"], pinned=True)
        yield served


def new_engine():
    return RolloutEngine.from_model(make_model("qwen2"), make_tokenizer(), threads=1)


def ask(served, model, **fields):
    sampling = {"max_tokens": 8, "seed": 0, "logprobs": 0}
    answer = served.post(TOKENS, model=model, token_ids=PROMPT, sampling_params=sampling, **fields)
    [choice] = answer["choices"]
    return choice["token_ids"], [each["logprob"] for each in choice["logprobs"]["content"]]


def sampled(engine, adapter, prompt=PROMPT):
    [rollout] = engine.generate_group(prompt, max_new_tokens=8, seed=0, adapter=adapter)
    return rollout.token_ids, rollout.logprobs


def names(served):
    return [(card["id"], card["parent"]) for card in served.http.get("/v1/models").json()["data"]]


def test_requests_that_differ_only_in_their_adapter_run_together(served, library, models):
    asked = ["a", "b", MODEL, "a", "b", MODEL]
    served.post("/pause?mode=keep")
    with ThreadPoolExecutor(len(asked)) as executor:
        answers = executor.map(lambda name: ask(served, name), asked)
        wait_until(lambda: served.control.unfinished == len(asked))
        served.post("/resume")
        answers = list(answers)
    assert answers == [sampled(library, None if name == MODEL else name) for name in asked]
    assert len({str(answer) for answer in answers}) == 3
    for name, (ids, logprobs) in zip("ab", answers, strict=False):
        oracle = picked(oracle_logits(models[name], PROMPT, ids).log_softmax(-1), ids)
        assert (torch.tensor(logprobs) - torch.as_tensor(oracle)).abs().max() < TOLERANCE


def test_chats_streams_and_constraints_take_an_adapter(served, library):
    client = served.openai()
    [rollout] = library.generate_group(CHAT, max_new_tokens=8, seed=0, adapter="a")
    request = {"messages": CHAT, "max_tokens": 8, "seed": 0, "logprobs": True}
    for model, extra in ("a", {}), (f"{MODEL}:a", {}), (MODEL, {"lora_path": "a"}):
        answer = client.chat.completions.create(model=model, extra_body=extra, **request)
        assert answer.model == "a"
        assert [token.logprob for token in answer.choices[0].logprobs.content] == rollout.logprobs
    chunks = client.chat.completions.create(model="a", stream=True, **request)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == rollout.text
    [rollout] = library.generate_group("x", regex="[0-9]{4}", seed=0, adapter="b")
    answer = served.post(
        "/v1/completions", model="b", prompt="x", guided_regex="[0-9]{4}", seed=0, logprobs=0
    )
    assert answer["choices"][0]["logprobs"]["token_logprobs"] == rollout.logprobs
    assert served.post("/tokenize", model="a", prompt="x")["count"] == 1


@pytest.mark.parametrize("top", [0, 2])
def test_prompts_are_scored_with_the_adapter(served, library, top):
    request = {"prompt": PROMPT, "max_tokens": 0, "echo": True, "logprobs": top}
    [choice] = served.post("/v1/completions", model="b", **request)["choices"]
    scores = choice["logprobs"]["token_logprobs"][1:]
    assert scores == library.score(PROMPT[:1], PROMPT[1:], adapter="b")


def test_sglang_gives_each_prompt_its_own_adapter(served, library):
    request = {"sampling_params": {"max_new_tokens": 8, "sampling_seed": 0}}
    request |= {"return_logprob": True, "logprob_start_len": 30}
    adapters = ["a", None, "b"]
    outputs = served.post("/generate", input_ids=[PROMPT] * 3, lora_path=adapters, **request)
    outputs.append(served.post("/generate", input_ids=PROMPT, lora_path="b", **request))
    for adapter, output in zip([*adapters, "b"], outputs, strict=True):
        new, given = (
            [value for value, *_ in output["meta_info"][f"{side}_token_logprobs"]]
            for side in ("output", "input")
        )
        assert (output["output_ids"], new) == sampled(library, adapter)
        assert given == library.score(PROMPT[:30], PROMPT[30:], adapter=adapter)
    assert served.refusal("/generate", input_ids=PROMPT, lora_path=adapters)["param"] == "lora_path"


def test_an_adapter_is_replaced_whole_and_only_on_request(served, library, folders, tmp_path):
    assert "load_inplace" in served.refusal(LOAD, lora_name="a", lora_path=folders["b"])["message"]
    adapted(sizes={"hidden_size": 32}).save_pretrained(tmp_path / "other")
    for path in tmp_path / "other", tmp_path, "someone/a-name-on-the-hub", "a\0b":
        served.refusal(LOAD, lora_name="a", lora_path=str(path), load_inplace=True)
    assert ask(served, "a") == sampled(library, "a") and served.engine.version == 0
    served.post(LOAD, lora_name="a", lora_path=folders["b"], load_inplace=True)
    assert ask(served, "a") == sampled(library, "b")
    assert served.http.get("/weight_info").json() == {"weight_version": "1"}


def test_a_request_that_waits_keeps_an_adapter_that_is_unloaded(served, library):
    assert names(served) == [(MODEL, None), ("a", MODEL), ("b", MODEL)]
    served.post("/pause?mode=keep")
    with ThreadPoolExecutor(1) as executor:
        waiting = executor.submit(ask, served, "a")
        wait_until(lambda: served.control.unfinished)
        served.post(UNLOAD, lora_name="a")
        assert names(served) == [(MODEL, None), ("b", MODEL)]
        assert served.refusal(TOKENS, 404, model="a", token_ids=PROMPT)["param"] == "model"
        served.post("/resume")
        assert waiting.result() == sampled(library, "a")
    wait_until(lambda: served.engine.adapters == ["b"])
    assert served.post("/unload_lora_adapter", lora_name="b")["success"]
    assert served.engine.adapters == []
    served.refusal(UNLOAD, 404, lora_name="b")
    served.refusal("/generate", 404, input_ids=PROMPT, lora_path="b")
    assert served.http.get("/v1/models/b").status_code == 404


def test_sglangs_trainers_unload_and_load_one_name_in_a_pause(served, library, folders):
    served.post("/pause_generation")
    with ThreadPoolExecutor(1) as executor:
        waiting = executor.submit(ask, served, "a")
        wait_until(lambda: served.control.unfinished)
        served.post("/unload_lora_adapter", lora_name="a")
        served.post("/load_lora_adapter", lora_name="a", lora_path=folders["b"])
        served.post("/continue_generation")
        assert waiting.result() == ask(served, "a") == sampled(library, "b")


def test_only_the_served_name_is_the_policys(served, library, folders):
    served.post(LOAD, lora_name="default", lora_path=folders["a"])
    assert ask(served, "default") == sampled(library, "a")
    assert ask(served, MODEL) == ask(served, None) == sampled(library, None)
    served.post(LOAD, lora_name=MODEL, lora_path=folders["b"])
    assert ask(served, MODEL) == sampled(library, "b")
    assert [name for name, _ in names(served)] == [MODEL, "a", "b", "default"]
    served.post(UNLOAD, lora_name=MODEL)
    assert ask(served, MODEL) == sampled(library, None)
    served.post("/update_weights_from_disk", model_path=folders["a"])
    assert ask(served, MODEL) == sampled(library, "a")


def test_adapters_load_in_a_sleep_and_outlast_it(served, library, folders):
    served.post("/sleep?level=1")
    served.post(LOAD, lora_name="c", lora_path=folders["a"])
    served.post("/wake_up")
    assert ask(served, "c") == ask(served, "a") == sampled(library, "a")


@pytest.mark.parametrize("path", [LOAD, UNLOAD, "/load_lora_adapter", "/unload_lora_adapter"])
def test_the_routes_are_guarded_as_those_for_weights_are(library, folders, path):
    body = {"lora_name": "a"} | ({} if "unload" in path else {"lora_path": folders["b"]})
    for settings, headers, status in [
        ({"api_key": "a-key"}, {"Authorization": "Bearer wrong"}, 401),
        ({}, {"Origin": "http://localhost"}, 403),
        ({"control_routes": False}, {}, 404),
    ]:
        with serving(library, **settings) as served:
            assert served.http.post(path, json=body, headers=headers).status_code == status
    assert library.adapters == ["a", "b"]


def test_the_command_checks_its_adapters_before_it_loads_a_model(capsys, folders):
    def error_of(*modules):
        assert main(["serve", "--model", "/no/such/folder", "--lora-modules", *modules])
        return capsys.readouterr().err

    assert "a: '/no/such' is not a folder" in error_of("a=/no/such")
    assert "'a' twice" in error_of(f"a={folders['a']}", f"a={folders['b']}")
    assert "NAME=FOLDER" in error_of(folders["a"])


@pytest.mark.exhaustive
def test_the_command_serves_its_adapters(library, folders, tmp_path):
    make_model("qwen2").save_pretrained(tmp_path)
    command = [sys.executable, "-m", "rollout_engine.cli", "serve", "--model", tmp_path]
    command += ["--port", "0", "--no-control-routes", "--threads", "1", "--lora-modules"]
    command += [f"default={folders['a']}", f"b={folders['b']}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1] + "/v1/completions"
            request = {"prompt": PROMPT, "max_tokens": 8, "seed": 0, "logprobs": 0}
            for model, adapter in ("default", "a"), ("b", "b"), (None, None):
                answer = httpx.post(url, json=request | {"model": model}, trust_env=False).json()
                logprobs = answer["choices"][0]["logprobs"]["token_logprobs"]
                assert logprobs == sampled(library, adapter)[1]
        finally:
            process.kill()
