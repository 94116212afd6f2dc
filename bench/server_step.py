"""The throughput of a workload through HTTP, with a request for each rollout, over that of one
library call. Both must give the same tokens and log-probabilities."""

import argparse
import asyncio
import json
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from bench import MODEL, in_turns
from bench.checkpoint import Checkpoint
from bench.http_client import call_once, read_metrics, served
from bench.paired import keywords_of, spread
from bench.workers.protocol import Job
from bench.workloads import WARM_UP, WORKLOADS
from rollout_engine import RolloutEngine

Rollouts = list[tuple[list[int], list[float]]]


def through_library(engine: RolloutEngine, job: Job) -> Rollouts:
    groups = engine.generate_groups(job.prompts, **keywords_of(job))
    return [(rollout.token_ids, rollout.logprobs) for group in groups for rollout in group]


async def through_http(port: int, job: Job, stream: bool) -> Rollouts:
    shared = {"seed": job.seed, "max_tokens": job.max_new_tokens, "ignore_eos": not job.stop_ids}
    shared |= {"logprobs": 0, "return_token_ids": True, "stream": stream}

    async def rollout(prompt: list[int], index: int) -> tuple[list[int], list[float]]:
        body = shared | {"prompt": prompt, "first_index": index}
        answer = await call_once(port, "/v1/completions", body)
        parts = answer.split(b"data: ")[1:-1] if stream else [answer]
        choices: list[Any] = [json.loads(part)["choices"][0] for part in parts]
        return (
            [token for choice in choices for token in choice["token_ids"]],
            [value for choice in choices for value in choice["logprobs"]["token_logprobs"]],
        )

    return await asyncio.gather(*(rollout(p, i) for p in job.prompts for i in range(job.n)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.server_step", description=__doc__)
    add = parser.add_argument
    add("--workload", choices=WORKLOADS, default="step", help="default: %(default)s")
    add("--rounds", type=int, default=4, help="at least 2 (default: %(default)s)")
    add("--max-new-tokens", type=int, help="for a shorter run")
    add("--stream", action="store_true", help="take the tokens as they come")
    args = parser.parse_args()
    checkpoint, workload = Checkpoint(MODEL), WORKLOADS[args.workload]
    workload = replace(workload, max_new_tokens=args.max_new_tokens or workload.max_new_tokens)
    with RolloutEngine.from_pretrained(MODEL) as engine, served(MODEL) as server:
        sides: dict[str, Callable[[Job], Rollouts]] = {
            "library": lambda job: through_library(engine, job),
            "HTTP": lambda job: asyncio.run(through_http(server.port, job, args.stream)),
        }
        for run in sides.values():
            run(WARM_UP.job(checkpoint, 0))
        ratios = []
        for index in range(args.rounds):
            job, results, rates = workload.job(checkpoint, index), [], {}
            for name in in_turns(sides, index):
                start = time.perf_counter()
                results.append(sides[name](job))
                rates[name] = sum(len(ids) for ids, _ in results[-1]) / (
                    time.perf_counter() - start
                )
            if results[0] != results[1]:
                raise SystemExit("the server's rollouts differ from the library's")
            ratios.append(rates["HTTP"] / rates["library"])
            print(", ".join(f"{name} {rates[name]:.1f}" for name in sides), "tokens/s", flush=True)
        print(f"HTTP over library, with {len(results[0])} requests: {spread(ratios)}")
        metrics, stats = asyncio.run(read_metrics(server.port)), engine.stats()
        for counter in ("forward_steps", "prefill_tokens"):
            theirs = metrics[f"rollout_engine:{counter}_total"]
            print(f"{counter}: library {getattr(stats, counter):,}, HTTP {theirs:,.0f}")


if __name__ == "__main__":
    main()
