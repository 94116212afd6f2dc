"""Prompt files with pictures and clips, against the library's own results."""

import hashlib
import json
import tracemalloc
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from picture_files import data_url, file_of
from pictures import NO_PLACEHOLDERS, chat, clip, picture, shared_model, shared_processor
from PIL import Image

from rollout_engine import RolloutEngine
from rollout_engine.cli import parquet_records, sampling_run
from rollout_engine.cli.errors import InputError
from rollout_engine.cli.main import main
from rollout_engine.cli.prompt_files import read_prompts

A, B = file_of(picture(0)), file_of(picture(1, (20, 50)), "JPEG")
LIKE_A = file_of(picture(2))  # it has the size of A, and so the same token ids
FRAMES = [file_of(frame, "JPEG") for frame in clip()]
FLAGS = ["-n", 2, "--max-new-tokens", 4, "--seed", 3, "--logit-bias", json.dumps(NO_PLACEHOLDERS)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    shared_model("qwen3_vl").save_pretrained(folder)
    shared_processor("qwen3_vl").save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def engine(folder):
    with RolloutEngine.from_pretrained(folder, threads=1) as engine:
        yield engine


@pytest.fixture
def run(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(path, *flags, model=folder):
        capsys.readouterr()
        argv = ["generate", "--model", model, "--prompts", path, "--threads", 1, "--quiet"]
        return main(list(map(str, [*argv, *FLAGS, *flags]))), *capsys.readouterr()

    return run


@pytest.fixture
def check(run, engine):
    """Returns the lines of the output, which must have the library's groups for `prompts`."""

    def check(path, prompts, *flags, **keywords):
        code, out, err = run(path, *flags)
        assert code == 0, err
        lines = [json.loads(line) for line in out.splitlines()]
        sampling = {"n": 2, "max_new_tokens": 4, "seed": 3, "logit_bias": NO_PLACEHOLDERS}
        groups = engine.generate_groups(prompts, refresh=0, **sampling, **keywords)
        for line, group in zip(lines, groups, strict=True):
            assert line["prompt_ids"] == group.prompt_ids
            found = [(r["index"], r["token_ids"], r["logprobs"]) for r in line["rollouts"]]
            assert found == [(r.index, r.token_ids, r.logprobs) for r in group]
        return lines

    return check


def user(content):
    return [{"role": "user", "content": content}]


def struct(data, path=None):
    return {"bytes": data, "path": path}


def verl_row(text, *images, videos=()):
    return {"prompt": user(text), "images": list(map(struct, images)), "videos": list(videos)}


def parquet(rows, path="p.parquet", **options):
    pq.write_table(pa.Table.from_pylist(rows), path, **options)
    return path


def jsonl(rows, path="p.jsonl"):
    with open(path, "w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def named(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def test_verls_layout(check):
    video = {"video": list(map(struct, FRAMES)), "fps": 0.5}
    rows = [
        verl_row("<image>What?", A),
        verl_row("<image>What?", LIKE_A),
        verl_row("Is <image> like <image><image>?", B, A, A),
        verl_row("No picture."),
        verl_row("<video> and <image>", B, videos=[video]),
        verl_row("<image>What?", A),
    ]
    prompts = [
        chat(A, "What?"),
        chat(LIKE_A, "What?"),
        chat("Is ", B, " like ", A, A, "?"),
        chat("No picture."),
        chat({"type": "video", "video": FRAMES, "fps": 0.5}, " and ", B),
        chat(A, "What?"),
    ]
    lines = check(parquet([row | {"answer": 7} for row in rows]), prompts)
    assert lines[0]["prompt"] == user("<image>What?")
    assert lines[0]["record"] == {"images": [struct(named(A))], "videos": [], "answer": 7}
    assert lines[4]["record"]["videos"][0]["video"] == [struct(named(f)) for f in FRAMES]


def test_files_that_datasets_writes(check, run):
    def write(column, feature, values, text):
        features = datasets.Features({"question": datasets.Value("string"), column: feature})
        table = {"question": [text] * len(values), column: values}
        datasets.Dataset.from_dict(table, features).to_parquet("p.parquet")
        return "p.parquet"

    one, other = picture(0), picture(1).convert("P")
    path = write("image", datasets.Image(), [one, other, None], "What?")
    system = [{"role": "system", "content": "Hi"}]
    prompts = [system + chat(*parts, "What?") for parts in ([one], [other], [])]
    check(path, prompts, "--system", "Hi")
    assert (
        "row 1: its image needs chat messages, but the prompt is text; add --chat" in run(path)[2]
    )
    [line, *_] = check(path, ["What?"] * 3, "--language-model-only")
    assert line["record"]["image"]["bytes"] == data_url(one).partition(",")[2]

    path = write("scans", datasets.List(datasets.Image()), [[one, other]], "<image> or <image>")
    check(path, [chat(one, " or ", other)], "--chat", "--image-column", "scans")
    with pytest.warns(Warning, match="does not see the files in 'scans'; --image-column"):
        read_prompts(path)
    assert "no record has the column 'scan'" in run(path, "--image-column", "scan")[2]


def test_json_lines_with_data_urls(check, engine, run):
    def text(words):
        return {"type": "text", "text": words}

    in_part = {"type": "image_url", "image_url": {"url": data_url(A)}}
    video = {"type": "video_url", "video_url": {"url": data_url(FRAMES)}, "fps": 2}
    ids = engine.generate_group(chat(B, "Ids"), max_new_tokens=1).prompt_ids
    rows = [
        {"messages": user([in_part, text("What is <image>?")])},
        {"messages": user([text("And "), {"type": "image", "image": data_url(B)}, video])},
        {"prompt": user([text("Bare "), {"type": "image"}]), "Images": [data_url(A)]},
        {"prompt": user("<video>"), "video": list(map(data_url, FRAMES))},
        {"input_ids": ids, "image": data_url(B)},
    ]
    prompts = [
        chat(A, "What is <image>?"),
        chat("And ", B, {"type": "video", "video": FRAMES, "fps": 2}),
        chat("Bare ", A),
        chat(FRAMES),
        chat(B, "Ids"),
    ]
    lines = check(jsonl(rows), prompts)
    assert lines[0]["prompt"][0]["content"][0]["image_url"] == {"url": named(A)}
    assert "data:" not in json.dumps(lines)
    assert "user: And <image><video>\n" in run("p.jsonl", "--format", "text")[1]


def test_csv_and_the_processors_settings(check):
    listed = json.dumps([data_url(A), data_url(B)]).replace('"', '""')
    Path("p.csv").write_text(f'prompt,images\none,"{data_url(A)}"\ntwo,"{listed}"\nnone,\n')
    settings = {"size": {"shortest_edge": 64, "longest_edge": 256}}
    prompts = [chat(A, "one"), chat(A, B, "two"), chat("none")]
    flags = "--chat", "--mm-processor-kwargs", json.dumps(settings)
    check("p.csv", prompts, *flags, mm_processor_kwargs=settings)


def test_a_file_of_text_may_name_files_and_quote_marks(run):
    rows = [{"prompt": "What is <video> in HTML?"}, {"prompt": "Hi", "image": "a.png"}]
    with pytest.warns(Warning, match="does not see the files in 'image'"):
        entries = read_prompts(jsonl(rows))
    assert [(e.record, e.media) for e in entries] == [({}, {}), ({"image": "a.png"}, {})]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (verl_row("<image><image>", A), "it has 2 <image> marks, but 1 image"),
        (verl_row("<image>", A, B), "it has 1 <image> mark, but 2 images"),
        (verl_row("<image>"), "it has 1 <image> mark, but 0 images"),
        (verl_row("No mark.", A), "it has 0 <image> marks, but 1 image"),
        (verl_row("<video>"), "it has 1 <video> mark, but 0 videos"),
        (verl_row("<image><image>", A, A[:200]), "image 2 is damaged"),
        (verl_row("<image>", b""), "image 1 is damaged"),
        (verl_row("<image>", None), "image 1 must be a file's bytes"),
        (verl_row("<image>", file_of(Image.new("1", (9000, 9000)))), "image 1 is 9,000 by 9,000"),
        (verl_row("<image>") | {"images": [struct(None, "a.png")]}, "no path and no other URL"),
        (verl_row("<video>", videos=[{"video": "file:///a.mp4"}]), "video 1 must be a list of"),
        (verl_row("<video>", videos=[struct(b"mp4")]), "video 1 must be a list of frames"),
        (verl_row("<video>", videos=[[A, b"x"]]), "frame 2 of video 1 is damaged"),
        (verl_row("<video>", videos=[{"video": [A], "nframes": 2}]), "the field 'nframes'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("place", [1, 2])
def test_a_bad_row_is_named_before_the_model_loads(run, row, message, place):
    rows = [verl_row("<image>", A)]
    rows.insert(place - 1, row)
    code, out, err = run(parquet(rows), model="no-such-folder")
    assert (code, out) == (1, "") and f"p.parquet: row {place}: " in err and message in err


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "<image>"}, "1 <image> mark, but 0 images"),
        ({"prompt": "<image>", "image": "data:image/png;base64,?"}, "not valid Base64"),
        ({"prompt": "a", "image": data_url(A), "images": [data_url(B)]}, "both hold images"),
        ({"prompt": chat({"type": "image", "url": "https://a.invalid/b"})}, "no other URL"),
        ({"prompt": chat({"type": "image", "index": 1}), "image": data_url(A)}, "the index 1"),
        ({"prompt": chat({"type": "image"}, {"type": "audio"})}, "no text, image or video"),
        ({"prompt": chat({"type": "image", "url": data_url(A)}), "image": data_url(A)}, "or all"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named(run, row, message):
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        read_prompts(jsonl([{"prompt": "<image>", "image": data_url(A)}, row]))


def test_what_only_the_engine_refuses_names_the_row_too(run):
    path = parquet([verl_row("Hi"), verl_row("<video>", videos=[[A, B]])])
    code, out, err = run(path)
    assert (code, out) == (1, "") and "row 2: frames 0 and 1 of video 0 differ in size" in err
    path = parquet([verl_row("<image>", A)])
    assert "row 1: this engine takes no image" in run(path, "--language-model-only")[2]


def test_resuming_notices_a_changed_picture(run, monkeypatch):
    rows = [verl_row("<image>What?", image) for image in (A, B, A, LIKE_A)]
    path, step = parquet(rows), RolloutEngine.step

    def interrupted_step(engine):
        if Path("out.partial").read_bytes():
            raise KeyboardInterrupt
        return step(engine)

    with monkeypatch.context() as patch:
        patch.setattr(RolloutEngine, "step", interrupted_step)
        assert run(path, "--out", "out", "--max-running", 2)[0] == 130
    assert 0 < len(Path("out.partial").read_text().splitlines()) < len(rows)
    parquet([verl_row("<image>What?", LIKE_A), *rows[1:]])
    assert "other pictures" in run(path, "--out", "out", "--resume")[2]
    parquet(rows)
    settings = "--mm-processor-kwargs", '{"do_normalize": false}'  # which changes no token id
    assert "--mm-processor-kwargs" in run(path, "--out", "out", "--resume", *settings)[2]
    assert run(path, "--out", "out", "--resume")[0] == 0
    assert Path("out").read_text() == run(path)[1]


@pytest.mark.parametrize("layout", ["parquet", "jsonl"])
def test_a_large_file_is_not_held_in_memory(run, monkeypatch, layout):
    monkeypatch.setattr(parquet_records, "MAX_TABLE_BYTES", 10**6)
    files = [file_of(picture(seed, (300, 300)), "BMP") for seed in range(200)]
    if layout == "parquet":
        path = parquet([verl_row("<image>", file) for file in files], row_group_size=20)
    else:
        path = jsonl({"prompt": "<image>", "image": data_url(file)} for file in files)
    tracemalloc.start()
    try:
        entries = read_prompts(path)
        assert tracemalloc.get_traced_memory()[1] < sum(map(len, files)) / 4
    finally:
        tracemalloc.stop()
    assert [entry.media["image"].items[0].read() for entry in entries] == files


def test_few_decoded_pictures_wait_in_the_engine(check, monkeypatch):
    monkeypatch.setattr(sampling_run, "MAX_PIXEL_BYTES", 2 * 40 * 24 * 3)
    unfinished, step = [], RolloutEngine.step

    def counting_step(engine):
        stats = engine.stats()
        unfinished.append(stats.waiting_sequences + stats.running_sequences)
        return step(engine)

    monkeypatch.setattr(RolloutEngine, "step", counting_step)
    files = [file_of(picture(seed)) for seed in range(6)]
    check(parquet([verl_row("<image>", file) for file in files]), list(map(chat, files)))
    assert max(unfinished) == 2 * 2
