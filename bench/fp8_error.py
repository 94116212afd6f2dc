"""What FP8 does to log-probabilities and gradients, on the rollouts of `step`'s prompts."""

from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor
from transformers import AutoModelForCausalLM

from bench import MODEL
from bench.checkpoint import Checkpoint
from bench.paired import run_cases
from bench.workloads import WORKLOADS
from rollout_engine import GroupTensors, RolloutEngine
from rollout_engine.training import convert_to_fp8, exact_logprobs, mismatch_report

PLOT = Path("build/bench/mismatch.png")
EDGES = (0, 64, 128, 256, 512, 1024)  # of the table's positions
Scorer = Callable[[GroupTensors], Tensor]


@cache
def trainer(converted: bool) -> Any:
    model = AutoModelForCausalLM.from_pretrained(MODEL).float()
    return convert_to_fp8(model) if converted else model


@cache
def rollouts(dtype: str, n: int, tokens: int, kv_dtype: str = "auto") -> list[GroupTensors]:
    """Of eight prompts. A single rollout is made to go on to `tokens`."""
    prompts = WORKLOADS["step"].job(Checkpoint(MODEL), 0).prompts[:8]
    least = tokens if n == 1 else 0
    with RolloutEngine.from_pretrained(MODEL, dtype=dtype, kv_dtype=kv_dtype) as engine:
        groups = engine.generate_groups(
            prompts, n=n, min_new_tokens=least, max_new_tokens=tokens, seed=0
        )
    return [group.to_tensors() for group in groups]


def by_transformers(batch: GroupTensors, converted: bool = False) -> Tensor:
    kept = batch.completion_ids.shape[1] + 1
    logits = trainer(converted)(batch.input_ids, use_cache=False, logits_to_keep=kept).logits
    logprobs: Tensor = logits[:, :-1].log_softmax(-1).gather(2, batch.completion_ids[..., None])
    return logprobs[..., 0]


def exactly(batch: GroupTensors, dtype: str) -> Tensor:
    logprobs = exact_logprobs(trainer(False), batch.input_ids, batch.attention_mask, dtype=dtype)
    return logprobs[:, -batch.completion_ids.shape[1] :]


TRAINERS: dict[str, Scorer] = {
    "unconverted": by_transformers,
    "converted": partial(by_transformers, converted=True),
    "exact": partial(exactly, dtype="fp8"),
}


@torch.no_grad()
def gaps(name: str, batches: list[GroupTensors], scorer: Scorer) -> Tensor:
    """Prints a row of the table, and returns the mean gap at each position."""
    theirs = torch.cat([scorer(batch) for batch in batches])
    ours = torch.cat([batch.tempered_logprobs for batch in batches])
    by_position, report = (theirs - ours).abs().mean(0), mismatch_report(theirs, ours)
    edges = [edge for edge in EDGES if edge <= len(by_position)]
    cells = ", ".join(f"{a}-{b - 1}: {by_position[a:b].mean():.2g}" for a, b in pairwise(edges))
    print(f"  {name}: {cells}; {report}", flush=True)
    return by_position


def mismatch() -> None:
    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes, width = figure.subplots(), 32
    for name, scorer in TRAINERS.items():
        means = gaps(name, rollouts("fp8", 1, EDGES[-1]), scorer).view(-1, width).mean(1)
        axes.plot(range(width // 2, EDGES[-1], width), means, ".-", label=name)
    axes.set(xlabel="position in the completion", ylabel="mean |trainer - rollout| log-prob.")
    axes.legend(title="FP8 rollouts; the trainer is", frameon=False, ncols=3, loc=(0.3, 0.1))
    PLOT.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(PLOT, dpi=110)
    print(f"  plot: {PLOT}")


def caches() -> None:
    for kv_dtype in ("float32", "float16", "bfloat16", "fp8"):
        gaps(kv_dtype, rollouts("bfloat16", 1, 256, kv_dtype), by_transformers)


def gradient(scorer: Scorer) -> Tensor:
    """Of a GRPO step in which each group's longer rollouts are the better ones."""
    for batch in rollouts("fp8", 4, 96):
        ranks = batch.completion_mask.sum(1).argsort(stable=True).argsort().float()
        advantages = (ranks - ranks.mean())[:, None]
        (scorer(batch) * batch.completion_mask * advantages).sum().backward()
    model = next(m for m in (trainer(False), trainer(True)) if m.lm_head.weight.grad is not None)
    flat = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    model.zero_grad()
    return flat.double()


def gradients() -> None:
    expected = gradient(by_transformers)
    scorers = {"converted": TRAINERS["converted"], "exact, fp8": TRAINERS["exact"]}
    for name, scorer in (scorers | {"exact, float32": partial(exactly, dtype="float32")}).items():
        ours = gradient(scorer)
        cosine, norms = (
            ours @ expected / ours.norm() / expected.norm(),
            ours.norm() / expected.norm(),
        )
        print(f"  {name}: cosine {cosine:.6f}, {norms:.3f} of the norm", flush=True)


if __name__ == "__main__":
    cases = {"mismatch": mismatch, "caches": caches, "gradients": gradients}
    run_cases("bench.fp8_error", __doc__, cases)
