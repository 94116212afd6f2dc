"""The `selftest` command."""

import argparse
import json
import sys
import tempfile
import time
from contextlib import closing

from rollout_engine.cli.destination import Destination
from rollout_engine.cli.errors import InputError
from rollout_engine.config import EngineConfig
from rollout_engine.validation import real


def selftest(args: argparse.Namespace) -> int:
    destination = Destination(args.out)
    limit = real("--time-limit", args.time_limit, 0, 86400, above=True)
    built = real("--build-seconds", args.build_seconds, 0, limit)
    start = time.monotonic() - built
    config = EngineConfig(device=args.device, backend=args.backend)
    # These import torch, which takes seconds that a mistyped flag should not.
    from rollout_engine.selftest.plan import plan, processes_for
    from rollout_engine.selftest.report import Report, line
    from rollout_engine.selftest.subject import Subject
    from rollout_engine.selftest.supervisor import Supervisor
    from rollout_engine.worker.backends import choose_backend

    subject = Subject(*choose_backend(config))
    known = plan(subject)
    for part in args.only or ():
        if not any(part in name for name in known):
            raise InputError(f"--only {part!r} is in no check's name: {', '.join(known)}")
    entries = [known[name] for name in known if any(part in name for part in args.only or [""])]
    report = Report(subject, entries, built)

    def write() -> None:
        destination.write([json.dumps(report.as_json(time.monotonic() - start), indent=2)])

    with tempfile.TemporaryDirectory(prefix="rollout_engine", ignore_cleanup_errors=True) as folder:
        supervisor = Supervisor(subject, processes_for(subject), folder)
        try:
            with closing(supervisor.run(entries, limit, time.monotonic() - start)) as outcomes:
                for outcome in outcomes:
                    report.add(outcome)
                    if outcome["status"] != "running":
                        print(line(outcome), file=sys.stderr, flush=True)
                    if destination.is_file:  # so that a run that is killed leaves what it had
                        write()
        finally:
            write()
    print("", *report.summary(), sep="\n", file=sys.stderr)
    return 0 if report.passed else 1
