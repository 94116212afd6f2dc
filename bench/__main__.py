"""Times rollout_engine beside its peers. It sets up the CPU's where they are missing. On a GPU, it
uses vLLM and SGLang where you have installed them."""

import argparse
import datetime
import os
import shutil
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from bench import MODEL, RANDOM, gpu_share, machine, peers, plot, report
from bench.engines import (
    ANY_DEVICE,
    GPU_PEERS,
    LABELS,
    OURS,
    OURS_IN_INT8,
    set_up_on_cpu,
    set_up_on_gpu,
    without_missing,
)
from bench.harness import Harness
from bench.results import Results
from bench.workloads import WORKLOADS
from rollout_engine import EngineConfig
from rollout_engine.host import usable_cores

Cap = tuple[frozenset[str], int]  # an engine, a workload or both, and the most repeats they get
# Minutes a run, and far from the best engine.
DEFAULT_CAPS = [
    "transformers=1",
    "llamacpp:step=1",
    "llamacpp-q8_0:step=1",
    "transformers-bf16:wide=1",
]
GPU_MODEL = f"{RANDOM}qwen3-1.7b"
GPU_PACKAGES = list(dict.fromkeys(package for package, _ in GPU_PEERS.values()))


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


def interpreter(text: str) -> Path:
    if (found := shutil.which(os.path.expanduser(text))) is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a program")
    return Path(found).absolute()  # following a link would leave its virtual environment


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("--device", default="cpu", help="cpu, cuda or cuda:N (default: %(default)s)")
    add("--model", help=f"a hub name, a folder or {RANDOM}SHAPE ({MODEL}; on a GPU, {GPU_MODEL})")
    for flag, names in (("--engines", list(LABELS)), ("--workloads", list(WORKLOADS))):
        add(flag, nargs="+", choices=names, metavar="NAME", help=", ".join(names))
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
    for package in GPU_PACKAGES:
        add(
            f"--{package}-python",
            type=interpreter,
            default=sys.executable,
            metavar="PYTHON",
            help=f"an interpreter that has {LABELS[package]} (default: this one)",
        )
    add("--setup-only", action="store_true", help="fill the cache and stop")
    add("--redraw", type=Path, metavar="JSON", help="print and plot saved results; run nothing")
    args = parser.parse_args(argv)
    on_cpu = args.device == "cpu"
    args.model = args.model or (MODEL if on_cpu else GPU_MODEL)
    random = args.model.startswith(RANDOM)
    if not on_cpu:
        engines = [*ANY_DEVICE, *GPU_PEERS]
    elif random:
        engines = [*ANY_DEVICE, OURS_IN_INT8]
    else:
        engines = [OURS, *(name for name in LABELS if name not in ANY_DEVICE | GPU_PEERS)]
    args.engines = args.engines or engines
    suits = {"step": not random, "wide": random and not on_cpu}
    args.workloads = args.workloads or [name for name in WORKLOADS if suits.get(name, True)]
    return args


def benchmark(args: argparse.Namespace, stack: ExitStack) -> Results | None:
    os.environ.update(peers.NO_TELEMETRY)
    # After that, since the hub reads it on import.
    from bench.checkpoint import Checkpoint
    from bench.random_weights import RandomCheckpoint
    from rollout_engine.worker.backends import choose_backend

    _, device = choose_backend(EngineConfig(device=args.device))
    for name in args.engines:
        if name not in ANY_DEVICE and (name in GPU_PEERS) == (device == "cpu"):
            raise peers.BenchError(
                f"{name} runs only on {'a GPU' if device == 'cpu' else 'the CPU'}"
            )
    pythons = {package: getattr(args, f"{package}_python") for package in GPU_PACKAGES}
    engines = without_missing(args.engines, pythons)
    if not engines:
        raise peers.BenchError("none of --engines is installed")
    random = args.model.startswith(RANDOM)
    checkpoint = RandomCheckpoint(args.model, device) if random else Checkpoint(args.model)
    cache, shape, hardware = args.cache.resolve(), checkpoint.shape, machine.describe(device)
    if device == "cpu":
        setups = {name: set_up_on_cpu(name, cache, checkpoint.folder) for name in engines}
    else:
        folders = dict.fromkeys(engines, checkpoint.folder)
        if from_disk := GPU_PEERS.keys() & engines:
            folders |= dict.fromkeys(from_disk, stack.enter_context(checkpoint.on_disk(cache)))
        parameters = checkpoint.parameters  # first, since it may put the model on the GPU
        share = gpu_share.GpuShare.of(gpu_share.free_bytes(device), parameters, shape)
        setups = {e: set_up_on_gpu(e, pythons, folders[e], device, share) for e in engines}
        shape = replace(shape, weight_bytes=2, kv_bytes=2)
        hardware["kv_cache_tokens"] = str(share.cache_tokens)
    if args.setup_only:
        return None
    results = Results(
        date=datetime.date.today().isoformat(),
        model=checkpoint.name,
        shape=shape,
        hardware=hardware,
        threads=args.threads,
        repeats=args.repeats,
    )
    harness = Harness(checkpoint, setups, results, args.out, device)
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
        with ExitStack() as stack:
            results = Results.load(args.redraw) if args.redraw else benchmark(args, stack)
    except (peers.BenchError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    if results is not None:
        print(report.render(results))
        plot.draw(results, args.plot)
        print(f"results: {args.redraw or args.out}\nplot: {args.plot}", file=sys.stderr)


if __name__ == "__main__":
    main()
