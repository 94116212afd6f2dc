"""Prompt files as people really save them read as the clean file does, or are refused by line."""

import gzip
import json
import os
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollout_engine.cli import parquet_records, prompt_files, text_lines
from rollout_engine.cli.errors import InputError
from rollout_engine.cli.prompt_files import read_prompts

TEXTS = ["What is 2 + 2?", "Café, 你好 🙂", "one\u2028line\x85only "]
RECORDS = [{"id": number, "prompt": text} for number, text in enumerate(TEXTS)]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]


def jsonl(records, **options):
    return "".join(json.dumps(record, ensure_ascii=False, **options) + "\n" for record in records)


def parquet(rows):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows), sink)
    return sink.getvalue().to_pybytes()


LAYOUTS = {
    "lines.jsonl": jsonl(RECORDS),
    "strings.jsonl": jsonl(TEXTS),
    "indented.jsonl": jsonl(RECORDS, indent=2),
    "array.json": json.dumps(RECORDS, indent=2, ensure_ascii=False),
    "compact.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": 1, "Data": RECORDS}, indent=1),
    "text.txt": "\n".join(TEXTS),
}


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return [entry.prompt for entry in read_prompts(str(path), **options)]

    return read


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_encodings_and_line_ends(read, name, encoding, mark):
    for ending in ["\n", "\r\n", "\r", "\n\n \t\n"]:
        content = mark + ("\n" + LAYOUTS[name]).replace("\n", ending)
        assert read(name, content.encode(encoding)) == TEXTS


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    "texts",
    [["一加一等于几", "一二三"], ["上海在哪里"] * 2, ["Привет", "Почему"], ["“Hi” you"], ["Hi"]],
)
def test_wide_text_in_any_script(read, encoding, texts):
    assert read("p.txt", "\n".join(texts).encode(encoding)) == texts


@pytest.mark.parametrize("name", ["p.json", "p.JSONL", "p", "p.txt", "p.csv", "p.parquet"])
def test_content_outranks_the_name(read, name):
    assert read(name, LAYOUTS["lines.jsonl"]) == TEXTS
    assert read(name, LAYOUTS["array.json"]) == TEXTS
    assert read(name, parquet(RECORDS)) == TEXTS


def test_joined_files(read):
    assert read("p.jsonl", 2 * ("\ufeff" + jsonl(RECORDS))) == 2 * TEXTS


@pytest.mark.parametrize("column", ["prompt", "Prompt", "QUESTION", " problem ", "Messages"])
def test_column_names(read, column):
    rows = [{"answer": "4", column: text} for text in TEXTS]
    assert read("p.jsonl", jsonl(rows)) == read("p.parquet", parquet(rows)) == TEXTS


def test_choosing_a_column(read):
    rows = [{"question": "raw", "prompt": "built", "Query": "other"}]
    for name, content in [("p.jsonl", jsonl(rows)), ("p.parquet", parquet(rows))]:
        assert read(name, content) == ["built"]
        assert read(name, content, column="query") == ["other"]
        with pytest.raises(InputError, match=r"no 'task' column \(found: question, prompt, Query"):
            read(name, content, column="task")
    with pytest.raises(InputError, match="has no columns"):
        read("p.txt", "Hi", column="prompt")


def test_verl_layout(read):
    row = {
        "data_source": "gsm8k",
        "prompt": CHAT,
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": "4"},
        "extra_info": {"index": 0, "question": "Hi"},
    }
    assert read("train.PARQUET", parquet([row, row])) == [CHAT, CHAT]


@pytest.mark.parametrize("prompt", ["Hi", CHAT, [1, 2, 3]])
@pytest.mark.parametrize("count", [1, 2])
def test_bare_records(read, prompt, count):
    prompts = [prompt] * count
    assert read("p.jsonl", jsonl(prompts)) == read("p", jsonl(prompts)) == prompts
    assert read("p.json", json.dumps(prompts, indent=2)) == prompts


def test_message_spellings(read):
    parts = [{"Role": "User ", "Content": [{"type": "text", "text": "Hi"}]}]
    call = [*CHAT, {"role": "assistant", "tool_calls": [{"name": "f"}]}]
    rows = [{"messages": value} for value in (parts, json.dumps(CHAT), call)]
    assert read("p.jsonl", jsonl(rows)) == [CHAT[1:], CHAT, call]


@pytest.mark.parametrize(
    "line", ["[INST] Hi", "[1] Hi", "{name}, hi", '"Hi"', "Problem, as I see it", "42", "PAR1"]
)
def test_text_that_resembles_something_else(read, line):
    assert read("p.txt", f"{line}\nBye\n") == [line, "Bye"]


