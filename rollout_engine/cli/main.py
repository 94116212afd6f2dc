"""Run a command, and turn whatever goes wrong into one line and an exit code."""

import argparse
import json
import sys
import warnings
from collections.abc import Callable, Sequence

import rollout_engine
from rollout_engine.cli.arguments import build_parser
from rollout_engine.cli.destination import Destination
from rollout_engine.cli.generate import generate
from rollout_engine.cli.hogwild import hogwild
from rollout_engine.cli.render import harmless
from rollout_engine.cli.selftest import selftest
from rollout_engine.cli.serve import serve
from rollout_engine.errors import RolloutEngineError

# What a shell reports for a program ended by SIGINT and by SIGPIPE.
INTERRUPTED, PIPE_CLOSED = 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    try:
        args = build_parser().parse_args(argv)
    except SystemExit as stop:  # how argparse ends after --help or a usage error
        return int(stop.code or 0)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return COMMANDS[args.command](args) or 0
    except KeyboardInterrupt:
        print("rollout-engine: interrupted", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:
        return PIPE_CLOSED
    except Exception as error:
        if args.traceback:
            raise
        print(
            "rollout-engine: error:", harmless(" ".join(_explain(error).split())), file=sys.stderr
        )
        return 1


def info(args: argparse.Namespace) -> None:
    facts = rollout_engine.system_info()
    width = max(map(len, facts))
    table = (f"{name:<{width}}  {value}" for name, value in facts.items())
    Destination(None).write([json.dumps(facts, indent=2)] if args.json else table)


COMMANDS: dict[str, Callable[[argparse.Namespace], int | None]] = {
    "generate": generate,
    "hogwild": hogwild,
    "info": info,
    "selftest": selftest,
    "serve": serve,
}


def _show_warning(message: Warning | str, *source: object, **more: object) -> None:
    print("rollout-engine: warning:", harmless(str(message)), file=sys.stderr)


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, RolloutEngineError | OSError):
        return str(error)
    return f"{type(error).__name__}: {error} (--traceback shows where)"
