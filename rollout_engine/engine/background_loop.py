"""Where the coroutines that a user gives to a blocking call run."""

import asyncio
import os
import threading
from functools import cache

_starting = threading.Lock()


def background_loop() -> asyncio.AbstractEventLoop:
    """One for each process, so that their locks and connections last from call to call."""
    with _starting:
        return _loop_of(os.getpid())


@cache
def _loop_of(process: int) -> asyncio.AbstractEventLoop:
    event_loop = asyncio.new_event_loop()
    threading.Thread(target=event_loop.run_forever, name="rollout_engine_loop", daemon=True).start()
    return event_loop
