"""The workloads, and the prompts that every engine gets for them."""

import random
import zlib
from dataclasses import dataclass
from typing import TYPE_CHECKING

from bench.workers.protocol import Job

if TYPE_CHECKING:
    from bench.checkpoint import Checkpoint

TASKS = (
    "basic_arithmetic",
    "chain_sum",
    "gcd",
    "leg_counting",
    "number_sorting",
    "prime_factorization",
    "simple_equations",
    "syllogism",
)


@dataclass(frozen=True)
class Workload:
    name: str
    prompts: int
    prompt_tokens: int | None  # None: chat prompts, whose rollouts end where the model ends them
    n: int
    max_new_tokens: int
    mean_length: int | None = None  # about one id in this many stops a rollout

    def describe(self) -> str:
        prompts = f"{self.prompts} prompt" + "s" * (self.prompts > 1)
        if self.prompt_tokens is None:
            return f"{prompts} from reasoning-gym, n={self.n}, up to {self.max_new_tokens} new"
        new = f"up to {self.max_new_tokens:,}" if self.mean_length else self.max_new_tokens
        return f"{prompts} of {self.prompt_tokens:,} tokens, n={self.n}, {new} new"

    def job(self, checkpoint: "Checkpoint", repeat: int) -> Job:
        """The same job on every machine, and different prompts for every repeat."""
        seed = zlib.crc32(f"{self.name}/{repeat}".encode()) >> 2
        if self.prompt_tokens is None:
            prompts = [checkpoint.chat(_question(seed, i)) for i in range(self.prompts)]
            return Job(prompts, self.n, self.max_new_tokens, checkpoint.stop_ids, seed)
        # Content does not change the work, and random ids share no prefix that a cache could use.
        rng, ids = random.Random(seed), checkpoint.ordinary_ids
        prompts = [rng.choices(ids, k=self.prompt_tokens) for _ in range(self.prompts)]
        stops = []
        if self.mean_length:  # SGLang cannot stop at some ids and yet ignore the model's own
            stops = rng.sample(ids, -(-len(ids) // self.mean_length)) + checkpoint.stop_ids
        return Job(prompts, self.n, self.max_new_tokens, stops, seed)


def _question(seed: int, index: int) -> str:
    import reasoning_gym  # slow to import, and only chat prompts need it

    dataset = reasoning_gym.create_dataset(TASKS[index % len(TASKS)], size=1, seed=seed + index)
    return str(dataset[0]["question"])


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("group", prompts=8, prompt_tokens=128, n=8, max_new_tokens=128),
        Workload("tail", prompts=1, prompt_tokens=128, n=2, max_new_tokens=128),
        Workload("long", prompts=1, prompt_tokens=2048, n=16, max_new_tokens=128),
        Workload("step", prompts=16, prompt_tokens=None, n=8, max_new_tokens=768),
        # A GPU's step. Random weights give every id a like chance, so lengths are geometric.
        Workload("wide", prompts=32, prompt_tokens=512, n=8, max_new_tokens=4096, mean_length=600),
    )
}
# Small, so that it never sets a workload's peak memory.
WARM_UP = Workload("warm-up", prompts=2, prompt_tokens=None, n=2, max_new_tokens=20)
