"""The seconds from `import rollout_engine` to the first token, each time in a new process."""

import json
import os
import subprocess
import sys
from statistics import median

from bench import MODEL
from bench.checkpoint import Checkpoint

REPEATS = 5
PROGRAM = """
import sys, time
marks = [time.perf_counter()]
from rollout_engine import RolloutEngine
marks.append(time.perf_counter())
engine = RolloutEngine.from_pretrained(sys.argv[1], dtype=sys.argv[2])
marks.append(time.perf_counter())
engine.generate_group("Once upon a time", max_new_tokens=1)
print([later - earlier for earlier, later in zip(marks, [*marks[1:], time.perf_counter()])])
"""


def main() -> None:
    folder = os.fspath(Checkpoint(MODEL).folder)  # so that no request to the hub is timed
    for dtype in ("auto", "int8"):
        command = [sys.executable, "-c", PROGRAM, folder, dtype]
        runs = [json.loads(subprocess.check_output(command)) for _ in range(REPEATS)]
        imported, loaded, sampled = map(median, zip(*runs, strict=True))
        print(
            f"dtype={dtype}: {median(map(sum, runs)):.1f} s, of which the import takes "
            f"{imported:.2f}, loading {loaded:.2f} and the first token {sampled:.2f}"
        )


if __name__ == "__main__":
    main()
