"""Runs entries in a process of their own: a fault on a GPU spoils all later work in its process.

`python -m rollout_engine.selftest.worker BACKEND DEVICE CACHE_FOLDER` reads lines that each hold an
entry's name and the number of processes that run beside each other. It answers in JSON lines.
"""

import faulthandler
import gc
import json
import os
import select
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import torch

from rollout_engine.host import usable_cores
from rollout_engine.selftest.entries import Entry, Skipped
from rollout_engine.selftest.first_run import probing
from rollout_engine.selftest.plan import plan
from rollout_engine.selftest.subject import Subject


def main(backend: str, device: str, folder: str) -> None:
    # Native libraries print to descriptor 1, so results get a private copy of it.
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    threading.Thread(target=_end_with_reader, args=[results.fileno()], daemon=True).start()
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    # Empty caches make the first run a cold one, and leave the user's as they are.
    os.environ["TRITON_CACHE_DIR"] = os.path.join(folder, "triton")
    import_module("transformers.modeling_utils")  # now, while a spare worker has nothing to do
    subject = Subject(backend, device)
    entries = plan(subject)
    for line in sys.stdin:
        name, processes = line.split()
        entry = entries[name]
        torch.set_num_threads(max(1, usable_cores() // int(processes)))
        # Choices that were timed on a busy GPU must not reach a measurement.
        os.environ["ROLLOUT_ENGINE_CACHE_DIR"] = os.path.join(folder, f"alone-{entry.alone}")
        for message in run(subject, entry):
            print(json.dumps(message), file=results, flush=True)


def run(subject: Subject, entry: Entry) -> Iterator[dict[str, Any]]:
    """A message for each batch of figures, and one for the end."""
    end: dict[str, Any] = {"last": entry.ends_process}
    try:
        with probing(False):
            result = entry.run(subject)
            if isinstance(result, dict):
                end |= {"status": "passed", "figures": result}
            else:
                yield from ({"status": "running", "figures": figures} for figures in result)
                end["status"] = "measured"
        if subject.on_gpu:
            torch.cuda.synchronize(subject.device)  # or a fault would be laid to the next entry
    except Skipped as reason:
        end |= {"status": "skipped", "error": str(reason)}
    except Exception as error:
        end |= {"status": "failed", "error": "".join(traceback.format_exception(error))}
        end["last"] |= subject.on_gpu and not isinstance(error, AssertionError)
    if not end["last"]:
        gc.collect()
        torch.cuda.empty_cache()  # for the other processes
    yield end


def _end_with_reader(results: int) -> None:
    """If the supervisor is killed, a worker that hangs must not stay on the GPU."""
    pipe = select.poll()
    pipe.register(results, select.POLLERR)
    pipe.poll()
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
