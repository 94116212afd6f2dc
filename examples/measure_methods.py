"""The GRPO example up to a held-out reward: with transformers, then with one more method each time.

Runs whose logs are complete are kept, so it can be stopped and started again. It uses bench/, so
run it from the repository's root:

PYTHONPATH=. python examples/measure_methods.py
"""

import argparse
import subprocess
import sys
from pathlib import Path
from statistics import mean

from matplotlib.figure import Figure
from plot_curves import Run, read

from bench.peers import ROOT
from bench.plot import FAINT, OUR_COLOUR, PEER_COLOUR

REWARD = 0.5
ADDED = {
    "drafts": "",  # the engine's default
    "lenience": "--lenience 1.65",
    "pruning": "--prune head",
    "partial": "--oversample 2",
    "fp8": "--fp8",
}
RUNS = {"transformers": "--transformers", "plain": "--no-drafts"}
RUNS |= {name: " ".join([*ADDED.values()][: i + 1]) for i, name in enumerate(ADDED)}


def seconds(run: Run, *parts: str) -> float:
    return float(sum(record.get(f"{part}_seconds", 0) for record in run for part in parts))


def label(name: str) -> str:
    return f"+ {name}" if name in ADDED else name


def outcome(run: Run) -> str:
    return f"{run[-1]['step']} steps" + ("" if run[-1]["reward"] >= REWARD else ", not reached")


def table(runs: dict[str, Run]) -> str:
    lines = [
        "| run | steps | held-out reward | mean length | rollout s a step | speed-up | total s |",
        "|---|--:|--:|--:|--:|--:|--:|",
    ]
    per_step = {name: seconds(run, "rollout") / run[-1]["step"] for name, run in runs.items()}
    for name, run in runs.items():
        total = seconds(run, "rollout", "training", "update")
        length = mean(record["mean_length"] for record in run if record["kind"] == "step")
        lines.append(
            f"| {label(name)} | {run[-1]['step']} | {run[-1]['reward']:.2f} | {length:.0f} "
            f"| {per_step[name]:.2f} | {next(iter(per_step.values())) / per_step[name]:.1f} "
            f"| {total:.0f} |"
        )
    return "\n".join(lines)


def draw(runs: dict[str, Run], path: Path) -> None:
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    times, curves = figure.subplots(1, 2, width_ratios=(3, 2))
    names = [f"{label(name)} ({outcome(run)})" for name, run in runs.items()]
    rollout = [seconds(run, "rollout") for run in runs.values()]
    rest = [seconds(run, "training", "update") for run in runs.values()]
    times.barh(names, rollout, color=OUR_COLOUR, label="rollouts")
    bars = times.barh(names, rest, left=rollout, color=PEER_COLOUR, label="training and updates")
    times.bar_label(bars, [f"{a + b:.0f}" for a, b in zip(rollout, rest, strict=True)], padding=3)
    times.invert_yaxis()
    times.set(xlabel=f"seconds until the first evaluation with a reward of {REWARD}", xmargin=0.1)
    figure.legend(loc="outside upper left", ncols=2, frameon=False)
    for name, run in runs.items():
        points = [record for record in run if record["kind"] == "evaluation"]
        columns = ([point[key] for point in points] for key in ("step", "reward", "standard_error"))
        curves.errorbar(*columns, marker=".", capsize=2, label=label(name))
    curves.axhline(REWARD, color=FAINT, linestyle=":", linewidth=1)
    curves.set(xlabel="step", ylabel="held-out reward")
    curves.legend(frameon=False, fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--logs", type=Path, default="build/bench/end-to-end")
    flags = parser.parse_args()
    flags.logs.mkdir(parents=True, exist_ok=True)
    logs = {name: flags.logs / f"{name}.jsonl" for name in RUNS}
    for name in flags.runs:
        if not logs[name].exists():
            unfinished = logs[name].with_suffix(".partial")
            options = [*RUNS[name].split(), f"--until={REWARD}", f"--log={unfinished}"]
            subprocess.run([sys.executable, ROOT / "examples/grpo.py", *options], check=True)
            unfinished.rename(logs[name])
    runs = {name: read(log) for name, log in logs.items() if log.exists()}
    print(table(runs))
    draw(runs, flags.logs.with_suffix(".png"))


if __name__ == "__main__":
    main()
