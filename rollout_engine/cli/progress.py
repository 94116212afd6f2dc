"""The progress bar and the summary, on standard error."""

from __future__ import annotations

import sys
import time
from collections import Counter
from typing import TYPE_CHECKING, Any

from rollout_engine.cli.render import counted

if TYPE_CHECKING:
    from rollout_engine import Group, Progress


class ProgressBar:
    """Appears with the first step, so that a refused prompt leaves only its error on screen."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._started = time.perf_counter()

    def update(self, progress: Progress) -> None:
        if self._bar is None:
            from tqdm import tqdm

            self._bar = tqdm(
                total=progress.total_rollouts,
                bar_format="{l_bar}{bar}| {n}/{total} rollouts [{elapsed}<{remaining}{postfix}]",
                mininterval=0.2 if sys.stderr.isatty() else 30,  # spare log files
                miniters=0,  # tokens advance even while no rollout finishes
                smoothing=0,  # rollouts finish in bursts
                dynamic_ncols=True,
            )
        tokens = progress.generated_tokens
        rate = tokens / (time.perf_counter() - self._started)
        self._bar.set_postfix_str(f"{tokens:,} tokens, {rate:,.0f} tokens/s", refresh=False)
        self._bar.update(progress.finished_rollouts - self._bar.n)

    def make_room(self) -> None:
        """For results that may go to the same terminal. The next update draws the bar again."""
        if self._bar is not None and sys.stderr.isatty():
            self._bar.clear()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class Summary:
    """Counts the groups that this run samples."""

    def __init__(self) -> None:
        self.resumed = 0
        self._groups = self._tokens = 0
        self._reasons: Counter[str] = Counter()
        self._started = self._ended = 0.0

    def start(self) -> None:
        self._started = time.perf_counter()

    def add(self, group: Group) -> None:
        self._groups += 1
        self._tokens += sum(len(rollout.token_ids) for rollout in group)
        self._reasons.update(rollout.finish_reason for rollout in group)
        self._ended = time.perf_counter()

    def __str__(self) -> str:
        parts = [f"{counted(self.resumed, 'prompt')} from the earlier run"] if self.resumed else []
        if self._groups:
            reasons = ", ".join(f"{n:,} {reason}" for reason, n in self._reasons.most_common())
            seconds = self._ended - self._started
            parts.append(
                f"{counted(self._groups, 'prompt')}, "
                f"{counted(self._reasons.total(), 'rollout')} ({reasons}), "
                f"{counted(self._tokens, 'token')} in {seconds:.1f} s: "
                f"{self._tokens / seconds:,.0f} tokens/s"
            )
        return "; ".join(parts)
