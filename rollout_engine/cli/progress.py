"""The progress bar on standard error."""

from __future__ import annotations

import sys
import time
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rollout_engine import Progress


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

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
