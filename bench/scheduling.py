"""Ordering, chunks and swapping on `step`, with too few slots or pages for all its rollouts."""

from collections.abc import Callable
from typing import Any

from bench.paired import compare, run_cases

PLAIN = {"speculation": "off", "order": "arrival", "chunk_tokens": 1, "swap_tokens": 0}
FEW_SLOTS, FEW_PAGES = PLAIN | {"max_running": 32}, PLAIN | {"kv_cache_tokens": 8192}
LONGEST, CHUNKS, SWAP = {"order": "longest"}, {"chunk_tokens": 128}, {"swap_tokens": 32768}

SLOTS: dict[str, dict[str, Any]] = {
    "arrival": FEW_SLOTS,
    "longest, by probes": FEW_SLOTS | LONGEST,
    "longest, by history": FEW_SLOTS | LONGEST,
}
PAGES: dict[str, dict[str, Any]] = {
    "arrival": FEW_PAGES,
    "chunks": FEW_PAGES | CHUNKS,
    "chunks, longest": FEW_PAGES | CHUNKS | LONGEST,
    "chunks, longest, swap": FEW_PAGES | CHUNKS | LONGEST | SWAP,
}
CASES: dict[str, Callable[[], None]] = {
    "slots": lambda: compare("step", SLOTS, 3, warmed=["longest, by history"], warm_up={"seed": 1}),
    "pages": lambda: compare("step", PAGES, 3),
}

if __name__ == "__main__":
    run_cases("bench.scheduling", __doc__, CASES)
