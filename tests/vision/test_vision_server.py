"""Pictures and clips over HTTP, against the library's own results."""

import base64
import io
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from picture_files import data_url, file_of
from pictures import (
    NO_PLACEHOLDERS,
    chat,
    clip,
    open_engine,
    oracle_logprobs,
    picture,
    processed,
    shared_model,
    shared_processor,
)
from PIL import Image
from serving import MODEL, serving, wait_until
from tiny import TOLERANCE

from rollout_engine.server import prompts as served_prompts

CHAT, RENDER = "/v1/chat/completions", "/v1/chat/completions/render"
TOKENS = "/inference/v1/generate"
SAMPLING = {"n": 2, "seed": 0, "logit_bias": NO_PLACEHOLDERS}
SMALLER = {
    "smolvlm": {"do_image_splitting": False},
    "qwen3_vl": {"size": {"shortest_edge": 64, "longest_edge": 256}},
}
PICTURES = [picture(0), picture(1, (20, 50))]
FRAMES = [file_of(frame, "JPEG") for frame in clip()]


def part(image, **more):
    return {"type": "image_url", "image_url": {"url": data_url(image), **more}}


def url_part(url, kind="image"):
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}


SENT = chat(part(PICTURES[0]), "and", part(PICTURES[1], detail="auto"), "Which is wider?")
GIVEN = chat(PICTURES[0], "and", PICTURES[1], "Which is wider?")


@pytest.fixture(scope="module", params=SMALLER)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def served(kind):
    with serving(open_engine(kind, threads=1)[0]) as served:
        yield served


@pytest.fixture(scope="module")
def library(kind):
    """Another engine, so that no answer comes from a cache that the server has filled."""
    engine = open_engine(kind, threads=1)[0]
    return lambda prompt, **more: engine.generate_group(prompt, max_new_tokens=5, **SAMPLING | more)


@pytest.fixture(scope="module")
def smol():
    with serving(open_engine("smolvlm", threads=1)[0]) as served:
        yield served


def ask(served, messages, **extra):
    return served.openai().chat.completions.create(
        model=MODEL,
        messages=messages,
        max_tokens=5,
        logprobs=True,
        extra_body={"return_token_ids": True} | extra,
        **SAMPLING,
    )


def assert_answers(answer, group):
    assert answer.prompt_token_ids == group.prompt_ids
    assert answer.usage.prompt_tokens == len(group.prompt_ids)
    for choice, rollout in zip(answer.choices, group, strict=True):
        assert (choice.token_ids, choice.message.content) == (rollout.token_ids, rollout.text)
        assert [token.logprob for token in choice.logprobs.content] == rollout.logprobs


def assert_tokens(answer, group):
    for choice, rollout in zip(answer["choices"], group, strict=True):
        assert choice["token_ids"] == rollout.token_ids
        assert [token["logprob"] for token in choice["logprobs"]["content"]] == rollout.logprobs


def test_the_openai_client_gets_the_librarys_rollouts(served, library):
    assert_answers(ask(served, SENT), library(GIVEN))


def test_a_stream_has_the_same_tokens(served, library):
    chunks = served.openai().chat.completions.create(
        model=MODEL, messages=SENT, max_tokens=5, logprobs=True, stream=True, **SAMPLING
    )
    found = [[], []]
    for [choice] in (chunk.choices for chunk in chunks):
        found[choice.index] += (
            [t.logprob for t in choice.logprobs.content] if choice.logprobs else []
        )
    assert found == [rollout.logprobs for rollout in library(GIVEN)]


def test_requests_that_differ_only_in_their_pictures_run_together(served, library):
    images = [picture(seed % 3) for seed in range(6)]
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda image: ask(served, chat(part(image), "What?")), images))
    for answer, image in zip(answers, images, strict=True):
        assert_answers(answer, library(chat(image, "What?")))


def test_a_tool_may_return_a_picture(smol):
    def turns(image):
        return [*chat("Look."), {"role": "assistant", "content": "Yes."}, *chat(image, role="tool")]

    group = smol.engine.generate_group(turns(PICTURES[0]), max_new_tokens=5, **SAMPLING)
    assert_answers(ask(smol, turns(part(PICTURES[0]))), group)


def test_the_processors_settings_come_from_the_request_or_the_server(served, library, kind):
    group = library(GIVEN, mm_processor_kwargs=SMALLER[kind])
    assert len(group.prompt_ids) < len(library(GIVEN).prompt_ids)
    assert_answers(ask(served, SENT, mm_processor_kwargs=SMALLER[kind]), group)
    with serving(open_engine(kind, threads=1)[0], mm_processor_kwargs=SMALLER[kind]) as other:
        assert_answers(ask(other, SENT), group)
        assert other.post("/tokenize", prompt="Hi")["count"] == 2
    error = served.refusal(CHAT, messages=SENT, mm_processor_kwargs={"sise": 1})
    assert "'sise'" in error["message"]


