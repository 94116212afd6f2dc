"""Keeps a forked child from hanging in torch, or drawing the seeds that its siblings draw."""

import os

import torch

_user_of_threads: int | None = None  # the process that has loaded a model with torch's threads
_forks = [0]  # how often each ancestor had forked by then, and last, how often this process has


def _count_fork() -> None:
    _forks[-1] += 1


os.register_at_fork(before=_count_fork, after_in_child=lambda: _forks.append(0))


def lineage() -> list[int]:
    """Tells this process from all others that descend from the same one, alike in every run."""
    return _forks[:-1]


def leave_inherited_threads() -> None:
    """To be called before an engine computes with torch in a process for the first time.

    OpenMP's threads do not survive a fork. So once a parent has loaded a model, a child would wait
    for them for ever, unless it runs torch on one thread, as a DataLoader's workers do.
    """
    global _user_of_threads
    if _user_of_threads is None:
        _user_of_threads = os.getpid()
    elif _user_of_threads != os.getpid():
        torch.set_num_threads(1)
