"""The pictures and clips in each dialect's fields. Nothing is decoded here, on the event loop."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rollout_engine.errors import ArgumentError
from rollout_engine.server.data_urls import checked_url
from rollout_engine.server.errors import bad_field
from rollout_engine.server.fields import Fields, mapping
from rollout_engine.tokenization.media_parts import MAX_ITEMS
from rollout_engine.validation import choice, items
from rollout_engine.vision.decoding import KINDS
from rollout_engine.vision.processor import checked_settings

URL_PARTS = tuple(f"{kind}_url" for kind in KINDS)
_CLIP_METADATA = ("fps", "duration", "frames_indices", "total_num_frames")
_DEFAULT_FPS = 1  # vLLM's, for a clip that comes as frames


class SentItem(NamedTuple):
    kind: str
    url: str
    name: str  # of its field, for errors


@dataclass
class SentMedia:
    """What a request has for one prompt."""

    items: list[SentItem] = field(default_factory=list)
    processor_settings: dict[str, Any] = field(default_factory=dict)
    clip_metadata: dict[str, Any] = field(default_factory=dict)

    def add(self, name: str, url: Any, kind: str) -> None:
        if len(self.items) == MAX_ITEMS:
            raise ArgumentError(f"a prompt may have {MAX_ITEMS:,} images and videos")
        self.items.append(SentItem(kind, checked_url(name, url, kind), name))

    def add_part(self, name: str, part: dict[str, Any]) -> str:
        """One of URL_PARTS, whose kind it returns. Its URL may be at the top, or a level down."""
        fields = Fields(part, f"{name}.")
        key = fields.require("type", choice, URL_PARTS)
        holder = fields.nested(key) if isinstance(part.get(key), dict) else fields
        url_name = key if key in fields else "url"
        kind = key.removesuffix("_url")
        holder.require(url_name, self.add, kind)
        holder.refuse("detail", "auto", "high", hint="mm_processor_kwargs sets a picture's size")
        fields.ignore("uuid")  # the content itself is the key of every cache
        fields.finish()
        return str(kind)

    def take_settings(self, fields: Fields) -> None:
        """vLLM's `mm_processor_kwargs` and `media_io_kwargs`."""
        self.processor_settings |= fields.take("mm_processor_kwargs", checked_settings, default={})
        video = fields.nested("media_io_kwargs").nested("video")
        video.refuse("num_frames", -1, hint="every frame that is sent is used")
        video.refuse("do_sample_frames", False, hint="it belongs in mm_processor_kwargs")
        self.clip_metadata |= {name: video.take(name) for name in _CLIP_METADATA if name in video}

    def metadata_for(self, frames: int) -> dict[str, Any]:
        return {"fps": _DEFAULT_FPS, "frames_indices": range(frames)} | self.clip_metadata


def take_content_parts(fields: Fields, media: SentMedia) -> None:
    """vLLM's way to send pictures beside token ids."""

    def add(name: str, parts: Any) -> None:
        for number, part in enumerate(items(name, parts, MAX_ITEMS)):
            media.add_part(f"{name}[{number}]", mapping(f"{name}[{number}]", part))

    fields.take("content_parts", add)


def take_sglang_media(fields: Fields, prompts: int, is_batch: bool) -> list[SentMedia]:
    """For each prompt. A batch has a list with an entry for each, or one URL for all."""
    shared = SentMedia()
    shared.take_settings(fields)
    media = [SentMedia([], shared.processor_settings, shared.clip_metadata) for _ in range(prompts)]

    def add(name: str, given: Any, kind: str) -> None:
        if not (is_batch and given and isinstance(given, list)):
            entries = [(name, given)] * prompts
        elif len(given) == prompts:
            entries = [(f"{name}[{number}]", entry) for number, entry in enumerate(given)]
        else:
            raise bad_field(name, f"has {len(given):,} entries for {prompts:,} prompts")
        for own, (where, entry) in zip(media, entries, strict=True):
            if isinstance(entry, list):
                for number, url in enumerate(entry):
                    own.add(f"{where}[{number}]", url, kind)
            elif entry is not None:
                own.add(where, entry, kind)

    for kind in KINDS:
        fields.take(f"{kind}_data", add, kind)
    fields.ignore("modalities")  # each field says what it holds
    return media
