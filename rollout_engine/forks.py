"""Keeps torch from hanging in a forked child."""

import os

import torch

_user_of_threads: int | None = None  # the process that has loaded a model with torch's threads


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
