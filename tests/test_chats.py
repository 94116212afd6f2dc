"""Chats give the ids that transformers gives, and nothing in them is ignored."""

import asyncio
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chats import (
    assistant,
    bos_tokenizer,
    chat_tokenizer,
    expected_ids,
    prompt_ids,
    schema,
    tool_call,
    user,
)
from tiny import EOS, drain, make_model

from rollout_engine import AsyncRolloutEngine, PromptWarning, RolloutEngine

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CHAT = [user("Name a fish.")]
TOOLS = [schema("look_up", word={"type": "string"})]
NO_THINKING = {"enable_thinking": False}


@pytest.fixture(scope="module")
def model():
    return make_model(eos_token_id=EOS, max_position_embeddings=1024)


@pytest.fixture
def tokenizer():
    return chat_tokenizer()


@pytest.fixture
def bos_engine(model):
    with RolloutEngine.from_model(model, bos_tokenizer()) as engine:
        yield engine


def through_submit(engine, chat, **keywords):
    ticket = engine.submit(chat, max_new_tokens=1, **keywords)
    return drain(engine)[ticket].prompt_ids


def through_collect(engine, chat, **keywords):
    return engine.collect([chat], max_new_tokens=1, **keywords)[0].prompt_ids


def through_hogwild(engine, chat, **keywords):
    return engine.generate_hogwild(chat, preamble="", max_new_tokens=1, **keywords).prompt_ids


def through_async(engine, chat, **keywords):
    call = AsyncRolloutEngine(engine).generate_groups([chat], max_new_tokens=1, **keywords)
    return asyncio.run(call)[0].prompt_ids


@pytest.mark.parametrize(
    "call", [prompt_ids, through_submit, through_collect, through_hogwild, through_async]
)
def test_the_chat_keywords_reach_the_template_from_every_call(engine, tokenizer, call):
    given = call(engine, CHAT, tools=TOOLS, chat_template_kwargs=NO_THINKING)
    assert given == expected_ids(tokenizer, CHAT, tools=TOOLS, **NO_THINKING)
    assert "look_up" in tokenizer.decode(given) and tokenizer.decode(given).endswith("()")
    begun = call(engine, [*CHAT, assistant("A cod")], continue_final_message=True)
    assert tokenizer.decode(begun).endswith("assistant\nA cod")


def test_score_reads_the_chat_keywords(engine, tokenizer):
    ids = expected_ids(tokenizer, CHAT, tools=TOOLS, **NO_THINKING)
    scores = engine.score(CHAT, [5, 6], tools=TOOLS, chat_template_kwargs=NO_THINKING)
    assert scores == engine.score(ids, [5, 6]) != engine.score(CHAT, [5, 6])
    with pytest.raises(TypeError, match="unknown keyword 'top_p'"):
        engine.score(CHAT, [5, 6], top_p=0.5)


def test_a_function_serves_as_a_tool(engine, tokenizer):
    def double(x: int):
        """Doubles.

        Args:
            x: A number.
        """

    assert prompt_ids(engine, CHAT, tools=[double]) == expected_ids(tokenizer, CHAT, tools=[double])


def test_a_prompts_own_keywords_go_before_the_calls(engine, tokenizer):
    other = [schema("add")]
    rows = [
        {"messages": CHAT, "tools": other, "chat_template_kwargs": {"opening": "So"}},
        {"messages": CHAT, "tools": None, "chat_template_kwargs": {"enable_thinking": None}},
    ]
    groups = engine.generate_groups(
        rows, max_new_tokens=1, tools=TOOLS, chat_template_kwargs=NO_THINKING
    )
    assert [group.prompt_ids for group in groups] == [
        expected_ids(tokenizer, CHAT, tools=other, opening="So", **NO_THINKING),
        expected_ids(tokenizer, CHAT, tools=TOOLS, **NO_THINKING),
    ]


@pytest.mark.parametrize("prompt", ["Name a fish.", [1, 2], {"input_ids": [1, 2]}])
@pytest.mark.parametrize(
    "keywords",
    [{"tools": TOOLS}, {"chat_template_kwargs": NO_THINKING}, {"continue_final_message": True}],
)
def test_the_chat_keywords_are_refused_where_there_is_no_chat(engine, prompt, keywords):
    with pytest.raises(ValueError, match=f"prompt 1: {min(keywords)} applies only to chat"):
        engine.generate_groups([CHAT, prompt], **keywords)


