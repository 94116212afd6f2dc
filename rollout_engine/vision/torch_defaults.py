"""Keeps the caller's settings of torch out of transformers' processors and towers."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rollout_engine.errors import ArgumentError


@contextmanager
def plain_torch(device_type: str) -> Iterator[None]:
    # The default type belongs to all threads, so it cannot be changed for a moment.
    if (dtype := torch.get_default_dtype()) != torch.float32:
        raise ArgumentError(
            f"torch's default dtype is {dtype}, to which transformers would round its constants "
            "for images and video; set it back to float32"
        )
    with torch.device("cpu"), torch.autocast(device_type, enabled=False):
        yield
