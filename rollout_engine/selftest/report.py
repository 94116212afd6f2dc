"""The self-test's report."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from rollout_engine.info import system_info
from rollout_engine.selftest import targets
from rollout_engine.selftest.entries import UNFINISHED, Entry, Outcome
from rollout_engine.selftest.sizes import sizes_for
from rollout_engine.selftest.subject import Subject

FORMAT_VERSION = 2


class Report:
    def __init__(self, subject: Subject, entries: Sequence[Entry], build_seconds: float) -> None:
        self._subject, self._entries, self._build_seconds = subject, entries, build_seconds
        self._system = system_info() | {"backend": subject.backend, "device": subject.device}
        self._outcomes: dict[str, Outcome] = {
            entry.name: {"name": entry.name, "stage": entry.stage.label, "status": "not run"}
            for entry in entries
        }

    def add(self, outcome: Outcome) -> None:
        """A second try keeps those figures of the first that it does not replace."""
        earlier = self._outcomes[outcome["name"]].get("figures", {})
        figures = _merged(earlier, outcome.get("figures", {}))
        has_figures = figures or outcome["status"] == "passed"
        self._outcomes[outcome["name"]] = outcome | ({"figures": figures} if has_figures else {})

    @property
    def passed(self) -> bool:
        """Nothing failed, and no check is unfinished. No figure has a say in it."""
        return not self._statuses(True)["failed"] and set(self._statuses(False)) <= {
            "passed",
            "skipped",
        }

    def as_json(self, seconds: float) -> dict[str, Any]:
        outcomes = list(self._outcomes.values())
        return {
            "format_version": FORMAT_VERSION,
            "passed": self.passed,
            "complete": not any(outcome["status"] in UNFINISHED for outcome in outcomes),
            "seconds": round(seconds, 1),
            "build_seconds": self._build_seconds,
            "system": self._system,
            "counts": {"checks": self._statuses(False), "measurements": self._statuses(True)},
            "targets": self._targets(),
            "checks": outcomes,
        }

    def summary(self) -> Iterator[str]:
        """It repeats what went wrong, for a reader who sees only the end of the output."""
        for outcome in self._outcomes.values():
            if outcome["status"] in ("failed", "timed out"):
                yield line(outcome)
        yield from targets.table(self._targets())
        for is_measurement, kind in ((True, "measurements"), (False, "checks")):
            if statuses := self._statuses(is_measurement):
                counts = ", ".join(f"{count} {status}" for status, count in statuses.items())
                yield f"{kind} on {self._subject.device}: {counts}"

    def _statuses(self, is_measurement: bool) -> Counter[str]:
        entries = (entry for entry in self._entries if entry.is_measurement == is_measurement)
        return Counter(self._outcomes[entry.name]["status"] for entry in entries)

    def _targets(self) -> list[dict[str, Any]]:
        subject = self._subject
        models = sizes_for(subject).dense_models if subject.backend == "cuda" else ()
        return targets.compare(self._outcomes, models, subject.on_gpu)


def line(outcome: Outcome) -> str:
    cause = outcome.get("error", "").strip().rpartition("\n")[2][:160]
    return (
        f"{outcome['status']:<10}{outcome['name']:<38}{outcome['seconds']:6.1f} s  {cause}".rstrip()
    )


def _merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {name: _merged(old.get(name), value) for name, value in new.items()}
