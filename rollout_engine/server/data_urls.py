"""Pictures and clips in data URLs, which are the only URLs that the package reads."""

import base64
import re
from typing import Any

from rollout_engine.errors import ArgumentError
from rollout_engine.validation import wrong_type

_HEAD = re.compile(r"data:([^,;]{0,255})(?:;[^,]{0,255})?;base64,", re.IGNORECASE)
_FORMS = {"image": "data:image/png;base64,...", "video": "data:video/jpeg;base64,FRAME,FRAME,..."}
_MAX_COMMAS = 2**20  # far more than a clip may have frames


def is_data_url(value: Any) -> bool:
    return isinstance(value, str) and bool(_HEAD.match(value))


def checked_url(name: str, url: Any, kind: str) -> str:
    """It reads only the URL's head, so it takes no time."""
    if not isinstance(url, str):
        raise wrong_type(name, f"a data URL, as in {_FORMS[kind]}", url)
    if not (head := _HEAD.match(url)):
        raise ArgumentError(
            f"{name} must be a data URL, as in {_FORMS[kind]}, since no other URL and no path is "
            f"ever opened; got {url[:60]!r}"
        )
    if kind == "video" and head[1].lower() != "video/jpeg":
        raise ArgumentError(
            f"{name} has the type {head[1]!r}, but no video file is decoded; send its frames as "
            f"{_FORMS[kind]}"
        )
    return url


def files_in(name: str, url: str, kind: str) -> list[bytes]:
    """A picture's one file, or a file for each frame of a clip."""
    data = checked_url(name, url, kind).partition(",")[2]
    try:
        return [
            # Some encoders break their lines, as MIME does.
            base64.b64decode(part.encode().translate(None, b"\r\n"), validate=True)
            for part in (data.split(",", _MAX_COMMAS) if kind == "video" else [data])
        ]
    except ValueError as error:
        raise ArgumentError(f"{name} is not valid Base64: {error}") from None
