"""Chats and tool calls, through the openai package, under Qwen3's real template."""

from itertools import pairwise

import openai
import pydantic
import pytest
import torch
from chats import chat_tokenizer, expected_ids, schema, user
from serving import MODEL, serving
from tiny import make_model
from tool_chats import TOOLS, encode, needs_parser, qwen_tokenizer

from rollout_engine import RolloutEngine

PATH = "/v1/chat/completions"
HI = [user("Hi")]
IDS = {"return_token_ids": True}
# Each piece is one token, and none comes twice, so that each can name the next.
SCRIPT = ["<think>", "Hm.", "</think>", "So:", "<tool_call>"]
SCRIPT += ['{"name": "add", "arguments": {"a": 1}}', "</tool_call>", "<|im_end|>"]


class Light(pydantic.BaseModel, extra="forbid"):
    on: bool


class Room(pydantic.BaseModel, extra="forbid"):
    light: Light


@pytest.fixture(scope="module")
def served(model):
    """Its template shows tools, but transformers cannot parse its replies."""
    with RolloutEngine.from_model(model, chat_tokenizer()) as engine, serving(engine) as served:
        yield served


@pytest.fixture(scope="module")
def scripted():
    """A model whose layers do nothing, and whose head maps each token of SCRIPT to the next."""
    tokenizer = qwen_tokenizer()
    tokenizer.add_tokens(SCRIPT)
    model = make_model("qwen3", vocab_size=len(tokenizer), max_position_embeddings=2048)
    ids = encode(tokenizer, "\n") + tokenizer.convert_tokens_to_ids(SCRIPT)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.fill_("norm" in name)
        for place, (token, following) in enumerate(pairwise(ids)):
            model.model.embed_tokens.weight[token, place] = 1
            model.lm_head.weight[following, place] = 5
    with RolloutEngine.from_model(model, tokenizer) as engine, serving(engine) as served:
        yield served


def chat(served, messages=HI, extra=IDS, **fields):
    with served.openai() as client:
        return client.chat.completions.create(
            model=MODEL, messages=messages, extra_body=extra, **fields
        )


def streamed_chat(served, messages=HI, **fields):
    """As the package's own accumulator joins the chunks."""
    with (
        served.openai() as client,
        client.chat.completions.stream(model=MODEL, messages=messages, **fields) as stream,
    ):
        return stream.until_done().current_completion_snapshot


@pytest.mark.parametrize("ask", [chat, streamed_chat])
def test_a_chat_has_the_bits_of_the_library_call(served, ask):
    keywords = {"n": 2, "seed": 4, "top_p": 0.9, "top_logprobs": 3, "stop": ["e"]}
    parts = [{"type": "text", "text": "Hi"}]
    messages = [{"role": "developer", "content": "Be brief."}, user(parts)]
    answer = ask(served, messages, logprobs=True, max_completion_tokens=25, **keywords)

    messages[0]["role"] = "system"
    group = served.engine.generate_group(messages, max_new_tokens=25, **keywords)
    for choice, rollout in zip(answer.choices, group, strict=True):
        assert (choice.message.role, choice.message.content) == ("assistant", rollout.text)
        assert choice.finish_reason == rollout.finish_reason
        entries = choice.logprobs.content
        assert [entry.logprob for entry in entries] == rollout.logprobs
        spelled = bytes(byte for entry in entries for byte in entry.bytes).decode(errors="replace")
        assert spelled == served.engine.tokenizer.decode(rollout.token_ids)
        for entry, token, top in zip(entries, rollout.token_ids, rollout.top_logprobs, strict=True):
            expected = [entry.logprob if i == token else value for i, value in top.items()]
            assert [each.logprob for each in entry.top_logprobs] == expected


def test_the_prompt_is_the_templates(served):
    tokenizer = served.engine.tokenizer
    variables = {"chat_template_kwargs": {"enable_thinking": False}, "prompt_logprobs": 0}
    answer = chat(served, extra=IDS | variables, tools=TOOLS, tool_choice="none", max_tokens=0)
    expected = expected_ids(tokenizer, HI, tools=TOOLS, enable_thinking=False)
    assert answer.prompt_token_ids == expected
    assert len(answer.prompt_logprobs) == answer.usage.total_tokens == len(expected)

    begun = [*HI, {"role": "assistant", "content": "Well"}]
    continued = {"continue_final_message": True, "add_generation_prompt": False}
    answer = chat(served, begun, IDS | continued, max_tokens=1)
    assert answer.prompt_token_ids == expected_ids(tokenizer, begun, continue_final_message=True)


