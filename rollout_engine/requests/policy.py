"""What a result records of the weights that produced it."""

from typing import NamedTuple


class Policy(NamedTuple):
    version: int
    dtype: str
    kv_dtype: str
    auto_dtype: bool
