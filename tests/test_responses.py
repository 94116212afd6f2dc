"""Replies parsed from their ids, against transformers' parser where that succeeds."""

import random

import pytest
from chats import expected_ids, user
from tiny import make_model, make_tokenizer
from tool_chats import QWEN_TAGS, TOOLS, encode, needs_parser, qwen_tokenizer, real_template

from rollout_engine.errors import ArgumentError
from rollout_engine.tokenization.responses import Reply, ResponseParser
from rollout_engine.tokenization.vocabulary import Vocabulary
from rollout_engine.weights.checkpoint import Checkpoint

CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
XML_CALL = "<tool_call><function=add><parameter=a>1</parameter></function></tool_call>"
PARSED = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}


def parser_of(tokenizer, kind="qwen3", template=None):
    model = make_model(kind, vocab_size=len(tokenizer), num_hidden_layers=1)
    return ResponseParser(Vocabulary.of(Checkpoint.from_model(model, tokenizer)), template)


@pytest.fixture(scope="module")
def qwen():
    tokenizer = qwen_tokenizer()
    return tokenizer, parser_of(tokenizer), expected_ids(tokenizer, [user("Hi")], tools=TOOLS)


@needs_parser
@pytest.mark.parametrize(
    "text", ["Héllo ", f"<think>\nHm.\n</think>\n\nSo:\n{CALL}\n{CALL}", CALL.replace("1", '"1"')]
)
def test_a_good_reply_is_parsed_as_by_transformers(qwen, text):
    from transformers.cli.serving.utils import get_response_template

    tokenizer, parser, prompt = qwen
    ids = encode(tokenizer, text + "<|im_end|>")
    template = get_response_template(tokenizer, make_model("qwen3").config)
    expected = tokenizer.parse_response(ids, template, prefix=prompt, tools=TOOLS)
    assert parser.parse(prompt, ids, TOOLS).message() == {"content": ""} | expected


@needs_parser
@pytest.mark.parametrize(
    "body",
    [
        '{"name": "add", "arguments": {"a": }}',
        '{"name": 3, "arguments": {}}',
        '{"name": "add", "arguments": [1]}',
        '{"name": "add", "parameters": {"a": 1}}',
        '{"name": "add", "arguments": {"a": NaN}}',
        '{"name": "add", "arguments": {"a": "\\ud800"}}',
        "[]",
        "",
        pytest.param("[" * 5000, id="deep"),
    ],
)
def test_a_malformed_call_is_content_and_spoils_no_other(qwen, body):
    tokenizer, parser, prompt = qwen
    before = f"A\n<tool_call>{body}</tool_call> B"
    ids = encode(tokenizer, f"{before}{CALL} C<|im_end|>")
    assert parser.parse(prompt, ids, TOOLS) == Reply(f"{before} C", "", [PARSED])


@needs_parser
def test_a_call_that_is_cut_spelled_out_or_not_on_offer_is_content(qwen):
    tokenizer, parser, prompt = qwen
    cut = CALL.removesuffix("\n</tool_call>")
    assert parser.parse(prompt, encode(tokenizer, cut), TOOLS) == Reply(cut)
    assert parser.parse(prompt, encode(tokenizer, cut + "<|im_end|>"), TOOLS).tool_calls == [PARSED]
    spelled = [token for character in CALL for token in encode(tokenizer, character)]
    assert parser.parse(prompt, spelled, TOOLS) == Reply(CALL)
    assert parser.parse(prompt, encode(tokenizer, CALL)) == Reply(CALL)


@needs_parser
def test_the_prompt_may_begin_the_reply(qwen):
    tokenizer, parser, prompt = qwen
    thinking = prompt + encode(tokenizer, "<think>\n")
    assert parser.parse(thinking, encode(tokenizer, "a</think>\nb")) == Reply("b", "a")
    assert parser.parse(prompt + encode(tokenizer, "a"), encode(tokenizer, " b")) == Reply(" b")


@pytest.mark.parametrize("template", [None, False])
def test_pieces_add_up_to_the_whole(qwen, template):
    tokenizer, _, prompt = qwen
    parser, draw = parser_of(tokenizer, template=template), random.Random(0)
    words = [*QWEN_TAGS, CALL, " ", "\n", "é", "<", "a", "ST", "STOP", "<|im_end|>", "{"]
    for _ in range(150):
        ids = encode(tokenizer, "".join(draw.choices(words, k=8)))[: draw.randint(1, 90)]
        stream = parser.stream(prompt, TOOLS, ["STOP"])
        pieces = [stream.feed([token]) for token in ids] + [stream.finish()]
        whole = parser.parse(prompt, ids, TOOLS, ["STOP"])
        assert sum(pieces, Reply()) == whole
        assert "STOP" not in whole.content + whole.reasoning


@needs_parser
@pytest.mark.parametrize(
    ("name", "start", "reply"),
    [
        ("qwen2_5", "<|im_start|>", CALL),
        ("qwen2_5", "<|start|>", CALL),
        ("qwen3_instruct_2507", "<|im_start|>", CALL),
        ("qwen3_5_think", "<|im_start|>", f"</think>\n\n{XML_CALL}"),
    ],
)
def test_the_chat_template_decides_the_format_whatever_the_models_type(name, start, reply):
    tokenizer = qwen_tokenizer(name)
    tokenizer.chat_template = tokenizer.chat_template.replace("<|im_start|>", start)
    prompt = expected_ids(tokenizer, [user("An open <think>")], tools=TOOLS)
    parsed = parser_of(tokenizer, "llama").parse(prompt, encode(tokenizer, reply), TOOLS)
    assert parsed == Reply(tool_calls=[PARSED])


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "llama3_1", None])
def test_tools_are_refused_if_no_template_can_read_their_calls(name):
    tokenizer = qwen_tokenizer(name) if name else make_tokenizer()
    with pytest.raises(ArgumentError, match="calls cannot be parsed"):
        parser_of(tokenizer).require_tool_calls()


@needs_parser
def test_a_given_template_is_checked_and_used():
    from trl.chat_template_utils import add_response_schema

    tokenizer = make_tokenizer()
    tokenizer.chat_template = real_template("llama3_1")
    tokenizer.add_special_tokens({"eos_token": "<|eot_id|>"})
    with pytest.raises(ArgumentError, match="response_template is not valid"):
        parser_of(tokenizer, "llama", {"fields": {}})
    template = add_response_schema(tokenizer).response_template
    tokenizer.response_template = None
    parser = parser_of(tokenizer, "llama", template)
    parser.require_tool_calls()
    ids = encode(tokenizer, '{"name": "add", "parameters": {"a": 1}}<|eot_id|>')
    assert parser.parse(expected_ids(tokenizer, [user("Hi")]), ids, TOOLS).tool_calls == [PARSED]


@needs_parser
def test_tags_are_content_under_a_template_that_knows_no_reasoning():
    tokenizer, text = qwen_tokenizer("qwen2_5"), "<think>Hm</think> 4"
    parser, prompt = parser_of(tokenizer, "qwen2"), expected_ids(tokenizer, [user("Hi")])
    assert parser.parse(prompt, encode(tokenizer, text + CALL), TOOLS) == Reply(text, "", [PARSED])
