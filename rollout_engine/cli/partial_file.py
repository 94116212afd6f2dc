"""FILE.partial, which holds a run's finished groups until FILE can be written.

Each line is a line of the output with one more field in front, `partial`: the version of this
format, the prompt's position and the run's settings. Lines are only appended, so a killed run can
leave nothing worse than an unfinished last line.
"""

import errno
import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from typing import Any

from rollout_engine.cli.errors import InputError, writing
from rollout_engine.cli.run_settings import Settings, difference

FORMAT_VERSION = 1
_OPENING = b'{"partial": '


class PartialFile(AbstractContextManager["PartialFile"]):
    """Locked while it is open. On closing it is removed only if it is empty or `discard`ed."""

    def __init__(self, out: str, resume: bool) -> None:
        self.path = f"{out}.partial"
        self.settings: dict[str, Settings] = {}
        """Those of "flags" and of "engine", as `require` or the lines in the file gave them."""
        self._spans: dict[int, tuple[int, int]] = {}  # of each group's own fields, by position
        self._end = 0  # of the last whole line
        existed = os.path.exists(self.path)
        if resume and not existed and os.path.exists(out):
            raise InputError(
                f"nothing to resume: {out} exists and {self.path} does not, so the last run "
                f"finished or saved no group; leave out --resume to replace {out}"
            )
        with writing(self.path):
            self._file = open(self.path, "a+b")  # noqa: SIM115 (closed by __exit__)
        try:
            self._lock()
            self._load(resume)
            with suppress(FileNotFoundError, PermissionError):  # a new file; a disk without modes
                shutil.copymode(out, self.path)
        except BaseException:
            self._file.close()
            raise

    def __contains__(self, position: object) -> bool:
        return position in self._spans

    def __len__(self) -> int:
        return len(self._spans)

    def __exit__(self, *exception: object) -> None:
        with writing(self.path), self._file:
            if os.fstat(self._file.fileno()).st_size == 0:
                self.discard()

    def require(self, kind: str, settings: Settings) -> None:
        """Refuses to go on if the groups so far were sampled with other settings."""
        if differing := difference(self.settings.setdefault(kind, settings), settings):
            raise InputError(
                f"cannot resume: {self.path} was written with {differing}. "
                "Run the command as it was, or delete that file to start again"
            )

    def append(self, position: int, line: str) -> None:
        note = {"format_version": FORMAT_VERSION, "position": position, **self.settings}
        opening, rest = _opening(note), f"{line[1:]}\n".encode()
        with writing(self.path):
            if self._file.seek(0, os.SEEK_END) > self._end:
                self._file.truncate(self._end)
            self._file.write(opening + rest)
            self._file.flush()
        self._add(position, len(opening), len(rest))

    def lines(self) -> Iterator[str]:
        """The lines of the output, in the order of the prompts."""
        for _, (start, size) in sorted(self._spans.items()):
            self._file.seek(start)
            yield "{" + self._file.read(size - 1).decode()

    def discard(self) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self.path)

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another run is writing {self.path}") from None
        except OSError as error:  # some clusters' file systems have no locks
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                raise

    def _load(self, resume: bool) -> None:
        if self._file.seek(0, os.SEEK_END) and not resume:
            raise InputError(
                f"{self.path} holds the groups of an unfinished run; "
                "add --resume to go on with it, or delete that file to start again"
            )
        self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            if not line.endswith(b"\n") and (
                self._spans or _OPENING.startswith(line[: len(_OPENING)])
            ):
                return  # the run was killed while it wrote this line
            try:
                self._load_line(line)
            except InputError:
                raise
            except (ValueError, LookupError, TypeError):
                raise InputError(
                    f"cannot resume: line {number} of {self.path} is damaged or from another run; "
                    "delete that line, and its group is sampled again"
                ) from None

    def _load_line(self, line: bytes) -> None:
        note = json.loads(line)["partial"]
        if (version := note["format_version"]) != FORMAT_VERSION:
            raise InputError(
                f"cannot resume: {self.path} has format version {version}, "
                f"and this release of rollout-engine reads version {FORMAT_VERSION}"
            )
        settings = {kind: dict(note[kind]) for kind in ("flags", "engine")}
        self.settings = self.settings or settings
        if not line.startswith(opening := _opening(note)) or settings != self.settings:
            raise ValueError("not as this run wrote it")
        self._add(int(note["position"]), len(opening), len(line) - len(opening))

    def _add(self, position: int, opening_size: int, rest_size: int) -> None:
        self._spans[position] = self._end + opening_size, rest_size
        self._end += opening_size + rest_size


def _opening(note: dict[str, Any]) -> bytes:
    return _OPENING + json.dumps(note).encode() + b", "
