"""`rollout-engine generate`: check everything cheap first, then load the model and sample."""

import argparse
import secrets
import sys
from collections.abc import Callable, Container, Iterator
from contextlib import closing, contextmanager, redirect_stdout
from dataclasses import fields, replace

from rollout_engine.cli.arguments import ENGINE, PROCESSOR, SAMPLING, given
from rollout_engine.cli.chats import ChatFlags
from rollout_engine.cli.destination import Destination
from rollout_engine.cli.engines import open_engine
from rollout_engine.cli.errors import InputError
from rollout_engine.cli.partial_file import PartialFile
from rollout_engine.cli.progress import ProgressBar, Summary
from rollout_engine.cli.prompt_files import read_prompts
from rollout_engine.cli.records import Entry, flag_entry
from rollout_engine.cli.render import harmless, json_line, text_block
from rollout_engine.cli.run_settings import engine_settings, flag_settings
from rollout_engine.cli.sampling_run import SamplingRun
from rollout_engine.config import FRESH_SEED_BITS, EngineConfig, SamplingParams


def generate(args: argparse.Namespace) -> None:
    EngineConfig(**given(args, ENGINE))  # both validate on construction
    params = SamplingParams(**given(args, SAMPLING))
    destination = Destination(args.out, protect=args.prompts)
    _check_combinations(args, destination)
    command = _Command(args, params)
    if destination.is_file:
        command.write_file(destination)
    else:
        command.write_stream(destination)
    if not args.quiet:
        print(command.summary, file=sys.stderr)


def _check_combinations(args: argparse.Namespace, destination: Destination) -> None:
    if args.resume and not destination.is_file:
        raise InputError("--resume needs --out FILE, since it goes on from FILE.partial")
    for flag, value in ("--column", args.column), ("--image-column", args.image_column):
        if value is not None and args.prompts is None:
            raise InputError(f"{flag} goes with --prompts FILE, not with --prompt")
    for name in ("top_logprobs", "sampling_mask", "entropy"):
        if args.format == "text" and getattr(args, name):
            flag = "--" + name.replace("_", "-")
            raise InputError(f"--format text does not show {flag}; leave out one of them")


def _entries(args: argparse.Namespace) -> list[Entry]:
    if args.prompts is None:
        return [flag_entry(args.prompt)]
    return read_prompts(
        args.prompts,
        column=args.column,
        plain=args.plain,
        image_column=args.image_column,
        only_marked=bool(args.language_model_only),
    )


class _Command:
    def __init__(self, args: argparse.Namespace, params: SamplingParams) -> None:
        self._args, self._params = args, params
        self._entries = _entries(args)
        flags = ChatFlags(**{field.name: getattr(args, field.name) for field in fields(ChatFlags)})
        self._prompts = [flags.apply(entry) for entry in self._entries]
        self._show: Callable[[str], str] = text_block if args.format == "text" else str
        self.summary = Summary()

    def write_file(self, destination: Destination) -> None:
        args = self._args
        with PartialFile(args.out, args.resume) as partial:
            self._choose_seed(partial.settings.get("flags", {}).get("--seed"))
            partial.require("flags", flag_settings(self._params, args.hf_overrides, self._entries))
            self.summary.resumed = len(partial)
            with self._open_run() as run:
                partial.require("engine", engine_settings(run.engine, args.model, run.token_digest))
                with _telling_what_is_saved(partial, len(self._entries)):
                    with closing(ProgressBar()) as bar:
                        for position, line in self._lines(run, partial, bar):
                            partial.append(position, line)
                    destination.write(map(self._show, partial.lines()))
                    partial.discard()

    def write_stream(self, destination: Destination) -> None:
        """A group is written as soon as all before it have been."""
        self._choose_seed(None)
        early: dict[int, str] = {}
        written = 0
        with destination.open() as write, self._open_run() as run, closing(ProgressBar()) as bar:
            for position, line in self._lines(run, (), bar):
                early[position] = line
                while written in early:
                    bar.make_room()
                    write(self._show(early.pop(written)))
                    written += 1

    def _choose_seed(self, of_earlier_run: str | None) -> None:
        if self._params.seed is None:
            seed = int(of_earlier_run) if of_earlier_run else secrets.randbits(FRESH_SEED_BITS)
            self._params = replace(self._params, seed=seed)

    @contextmanager
    def _open_run(self) -> Iterator[SamplingRun]:
        args, places = self._args, [entry.place for entry in self._entries]
        keywords = given(args, SAMPLING | PROCESSOR) | {"seed": self._params.seed}
        with (
            redirect_stdout(sys.stderr),  # a library's stray print must not land among the results
            open_engine(args.model, given(args, ENGINE), args.hf_overrides) as engine,
        ):
            yield SamplingRun(engine, self._prompts, places, keywords)

    def _lines(
        self, run: SamplingRun, finished: Container[int], bar: ProgressBar
    ) -> Iterator[tuple[int, str]]:
        self.summary.start()
        for position, group in run.groups(finished, None if self._args.quiet else bar.update):
            self.summary.add(group)
            yield position, json_line(self._entries[position], group)


@contextmanager
def _telling_what_is_saved(partial: PartialFile, total: int) -> Iterator[None]:
    try:
        yield
    except BaseException:
        if len(partial):
            saved = f"{len(partial):,} of {total:,} groups are saved in {harmless(partial.path)}"
            print(f"rollout-engine: {saved}; add --resume to go on", file=sys.stderr)
        raise
