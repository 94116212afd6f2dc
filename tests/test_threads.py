"""The team of threads that runs the CPU's kernels."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from test_kernels import filled_matrix, randn

from rollout_engine.kernels.cpu import CpuKernels
from rollout_engine.kernels.protocol import CacheShape
from rollout_engine.selftest.attention_checks import OneLayer, random_qkv, sequence_layout

WEIGHT, X = randn(300, 40), randn(9, 40, seed=1)


def product_on(threads):
    kernels = CpuKernels(threads)
    matrix = filled_matrix(kernels, WEIGHT)
    return kernels, lambda scale=1: kernels.linear(scale * X, matrix)


def is_running(task):
    with suppress(FileNotFoundError, ProcessLookupError):  # the thread has just ended
        return "State:\tR" in (task / "status").read_text()


def another_thread_runs():
    tasks = Path("/proc/self/task").iterdir()
    return any(is_running(task) for task in tasks if int(task.name) != threading.get_native_id())


@pytest.mark.parametrize("threads", [2, 7, 64])
def test_every_task_runs_whether_helpers_are_late_spinning_or_asleep(threads):
    (_, alone), (kernels, together) = product_on(1), product_on(threads)

    def products():
        for scale in range(300):  # each result differs, so that a stale one cannot pass
            assert torch.equal(together(scale), alone(scale))
            if scale % 10 == 0:
                time.sleep(0.002)

    kernels.keep_threads(products)


def test_one_long_sequence_is_spread_over_many_threads():
    """Four key heads would be four tasks. Each of their eight splits is a task instead."""
    kernels, shape = CpuKernels(64), CacheShape(1, 8, 4, 16)
    layer, layout = OneLayer(kernels, shape), sequence_layout(range(128), 2047, 2048)
    kernels.native.start_trace()
    layer.attend(random_qkv(1, shape), layout)
    writes, splits, folds = (tasks for tasks, _ in kernels.native.end_trace())
    assert (writes, splits, folds) == (4, 32, 4)


def test_helpers_without_work_go_to_sleep():
    def come_to_rest():
        deadline = time.monotonic() + 20
        while another_thread_runs():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    CpuKernels(4).keep_threads(come_to_rest)


def test_an_exception_leaves_the_region_and_the_team_works_on():
    kernels, product = product_on(3)
    expected = kernels.keep_threads(product)

    def interrupted():
        product()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        kernels.keep_threads(interrupted)
    assert torch.equal(product(), expected)


def test_python_threads_take_turns_with_one_team():
    kernels, product = product_on(3)

    def call(scale):
        return kernels.keep_threads(lambda: product(scale)) if scale % 2 else product(scale)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(call, range(200)))
    assert all(torch.equal(result, product(scale)) for scale, result in enumerate(results))


def test_the_interpreter_exits_cleanly_while_a_daemon_thread_has_the_team():
    program = """
import threading, time
from rollout_engine.kernels.cpu import CpuKernels

def for_ever():
    inside.set()
    while True:
        time.sleep(0.001)

inside = threading.Event()
threading.Thread(target=CpuKernels(2).keep_threads, args=[for_ever], daemon=True).start()
inside.wait()
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
