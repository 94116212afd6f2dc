"""What the command line sends to the chat template, against transformers."""

import datetime
import decimal
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chats import assistant, chat_tokenizer, expected_ids, schema, tool_call, user

from rollout_engine.cli.main import main

TOKENIZER = chat_tokenizer()
SYSTEM = {"role": "system", "content": "Be brief."}
ANSWERED = [user("2 + 2?"), assistant("It is 4")]
TOOLS = [schema("add", a={"type": "integer"}), schema("find", city={"type": "string"})]
CALLS = [
    [user("Add."), tool_call("add", a=3), {"role": "tool", "content": "3"}],
    [user("Find."), tool_call("find", city="Rome"), {"role": "tool", "content": "Italy"}],
    [user("Hi", reasoning_content=None)],
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("chat")
    model.save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return folder


@pytest.fixture
def generate(folder, tmp_path, capsys):
    """Gives the groups, and what went to standard error."""

    def generate(rows, *flags, name="p.jsonl", code=0):
        path = tmp_path / name
        if name.endswith(".parquet"):
            pq.write_table(pa.Table.from_struct_array(pa.array(rows)), path)
        else:
            lines = [rows] if isinstance(rows, str) else map(json.dumps, rows)
            path.write_text("\n".join(lines))
        capsys.readouterr()
        common = ["--model", str(folder), "--prompts", str(path), "--max-new-tokens", "1"]
        status = main(["generate", *common, "--quiet", *flags])
        out, err = capsys.readouterr()
        assert status == code, err
        return [json.loads(line) for line in out.splitlines()], err

    return generate


def ids(groups):
    return [group["prompt_ids"] for group in groups]


@pytest.mark.parametrize("role", ["assistant", "Assistant", "gpt", "model"])
def test_a_reference_answer_does_not_leak(generate, role):
    rows = [{"messages": [user("Hi")]}, {"messages": [user("Hi"), {"role": role, "content": "4"}]}]
    groups, err = generate(rows, code=1)
    assert not groups
    assert "p.jsonl: line 2: the last message is the assistant's" in err
    assert "--drop-final-message" in err and "--continue-final-message" in err


def test_the_two_ways_on(generate):
    rows = [{"messages": ANSWERED}]
    [group], err = generate(rows, "--drop-final-message")
    assert group["prompt_ids"] == expected_ids(TOKENIZER, ANSWERED[:1])
    assert (group["prompt"], err) == (ANSWERED, "")
    continued = [expected_ids(TOKENIZER, ANSWERED, continue_final_message=True)]
    assert ids(generate(rows, "--continue-final-message")[0]) == continued
    assert ids(generate([rows[0] | {"continue_final_message": True}])[0]) == continued


def test_system(generate):
    groups, _ = generate(["Hi", [user("Hi")], [SYSTEM, user("Hi")]], "--system", "Be brief.")
    assert ids(groups) == 3 * [expected_ids(TOKENIZER, [SYSTEM, user("Hi")])]
    assert groups[0]["prompt"] == "Hi"


@pytest.mark.parametrize("name", ["p.jsonl", "p.parquet"])
def test_a_rows_tools_and_template_keywords(generate, name):
    rows = [
        {"prompt": "a", "tools": TOOLS[:1], "chat_template_kwargs": {"enable_thinking": False}},
        {"prompt": "b", "tools": TOOLS[1:], "chat_template_kwargs": {"opening": "Own"}},
        {"prompt": "c"},
    ]
    groups, _ = generate(rows, "--chat", "--chat-template-kwargs", '{"opening": "So"}', name=name)
    assert ids(groups) == [
        expected_ids(TOKENIZER, [user("a")], tools=TOOLS[:1], enable_thinking=False, opening="So"),
        expected_ids(TOKENIZER, [user("b")], tools=TOOLS[1:], opening="Own"),
        expected_ids(TOKENIZER, [user("c")], opening="So"),
    ]


def test_tools_as_json_text(generate):
    groups, _ = generate([{"messages": [user("a")], "Tools": json.dumps(TOOLS)}])
    assert ids(groups) == [expected_ids(TOKENIZER, [user("a")], tools=TOOLS)]


@pytest.mark.parametrize("system", [[], [SYSTEM]])
def test_parquet_tool_calls_give_the_original_prompt(generate, system):
    flags = ["--system", "Be brief."] if system else []
    groups, err = generate([{"messages": chat} for chat in CALLS], *flags, name="p.parquet")
    assert ids(groups) == [expected_ids(TOKENIZER, system + chat) for chat in CALLS]
    assert [group["prompt"] for group in groups] == [*CALLS[:2], [user("Hi")]]
    assert err.count("warning") == 1 and "Nulls" in err


def test_a_null_argument_in_json_is_meant(generate):
    chat = [user("Add."), tool_call("add", a=None), {"role": "tool", "content": "0"}]
    groups, err = generate([{"messages": chat}])
    assert (ids(groups), err) == ([expected_ids(TOKENIZER, chat)], "")


def test_padded_ids(generate):
    groups, _ = generate([{"input_ids": [0, 5, 6], "attention_mask": [0, 1, 1]}])
    assert ids(groups) == [[5, 6]]


@pytest.mark.parametrize(
    ("row", "flags", "message"),
    [
        ({"prompt": "a", "tools": TOOLS}, [], "tools needs chat messages.*add --chat"),
        ([1, 2], ["--system", "x"], "--system needs chat messages"),
        ([SYSTEM, user("a")], ["--system", "x"], "a system message of its own"),
        ([assistant("a")], ["--drop-final-message"], "leaves no message"),
        ({"prompt": "a", "chat_template_kwargs": {"typo": 1}}, ["--chat"], "never reads it"),
    ],
)
def test_nothing_is_ignored(generate, row, flags, message):
    _, err = generate([row], *flags, code=1)
    assert re.search(f"p.jsonl: line 1: .*{message}", err)


def test_record_holds_the_other_columns_as_typed(generate):
    [group], _ = generate("id;prompt;answer\n007;12;1,50", name="p.csv")
    assert (group["prompt"], group["record"]) == ("12", {"id": "007", "answer": "1,50"})
    record = {"id": "007", "big": 2**60 + 1, "reward_model": {"ground_truth": ["4"]}, "no": None}
    for name in "p.jsonl", "p.parquet":
        assert generate([record | {"prompt": "a"}], name=name)[0][0]["record"] == record


def test_record_has_text_for_what_json_lacks(generate):
    row = {"prompt": "a", "a": datetime.date(2024, 1, 2), "b": decimal.Decimal("1.10"), "c": b"Hi"}
    [group], _ = generate([row], name="p.parquet")
    assert group["record"] == {"a": "2024-01-02", "b": "1.10", "c": "SGk="}


def test_a_sampling_mask_is_written_as_lists(generate):
    [group], _ = generate(["Hi"], "--top-k", "3", "--sampling-mask")
    [rollout] = group["rollouts"]
    [kept] = rollout["sampling_mask"]
    assert len(kept) == 3 and rollout["token_ids"][0] in kept
