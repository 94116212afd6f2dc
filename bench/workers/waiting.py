"""For engines whose scheduler runs in another process, a step behind their replies."""

import time
from collections.abc import Callable

_PATIENCE_SECONDS = 10.0


def until_cleared(clear: Callable[[], bool]) -> None:
    """Such an engine refuses to clear its prefix cache until that step has ended."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not clear():
        if time.monotonic() > deadline:
            raise RuntimeError("the engine did not clear its prefix cache")
        time.sleep(0.05)
