"""Where a chat's pictures and clips go: at its parts, at verl's marks, or before its text."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from rollout_engine.cli.errors import InputError
from rollout_engine.cli.picture_store import StoredClip, StoredFile

Messages = list[dict[str, Any]]

_KIND_OF_PART = {
    **dict.fromkeys(("image", "image_url", "input_image"), "image"),
    **dict.fromkeys(("video", "video_url"), "video"),
}


class Media(NamedTuple):
    """Those of one kind in a row, in the order of their places."""

    items: list[StoredFile | StoredClip]
    has_places: bool
    """Whether the prompt says where they go."""
    at_marks: bool
    """Whether `<image>` or `<video>` in its text is such a place. Otherwise it is only text."""


def kind_of_part(part: object) -> str | None:
    return _KIND_OF_PART.get(str(part.get("type"))) if isinstance(part, dict) else None


def is_text_part(part: object) -> bool:
    return (
        isinstance(part, dict)
        and isinstance(part.get("text"), str)
        and part.get("type") in ("text", "input_text", "output_text", None)
    )


def parts_of(prompt: Any) -> Iterator[dict[str, Any]]:
    """Text counts as one part, and token ids have none."""
    if isinstance(prompt, str):
        yield {"type": "text", "text": prompt}
    elif isinstance(prompt[0], dict):
        for message in prompt:
            yield from _parts(message) or ()


def with_places(messages: Messages, media: Mapping[str, Media]) -> Messages:
    """A copy that has a bare part, such as {"type": "image"}, for each item."""
    marks = {f"<{kind}>": kind for kind, own in media.items() if own.at_marks}
    placed = [_with_bare_parts(message, marks) for message in messages]
    if first := [{"type": k} for k, own in media.items() if not own.has_places for _ in own.items]:
        # TRL puts them there too.
        if (user := next((each for each in placed if each["role"] == "user"), None)) is None:
            raise InputError("its pictures need a user's message, or marks that give their places")
        user["content"] = first + user["content"]
    return placed


def _parts(message: dict[str, Any]) -> list[dict[str, Any]] | None:
    """None for a tool's call, or a result that is data."""
    if isinstance(content := message.get("content"), str):
        return [{"type": "text", "text": content}]
    return content if isinstance(content, list) and any(map(kind_of_part, content)) else None


def _with_bare_parts(message: dict[str, Any], marks: dict[str, str]) -> dict[str, Any]:
    if (parts := _parts(message)) is None:
        return message
    bare = []
    for part in parts:
        if kind := kind_of_part(part):
            bare.append({"type": kind})
            continue
        for text in re.split(f"({'|'.join(marks)})", part["text"]) if marks else [part["text"]]:
            bare.append({"type": marks[text]} if text in marks else {"type": "text", "text": text})
    return message | {"content": [part for part in bare if part.get("text") != ""] or bare}
