"""CUDA graphs for a few sizes of step. A step is padded to the next size."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from rollout_engine.kernels.cuda.target import Step, Target
from rollout_engine.profiling import phase

GRAPH_ROWS = 4096  # a larger step takes longer to run than to launch


def bucket(rows: int) -> int:
    """Powers of two up to 16, then steps of a quarter that are from 16 to 256 rows wide."""
    power = 1 << (rows - 1).bit_length()
    return power if rows <= 16 else rows + -rows % min(max(16, power // 8), 256)


def buckets(most_rows: int) -> list[int]:
    """Those of steps with up to `most_rows`, largest first."""
    return sorted({bucket(rows) for rows in range(1, most_rows + 1)}, reverse=True)


class GraphCache:
    """Graphs read their inputs at fixed addresses, so all are dropped if a buffer is replaced."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._graphs: dict[Hashable, Step] = {}
        self._buffers: list[Tensor] = []

    def run(self, key: Hashable, buffers: list[Tensor], make_step: Callable[[], Step]) -> Tensor:
        """Replays the graph of `key`. The first time, it runs the step and then captures it."""
        if list(map(id, buffers)) != list(map(id, self._buffers)):
            if self._graphs:
                self._target.wait()  # one of them may still be running
            self._graphs, self._buffers = {}, buffers
        if graph := self._graphs.get(key):
            return graph()
        with torch.inference_mode(False):  # or its tensors could not be written outside that mode
            step = make_step()
            result = step()  # which also compiles the kernels, as a capture may not
            with phase("capture"):
                self._graphs[key] = self._target.capture(step)
        return result
