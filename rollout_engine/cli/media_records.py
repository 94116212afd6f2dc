"""Finds a record's pictures and clips, and leaves a `StoredFile` in the place of each file."""

import re
from typing import Any

from rollout_engine.cli.errors import InputError
from rollout_engine.cli.media_parts import Media, kind_of_part, parts_of
from rollout_engine.cli.picture_store import PictureStore, StoredClip, StoredFile
from rollout_engine.cli.records import BLANK, Entry, fold, unpacked
from rollout_engine.cli.render import counted
from rollout_engine.errors import PromptWarning, warn
from rollout_engine.server.data_urls import files_in, is_data_url

COLUMNS = {"image": ("images", "image"), "video": ("videos", "video")}
# The first of these that a mapping has holds its content.
_CONTENT_KEYS = {
    "image": ("bytes", "image", "image_url", "url", "path"),
    "video": ("video", "video_url", "url", "bytes", "path"),
}
_OTHER_KEYS = {"image": ("type", "path"), "video": ("type", "fps")}
_FILE_NAME = re.compile(r"\.(png|jpe?g|webp|gif|bmp|tiff?|mp4|webm|avi|mov|mkv)\b", re.IGNORECASE)


class MediaReader:
    """For one file. With `only_marked`, a column counts as pictures only if it fills marks."""

    def __init__(self, image_column: str | None, only_marked: bool) -> None:
        self._image_column, self._only_marked = image_column, only_marked
        self.columns = COLUMNS | ({"image": (fold(image_column),)} if image_column else {})
        self._store = PictureStore()
        self._seen: set[str] = set()  # the kinds that any row has had a column for
        self._marked: set[str] = set()  # and those whose column has filled marks
        self._doubts: dict[str, str] = {}
        self._warned = only_marked

    def read(self, entry: Entry, place: str) -> Entry:
        found = {kind: self._media(kind, entry, place) for kind in self.columns}
        media = {kind: own for kind, own in found.items() if own}
        if not media and not self._warned:
            self._warn_of_unused(entry)
        return entry._replace(media=media) if media else entry

    def check_marks(self) -> None:
        """A file without marks may have pictures, and a file without pictures may quote a mark."""
        for kind in self._marked & self._doubts.keys():
            raise InputError(self._doubts[kind])

    def finish(self) -> None:
        if self._image_column and "image" not in self._seen:
            raise InputError(f"no record has the column {self._image_column!r} (--image-column)")

    def _media(self, kind: str, entry: Entry, place: str) -> Media | None:
        parts = list(parts_of(entry.prompt))
        own = [part for part in parts if kind_of_part(part) == kind]
        filled = [part for part in own if _content_key(kind, part)]
        marks = sum(part["text"].count(f"<{kind}>") for part in parts if not kind_of_part(part))
        column = self._column(kind, entry.record, is_needed=bool(marks or own) and not filled)
        listed = [] if column is None else self._listed(kind, entry.record, column)
        if filled:
            if listed or len(filled) < len(own):
                raise InputError(f"give all its {kind}s in its messages, or all in a column")
            items = [self._item(kind, f"{kind} {i + 1}", own, i) for i in range(len(own))]
            return Media(items, has_places=True, at_marks=False)
        _check_indices(own)
        if (places := marks + len(own)) != len(listed) and (parts or not listed):
            problem = (
                f"it has {counted(places, f'<{kind}> mark')}, but {counted(len(listed), kind)}"
            )
            if own or (marks and column is not None):
                raise InputError(problem)
            self._doubts.setdefault(kind, f"{place}: {problem}")
        elif places:
            self._marked.add(kind)
        return Media(listed, has_places=bool(places), at_marks=True) if listed else None

    def _column(self, kind: str, record: dict[str, Any], is_needed: bool) -> str | None:
        """One that only names files is like any other column, unless the prompt needs it."""
        if not (names := [name for name in record if fold(name) in self.columns[kind]]):
            return None
        self._seen.add(kind)
        if self._only_marked and not is_needed:
            return None
        with_files = [name for name in names if _has_file(record[name])]
        if len(with_files) > 1:
            raise InputError(f"{' and '.join(with_files)} both hold {kind}s; rename one")
        if with_files or is_needed or (kind == "image" and self._image_column):
            return (with_files or [name for name in names if record[name] not in BLANK] or names)[0]
        return None

    def _listed(self, kind: str, record: dict[str, Any], column: str) -> list[Any]:
        if isinstance(record[column], str) and record[column].lstrip().startswith("["):
            record[column] = unpacked(column, record[column])
        if (value := record[column]) in BLANK:
            return []
        if not isinstance(value, list) or (fold(column) == "video" and kind == "video"):
            return [self._item(kind, column, record, column)]
        return [self._item(kind, f"{kind} {i + 1}", value, i) for i in range(len(value))]

    def _item(self, kind: str, name: str, holder: Any, key: Any) -> StoredFile | StoredClip:
        return (self._picture if kind == "image" else self._clip)(name, holder, key)

    def _picture(self, name: str, holder: Any, key: Any) -> StoredFile:
        holder, key, _ = _unwrapped("image", name, holder, key)
        value = holder[key]
        [data] = [value] if isinstance(value, bytes) else _files("image", name, value)
        stored = holder[key] = self._store.add(name, data)
        return stored

    def _clip(self, name: str, holder: Any, key: Any) -> StoredClip:
        holder, key, fps = _unwrapped("video", name, holder, key)
        if not isinstance(holder[key], list):
            holder[key] = _files("video", name, holder[key])
        numbers = range(len(frames := holder[key]))
        return StoredClip(
            [self._picture(f"frame {i + 1} of {name}", frames, i) for i in numbers], fps
        )

    def _warn_of_unused(self, entry: Entry) -> None:
        for name, value in entry.record.items():
            first = value[0] if isinstance(value, list) and value else value
            is_ours = any(fold(name) in names for names in self.columns.values())
            if isinstance(first, dict) and first.keys() == {"bytes", "path"}:
                reason = "--image-column shows them to it, if they are pictures"
            elif is_ours and _FILE_NAME.search(str(first)):
                reason = "no path or URL is opened"
            else:
                continue
            self._warned = True
            return warn(f"the model does not see the files in {name!r}; {reason}", PromptWarning)


