"""Side-by-side benchmarks of rollout_engine and its peers: `python -m bench --help`."""

from collections.abc import Iterable
from typing import TypeVar

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANDOM = "random:"  # and then a shape, in place of a checkpoint

_T = TypeVar("_T")


def in_turns(items: Iterable[_T], round_index: int) -> list[_T]:
    """Reversed in odd rounds, so that the machine's drift favours none."""
    return list(items)[:: -1 if round_index % 2 else 1]
