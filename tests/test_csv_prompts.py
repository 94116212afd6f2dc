"""CSV and TSV as spreadsheets save them read as the clean table does, or are refused by line."""

import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollout_engine.cli.errors import InputError
from rollout_engine.cli.prompt_files import read_prompts

HEADER = ["id", "Question", "answer"]
ROWS = [
    ["007", 'Say "hi", then; stop|now', "1.10"],
    ["1e3", "Two\n\nlines, 你好", "NA"],
    ["", " 42 ", "2024-01-02"],
    ["TRUE", "null", ""],
]
EXPECTED = [(question, {"id": id, "answer": answer}) for id, question, answer in ROWS]


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def read(name, content, **options):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return [(e.prompt, e.record) for e in read_prompts(str(folder / name), **options)]

    return read


@pytest.mark.parametrize("name", ["p.csv", "p.TSV", "p.txt", "p"])
@pytest.mark.parametrize("separator", ",;\t|")
def test_separators_quoting_and_encodings(read, name, separator):
    for quoting in csv.QUOTE_MINIMAL, csv.QUOTE_ALL:
        for encoding in "utf-8", "utf-8-sig", "utf-16", "utf-16-be":
            content = table([HEADER, *ROWS], delimiter=separator, quoting=quoting)
            assert read(name, content.encode(encoding)) == EXPECTED


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize(
    "rows",
    [
        [["Questions, week 3; draft"], [], HEADER, *ROWS],
        [["Quiz", "", ""], ["Exported", "today", ""], ["", "", ""], HEADER, *ROWS],
        [HEADER, ["", "", ""], *ROWS[:2], [], [" "], *ROWS[2:], ["", "", ""]],
        [["", *row, "", ""] for row in [HEADER, *ROWS]],
        [HEADER, *ROWS[:2], HEADER, *ROWS[2:]],
        [[" id", "Question ", "answer"], *ROWS],
    ],
    ids=["title", "padded titles", "empty rows", "empty columns", "joined", "spaces"],
)
def test_what_surrounds_the_table(read, rows, separator):
    assert read("p.csv", table(rows, delimiter=separator)) == EXPECTED


def test_excels_separator_line(read):
    assert read("p.csv", "sep=;\r\n" + table([HEADER, *ROWS], delimiter=";")) == EXPECTED


def test_one_column_keeps_its_separators(read):
    content = 'prompt\nRed, green; blue\n"Two\nlines"\n'
    assert read("p.csv", content) == [("Red, green; blue", {}), ("Two\nlines", {})]


def test_a_chosen_column_and_one_without_a_name(read):
    content = ",task,prompt\n0,a,b\n"  # as pandas writes its index
    assert read("p.csv", content, column="Task") == [("a", {"column 1": "0", "prompt": "b"})]


def test_cells_with_json(read):
    chat = [{"role": "user", "content": "Hi"}]
    for column in "prompt", "messages":
        assert read("p.csv", table([[column], [json.dumps(chat)]])) == [(chat, {})]
    named = [{"name": "Ann", **chat[0]}]
    assert read("p.csv", table([["prompt"], [json.dumps(named)]])) == [(named, {})]
    assert read("p.jsonl", json.dumps({"prompt": json.dumps(chat)})) == [(chat, {})]
    assert read("p.csv", table([["input_ids"], ["[1, 2]"]])) == [([1, 2], {})]
    assert read("p.csv", table([["prompt"], ["[1, 2]"]])) == [("[1, 2]", {})]


def test_a_long_cell(read):
    assert read("p.csv", table([["id", "prompt"], ["1", "x" * 200_000]]))[0][0] == "x" * 200_000


CELL = st.text("a0 ,;\t|\"'\n{[é", max_size=8)


@given(st.lists(st.tuples(CELL.filter(str.strip), CELL), min_size=1), st.sampled_from(",;\t|"))
def test_whatever_the_csv_module_writes(read, rows, separator):
    content = table([("prompt", "note"), *rows], delimiter=separator)
    assert read("p.csv", content) == [(prompt, {"note": note}) for prompt, note in rows]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,prompt\n1,a\n2,red, green\n", "line 3: 3 cells where the header on line 1 has 2"),
        ("id,prompt,answer\n1,two\nlines,b\n", "line 2: 2 cells where"),
        ('id,prompt\n1,"a\nb"\n2,"open\n3,c\n', "line 4: a cell opens with a quote"),
        ('id\tprompt\n1\t"Hi" she said\n', "line 2: a cell opens with a quote"),
        ("id,prompt\n1,\n", "line 2: the prompt is empty"),
        ("Quiz\nid;task\n1;a\n", r"line 2: no prompt, .*\(found: id, task\).*--column"),
        ("What is 2 + 2?\nAnd 3 + 3?\n", "line 1: .*add a header row"),
        ('id,input,answer\n1,"Read.\nProblem\n2+2?",4\n2,3+3?,6\n', "line 1: no prompt, "),
        ("Input,,Output\nid,prompt,answer\n1,a,b\n", "line 1: .*delete the rows above line 2"),
        ("prompt,id,id\na,1,2\n", "line 1: two columns are named 'id'"),
        ("Question\nid,prompt\n1,a\n", "lines 1 and 2 could each be the header"),
        ("messages\n\"[{'role': 'user'}]\"\n", "line 2: messages holds text that is not valid"),
        ("prompt,tools\na,hammer\n", "line 2: tools holds .*rename the column"),
        ("id;prompt\n1;Köln\n".encode("cp1252"), "line 2: not UTF-8"),
        ("```csv\nprompt\na\n```\n", "the table is inside a Markdown fence"),
        ("id,prompt\n,\n", "no prompts"),
    ],
)
def test_refusals_name_the_cause(read, content, message):
    with pytest.raises(InputError, match=rf"p\.csv: {message}"):
        read("p.csv", content)


def test_text_that_could_be_a_table_is_not_guessed(read):
    for header in "Question", "question,answer (gold)", "question\tthe right answer":
        with pytest.raises(InputError, match="line 1: this could be a CSV header or a prompt"):
            read("p.txt", f"{header}\nWhy?\n")
    assert read("p.txt", "Question\nWhy?\n", column="question") == [("Why?", {})]
