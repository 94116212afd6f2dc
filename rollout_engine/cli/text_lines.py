"""Decode a text file into lines."""

import io
import json
import re
from collections.abc import Iterator
from typing import BinaryIO

from rollout_engine.cli.errors import InputError
from rollout_engine.cli.records import SURROGATE

MAX_LINE_CHARS = 100_000_000

# UTF-16 without a byte-order mark, up to its first space or line break.
_FIRST_WORD = re.compile(rb"^(?![\xfe\xff]|\0\0)(?:..)*?(?=[ \r\n]\0|\0[ \r\n])", re.DOTALL)
# UTF-8 with a stray NUL has none of this. The last character of `head` may be cut.
_NOT_UTF8 = re.compile(r"[\x01-\x08\ufffd].|\0[^\0]\0", re.DOTALL)


def read_lines(file: BinaryIO, head: bytes) -> Iterator[str]:
    """Every line, with its ending as "\\n". `head` is the file's first bytes."""
    if _NOT_UTF8.search(head.decode(errors="replace")):
        head = _FIRST_WORD.sub(b"", head)  # detect_encoding needs a mark or ASCII at the start
    encoding = json.detect_encoding(head)
    # Bad bytes become surrogates, so they are found on their own line and not a buffer ahead.
    errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    with io.TextIOWrapper(file, encoding, errors) as text:
        number = 1
        try:
            while line := text.readline(MAX_LINE_CHARS + 1):
                if len(line) > MAX_LINE_CHARS and not line.endswith("\n"):
                    raise InputError(f"line {number}: over {MAX_LINE_CHARS:,} characters long")
                if "\0" in line:
                    raise InputError(f"line {number}: has a NUL byte, so this is not text")
                if SURROGATE.search(line):
                    raise InputError(f"line {number}: not UTF-8 text; save the file as UTF-8")
                # Joined files have byte-order marks in the middle; DOS tools end with Ctrl-Z.
                yield line.lstrip("\ufeff").rstrip("\n\x1a") + "\n"
                number += 1
        except UnicodeDecodeError:
            raise InputError(f"line {number}: broken {encoding.upper()} text") from None
