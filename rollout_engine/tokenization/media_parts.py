"""Finds the pictures and clips that a prompt brings, in its messages or beside them."""

from collections.abc import Iterator, Mapping
from typing import Any

from rollout_engine.errors import ArgumentError
from rollout_engine.tokenization.tables import from_arrow, is_media_part, is_missing
from rollout_engine.validation import is_list, wrong_type
from rollout_engine.vision.decoding import KINDS, Decoded, decode

MEDIA_FIELDS = ("images", "videos", "media")  # of a prompt that is a mapping
MAX_ITEMS = 4096
_LOCATIONS = ("url", "path", "image_url", "video_url")
_FIELDS = {"image": ("image", "bytes"), "video": ("video", "fps", "video_metadata")}


def checked_media_part(name: str, part: Mapping[str, Any]) -> dict[str, Any]:
    """A copy without the nulls of a table. It keeps the picture as it was given."""
    fields = {key: value for key, value in part.items() if not is_missing(value)}
    for key in fields.keys() - {"type", *_FIELDS[part["type"]]}:
        if key in _LOCATIONS:
            raise ArgumentError(
                f"{name} has a {key!r}, which the engine never opens; put the {part['type']} "
                f"itself under {part['type']!r}"
            )
        raise ArgumentError(
            f"{name} has the field {key!r}, which is not supported; the processor's settings go "
            "in mm_processor_kwargs"
        )
    for pair in ({"image", "bytes"}, {"fps", "video_metadata"}):
        if pair <= fields.keys():
            raise ArgumentError(f"{name} has both {min(pair)!r} and {max(pair)!r}")
    return fields


def media_parts(messages: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for message in messages:
        if isinstance(content := message.get("content"), list):
            yield from filter(is_media_part, content)


def decoded_media(messages: list[dict[str, Any]], beside: Mapping[str, Any]) -> Iterator[Decoded]:
    """The pictures in order, then the clips. `beside` may have `images` and `videos`."""
    for kind in KINDS:
        parts = [part for part in media_parts(messages) if part["type"] == kind]
        sources = [source for source in map(_source, parts) if source is not None]
        listed = from_arrow(beside.get(f"{kind}s", ()))
        if not is_list(listed):
            raise wrong_type(f"'{kind}s'", "a list", listed)
        if sources and len(listed):
            raise ArgumentError(f"it has {kind}s both in its messages and in '{kind}s'")
        if (count := len(sources) or len(listed)) > MAX_ITEMS:
            raise ArgumentError(f"it has {count:,} {kind}s; the limit is {MAX_ITEMS:,}")
        if parts and count != len(parts):
            raise ArgumentError(
                f"it has {len(parts)} parts of the type {kind!r}, but {count} "
                f"{kind}{'s' * (count != 1)}"
            )
        for number, source in enumerate(sources or listed):
            if kind == "video" and parts and (metadata := _metadata(parts[number])):
                source = source, metadata
            yield decode(kind, source, f"{kind} {number}")


def _source(part: Mapping[str, Any]) -> Any:
    return part.get(part["type"], part.get("bytes"))


def _metadata(part: Mapping[str, Any]) -> Any:
    return {"fps": part["fps"]} if "fps" in part else part.get("video_metadata")
