"""`rollout-engine generate`: check everything cheap first, then load the model and sample."""

import argparse
import sys
import time
from contextlib import closing, redirect_stdout

import rollout_engine
from rollout_engine.cli.arguments import ENGINE, SAMPLING, given
from rollout_engine.cli.destination import Destination
from rollout_engine.cli.engines import open_engine
from rollout_engine.cli.errors import InputError
from rollout_engine.cli.progress import ProgressBar
from rollout_engine.cli.prompt_files import Entry, read_prompts
from rollout_engine.cli.records import Prompt, to_prompt
from rollout_engine.cli.render import json_line, summary, text_block
from rollout_engine.errors import PromptError


def generate(args: argparse.Namespace) -> None:
    options, keywords = given(args, ENGINE), given(args, SAMPLING)
    rollout_engine.EngineConfig(**options)  # both validate on construction
    rollout_engine.SamplingParams(**keywords)
    destination = Destination(args.out, protect=args.prompts)
    entries = _entries(args)
    prompts = [_as_chat(entry.prompt) if args.chat else entry.prompt for entry in entries]

    with (
        redirect_stdout(sys.stderr),  # a library's stray print must not land among the results
        open_engine(args.model, options) as engine,
        closing(ProgressBar()) as bar,
    ):
        started = time.perf_counter()
        try:
            groups = engine.generate_groups(
                prompts, progress=None if args.quiet else bar.update, **keywords
            )
        except PromptError as error:
            raise InputError(f"{entries[error.index].place}: {error.reason}") from error
        seconds = time.perf_counter() - started

    render = text_block if args.format == "text" else json_line
    destination.write(map(render, (entry.prompt for entry in entries), groups))
    if not args.quiet:
        print(summary(groups, seconds), file=sys.stderr)


def _entries(args: argparse.Namespace) -> list[Entry]:
    if args.prompts is not None:
        return read_prompts(args.prompts, column=args.column, plain=args.plain)
    if args.column is not None:
        raise InputError("--column goes with --prompts FILE, not with --prompt")
    try:
        return [Entry(to_prompt(args.prompt), "--prompt")]
    except InputError as error:
        raise InputError(f"--prompt: {error}") from None


def _as_chat(prompt: Prompt) -> Prompt:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
