"""Chunks, ordering and swapping on `step`, in a pool too small for all its rollouts."""

from typing import Any

from bench.paired import compare

_ADDED: dict[str, dict[str, Any]] = {
    "first come, first served": {"order": "arrival", "chunk_tokens": 1, "swap_tokens": 0},
    "and chunks": {"chunk_tokens": 128},
    "and longest first": {"order": "longest"},
    "and swapping": {"swap_tokens": 32768},
    "and an earlier epoch's lengths": {},
}


def main() -> None:
    variants, options = {}, {"speculation": "off", "kv_cache_tokens": 8192}
    for name, added in _ADDED.items():
        variants[name] = options = options | added
    compare("step", variants, rounds=3, warmed=list(variants)[-1:], warm_up={"seed": 1})


if __name__ == "__main__":
    main()