@pytest.mark.parametrize(
    "metadata",
    [{}, {"fps": 0.25}, {"fps": 2, "frames_indices": [0, 9, 30, 31], "total_num_frames": 40}],
)
def test_a_clip_comes_as_its_frames(served, library, metadata):
    sent = chat(url_part(data_url(FRAMES), "video"), "What moves?")
    video = {"type": "video", "video": FRAMES, "video_metadata": metadata or {"fps": 1}}
    answer = ask(served, sent, media_io_kwargs={"video": metadata})
    assert_answers(answer, library(chat(video, "What moves?")))


@pytest.mark.parametrize("opens_a_turn", [True, False])
def test_tokenize_gives_the_processors_ids(served, kind, opens_a_turn):
    for sent, given in (SENT, GIVEN), (chat("Hi"), chat("Hi")):
        [ids] = shared_processor(kind).apply_chat_template(
            given, add_generation_prompt=opens_a_turn, tokenize=True
        )
        answer = served.post("/tokenize", messages=sent, add_generation_prompt=opens_a_turn)
        assert answer["tokens"] == ids


def test_a_prompt_is_scored_through_its_pictures(served, kind):
    inputs = processed(shared_processor(kind), GIVEN)
    [ids] = inputs["input_ids"].tolist()
    logprobs = shared_model(kind)(**inputs).logits[0].detach().double().log_softmax(-1)
    expected = pytest.approx(logprobs[range(len(ids) - 1), ids[1:]].tolist(), abs=TOLERANCE)
    answer = served.post(CHAT, messages=SENT, max_tokens=0, prompt_logprobs=2)
    scores = zip(answer["prompt_logprobs"][1:], ids[1:], strict=True)
    assert [top[str(token)]["logprob"] for top, token in scores] == expected

    def teacher(ids, start):
        answer = served.post(
            "/generate",
            input_ids=ids,
            image_data=list(map(data_url, PICTURES)),
            sampling_params={"max_new_tokens": 0},
            return_logprob=True,
            logprob_start_len=start,
        )
        return [logprob for logprob, *_ in answer["meta_info"]["input_token_logprobs"]]

    assert teacher(ids, 0)[1:] == expected
    after = oracle_logprobs(shared_model(kind), inputs, [5, 6, 7])
    assert teacher([*ids, 5, 6, 7], len(ids)) == pytest.approx(after, abs=TOLERANCE)


def sglang(served, **fields):
    sampling = {"max_new_tokens": 5, "sampling_seed": 0, "logit_bias": NO_PLACEHOLDERS}
    answer = served.post("/generate", sampling_params=sampling, return_logprob=True, **fields)
    return [
        [logprob for logprob, *_ in output["meta_info"]["output_token_logprobs"]]
        for output in (answer if isinstance(answer, list) else [answer])
    ]


def test_sglang_takes_pictures_beside_text_or_ids(served, library, kind):
    def text(messages):
        return shared_processor(kind).apply_chat_template(messages, add_generation_prompt=True)

    def first(messages):
        return library(messages)[0].tempered_logprobs

    urls, one, none = list(map(data_url, PICTURES)), chat(PICTURES[0], "What?"), chat("Hi")
    assert sglang(served, text=text(GIVEN), image_data=urls) == [first(GIVEN)]
    assert sglang(served, input_ids=library(one).prompt_ids, image_data=urls[0]) == [first(one)]
    batch = [GIVEN, none, one]
    found = sglang(served, text=list(map(text, batch)), image_data=[urls, None, urls[0]])
    assert found == list(map(first, batch))
    batch = [one, chat(PICTURES[0], "Where?")]
    assert sglang(served, text=list(map(text, batch)), image_data=urls[0]) == list(
        map(first, batch)
    )
    video = chat({"type": "video", "video": FRAMES, "fps": 1}, "What moves?")
    ids = library(video).prompt_ids
    assert sglang(served, input_ids=ids, video_data=data_url(FRAMES)) == [first(video)]


def test_a_rendered_chat_is_a_request_for_the_token_route(served, library, kind):
    more = {"mm_processor_kwargs": SMALLER[kind], "regex": "[a-f]+", "temperature": 0.5}
    asked = {"guided_regex": more["regex"], "temperature": 0.5, "max_tokens": 5, "logprobs": True}
    body = served.post(RENDER, messages=SENT, mm_processor_kwargs=SMALLER[kind], **asked | SAMPLING)
    assert_tokens(served.post(TOKENS, **body), library(GIVEN, **more))
    body = served.post(RENDER, messages=chat("Hi"), max_tokens=5, logprobs=True, **SAMPLING)
    assert body["features"] is None
    assert_tokens(served.post(TOKENS, **body), library(chat("Hi")))


