"""`generate_conversations` beside a loop that waits for each turn of the batch, in turns.

A tool's delay is log-normal, with a median of 1 s and a sigma of 1.2: a mean of 2.1 s, 4.7 s at the
90th percentile and 16 s at the 99th. It is cut at 30 s, as a sandbox's time limit would cut it.
"""

import argparse
import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from math import log
from statistics import fmean
from typing import Any

from bench import MODEL, in_turns
from bench.paired import spread
from rollout_engine import Chat, RolloutEngine

TURNS, GROUP_SIZE, MAX_NEW_TOKENS = 4, 8, 48
SIGMA, LONGEST_IN_MEDIANS = 1.2, 30
TOPICS = ("tides", "volcanoes", "bees", "glass", "comets", "bread", "sailing", "chess")


@dataclass(frozen=True)
class Job:
    prompts: list[list[dict[str, str]]]
    seed: int
    median: float

    @property
    def sampling(self) -> dict[str, Any]:
        return {"seed": self.seed, "max_new_tokens": MAX_NEW_TOKENS}

    def tool(self, prompt_index: int, index: int, turn: int) -> str:
        """The same delay and text, whichever loop asks."""
        rng = random.Random(f"{self.seed} {prompt_index} {index} {turn}")
        delay = rng.lognormvariate(log(self.median), SIGMA)
        time.sleep(min(delay, LONGEST_IN_MEDIANS * self.median))
        return f"The search found {rng.randint(2, 999)} pages. Say more, with a new fact."


@dataclass(frozen=True)
class Run:
    token_ids: list[list[int]]
    seconds: float
    prefill_tokens: int
    waiting_seconds: float = 0.0


def overlapped(engine: RolloutEngine, job: Job) -> Run:
    def respond(chat: Chat) -> dict[str, str] | None:
        if len(chat.turns) == TURNS:
            return None
        text = job.tool(chat.prompt_index, chat.rollout_index, len(chat.turns))
        return {"role": "tool", "content": text}

    before, start = engine.stats().prefill_tokens, time.perf_counter()
    groups = engine.generate_conversations(job.prompts, respond, n=GROUP_SIZE, **job.sampling)
    seconds = time.perf_counter() - start
    token_ids = [group.prompt_ids + each.token_ids for group in groups for each in group]
    return Run(token_ids, seconds, engine.stats().prefill_tokens - before)


def lockstep(engine: RolloutEngine, job: Job) -> Run:
    """As good as such a loop gets: it passes ids, hits the prefix cache and runs tools at once."""
    before, start, waiting = engine.stats().prefill_tokens, time.perf_counter(), 0.0
    groups = engine.generate_groups(job.prompts, n=GROUP_SIZE, **job.sampling)
    places = [(number, each.index) for number, group in enumerate(groups) for each in group]
    rows = [group.prompt_ids + each.token_ids for group in groups for each in group]
    numbers, indices = map(list, zip(*places, strict=True))
    with ThreadPoolExecutor(len(rows)) as threads:
        for turn in range(1, TURNS):
            asked = time.perf_counter()
            texts = list(threads.map(job.tool, numbers, indices, [turn] * len(rows)))
            waiting += time.perf_counter() - asked
            for row, text in zip(rows, texts, strict=True):
                end = "" if row[-1] == engine.tokenizer.eos_token_id else "<|im_end|>"
                row += engine.tokenizer.encode(
                    f"{end}\n<|im_start|>tool\n{text}<|im_end|>\n<|im_start|>assistant\n"
                )
            groups = engine.generate_groups(rows, first_index=indices, **job.sampling)
            rows = [group.prompt_ids + group[0].token_ids for group in groups]
    seconds = time.perf_counter() - start
    return Run(rows, seconds, engine.stats().prefill_tokens - before, waiting)


def compare(prompts: int, rounds: int, median: float) -> None:
    chats = [[{"role": "user", "content": f"Tell me about {topic}."}] for topic in TOPICS[:prompts]]
    loops = {"lockstep": lockstep, "conversations": overlapped}
    runs: dict[str, list[Run]] = {name: [] for name in loops}
    with RolloutEngine.from_pretrained(MODEL) as engine:
        engine.generate_group([1], max_new_tokens=4)  # a warm-up
        for index in range(rounds):
            for name in in_turns(loops, index):
                engine.clear_cache()
                runs[name].append(loops[name](engine, Job(chats, index, median)))
            if runs["lockstep"][-1].token_ids != runs["conversations"][-1].token_ids:
                raise SystemExit("the two loops gave different tokens")
    for name, own in runs.items():
        seconds = ", ".join(f"{run.seconds:.1f}" for run in own)
        print(f"{name}: {seconds} s; {fmean(r.prefill_tokens for r in own):.0f} tokens prefilled")
    waiting = fmean(run.waiting_seconds for run in runs["lockstep"])
    generating = fmean(run.seconds for run in runs["lockstep"]) - waiting
    print(f"lockstep generates for {generating:.1f} s, and waits for tools for {waiting:.1f} s")
    pairs = zip(runs["lockstep"], runs["conversations"], strict=True)
    print(f"speed-up: {spread([slow.seconds / fast.seconds for slow, fast in pairs])}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.conversations", description=__doc__)
    add = parser.add_argument
    add("--prompts", type=int, choices=range(1, len(TOPICS) + 1), default=len(TOPICS))
    add("--rounds", type=int, choices=range(2, 100), default=3, metavar="N")
    add("--median", type=float, default=1.0, help="of a tool's delay, in seconds")
    arguments = parser.parse_args()
    compare(arguments.prompts, arguments.rounds, arguments.median)
