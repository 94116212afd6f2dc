"""Tells prompts and requests apart by their pictures, which no token shows."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor


def with_digests(value: Any) -> Any:
    """A copy with a digest in place of each picture, clip or file, however deep it lies.

    Its `repr` is short and the same in every process, where that of a PIL image has an address.
    """
    if isinstance(value, Mapping):
        return {key: with_digests(item) for key, item in value.items()}
    if isinstance(value, list | tuple) or getattr(value, "dtype", None) == np.object_:
        return [with_digests(item) for item in value]
    if isinstance(value, bytes):
        return _digest(value)
    if hasattr(value, "getpalette"):  # Pillow need not be installed
        return _digest(value.tobytes(), value.mode, value.size, value.getpalette())
    if isinstance(value, Tensor):
        value = (value.float() if value.is_floating_point() else value).numpy(force=True)
    if isinstance(value, np.ndarray):
        return _digest(np.ascontiguousarray(value).data, value.dtype.name, value.shape)
    return value


def _digest(content: bytes | memoryview, *layout: object) -> str:
    digest = hashlib.sha256(repr(layout).encode())
    digest.update(content)
    return digest.hexdigest()
