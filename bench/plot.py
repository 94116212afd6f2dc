"""The README's figure: a panel of throughput bars for each workload."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from bench.engines import LABELS, OURS, OURS_IN_INT8
from bench.report import headline
from bench.results import Results
from bench.summary import Summary, lead, summarise

OUR_COLOUR, PEER_COLOUR, FAINT = "#1f6feb", "#b6bec8", "#57606a"


def draw(results: Results, path: Path) -> None:
    engines = [engine for engine in LABELS if any(run.engine == engine for run in results.runs)]
    panels = {name: s for name in results.workloads if (s := summarise(results, name))}
    columns = min(len(panels), 2)
    rows = -(-len(panels) // columns)
    layout = ConstrainedLayoutEngine(w_pad=0.12, h_pad=0.1)
    figure = Figure(figsize=(10, 0.9 + rows * (1.0 + 0.3 * len(engines))), layout=layout)
    for index, (name, summaries) in enumerate(panels.items()):
        axes = figure.add_subplot(rows, columns, index + 1)
        _bars(axes, engines, summaries, results.repeats)
        _title(axes, name, results.workloads[name], summaries)
        labels = [LABELS[engine] if index % columns == 0 else "" for engine in engines]
        axes.set_yticks(range(len(engines)), labels)
    figure.suptitle("Generated tokens a second, prefill included", fontweight="bold")
    method = f"Medians of {results.repeats}; whiskers span the repeats."
    figure.supxlabel(f"{headline(results)}. {method}", fontsize=8, color=FAINT)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=150)


def _bars(axes: Axes, engines: list[str], summaries: list[Summary], repeats: int) -> None:
    limit = summaries[0].limit
    right = 1.3 * max(limit, *(summary.fastest for summary in summaries))
    by_engine = {summary.engine: summary for summary in summaries}
    for y, engine in enumerate(engines):
        if (s := by_engine.get(engine)) is None:
            axes.text(0.015 * right, y, "not run", va="center", fontsize=9, color=FAINT)
            continue
        colour = OUR_COLOUR if engine in (OURS, OURS_IN_INT8) else PEER_COLOUR
        axes.barh(y, s.throughput, 0.7, color=colour)
        axes.hlines(y, s.slowest, s.fastest, color="black", linewidth=0.8)
        note = f" ({s.repeats} of {repeats} runs)" if s.repeats < repeats else ""
        label = f"{s.throughput:,.0f}{note}"
        axes.text(s.fastest + 0.015 * right, y, label, va="center", fontsize=9)
    axes.axvline(limit, color=FAINT, linestyle=":", linewidth=1)
    label = f"lossless limit: {limit:,.0f}"
    axes.text(
        limit - 0.015 * right, len(engines) - 0.35, label, ha="right", fontsize=8, color=FAINT
    )
    axes.set(xlim=(0, right), ylim=(len(engines) - 0.2, -0.6), xticks=[])
    axes.tick_params(length=0)
    for side in ("top", "right", "bottom"):
        axes.spines[side].set_visible(False)


def _title(axes: Axes, name: str, description: str, summaries: list[Summary]) -> None:
    ahead = lead(summaries)
    title = f"{name}: {ahead[0]:.2f}x the best peer" if ahead else name
    if in_int8 := lead(summaries, OURS_IN_INT8):
        title += f"; {in_int8[0]:.2f}x in int8"
    axes.set_title(title, loc="left", fontsize=11, fontweight="bold", pad=18)
    axes.annotate(
        description, (0, 1), (0, 5), "axes fraction", "offset points", fontsize=8.5, color=FAINT
    )