def _content_key(kind: str, fields: dict[str, Any]) -> str | None:
    return next((key for key in _CONTENT_KEYS[kind] if fields.get(key) is not None), None)


def _unwrapped(kind: str, name: str, holder: Any, key: Any) -> tuple[Any, Any, Any]:
    """Where the content itself is, within any mappings around it, and the `fps` that they give."""
    fps = None
    while isinstance(fields := holder[key], dict) and (inner := _content_key(kind, fields)):
        for other, value in fields.items():
            neutral = value is None or (other == "detail" and value in ("auto", "high"))
            if other not in (inner, *_OTHER_KEYS[kind]) and not neutral:
                raise InputError(
                    f"{name} has the field {other!r}, which is not supported; the processor's "
                    "settings go in --mm-processor-kwargs"
                )
        holder, key, fps = fields, inner, fields.get("fps", fps)
    return holder, key, fps


def _files(kind: str, name: str, value: Any) -> list[bytes]:
    if is_data_url(value):
        return files_in(name, value, kind)
    wanted = "a file's bytes" if kind == "image" else "a list of frames"
    closed = "; no path and no other URL is opened" if isinstance(value, str) else ""
    raise InputError(f"{name} must be {wanted} or a data URL, not {value!r:.60}{closed}")


def _has_file(value: Any) -> bool:
    if isinstance(value, dict):
        return "bytes" in value or any(map(_has_file, value.values()))
    if isinstance(value, list):
        return any(map(_has_file, value))
    in_json_text = isinstance(value, str) and value.lstrip().startswith("[") and '"data:' in value
    return isinstance(value, bytes) or is_data_url(value) or in_json_text


def _check_indices(bare_parts: list[dict[str, Any]]) -> None:
    """Some data sets number the parts that a column fills."""
    for number, part in enumerate(bare_parts):
        if part.get("index") not in (None, number):
            raise InputError(
                f"a part has the index {part['index']!r}, but they are filled in order"
            )
