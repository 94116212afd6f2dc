"""The speeds that the CUDA back end aims at on an H100, each beside what was measured."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rollout_engine.selftest.entries import Outcome


@dataclass(frozen=True)
class Goal:
    claim: str
    entry: str  # followed by a model's name
    figure: str  # a number, or numbers by case
    target: float
    at_most: bool = False


GOALS = (
    Goal("products over cuBLAS, without the tree", "speed/products/", "without_tree", 0.9),
    Goal("products over cuBLAS, with the tree", "speed/products/", "with_tree", 0.8),
    Goal("prefill attention over torch's fastest", "speed/attention/", "prefill_over_torch", 0.8),
    Goal("decode's share of the memory limit", "speed/model/", "decode_share_of_memory_limit", 0.8),
    Goal("shared over unshared decode attention", "speed/attention/", "shared_over_unshared", 2),
    Goal("first run, cold seconds", "speed/first-run/", "cold_seconds", 60, at_most=True),
    Goal("first run, warm seconds", "speed/first-run/", "warm_seconds", 1, at_most=True),
)


def compare(
    outcomes: Mapping[str, Outcome], models: Sequence[str], on_gpu: bool
) -> list[dict[str, Any]]:
    """The worst case of each goal. `met` is None without a GPU, or while cases are missing."""
    rows = []
    for goal in GOALS:
        for model in models:
            if not (outcome := outcomes.get(goal.entry + model)):
                continue
            figure = outcome.get("figures", {}).get(goal.figure, {})
            cases = figure if isinstance(figure, dict) else {"": figure}
            sign = -1 if goal.at_most else 1
            missed = [case for case, value in cases.items() if sign * value < sign * goal.target]
            worst = min(cases, key=lambda case: sign * cases[case], default=None)
            is_known = on_gpu and cases and (missed or outcome["status"] == "measured")
            rows.append(
                {
                    "claim": goal.claim,
                    "model": model,
                    "at_most" if goal.at_most else "at_least": goal.target,
                    "worst": cases.get(worst),
                    "worst_case": worst or None,
                    "met": not missed if is_known else None,
                    "cases_missed": len(missed),
                    "by_case": cases if worst else {},
                }
            )
    return rows


def table(rows: Iterable[dict[str, Any]]) -> Iterable[str]:
    for row in rows:
        verdict = {True: "met", False: "missed", None: "-"}[row["met"]]
        worst = "none" if row["worst"] is None else f"{row['worst']:.2f}"
        target = f">= {row['at_least']}" if "at_least" in row else f"<= {row['at_most']}"
        cases = f"{row['cases_missed']} of {len(row['by_case'])} miss, worst: {row['worst_case']}"
        line = f"{verdict:<8}{row['claim']:<40}{row['model']:<14}{worst:>6}  {target:<8}"
        yield (line + cases * bool(row["by_case"])).rstrip()
