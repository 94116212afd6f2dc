"""Every measurement of one benchmark run, and its JSON file."""

import json
import re
from dataclasses import asdict, astuple, dataclass, field
from pathlib import Path

from bench.roofline import Limits, ModelShape

FORMAT_VERSION = 2  # version 1 lacks the int8 rate


@dataclass(frozen=True)
class Run:
    """One repeat of one workload on one engine."""

    engine: str
    workload: str
    repeat: int
    seconds: float
    peak_mib: float  # of a process that has run this workload only
    prompt_lengths: list[int]
    lengths: list[list[int]]  # generated tokens, by prompt and rollout
    finish_times: list[float]  # seconds from the start, ascending

    @property
    def throughput(self) -> float:
        return sum(map(sum, self.lengths)) / self.seconds


@dataclass
class Results:
    date: str
    model: str
    shape: ModelShape
    hardware: dict[str, str]
    threads: int
    repeats: int
    workloads: dict[str, str] = field(default_factory=dict)  # name: description
    versions: dict[str, dict[str, str]] = field(default_factory=dict)  # by engine
    logprob_errors: dict[str, float] = field(default_factory=dict)  # by engine, on the warm-up
    probes: list[Limits] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)

    @property
    def limits(self) -> Limits:
        """Noise only ever slows a probe, so the best of them is nearest the truth."""
        return Limits(*map(max, zip(*map(astuple, self.probes), strict=True)))

    def save(self, path: Path) -> None:
        text = json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=1)
        text = re.sub(r"\[\n[\d\s.,]+\]", lambda numbers: "".join(numbers[0].split()), text)
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(path.name + ".partial")
        partial.write_text(text + "\n")
        partial.replace(path)  # an interruption leaves the previous save whole

    @classmethod
    def load(cls, path: Path) -> "Results":
        data = json.loads(path.read_text())
        if not isinstance(data, dict) or data.pop("format_version", None) not in (
            1,
            FORMAT_VERSION,
        ):
            raise ValueError(
                f"{path} does not hold results of format version 1 or {FORMAT_VERSION}"
            )
        data["shape"] = ModelShape(**data["shape"])
        data["probes"] = [Limits(**probe) for probe in data["probes"]]
        data["runs"] = [Run(**run) for run in data["runs"]]
        return cls(**data)