@needs_parser
@pytest.mark.parametrize("ask", [chat, streamed_chat])
def test_a_tool_call_is_parsed_and_can_be_sent_back(scripted, ask):
    [choice] = ask(scripted, tools=TOOLS).choices

    message, [call] = choice.message, choice.message.tool_calls
    assert (message.content, message.reasoning_content) == ("So:", "Hm.")
    assert (call.function.name, call.function.arguments) == ("add", '{"a": 1}')
    assert choice.finish_reason == "tool_calls"

    result = {"role": "tool", "tool_call_id": call.id, "content": "2"}
    second = chat(scripted, [*HI, message.model_dump(), result], tools=TOOLS, max_tokens=1)
    own = {"role": "assistant", "content": "So:", "reasoning_content": "Hm."}
    own["tool_calls"] = [{"function": {"name": "add", "arguments": {"a": 1}}}]
    tokenizer = scripted.engine.tokenizer
    assert second.prompt_token_ids == expected_ids(tokenizer, [*HI, own, result], tools=TOOLS)


@needs_parser
def test_with_tool_choice_none_a_call_is_content(scripted):
    [choice] = chat(scripted, tools=TOOLS, tool_choice="none").choices
    assert (choice.message.content, choice.message.tool_calls) == ("".join(SCRIPT[3:-1]), None)
    assert (choice.message.reasoning, choice.finish_reason) == ("Hm.", "stop")


@pytest.mark.parametrize("ask", [chat, streamed_chat])
def test_a_required_or_named_call_is_enforced(scripted, ask):
    tools = [schema("wait"), openai.pydantic_function_tool(Room)]  # which has a $ref
    fields = {"tools": tools, "n": 8, "seed": 0}
    for tool_choice, names in [
        ("required", {"wait", "Room"}),
        ({"type": "function", "function": {"name": "Room"}}, {"Room"}),
    ]:
        choices = ask(scripted, tool_choice=tool_choice, **fields).choices
        assert {choice.finish_reason for choice in choices} == {"tool_calls"}
        functions = [call.function for choice in choices for call in choice.message.tool_calls]
        assert len(functions) == 8 and {function.name for function in functions} == names
        for function in functions:
            if function.name == "Room":
                Room.model_validate_json(function.arguments, strict=True)
            else:
                assert function.arguments == "{}"


def test_a_forced_call_that_is_cut_short_is_content(served):
    [choice] = chat(served, tools=TOOLS, tool_choice="required", max_tokens=5).choices
    assert (choice.message.content, choice.message.tool_calls) == ('{"nam', None)
    assert choice.finish_reason == "length"


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # of the package's own parsed message
def test_the_package_parses_a_response_format(served):
    with served.openai() as client:
        answer = client.chat.completions.parse(
            model=MODEL, messages=HI, response_format=Room, seed=1
        )
    [rollout] = served.engine.generate_group(HI, json_schema=Room.model_json_schema(), seed=1)
    assert isinstance(answer.choices[0].message.parsed, Room)
    assert answer.choices[0].message.content == rollout.text
    assert chat(served, [*HI, answer.choices[0].message, *HI], max_tokens=1).choices


def called_with(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": arguments}}
    return [*HI, {"role": "assistant", "content": None, "tool_calls": [call]}]


IMAGE = {"type": "image_url", "image_url": {"url": "http://127.0.0.1/image.png"}}


@pytest.mark.parametrize(
    ("named", "fields"),
    [
        ("chat_template", {"chat_template": "{{ 7 * 7 }}"}),
        ("chat_template", {"chat_template_kwargs": {"chat_template": "{{ 7 * 7 }}"}}),
        ("image_url", {"messages": [user([IMAGE])]}),
        ("messages", {"messages": "Hi"}),
        ("messages[1].tool_calls[0].function.arguments", {"messages": called_with("{")}),
        ("messages[1].tool_calls[0].function.arguments", {"messages": called_with("[1]")}),
        ("top_logprobs", {"top_logprobs": 2}),
        ("reasoning_effort", {"reasoning_effort": "low"}),
        ("add_generation_prompt", {"add_generation_prompt": False}),
        ("modalities", {"modalities": ["text", "audio"]}),
        ("tools[0].type", {"tools": [{"type": "custom", "custom": {"name": "a"}}]}),
        ("cannot be parsed", {"tools": TOOLS}),
        ("tool_choice", {"tool_choice": "required"}),
        ("tool_choice", {"tools": TOOLS, "tool_choice": schema("other")}),
        ("tool_choice", {"tools": TOOLS, "response_format": {"type": "json_object"}}),
    ],
)
def test_what_cannot_be_obeyed_is_named(served, named, fields):
    assert named in served.refusal(PATH, **{"messages": HI} | fields)["message"]
