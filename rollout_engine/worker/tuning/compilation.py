"""Compiles kernels on all cores."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import Any

import triton
from tqdm import tqdm

from rollout_engine.host import usable_cores


def compile_in_parallel(ask_for_kernels: Callable[[], None], bar: tqdm) -> None:
    """Returns when all are compiled. One that fails is left to fail again when it is launched."""

    def compile_all() -> None:
        with _CountingPool(bar) as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
            ask_for_kernels()

    # The mode is a context variable, which Triton 3.6 leaves set if Ctrl-C comes as it waits.
    copy_context().run(compile_all)


class _CountingPool(ThreadPoolExecutor):
    def __init__(self, bar: tqdm) -> None:
        super().__init__(usable_cores())
        self._bar = bar

    def submit(self, work: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        self._bar.total += 1
        future = super().submit(work, *arguments, **keywords)
        future.add_done_callback(self._count)
        return future

    def _count(self, _: Future[Any]) -> None:
        with self._bar.get_lock():
            self._bar.update()