def test_chat_keywords_that_ask_for_nothing_go_with_any_prompt(engine):
    nothing = {"tools": [], "chat_template_kwargs": {}, "continue_final_message": False}
    assert prompt_ids(engine, [1, 2], **nothing) == [1, 2]


@pytest.mark.parametrize("start", ["", "\n"])
def test_a_rendered_chat_has_one_bos(bos_engine, start):
    tokenizer = bos_engine.tokenizer
    text = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)
    assert prompt_ids(bos_engine, start + text)[len(start) :] == expected_ids(tokenizer, CHAT)
    for prompt in (start + text, CHAT, "plain text"):
        assert prompt_ids(bos_engine, prompt).count(tokenizer.bos_token_id) == 1


@pytest.mark.parametrize("texts", [["Name a fish."], ["Name a ", "fish."]])
def test_text_parts_give_the_prompt_of_the_plain_string(engine, bos_engine, texts):
    chat = [user([{"type": "text", "text": text} for text in texts])]
    for one in (engine, bos_engine):
        assert prompt_ids(one, chat) == expected_ids(one.tokenizer, CHAT)


def test_the_preamble_joins_the_last_message_that_is_not_continued(engine, tokenizer):
    chat = [user([{"type": "text", "text": "Hi."}]), assistant("Well")]
    episode = engine.generate_hogwild(
        {"messages": chat}, preamble=" Be {workers}.", max_new_tokens=1, continue_final_message=True
    )
    text = "<|start|>user\nHi. Be 2.<|end|><|start|>assistant\nWell"
    assert tokenizer.decode(episode.prompt_ids) == text
    assert chat == [user([{"type": "text", "text": "Hi."}]), assistant("Well")]


def test_closing_a_last_message_of_the_assistant_is_said_once_a_call(engine, tokenizer):
    chat = [*CHAT, assistant("A cod")]
    with pytest.warns(UserWarning, match="closed.*continue_final_message=True") as caught:
        groups = engine.generate_groups([chat] * 3, max_new_tokens=1)
    assert len(caught) == 1 and caught[0].filename == __file__
    accepted = prompt_ids(engine, chat, continue_final_message=False)
    assert groups[0].prompt_ids == accepted == expected_ids(tokenizer, chat)


RESULT = {"role": "tool", "content": "7"}


@pytest.mark.parametrize(
    "prompt, cause",
    [
        ([user([{"type": "image", "image": object()}])], "takes no image or video"),
        ([user([{"type": "text", "text": "a"}, {"type": "audio"}])], "part 1 .* 'audio'"),
        ([user([{"type": "text", "text": "a", "cache": True}])], "field 'cache'"),
        ([user([{"type": "text", "txt": "a"}])], "field 'txt'"),
        ([user(["a"])], "part 0 of message 0 must be a mapping"),
        ([user(7)], "content of message 0 must be a string"),
        ([user("a", name="Ann")], "never reads the 'name' of message 0"),
        ([user("a", images=["a.png"])], "never reads the 'images' of message 0"),
        ([{"role": "developer", "content": "a"}, user("a")], "leaves out message 0.*'developer'"),
        ([*CHAT, RESULT | {"content": {"n": 7}}], "never reads the 'content' of message 1"),
        ({"messages": CHAT, "answer": "cod"}, "field 'answer' beside 'messages'"),
        ({"messages": "hi"}, "'messages' must be a list"),
        ({"messages": CHAT, "tools": TOOLS[0]}, "tools must be a list"),
        ({"messages": CHAT, "chat_template_kwargs": {"think": 0}}, "'think', but .* never reads"),
        ({"messages": CHAT, "chat_template_kwargs": {"tools": TOOLS}}, "keyword of its own"),
        ({"messages": CHAT, "chat_template_kwargs": {"truncation": 1}}, "cannot set 'truncation'"),
    ],
)
def test_what_would_be_ignored_is_refused_by_name(engine, prompt, cause):
    with pytest.raises(ValueError, match=f"prompt 1: .*{cause}"):
        engine.generate_groups([CHAT, prompt], max_new_tokens=1)


