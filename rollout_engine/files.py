"""Replaces a file whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacement(target: Path) -> Iterator[BinaryIO]:
    with scratch_beside(target) as scratch:
        with scratch.open("xb") as file:
            with suppress(FileNotFoundError, PermissionError):  # a new file; a disk without modes
                shutil.copymode(target, scratch)
            yield file
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(target)


@contextmanager
def scratch_beside(target: Path) -> Iterator[Path]:
    scratch = target.with_name(f".rollout-engine-{secrets.token_hex(8)}.tmp")
    try:
        yield scratch
    finally:
        scratch.unlink(missing_ok=True)
