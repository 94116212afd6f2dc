"""Keeps a prompt file's pictures on disk, so that only those in use take memory."""

from __future__ import annotations

import hashlib
import os
import tempfile
import weakref
from dataclasses import dataclass, field
from functools import cached_property
from typing import IO, Any, NamedTuple

from rollout_engine.cli.errors import writing


@dataclass(frozen=True)
class StoredFile:
    """A picture, or a frame of a clip."""

    sha256: str
    size: int
    offset: int = field(repr=False)
    store: PictureStore = field(repr=False)

    def __str__(self) -> str:
        """What the output has in its place."""
        return f"sha256:{self.sha256}"

    def read(self) -> bytes:
        return os.pread(self.store.file.fileno(), self.size, self.offset)


class StoredClip(NamedTuple):
    frames: list[StoredFile]
    fps: Any  # None if the file does not say

    def read(self) -> tuple[list[bytes], dict[str, Any] | None]:
        metadata = None if self.fps is None else {"fps": self.fps}
        return [frame.read() for frame in self.frames], metadata


class PictureStore:
    """Its scratch file has no name, so nothing is left behind if the process is killed."""

    def __init__(self) -> None:
        self._stored: dict[str, StoredFile] = {}

    @cached_property
    def file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the store)
        weakref.finalize(self, file.close)
        return file

    def add(self, name: str, data: bytes) -> StoredFile:
        """It decodes each new picture, so that a bad one is found before the model loads."""
        from rollout_engine.vision.decoding import decode  # imports torch

        if (sha256 := hashlib.sha256(data).hexdigest()) not in self._stored:
            decode("image", data, name)
            with writing(f"the pictures to {tempfile.gettempdir()} (TMPDIR)"):
                stored = StoredFile(sha256, len(data), self.file.tell(), self)
                self.file.write(data)
                self.file.flush()
            self._stored[sha256] = stored
        return self._stored[sha256]


def with_pictures_read(prompt: Any) -> Any:
    """The prompt for the engine, from one whose `images` and `videos` are still on disk."""
    names = prompt.keys() & {"images", "videos"} if isinstance(prompt, dict) else ()
    return (
        prompt | {name: [each.read() for each in prompt[name]] for name in names}
        if names
        else prompt
    )