def test_features_go_with_any_ids_as_trl_sends_them(served, library, kind):
    group = library(GIVEN)
    features = served.post(RENDER, messages=chat(*map(part, PICTURES)), max_tokens=1)["features"]
    is_image = [token == shared_model(kind).config.image_token_id for token in group.prompt_ids]
    runs = "".join(" x"[each] for each in is_image).split()
    assert [run["length"] for run in features["mm_placeholders"]["image"]] == list(map(len, runs))
    request = {"token_ids": group.prompt_ids}
    request["sampling_params"] = SAMPLING | {"max_tokens": 5, "logprobs": 0}
    assert_tokens(served.post(TOKENS, features=features, **request), group)
    parts = [{"type": "image_url", "url": data_url(image)} for image in PICTURES]
    assert_tokens(served.post(TOKENS, content_parts=parts, **request), group)


def test_no_url_or_path_is_opened(smol, tmp_path):
    PICTURES[0].save(path := tmp_path / "a.png")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"
        for url in address, str(path), path.as_uri(), data_url(PICTURES[0]).partition(",")[2]:
            chats = [chat(url_part(url, kind)) for kind in ("image", "video")]
            requests = [
                *((route, {"messages": c}) for route in (CHAT, RENDER, "/tokenize") for c in chats),
                *(("/generate", {"text": "a", name: url}) for name in ("image_data", "video_data")),
                (TOKENS, {"token_ids": [1], "content_parts": [{"type": "image_url", "url": url}]}),
            ]
            for route, body in requests:
                assert "must be a data URL" in smol.refusal(route, **body)["message"]
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def enormous():
    Image.new("1", (9000, 9000)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (url_part("data:image/png;base64,a b"), "[1].image_url.url is not valid Base64"),
        (url_part("data:image/png;base64,é"), "[1].image_url.url is not valid Base64"),
        (url_part("data:image/png;base64,"), "[1].image_url.url is damaged"),
        (part(file_of(PICTURES[0])[:200]), "[1].image_url.url is damaged"),
        (part(enormous()), "[1].image_url.url is 9,000 by 9,000 pixels"),
        (part(PICTURES[0], detail="low"), "detail is not supported"),
        (part(PICTURES[0], size=3), "size is not a field"),
        ({"type": "image_url", "image_url": {}}, "url is required"),
        ({"type": "image", "image": "a.png"}, "send 'image_url'"),
        (url_part("data:video/mp4;base64,AAAA", "video"), "send its frames"),
        (url_part(data_url([FRAMES[0], b"x"]), "video"), "frame 1 of messages[0].content[1]"),
        ({"type": "input_audio", "input_audio": {}}, "'input_audio'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_part_is_refused_by_name(smol, bad, message):
    assert message in smol.refusal(CHAT, messages=chat("See", bad))["message"]


def test_pictures_must_fit_their_prompts(smol):
    url, pixel_values = data_url(PICTURES[0]), base64.b64encode(b"\x81\xac").decode()
    for route, body, message in [
        ("/generate", {"text": "<image><image>", "image_data": url}, "2 image placeholders"),
        ("/generate", {"text": ["a", "<image>"]}, "prompt 1: it has 1 image placeholders"),
        ("/generate", {"text": ["a", "b"], "image_data": [url]}, "1 entries for 2 prompts"),
        (TOKENS, {"token_ids": [1], "features": {"kwargs_data": {"image": [url]}}}, "but 1 image"),
        (
            TOKENS,
            {"token_ids": [1], "features": {"kwargs_data": {"image": [pixel_values]}}},
            "vLLM",
        ),
    ]:
        assert message in smol.refusal(route, **body)["message"]


def test_a_photograph_fits_the_default_limits(smol):
    photo = file_of(picture(size=(4000, 3000)), "JPEG")
    assert len(photo) > 5_000_000
    assert smol.post(CHAT, messages=chat(part(photo)), max_tokens=1)["choices"]


def test_decoded_pixels_are_bounded():
    one, other = ({"messages": chat(part(picture(seed))), "max_tokens": 1} for seed in (0, 1))
    with (
        serving(open_engine("smolvlm", threads=1)[0], max_queued_pixels=1500) as served,
        ThreadPoolExecutor(2) as pool,
    ):
        assert "max_queued_pixels" in served.refusal(CHAT, 413, messages=SENT)["message"]
        served.post("/pause")
        waiting = [pool.submit(served.post, CHAT, **one) for _ in range(2)]  # which count once
        wait_until(lambda: served.server.service.metrics.held_rollouts == 2)
        assert "max_queued_pixels" in served.refusal(CHAT, 429, **other)["message"]
        served.post("/resume")
        assert all(each.result()["choices"] for each in waiting)
        assert served.post(CHAT, **other)["choices"]


def test_text_is_answered_while_a_picture_is_decoded(smol, monkeypatch):
    begun, may_end, decode = threading.Event(), threading.Event(), served_prompts.decode

    def slow_decode(*arguments):
        begun.set()
        assert may_end.wait(60)
        return decode(*arguments)

    monkeypatch.setattr(served_prompts, "decode", slow_decode)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(smol.post, CHAT, messages=chat(part(PICTURES[0])), max_tokens=1)
        try:
            assert begun.wait(60)
            assert smol.post(CHAT, messages=chat("Hi"), max_tokens=1)["choices"]
            assert not slow.done()
        finally:
            may_end.set()
        assert slow.result()["choices"]
