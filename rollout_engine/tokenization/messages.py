"""Chat messages, checked and brought to the form that templates expect."""

from collections.abc import Mapping
from typing import Any

from rollout_engine.errors import ArgumentError
from rollout_engine.tokenization.media_parts import checked_media_part
from rollout_engine.tokenization.tables import is_media_part, is_missing, restored_messages
from rollout_engine.validation import wrong_type

Message = dict[str, Any]

TOOL_ROLES = ("tool", "ipython")
_PART_TYPES = ("text", "image", "image_url", "video", "video_url", "audio", "input_audio")


def checked_messages(given: list[Any]) -> tuple[list[Message], bool]:
    """Copies, and whether reading them took a guess. Only content with media stays a list."""
    for number, message in enumerate(given):
        # Templates render a missing field as nothing, which would pass for a prompt.
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise wrong_type(f"message {number}", "a mapping with a 'role'", message)
    messages, guessed = restored_messages(given)
    for number, message in enumerate(messages):
        if "content" in message:
            message["content"] = _content(f"message {number}", message)
        elif not message.get("tool_calls"):
            raise ArgumentError(f"message {number} has no 'content'")
    return messages, guessed


def _content(name: str, message: Message) -> Any:
    content = message["content"]
    if isinstance(content, str):
        return content
    if message["role"] in TOOL_ROLES and not _has_parts(content):
        return content  # a tool's result, which some templates write as JSON
    if not isinstance(content, list):
        raise wrong_type(f"the content of {name}", "a string or a list of parts", content)
    parts = [_part(f"part {number} of {name}", part) for number, part in enumerate(content)]
    # A template for text alone would print the list, or nothing.
    return parts if any(map(is_media_part, parts)) else "".join(part["text"] for part in parts)


def _has_parts(content: Any) -> bool:
    return isinstance(content, list) and any(
        isinstance(part, Mapping) and part.get("type") in _PART_TYPES for part in content
    )


def _part(name: str, part: Any) -> dict[str, Any]:
    if not isinstance(part, Mapping) or "type" not in part:
        raise wrong_type(name, "a mapping like {'type': 'text', 'text': ...}", part)
    if is_media_part(part):
        return checked_media_part(name, part)
    if part["type"] != "text":
        raise ArgumentError(
            f"{name} has the type {part['type']!r}; only 'text', 'image' and 'video' are supported"
        )
    for key, value in part.items():
        if key not in ("type", "text") and not is_missing(value):
            raise ArgumentError(f"{name} has the field {key!r}, which is not supported")
    if not isinstance(text := part.get("text"), str):
        raise wrong_type(f"the 'text' of {name}", "a string", text)
    return {"type": "text", "text": text}