def test_a_template_without_tools_refuses_them_and_their_calls(bos_engine):
    with pytest.raises(ValueError, match="never reads the 'tool_calls' of message 1"):
        prompt_ids(bos_engine, [*CHAT, tool_call("add", x=1), RESULT])
    with pytest.raises(ValueError, match="tools are given, but the chat template never reads"):
        prompt_ids(bos_engine, CHAT, tools=TOOLS)


def test_what_a_template_knows_and_handles_in_its_own_way_passes(engine, bos_engine):
    earlier = assistant("A cod", reasoning_content="Hm")
    paired = RESULT | {"tool_call_id": "c1", "name": "add"}
    chat = [*CHAT, earlier, user("More"), tool_call("add", x=None, y=2.0), paired]
    assert prompt_ids(engine, chat) == expected_ids(engine.tokenizer, chat)
    assert '{"x": null, "y": 2.0}' in engine.tokenizer.decode(prompt_ids(engine, chat))
    tools = [schema("add", x={"default": None})]
    assert prompt_ids(engine, CHAT, tools=tools) == expected_ids(
        engine.tokenizer, CHAT, tools=tools
    )
    data = [*CHAT, RESULT | {"content": [{"n": 7}]}]
    assert prompt_ids(bos_engine, data) == expected_ids(bos_engine.tokenizer, data)


def test_a_chat_that_contains_itself_is_refused(engine):
    call = tool_call("add")
    call["tool_calls"][0]["function"]["arguments"]["x"] = call
    with pytest.raises(ValueError, match="contains itself"):
        prompt_ids(engine, [*CHAT, call, RESULT])


ROWS = [
    {
        "messages": [user("Sum"), tool_call("add", terms=[1, 2], digits=3, scale=0.5), RESULT],
        "tools": [schema("add", digits={"type": "integer", "maximum": 9})],
        "chat_template_kwargs": NO_THINKING,
    },
    {
        "messages": [user("Fish"), tool_call("look_up", word="cod"), RESULT],
        "tools": TOOLS,
        "chat_template_kwargs": {"opening": "So"},
    },
    {"messages": CHAT, "tools": None, "chat_template_kwargs": None},
]
READERS = {
    "pyarrow": lambda table: table.to_pylist(),
    "pyarrow's scalars": lambda table: table.to_struct_array(),
    "pandas": lambda table: table.to_pandas().to_dict("records"),
}


@pytest.fixture
def table(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "rows.parquet")
    return pq.read_table(tmp_path / "rows.parquet")


@pytest.mark.parametrize("reader", READERS)
def test_rows_from_parquet_give_their_original_prompts(engine, tokenizer, table, reader):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            groups = engine.generate_groups(READERS[reader](table), max_new_tokens=1)
    for row, group in zip(ROWS, groups, strict=True):
        variables = row["chat_template_kwargs"] or {}
        expected = expected_ids(tokenizer, row["messages"], tools=row["tools"], **variables)
        assert tokenizer.decode(group.prompt_ids) == tokenizer.decode(expected)
    assert ["Parquet" in str(warning.message) for warning in caught] == [True]


@pytest.mark.parametrize("reader", ["to_pylist", "to_pandas", "to_numpy"])
def test_a_column_of_messages_from_parquet_gives_the_original_prompts(
    engine, tokenizer, table, reader
):
    column = getattr(table["messages"], reader)()
    assert prompt_ids(engine, column[2]) == expected_ids(tokenizer, CHAT)  # nothing is ambiguous
    with warnings.catch_warnings(record=True):
        warnings.simplefilter("always")
        groups = engine.generate_groups(column, max_new_tokens=1)
    assert [tokenizer.decode(group.prompt_ids) for group in groups] == [
        tokenizer.decode(expected_ids(tokenizer, row["messages"])) for row in ROWS
    ]


def test_text_parts_from_pandas_have_arrays_and_nulls(engine, tokenizer):
    parts = np.array([{"type": "text", "text": "Name a fish.", "image": None}])
    assert prompt_ids(engine, np.array([user(parts)])) == expected_ids(tokenizer, CHAT)


def test_a_table_that_only_reorders_keys_is_reported_too(model, tokenizer):
    calls = [tool_call("add", a=1, b=2), tool_call("add", b=2, a=1)]
    rows = pa.array([[user("Add."), call] for call in calls]).to_pylist()
    with pytest.warns(PromptWarning, match="in one order"):
        RolloutEngine.from_model(model, tokenizer).generate_group(
            rows[1], max_new_tokens=1, continue_final_message=False
        )
