"""Times rollout_engine beside its peers, setting them up first where they are missing."""

import argparse
import datetime
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from bench import MODEL, machine, peers, plot, report
from bench.engines import LABELS, set_up
from bench.harness import Harness
from bench.results import Results
from bench.workloads import WORKLOADS
from rollout_engine.host import usable_cores

Cap = tuple[frozenset[str], int]  # an engine, a workload or both, and the most repeats they get
DEFAULT_CAPS = ["transformers=1", "llamacpp:step=1"]  # minutes a run, and far from the best peer


def parse_cap(text: str) -> Cap:
    names, _, count = text.partition("=")
    selected = frozenset(names.split(":"))
    if not count.isdecimal() or not any(selected <= {e, w} for e in LABELS for w in WORKLOADS):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not ENGINE=N, WORKLOAD=N or ENGINE:WORKLOAD=N"
        )
    return selected, int(count)


def capped(repeats: int, caps: Sequence[Cap], engine: str, workload: str) -> int:
    return min([repeats, *(count for names, count in caps if names <= {engine, workload})])


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("--model", default=MODEL, help="a hub name or a folder")
    for flag, names in (("--engines", list(LABELS)), ("--workloads", list(WORKLOADS))):
        add(flag, nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names))
    add("--repeats", type=positive, default=3, help="default: %(default)s")
    add(
        "--cap",
        nargs="*",
        type=parse_cap,
        default=[parse_cap(cap) for cap in DEFAULT_CAPS],
        metavar="WHAT=N",
        help="fewer repeats for an ENGINE, a WORKLOAD or an ENGINE:WORKLOAD; 0 skips it, and the "
        f"flag alone lifts the default, {' '.join(DEFAULT_CAPS)}",
    )
    add("--threads", type=positive, default=usable_cores(), help="default: %(default)s")
    add("--out", type=Path, default="build/bench/results.json", help="default: %(default)s")
    add("--plot", type=Path, default="build/bench/throughput.png", help="default: %(default)s")
    add("--cache", type=Path, default=peers.default_cache(), help="for peers and converted models")
    add("--setup-only", action="store_true", help="fill the cache and stop")
    add("--redraw", type=Path, metavar="JSON", help="print and plot saved results; run nothing")
    return parser.parse_args(argv)


def benchmark(args: argparse.Namespace) -> Results | None:
    os.environ.update(peers.NO_TELEMETRY)
    from bench.checkpoint import Checkpoint  # after that, since the hub reads it on import

    checkpoint = Checkpoint(args.model)
    setups = {name: set_up(name, args.cache.resolve(), checkpoint.folder) for name in args.engines}
    if args.setup_only:
        return None
    results = Results(
        date=datetime.date.today().isoformat(),
        model=checkpoint.name,
        shape=checkpoint.shape,
        hardware=machine.describe(),
        threads=args.threads,
        repeats=args.repeats,
    )
    harness = Harness(checkpoint, setups, results, args.out)
    for workload in dict.fromkeys(args.workloads):
        repeats = {engine: capped(args.repeats, args.cap, engine, workload) for engine in setups}
        if any(repeats.values()):
            harness.measure(WORKLOADS[workload], repeats)
    if not results.runs:
        raise peers.BenchError("--cap leaves nothing to run")
    return results


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    try:
        results = Results.load(args.redraw) if args.redraw else benchmark(args)
    except (peers.BenchError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    if results is not None:
        print(report.render(results))
        plot.draw(results, args.plot)
        print(f"results: {args.redraw or args.out}\nplot: {args.plot}", file=sys.stderr)


if __name__ == "__main__":
    main()