def test_plain_takes_lines_literally(read):
    assert read("p.csv", 'prompt\n{"a": 1}\n', plain=True) == ["prompt", '{"a": 1}']


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.jsonl", '"a"\n\n{"prompt": "b\n"c"\n', "line 3: not valid JSON"),
        ("p.jsonl", '{"prompt": "a"\n{"prompt": "b"}\n', "line 1: not valid JSON"),
        ("p.json", '[\n\n"a",\n"b" "c"\n]', "line 4: not valid JSON"),
        ("p.json", '[\n"a",\n"b"\n', "line 3: not valid JSON"),
        ("p.json", "[" * 100_000, "line 1: not valid JSON"),
        ("p.json", '["a", 7]', "item 2: a prompt is text"),
        ("p.jsonl", '"a"\n["b", "c"]', "line 2: a prompt is text"),
        ("p.jsonl", '{"prompt": [1, true]}', "line 1: a prompt is text"),
        ("p.jsonl", '{"prompt": null, "question": "a"}', "line 1: the prompt is empty"),
        ("p.jsonl", '{"prompt": "\\ud83d"}', "line 1: the text is not valid Unicode"),
        ("p.jsonl", '{"title": "a"}', "line 1: no prompt, .*found: title"),
        ("p.jsonl", '{"prompt": "a", "Prompt": "b"}', "line 1: .*choose with --column"),
        ("p.jsonl", jsonl([{"prompt": "a", "messages": CHAT}]), "choose with --column"),
        ("p.jsonl", '{"messages": [{"from": "human"}]}', "message 1 has no role"),
        ("p.jsonl", '[{"role": "user", "content": [{"image": "a"}]}]', "must be text"),
        ("p.txt", b"fine\ncaf\xe9\n", "line 2: not UTF-8"),
        ("p.txt", b"fine\nstray\0byte\n", "line 2: has a NUL byte"),
        ("p.txt", "Café!\0\nBye\n", "line 1: has a NUL byte"),
        ("p.txt", b"Hello\nYou!\n\0", "line 3: has a NUL byte"),
        ("p.txt", "a\nb".encode("utf-16")[:-1], "line 2: broken UTF-16"),
        ("p", '# title\n{"prompt": "a"}', "line 2: JSON among lines of text"),
        ("p.YAML", "- a\n", r"\.yaml files are not read"),
        ("p.jsonl", '"a"\n{"prompt": "a", "prompt": "b"}', "line 2: the key 'prompt' has two"),
        ("p.json", '{"tools": [{}], "data": ["a"]}', "tools stands beside the list"),
        ("p.jsonl", '{"prompt": "<image>Who?", "images": ["a.png"]}', "line 1: .*no path"),
        ("p.jsonl.gz", gzip.compress(b'"a"'), "compressed"),
        ("p.parquet", parquet(RECORDS)[:-20], "not a readable Parquet file"),
        ("p.parquet", parquet([{"prompt": "a"}, {"prompt": None}]), "row 2: the prompt is empty"),
        ("p.txt", "\ufeff\n \n", "no prompts"),
        ("p.json", "[]", "no prompts"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "bytes",
)
def test_refusals_name_the_place(read, name, content, message):
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        read(name, content)


@pytest.mark.parametrize("content", [jsonl(RECORDS).encode(), parquet(RECORDS)], ids=["json", "pq"])
def test_a_pipe(content):
    source, sink = os.pipe()
    with open(sink, "wb") as writer:
        writer.write(content)
    with open(source, "rb"):
        assert [entry.prompt for entry in read_prompts(f"/dev/fd/{source}")] == TEXTS


@pytest.mark.parametrize(
    ("module", "limit", "content"),
    [
        (prompt_files, "MAX_PROMPTS", jsonl(RECORDS)),
        (prompt_files, "MAX_FILE_BYTES", jsonl(RECORDS)),
        (parquet_records, "MAX_ROW_BYTES", parquet([{"prompt": CHAT}])),
        (parquet_records, "MAX_TABLE_BYTES", parquet(RECORDS)),
    ],
    ids=["prompts", "file", "row", "table"],
)
def test_limits(read, monkeypatch, module, limit, content):
    monkeypatch.setattr(module, limit, 2)
    with pytest.raises(InputError, match="over 2 "):
        read("p", content)


@pytest.mark.parametrize("indent", [None, 1])
def test_a_late_error_in_json_names_its_line(read, indent):
    good = jsonl(RECORDS * 40, indent=indent)
    for bad in '{"prompt": "a" "b"}\n', '{"prompt": "a",\n', '{"prompt": 7}\n':
        with pytest.raises(InputError, match=f"line {good.count(chr(10)) + 1}: "):
            read("p.jsonl", good + bad + good)


def test_an_endless_line_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(text_lines, "MAX_LINE_CHARS", 100_000)
    path = tmp_path / "p.txt"
    with path.open("wb") as file:
        file.write(b"short\n" + b"x" * 100_000)
        file.truncate(10**9)  # sparse
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="line 2: over 100,000 characters"):
            read_prompts(str(path))
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()
