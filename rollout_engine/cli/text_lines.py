"""Decode a text file into numbered lines, however it was saved."""

import codecs
import io
import re
from collections.abc import Iterator
from typing import BinaryIO

from rollout_engine.cli.errors import InputError
from rollout_engine.cli.records import SURROGATE

MAX_LINE_CHARS = 100_000_000

Line = tuple[int, str]

_MARKS = (  # UTF-32 first: its little-endian mark starts with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = re.compile(r"[\x00-\x08\ufffd]")


def read_lines(file: BinaryIO, head: bytes) -> Iterator[Line]:
    """The lines that are not blank, without their endings. `head` is the file's first bytes."""
    encoding = _encoding(head)
    # Bad bytes become surrogates, so they are found on their own line and not a buffer ahead.
    errors = "surrogateescape" if encoding == "utf-8" else "surrogatepass"
    with io.TextIOWrapper(file, encoding, errors) as text:
        number = 1
        try:
            while line := text.readline(MAX_LINE_CHARS + 1):
                if len(line) > MAX_LINE_CHARS and not line.endswith("\n"):
                    raise InputError(f"line {number}: over {MAX_LINE_CHARS:,} characters long")
                if "\0" in line:
                    raise InputError(f"line {number}: has a NUL byte, so this is not text")
                if SURROGATE.search(line):
                    raise InputError(
                        f"line {number}: not {encoding.upper()} text; save the file as UTF-8"
                    )
                # Joined files have byte-order marks in the middle; DOS tools end with Ctrl-Z.
                line = line.lstrip("\ufeff").rstrip("\n\x1a")
                if line.strip():
                    yield number, line
                number += 1
        except UnicodeDecodeError:
            raise InputError(f"line {number}: broken {encoding.upper()} text") from None


def _encoding(head: bytes) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if b"\0" not in head:
        return "utf-8"
    # UTF-16 with no mark, or binary. Read in the right byte order, text has line ends or ASCII.
    readings = {name: _decode(head, name) for name in ("utf-16-le", "utf-16-be")}
    name = max(readings, key=lambda name: (readings[name].count("\n"), _ascii(readings[name])))
    text = readings[name]
    other_script = "\n" in text and _NOT_TEXT.search(_decode(head.replace(b"\0", b""), "utf-8"))
    if not _NOT_TEXT.search(text) and (other_script or 2 * _ascii(text) >= len(text)):
        return name
    return "utf-8"  # which refuses the line with the NUL


def _decode(head: bytes, encoding: str) -> str:
    return codecs.getincrementaldecoder(encoding)("replace").decode(head)  # may end mid-character


def _ascii(text: str) -> int:
    return sum(map(str.isascii, text))
