"""From repeats to the figures that the table and the plot show."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median

from bench.engines import LABELS, OURS, OURS_IN_INT8, QUANTISED
from bench.results import Results, Run
from bench.roofline import least_seconds


@dataclass(frozen=True)
class Summary:
    """One engine on one workload: medians over its repeats, and the highest memory."""

    engine: str
    repeats: int
    throughput: float
    slowest: float
    fastest: float
    limit: float  # tokens a second at the roofline, for the lengths that this engine produced
    share_of_limit: float
    p50: float
    p90: float
    p99: float
    tail_time: float
    peak_mib: float


def percentile(finish_times: Sequence[float], percent: int) -> float:
    """The first moment at which `percent` of the rollouts had finished."""
    return sorted(finish_times)[math.ceil(len(finish_times) * percent / 100) - 1]


def tail_time(finish_times: Sequence[float]) -> float:
    """From 90% of the rollouts finished to all of them."""
    return max(finish_times) - percentile(finish_times, 90)


def summarise(results: Results, workload: str) -> list[Summary]:
    """The engines that ran the workload, ours first."""
    runs = [run for run in results.runs if run.workload == workload]
    by_engine = ([run for run in runs if run.engine == engine] for engine in LABELS)
    return [_summary(results, repeats) for repeats in by_engine if repeats]


def lead(summaries: Sequence[Summary], engine: str = OURS) -> tuple[float, str] | None:
    """The throughput of one of ours over the best peer's, and that peer, if both sides ran.

    The lossless engine meets the lossless peers, and the int8 engine meets them all.
    """
    speeds = {summary.engine: summary.throughput for summary in summaries}
    left_out = (OURS, *QUANTISED) if engine == OURS else (OURS, OURS_IN_INT8)
    peers = {name: speed for name, speed in speeds.items() if name not in left_out}
    if (ours := speeds.get(engine)) is None or not peers:
        return None
    best = max(peers, key=peers.__getitem__)
    return ours / peers[best], best


def _summary(results: Results, runs: Sequence[Run]) -> Summary:
    speeds = [run.throughput for run in runs]
    least = partial(
        least_seconds, results.shape, results.limits, in_int8=runs[0].engine in QUANTISED
    )
    shares = [least(run.prompt_lengths, run.lengths) / run.seconds for run in runs]
    return Summary(
        engine=runs[0].engine,
        repeats=len(runs),
        throughput=median(speeds),
        slowest=min(speeds),
        fastest=max(speeds),
        limit=median(speed / share for speed, share in zip(speeds, shares, strict=True)),
        share_of_limit=median(shares),
        p50=median(percentile(run.finish_times, 50) for run in runs),
        p90=median(percentile(run.finish_times, 90) for run in runs),
        p99=median(percentile(run.finish_times, 99) for run in runs),
        tail_time=median(tail_time(run.finish_times) for run in runs),
        peak_mib=max(run.peak_mib for run in runs),
    )
