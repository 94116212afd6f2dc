"""What the self-test's plan is made of: checks and measurements, in stages."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any

from rollout_engine.selftest.subject import Check, Figures, Subject

# It gives its figures a few at a time, so that those before a hang or a fault are kept.
Measurement = Callable[[Subject], Iterator[Figures]]

# An entry's part of the report. Its status is one of UNFINISHED, or "failed", "skipped",
# "passed" for a check, or "measured" for a measurement.
Outcome = dict[str, Any]
UNFINISHED = ("not run", "running", "timed out")


class Stage(Enum):
    """In their order, with their seconds out of nine minutes. Later stages share what one saves."""

    SETUP = "setup", 150
    BITS = "bits", 130
    KERNELS = "kernel speed", 100
    MODELS = "model speed", 100
    TOOLS = "tools", 60

    def __init__(self, label: str, seconds: float) -> None:
        self.label, self.seconds = label, seconds


@dataclass(frozen=True)
class Entry:
    name: str
    stage: Stage
    run: Check | Measurement
    alone: bool = False  # it needs the device to itself
    ends_process: bool = False  # it would change the speed of whatever ran after it

    @property
    def is_measurement(self) -> bool:
        return self.name.startswith("speed/")


class Skipped(Exception):
    """The machine lacks what an entry needs, such as a second GPU."""
