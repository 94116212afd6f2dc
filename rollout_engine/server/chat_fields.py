"""The messages and tools of OpenAI's chat requests, as the library takes them."""

from typing import Any

from rollout_engine.errors import ArgumentError
from rollout_engine.server.errors import bad_field
from rollout_engine.server.fields import Fields, mapping, parse_json, text
from rollout_engine.server.media_fields import URL_PARTS, SentMedia
from rollout_engine.tokenization.tables import is_media_part
from rollout_engine.validation import boolean, choice, items

MAX_MESSAGES = 2**14
MAX_TOOLS = 2**12


def take_chat(fields: Fields) -> tuple[dict[str, Any], SentMedia]:
    """A prompt with `messages` and the chat keywords, and the pictures that its parts stand for.

    `add_generation_prompt` is left.
    """
    fields.refuse("chat_template", hint="only the model's own template is run")
    fields.refuse("add_special_tokens", False, hint="the chat template adds them")
    media = SentMedia()
    media.take_settings(fields)
    variables = fields.take("chat_template_kwargs", mapping, default={})
    for name in ("documents", "reasoning_effort"):
        if value := fields.take(name):
            variables[name] = value  # which is refused if the template never reads it
    chat = {
        "messages": fields.require("messages", _messages, media),
        "tools": fields.take("tools", _tools) or None,
        "chat_template_kwargs": variables,
        "continue_final_message": fields.take("continue_final_message", boolean, default=False),
    }
    return chat, media


def _messages(name: str, value: Any, media: SentMedia) -> list[dict[str, Any]]:
    given = items(name, value, MAX_MESSAGES)
    return [_message(f"{name}[{number}]", message, media) for number, message in enumerate(given)]


def _message(name: str, value: Any, media: SentMedia) -> dict[str, Any]:
    """Clients send our own answers back, with all the empty fields of their types."""
    message = {key: item for key, item in mapping(name, value).items() if item not in (None, [])}
    if message.get("role") == "developer":  # OpenAI's newer name
        message["role"] = "system"
    if message.get("role") == "assistant":
        message.setdefault("content", "")
        message.pop("parsed", None)  # the openai package's reading of the content
    if "reasoning" in message:
        message.setdefault("reasoning_content", message.pop("reasoning"))
    if isinstance(parts := message.get("content"), list):
        message["content"] = [_part(f"{name}.content[{i}]", p, media) for i, p in enumerate(parts)]
    if "tool_calls" in message:
        calls = enumerate(items(f"{name}.tool_calls", message["tool_calls"], MAX_TOOLS))
        message["tool_calls"] = [_tool_call(f"{name}.tool_calls[{i}]", call) for i, call in calls]
    return message


def _part(name: str, part: Any, media: SentMedia) -> Any:
    """A picture moves to `media`, and leaves a part that only marks its place."""
    if is_media_part(part):
        kind = part["type"]
        raise ArgumentError(f"{name} has the type {kind!r}; send '{kind}_url', with a data URL")
    if isinstance(part, dict) and part.get("type") in URL_PARTS:
        return {"type": media.add_part(name, part)}
    return part


def _tool_call(name: str, value: Any) -> dict[str, Any]:
    """Its arguments come as JSON text, and templates want a mapping."""
    function = mapping(f"{name}.function", mapping(name, value).get("function"))
    where, arguments = f"{name}.function.arguments", function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = parse_json(where, arguments.encode(errors="surrogatepass"))
    called = text(f"{name}.function.name", function.get("name"))
    own = {"type": "function", "function": {"name": called, "arguments": mapping(where, arguments)}}
    return own | ({"id": value["id"]} if value.get("id") else {})


def _tools(name: str, value: Any) -> list[dict[str, Any]]:
    tools, names = items(name, value, MAX_TOOLS), set[str]()
    for number, tool in enumerate(tools):
        where = f"{name}[{number}]"
        choice(f"{where}.type", mapping(where, tool).get("type", "function"), ("function",))
        function = mapping(f"{where}.function", tool.get("function"))
        tool["function"] = {key: item for key, item in function.items() if item is not None}
        mapping(f"{where}.function.parameters", tool["function"].get("parameters", {}))
        if (called := text(f"{where}.function.name", function.get("name"))) in names:
            raise ArgumentError(f"{name} has two functions with the name {called[:80]!r}")
        names.add(called)
    return tools


def take_tool_choice(fields: Fields, tools: list[dict[str, Any]]) -> str | list[dict[str, Any]]:
    """Either "auto" or "none", or else the functions of which one must be called."""
    functions = [tool["function"] for tool in tools]
    given = fields.take("tool_choice", default="auto")
    if given in ("auto", "none"):
        return str(given) if tools else "none"
    if isinstance(given, dict):
        named = Fields(given, "tool_choice.")
        named.require("type", choice, ("function",))
        name = named.nested("function").require("name", text)
        named.finish()
        functions = [function for function in functions if function["name"] == name]
    elif given != "required":
        raise bad_field("tool_choice", "must be 'auto', 'none', 'required' or a named function")
    if not functions:
        raise bad_field("tool_choice", "asks for a function that is not among the tools")
    return functions


def call_schema(functions: list[dict[str, Any]]) -> dict[str, Any]:
    """The JSON schema of one call of any of them, in the layout that most models learn."""
    calls = []
    for number, function in enumerate(functions):
        parameters = function.get("parameters") or {"additionalProperties": False}
        arguments = _moved(
            {"type": "object"} | parameters, f"#/anyOf/{number}/properties/arguments"
        )
        calls.append(
            {
                "type": "object",
                "properties": {"name": {"const": function["name"]}, "arguments": arguments},
                "required": ["name", "arguments"],
                "additionalProperties": False,
            }
        )
    return {"anyOf": calls}


def _moved(schema: Any, root: str) -> Any:
    """A copy whose references to its own parts hold when it stands at `root`."""
    if isinstance(schema, list):
        return [_moved(item, root) for item in schema]
    if not isinstance(schema, dict):
        return schema
    copy = {key: _moved(item, root) for key, item in schema.items()}
    if isinstance(target := copy.get("$ref"), str) and (target == "#" or target.startswith("#/")):
        copy["$ref"] = root + target[1:]
    return copy
