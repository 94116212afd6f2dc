"""Side-by-side benchmarks of rollout_engine and its peers: `python -m bench --help`."""

import ctypes
from collections.abc import Iterable
from typing import TypeVar

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANDOM = "random:"  # and then a shape, in place of a checkpoint

_T = TypeVar("_T")


def in_turns(items: Iterable[_T], round_index: int) -> list[_T]:
    """Reversed in odd rounds, so that the machine's drift favours none."""
    return list(items)[:: -1 if round_index % 2 else 1]


def keep_freed_memory() -> None:
    """Makes glibc reuse it, as torch does on a GPU.

    Otherwise a padded batch's activations come from the system in every pass. On a virtual machine
    those page faults can take a third of transformers' time, which would flatter us.
    """
    trim_threshold, mmap_max = -1, -4  # from malloc.h
    ctypes.CDLL(None).mallopt(trim_threshold, -1)
    ctypes.CDLL(None).mallopt(mmap_max, 0)
