"""Names the engine's phases for profilers that read NVTX, such as Nsight Systems."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache

try:
    import nvtx
except ImportError:  # an offline install, such as one made only to run the self-test
    nvtx = None  # type: ignore[assignment, unused-ignore]


@cache
def phase(name: str) -> AbstractContextManager[object]:
    return nvtx.annotate(name, domain="rollout_engine") if nvtx else nullcontext()
