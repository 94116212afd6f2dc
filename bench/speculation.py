"""Speculation beside `speculation="off"`."""

from collections.abc import Callable

from bench.paired import compare, run_cases

AUTO = {mode: {"speculation": mode} for mode in ("off", "auto")}
ALWAYS = {mode: {"speculation": mode} for mode in ("off", "always")}

CASES: dict[str, Callable[[], None]] = {
    "step": lambda: compare("step", AUTO, rounds=4),
    "always": lambda: compare("step", ALWAYS, rounds=2),
    "noise": lambda: compare("tail", AUTO, rounds=30, temperature=5),  # no draft can be right
    "again": lambda: compare("tail", AUTO, rounds=5, warmed=AUTO),
}

if __name__ == "__main__":
    run_cases("bench.speculation", __doc__, CASES)
