"""Completions and the small routes, through the openai package, against the library's bits."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families
from serving import MODEL, serving
from tiny import TOLERANCE, core_of, make_tokenizer, oracle_logits, picked, random_ids

import rollout_engine
from rollout_engine import RolloutEngine
from rollout_engine.server.logprobs import LogprobLayouts, Scored, finite
from rollout_engine.server.token_names import TokenNames

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # openai, of its completions

PATH = "/v1/completions"
IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}


@pytest.fixture(scope="module")
def served(model, tokenizer):
    with RolloutEngine.from_model(model, tokenizer) as engine, serving(engine) as served:
        yield served


@pytest.fixture(scope="module")
def client(served):
    with served.openai() as client:
        yield client


def complete(client, prompt, extra=None, **fields):
    return client.completions.create(model=MODEL, prompt=prompt, extra_body=extra, **fields)


def metrics_of(served):
    families = text_string_to_metric_families(served.http.get("/metrics").text)
    return {
        (sample.name, sample.labels.get("finished_reason")): sample.value
        for family in families
        for sample in family.samples
    }


@pytest.mark.parametrize("prompt", ["Hi ü", [5, 6, 7], ["a", "bc", "a"], [[1, 2], [3]]])
def test_a_completion_has_the_bits_of_the_library_call(served, client, prompt):
    shared = {"n": 3, "seed": 7, "temperature": 0.8, "top_p": 0.9, "frequency_penalty": 0.3}
    more = {"top_k": 50, "min_p": 0.01, "repetition_penalty": 1.1, "stop_token_ids": [9, 10]}
    answer = complete(client, prompt, more | IDS, max_tokens=20, logprobs=0, stop="e", **shared)

    prompts = prompt if isinstance(prompt[0], list) or prompt[0] == "a" else [prompt]
    groups = served.engine.generate_groups(prompts, max_new_tokens=20, stop="e", **shared, **more)
    expected = [(group, rollout) for group in groups for rollout in group]
    for index, (choice, (group, rollout)) in enumerate(zip(answer.choices, expected, strict=True)):
        assert (choice.index, choice.prompt_token_ids) == (index, group.prompt_ids)
        assert (choice.text, choice.finish_reason) == (rollout.text, rollout.finish_reason)
        assert choice.token_ids == rollout.token_ids
        assert choice.logprobs.token_logprobs == rollout.logprobs
        assert choice.logprobs.tokens == [f"token_id:{token}" for token in rollout.token_ids]
    assert answer.usage.prompt_tokens == sum(len(group.prompt_ids) for group in groups)
    assert answer.usage.completion_tokens == sum(len(r.token_ids) for _, r in expected)


def test_a_request_without_a_seed_can_be_repeated(client):
    first, second = (complete(client, "x") for _ in range(2))
    assert first.seed != second.seed
    assert complete(client, "x", seed=first.seed).choices == first.choices
    assert complete(client, "x", seed=-2).seed == 2**64 - 2


@pytest.mark.parametrize("echo", [False, True])
def test_joined_chunks_equal_the_whole_answer(client, echo):
    fields = {"n": 2, "seed": 1, "max_tokens": 30, "logprobs": 2, "temperature": 0.7, "echo": echo}
    extra = {"return_token_ids": True, "first_index": 5}
    whole = complete(client, ["ab", "ab"], extra, **fields)
    *chunks, last = complete(
        client, ["ab", "ab"], extra, stream=True, stream_options={"include_usage": True}, **fields
    )

    assert (last.choices, last.usage) == ([], whole.usage)
    for choice in whole.choices:
        parts = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [token for part in parts for token in part.token_ids] == choice.token_ids
        assert [part.finish_reason for part in parts if part.finish_reason] == [
            choice.finish_reason
        ]
        assert parts[0].prompt_token_ids == choice.prompt_token_ids
        for field, values in choice.logprobs:
            assert [value for part in parts for value in getattr(part.logprobs, field)] == values


def test_only_a_stream_follows_each_token(served, monkeypatch):
    core, steps = core_of(served.engine), []
    emit = core._emit_tokens
    monkeypatch.setattr(core, "_emit_tokens", lambda each: steps.append(emit(each)))
    served.post(PATH, prompt="a", logprobs=0)
    assert not steps
    served.http.post(PATH, json={"prompt": "a", "stream": True})
    assert steps


def test_separate_requests_are_one_group_and_share_its_prompt(served, client):
    prompt, n = random_ids(10 * 16 + 1, seed=3), 8
    before = served.engine.stats().prefill_tokens

    def ask(index):
        return complete(client, prompt, IDS | {"first_index": index}, seed=2).choices[0].token_ids

    with ThreadPoolExecutor(n) as threads:
        answers = list(threads.map(ask, range(n)))

    assert served.engine.stats().prefill_tokens - before == len(prompt) + n - 1
    group = served.engine.generate_group(prompt, n=n, seed=2, max_new_tokens=16)
    assert answers == [rollout.token_ids for rollout in group]


def test_an_echo_scores_the_prompt_as_transformers_does(model, client):
    prompt = random_ids(20, seed=4)
    [choice] = complete(client, prompt, IDS, echo=True, logprobs=3, max_tokens=0).choices

    expected = oracle_logits(model, prompt[:1], prompt[1:]).log_softmax(-1)
    scores, tops = choice.logprobs.token_logprobs, choice.logprobs.top_logprobs
    assert (choice.token_ids, choice.finish_reason) == ([], "length")
    assert scores[0] is None and tops[0] is None
    assert scores[1:] == pytest.approx(picked(expected, prompt[1:]), abs=TOLERANCE)
    for top, token, row in zip(tops[1:], prompt[1:], expected, strict=True):
        ids = {*row.topk(3).indices.tolist(), token}
        assert top == pytest.approx({f"token_id:{i}": row[i].item() for i in ids}, abs=TOLERANCE)


@pytest.mark.parametrize("k", [0, 2])
def test_prompt_logprobs_have_ranks_and_the_prompts_own_token(served, k):
    prompt = random_ids(9, seed=5)
    choices = served.post(PATH, prompt=[prompt, [1]], prompt_logprobs=k, max_tokens=1)["choices"]

    first, *positions = choices[0]["prompt_logprobs"]
    assert first is None and choices[1]["prompt_logprobs"] == [None]
    own = [each[str(token)]["logprob"] for each, token in zip(positions, prompt[1:], strict=True)]
    assert own == served.engine.score(prompt[:1], prompt[1:])
    for each, top in zip(
        positions, served.engine.score_top(prompt[:1], prompt[1:], 2), strict=True
    ):
        ranked = sorted(each, key=lambda token: each[token]["rank"])
        assert [(int(i), each[i]["logprob"]) for i in ranked[:k]] == list(top.items())[:k]


def test_tokens_have_their_text_and_offsets(client):
    [choice] = complete(client, "aü b", echo=True, logprobs=0, max_tokens=0).choices
    assert choice.text == "aü b"
    assert choice.logprobs.tokens == ["a", "bytes:\\xc3", "bytes:\\xbc", " ", "b"]
    assert choice.logprobs.text_offset == [0, 1, 2, 2, 3]


def test_alternatives_are_tempered_and_a_greedy_token_is_raw(served, model, client):
    [choice] = complete(client, [1, 2], IDS, logprobs=4, temperature=0.5, max_tokens=5).choices
    expected = (oracle_logits(model, [1, 2], choice.token_ids) / 0.5).log_softmax(-1)
    for top, row in zip(choice.logprobs.top_logprobs, expected, strict=True):
        oracle = {name: row[int(name.removeprefix("token_id:"))].item() for name in top}
        assert len(top) >= 4 and top == pytest.approx(oracle, abs=2 * TOLERANCE)

    [greedy] = complete(client, [1, 2], logprobs=0, temperature=0, max_tokens=5).choices
    [rollout] = served.engine.generate_group([1, 2], temperature=0, max_new_tokens=5)
    assert greedy.logprobs.token_logprobs == rollout.raw_logprobs


@pytest.mark.parametrize("mode", ["raw_logprobs", "tempered_logprobs"])
def test_logprobs_mode_chooses_the_kind(engine, mode):
    keywords = {"temperature": 0.6, "top_k": 5, "seed": 0}
    with serving(engine, logprobs_mode=mode) as served:
        [choice] = served.post(PATH, prompt="a", logprobs=0, **keywords)["choices"]
    [rollout] = engine.generate_group("a", max_new_tokens=16, **keywords)
    assert choice["logprobs"]["token_logprobs"] == getattr(rollout, mode) != rollout.logprobs


def test_an_impossible_token_still_gives_valid_json():
    layouts = LogprobLayouts(TokenNames(make_tokenizer()), as_ids=False)
    scored = Scored([1, 2], finite([-math.inf, -1.0]), [{3: -math.inf}, {}])
    for layout in (layouts.completion, layouts.chat, layouts.prompt):
        assert json.dumps(layout(scored), allow_nan=False).count("-9999.0") >= 2


@pytest.mark.parametrize(
    ("extra", "keywords"),
    [
        ({"structured_outputs": {"regex": "[a-c]{3}"}}, {"regex": "[a-c]{3}"}),
        ({"guided_choice": ["yes", "no"]}, {"choice": ["yes", "no"]}),
        ({"structured_outputs": {"json": {"enum": [1, 22]}}}, {"json_schema": {"enum": [1, 22]}}),
        ({"response_format": {"type": "json_object"}}, {"json_schema": {"type": "object"}}),
        ({"logit_bias": {"7": 5}}, {"logit_bias": {7: 5}}),
        ({"allowed_token_ids": [3, 4]}, {"allowed_token_ids": [3, 4]}),
        ({"min_tokens": 9, "stop": "a"}, {"min_new_tokens": 9, "stop": "a"}),
    ],
)
def test_constraints_are_the_librarys(served, client, extra, keywords):
    answer = complete(client, "x", extra | IDS, n=2, seed=0)
    group = served.engine.generate_group("x", n=2, seed=0, max_new_tokens=16, **keywords)
    assert [choice.token_ids for choice in answer.choices] == [r.token_ids for r in group]


def test_null_and_neutral_fields_pass(served):
    neutral = {"best_of": 1, "suffix": None, "use_beam_search": False, "top_k": -1, "stop": []}
    neutral |= {"logit_bias": {}, "priority": 0, "user": "u", "cache_salt": "s", "echo": None}
    neutral |= {"response_format": {"type": "text"}, "structured_outputs": {"regex": None}}
    plain, other = (served.post(PATH, prompt="a", seed=0, **more) for more in ({}, neutral))
    assert plain["choices"] == other["choices"]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("suffix", "end"),
        ("best_of", 3),
        ("use_beam_search", True),
        ("logits_processors", ["os.system"]),
        ("skip_special_tokens", False),
        ("priority", 1),
        ("no_such_field", 1),
        ("temperature", -1),
        ("temperature", [1.0]),
        ("n", 0),
        ("n", 2**15),
        ("max_tokens", -1),
        ("min_tokens", 17),
        ("seed", "1"),
        ("logprobs", True),
        ("logit_bias", {"a": 1}),
        ("stop_token_ids", [999]),
        ("stream", "yes"),
        ("stream_options", {"other": 1}),
        ("structured_outputs", {"grammar": "root ::= x"}),
        ("structured_outputs", {"regex": "a", "choice": ["a"]}),
        ("response_format", {"type": "json_schema", "json_schema": {"name": "a"}}),
        ("prompt", None),
        ("prompt", []),
        ("prompt", [999]),
        ("prompt", [1, True]),
        ("prompt", "a" * 300),
        ("prompt", "\ud800"),
        ("prompt", [[{"role": "user", "content": "a"}]]),
    ],
)
def test_a_field_that_cannot_be_obeyed_is_named(served, field, value):
    for stream in (False, True):
        body = json.dumps({"prompt": "a", "stream": stream} | {field: value})
        response = served.http.post(PATH, content=body)
        assert response.status_code == 400
        assert re.search(rf"\b{field}\b", response.json()["error"]["message"])


def test_the_openai_package_reads_our_errors(client):
    with pytest.raises(openai.BadRequestError) as raised:
        complete(client, "a", suffix="b")
    assert (raised.value.param, raised.value.type) == ("suffix", "invalid_request_error")
    with pytest.raises(openai.BadRequestError, match="regex"):
        complete(client, "a", {"structured_outputs": {"regex": "("}}, stream=True)
    with pytest.raises(openai.NotFoundError, match="other"):
        client.completions.create(model="other", prompt="a")


def test_models_and_versions(served, client):
    [card] = client.models.list()
    assert (card.id, card.max_model_len) == (MODEL, 256)
    assert client.models.retrieve(MODEL) == card
    assert served.http.get("/version").json()["rollout_engine"] == rollout_engine.__version__
    assert PATH in served.http.get("/openapi.json").json()["paths"]


def test_the_tokenizer_routes_agree_with_transformers(served, tokenizer):
    text, messages = "ü<|end|>" * 100, [{"role": "user", "content": "Hi"}]
    tokens = served.post("/tokenize", prompt=text)["tokens"]
    assert tokens == tokenizer(text)["input_ids"] and len(tokens) > 256
    assert served.post("/detokenize", tokens=tokens) == {"prompt": text}
    for opens in (True, False):
        expected = tokenizer.apply_chat_template(
            messages, add_generation_prompt=opens, tokenize=False
        )
        answer = served.post("/tokenize", messages=messages, add_generation_prompt=opens)
        assert answer["tokens"] == tokenizer(expected)["input_ids"]
    assert "tokens" in served.refusal("/detokenize", tokens=[-1])["message"]


def test_metrics_count_tokens_and_rollouts(served):
    before = metrics_of(served)
    served.post(PATH, prompt="abc", n=2, max_tokens=5, ignore_eos=True)
    after = metrics_of(served)

    def gained(name, reason=None):
        return after[name, reason] - before.get((name, reason), 0)

    assert gained("vllm:prompt_tokens_total") == 3
    assert gained("vllm:generation_tokens_total") == 10
    assert gained("vllm:request_success_total", "length") == 2
    assert gained("vllm:e2e_request_latency_seconds_count") == 1
    assert after["vllm:kv_cache_usage_perc", None] == 0
