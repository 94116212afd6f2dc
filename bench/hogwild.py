"""The sampled tokens a second of an episode over a lone worker's, and the cache that it holds."""

import time
from statistics import fmean, median

from bench import MODEL, in_turns
from bench.checkpoint import Checkpoint
from bench.paired import spread
from bench.workloads import WORKLOADS
from rollout_engine import RolloutEngine

ROUNDS, WORKERS, NEW_TOKENS = 5, (1, 2, 4), 256


def run(engine: RolloutEngine, prompt: list[int], workers: int, seed: int) -> tuple[float, float]:
    """Its rate, counting prefill and inserted text as time; and its peak cache over its tokens."""
    held: list[int] = []
    engine.clear_cache()
    start = time.perf_counter()
    [[episode]] = engine.generate_episodes(
        [prompt],
        workers=workers,
        max_new_tokens=NEW_TOKENS,
        ignore_eos=True,
        answer_pattern="",
        answer_tokens=0,
        seed=seed,
        progress=lambda _: held.append(engine.stats().kv_tokens_in_use),
    )
    rate = sum(len(worker.token_ids) for worker in episode) / (time.perf_counter() - start)
    written = sum(len(write.tokens) for one in episode.passes for write in one.writes)
    return rate, max(held) / written


def main() -> None:
    engine = RolloutEngine.from_pretrained(MODEL)
    prompts = WORKLOADS["step"].job(Checkpoint(MODEL), 0).prompts
    runs: dict[int, list[tuple[float, float]]] = {workers: [] for workers in WORKERS}
    for index in range(ROUNDS):
        for workers in in_turns(WORKERS, index):
            runs[workers].append(run(engine, prompts[index], workers, index))
    for workers, theirs in runs.items():
        ratios = [rate / alone for (rate, _), (alone, _) in zip(theirs, runs[1], strict=True)]
        print(
            f"{workers} workers: {median(rate for rate, _ in theirs):.0f} tok/s, "
            f"{spread(ratios)} of one's, "
            f"a cache of {fmean(share for _, share in theirs):.2f} times the tokens"
        )


if __name__ == "__main__":
    main()
