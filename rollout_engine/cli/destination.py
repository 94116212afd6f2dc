"""Where results go: standard output, a stream, or a file that is replaced whole."""

import errno
import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from rollout_engine.cli.errors import InputError, writing
from rollout_engine.files import replacement, scratch_beside

_DESCRIPTORS = ("/dev/stderr", "/dev/fd/", "/proc/self/fd/")


class Destination:
    """Checked when made, untouched until `write`: a run that dies early leaves nothing behind."""

    def __init__(self, path: str | None, protect: str | None = None) -> None:
        self._path = None if path in ("-", "/dev/stdout") else path
        self._name = self._path or "standard output"
        self._is_stream = False
        if self._path is not None:
            with writing(self._path):
                self._check(self._path, protect)

    @property
    def is_file(self) -> bool:
        """Then each `write` replaces the last."""
        return self._path is not None and not self._is_stream

    def write(self, lines: Iterable[str]) -> None:
        with writing(self._name), self._open() as file:
            file.writelines(f"{line}\n".encode() for line in lines)

    @contextmanager
    def open(self) -> Iterator[Callable[[str], None]]:
        """Gives a function that writes a line to a stream at once."""

        def write(line: str) -> None:
            with writing(self._name):
                file.write(f"{line}\n".encode())
                file.flush()

        with ExitStack() as stack:
            with writing(self._name):
                file = stack.enter_context(self._open())
            yield write

    def _check(self, path: str, protect: str | None) -> None:
        if os.path.isdir(path) or not os.path.basename(path):
            raise InputError(f"--out needs a file name, not the folder {path!r}")
        with suppress(FileNotFoundError):
            status = os.stat(path)
            if not os.access(path, os.W_OK):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
            is_file = stat.S_ISREG(status.st_mode)
            self._is_stream = not is_file or path.startswith(_DESCRIPTORS)
            if is_file and protect is not None and _is_same(status, protect):
                raise InputError(f"--out {path} is the prompt file; choose another name")
        if not self._is_stream:
            with scratch_beside(Path(os.path.realpath(path))) as probe:
                probe.touch()

    @contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        if self._path is None:
            yield from _standard_output()
        elif self._is_stream:
            with open(self._path, "ab") as file:
                yield file
        else:
            with replacement(Path(os.path.realpath(self._path))) as file:
                yield file


def _is_same(status: os.stat_result, source: str) -> bool:
    try:
        return os.path.samestat(status, os.stat(0 if source == "-" else source))
    except OSError:  # the reader reports a missing prompt file
        return False


def _standard_output() -> Iterator[BinaryIO]:
    try:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
    except Exception:
        try:
            sys.stdout.buffer.flush()
        except OSError:
            # Python flushes again at exit, and would complain a second time.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), sys.stdout.fileno())
        raise
