"""The results as Markdown that also reads well in a terminal."""

from collections.abc import Callable, Sequence

from bench.engines import GPU_PEERS, LABELS, OURS, OURS_IN_INT8
from bench.results import Results
from bench.summary import Summary, lead, summarise

BATCH_INVARIANT = {OURS, *(name for name, (_, mode) in GPU_PEERS.items() if mode == "invariant")}
COLUMNS: dict[str, Callable[[Summary], str]] = {
    "engine": lambda s: LABELS[s.engine],
    "runs": lambda s: str(s.repeats),
    "tok/s": lambda s: f"{s.throughput:,.0f}",
    "range": lambda s: f"{s.slowest:,.0f}-{s.fastest:,.0f}",
    "limit": lambda s: f"{s.limit:,.0f}",
    "share": lambda s: f"{s.share_of_limit:.0%}",
    "p50 s": lambda s: f"{s.p50:.1f}",
    "p90 s": lambda s: f"{s.p90:.1f}",
    "p99 s": lambda s: f"{s.p99:.1f}",
    "tail s": lambda s: f"{s.tail_time:.1f}",
    "peak MiB": lambda s: f"{s.peak_mib:,.0f}",
}


def headline(results: Results) -> str:
    limits = results.limits
    where = results.hardware.get("gpu") or f"{results.threads} threads of {results.hardware['cpu']}"
    integers = f", {limits.int8_gops:.0f} GOP/s in int8" if limits.int8_gops else ""
    return (
        f"{results.model}, {where} "
        f"({limits.gflops:.0f} GFLOP/s{integers} and {limits.gb_per_second:.0f} GB/s measured)"
    )


def render(results: Results) -> str:
    blocks = [headline(results)]
    for workload, description in results.workloads.items():
        summaries = summarise(results, workload)
        rows = [[cell(summary) for cell in COLUMNS.values()] for summary in summaries]
        blocks += [f"`{workload}`: {description}", _table(list(COLUMNS), rows)]
        for ours in (OURS, OURS_IN_INT8):
            if ahead := lead(summaries, ours):
                best = f"the best peer, {LABELS[ahead[1]]}"
                blocks.append(f"{LABELS[ours]} runs at {ahead[0]:.2f}x {best}.")
        if ahead := lead([s for s in summaries if s.engine in BATCH_INVARIANT]):
            best = f"the best batch-invariant peer, {LABELS[ahead[1]]}"
            blocks.append(f"{OURS} runs at {ahead[0]:.2f}x {best}.")
    errors = [[LABELS[engine], f"{error:.1e}"] for engine, error in results.logprob_errors.items()]
    blocks += [
        "Log-probabilities of the warm-up, against a plain fp32 forward pass:",
        _table(["engine", "largest error"], errors),
    ]
    return "\n\n".join(blocks)


def _table(header: list[str], rows: Sequence[list[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(header, *rows, strict=True))
    rule = ["-" * first, *(":".rjust(width, "-") for width in widths)]
    lines = ([r[0].ljust(first), *map(str.rjust, r[1:], widths)] for r in (header, rule, *rows))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
