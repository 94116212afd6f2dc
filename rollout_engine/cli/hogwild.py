"""`rollout-engine hogwild`: one episode, with its workers side by side as they write."""

import argparse
import os
import shutil
import sys
import textwrap
import time
from contextlib import redirect_stdout, suppress
from itertools import zip_longest

import rollout_engine
from rollout_engine.cli.arguments import ENGINE, EPISODE_SAMPLING, HOGWILD, given
from rollout_engine.cli.chats import ChatFlags
from rollout_engine.cli.destination import Destination
from rollout_engine.cli.engines import open_engine
from rollout_engine.cli.errors import InputError
from rollout_engine.cli.records import flag_entry
from rollout_engine.cli.render import harmless
from rollout_engine.errors import PromptError
from rollout_engine.methods.hogwild.options import HogwildOptions

_GUTTER, _NARROWEST = " | ", 16
_REDRAW_SECONDS = 0.05


def hogwild(args: argparse.Namespace) -> None:
    options, hogwild, sampling = (given(args, f) for f in (ENGINE, HOGWILD, EPISODE_SAMPLING))
    rollout_engine.EngineConfig(**options)  # each validates on construction
    rollout_engine.SamplingParams(**sampling)
    HogwildOptions(**hogwild)
    flags = ChatFlags(args.chat, args.system, args.chat_template_kwargs)
    prompt = flags.apply(flag_entry(args.prompt))
    screen = _Screen()
    with (
        redirect_stdout(sys.stderr),  # a library's stray print must not land among the results
        open_engine(args.model, options, args.hf_overrides) as engine,
    ):
        started = time.perf_counter()
        try:
            watch = screen.draw if sys.stderr.isatty() else None
            episode = engine.generate_hogwild(prompt, watch=watch, **hogwild, **sampling)
        except PromptError as error:
            raise InputError(f"--prompt: {error.reason}") from error
        finally:
            screen.erase()
        seconds = time.perf_counter() - started

    lines = side_by_side([worker.text or "" for worker in episode], shutil.get_terminal_size()[0])
    if episode.answer is not None:
        lines += ["", f"answer: {harmless(' '.join(episode.answer.split()))}"]
    Destination(None).write(lines)
    tokens = sum(len(worker.token_ids) for worker in episode)
    rate = f"{tokens / seconds:,.0f} tokens/s"
    print(f"seed {episode.seed}, {tokens:,} tokens in {seconds:.1f} s: {rate}", file=sys.stderr)


def side_by_side(texts: list[str], width: int) -> list[str]:
    """In as many bands as the width requires."""
    across = max(1, min(len(texts), (width + len(_GUTTER)) // (_NARROWEST + len(_GUTTER))))
    size = max(1, (width - len(_GUTTER) * (across - 1)) // across)
    columns = [
        [f"worker {number}"[:size], "-" * size, *_wrapped(text, size)]
        for number, text in enumerate(texts, 1)
    ]
    return [
        _GUTTER.join(cell.ljust(size) for cell in row).rstrip()
        for first in range(0, len(columns), across)
        for row in zip_longest(*columns[first : first + across], fillvalue="")
    ]


def _wrapped(text: str, width: int) -> list[str]:
    lines = harmless(text.strip()).split("\n")
    return [piece for line in lines for piece in textwrap.wrap(line, width) or [""]]


def _size_of_standard_error() -> os.terminal_size:
    with suppress(OSError):
        if all(size := os.get_terminal_size(sys.stderr.fileno())):
            return size
    return shutil.get_terminal_size()


class _Screen:
    """Redraws the newest lines in place, on standard error."""

    def __init__(self) -> None:
        self._lines, self._drawn_at = 0, 0.0

    def draw(self, texts: list[str]) -> None:
        if time.monotonic() - self._drawn_at < _REDRAW_SECONDS:
            return
        width, height = _size_of_standard_error()
        lines = side_by_side(texts, width)
        if len(lines) >= height:
            lines = lines[:2] + lines[len(lines) - max(height - 3, 0) :]
        self.erase()
        # Wide characters must not wrap, or the lines to erase would be miscounted.
        print("\x1b[?7l" + "\n".join(lines) + "\x1b[?7h", file=sys.stderr, flush=True)
        self._lines, self._drawn_at = len(lines), time.monotonic()

    def erase(self) -> None:
        if self._lines:
            print(f"\x1b[{self._lines}F\x1b[J", end="", file=sys.stderr)
        self._lines = 0
