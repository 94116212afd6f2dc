"""A trainer's forward and backward pass in fp32: exact mode beside transformers' padded batch."""

import argparse
import multiprocessing
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from bench import MODEL, in_turns, keep_freed_memory
from bench.workers.__main__ import peak_rss_mib
from rollout_engine.training import exact_logprobs


@dataclass(frozen=True)
class Batch:
    groups: int
    n: int
    prompt: int = 384
    new: int = 48

    def ids(self) -> Tensor:
        generator, rows = torch.Generator().manual_seed(0), self.groups * self.n
        prompts = torch.randint(1000, 40000, (self.groups, self.prompt), generator=generator)
        completions = torch.randint(1000, 40000, (rows, self.new), generator=generator)
        return torch.cat([prompts.repeat_interleave(self.n, dim=0), completions], dim=1)


SHARED, UNSHARED = Batch(groups=1, n=8), Batch(groups=8, n=1)


def in_exact_mode(model: Any, batch: Batch) -> Tensor:
    ids = batch.ids()
    completions = (torch.arange(1, ids.shape[1]) >= batch.prompt).expand(len(ids), -1)
    return exact_logprobs(model, ids, loss_mask=completions)[:, -batch.new :]


def by_transformers(model: Any, batch: Batch) -> Tensor:
    """At its best: with SDPA, no mask to apply, and the head on the completions alone."""
    ids = batch.ids()
    logits = model(ids[:, :-1], logits_to_keep=batch.new, use_cache=False).logits
    logprobs: Tensor = logits.log_softmax(-1).gather(2, ids[:, -batch.new :, None])[..., 0]
    return logprobs


Side = Callable[[Any, Batch], Tensor]
SIDES: dict[str, Side] = {"transformers": by_transformers, "exact": in_exact_mode}


def load(checkpoints: bool = False) -> Any:
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="sdpa")
    if checkpoints:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return model.float().train()


def seconds(side: Side, model: Any, batch: Batch) -> float:
    model.zero_grad()
    start = time.perf_counter()
    logprobs = side(model, batch)
    advantages = torch.linspace(-1, 1, len(logprobs))[:, None]
    torch.autograd.backward((advantages * logprobs).mean())
    return time.perf_counter() - start


def compare_times(rounds: int) -> None:
    model = load()
    for name, batch in (("shared", SHARED), ("nothing shared", UNSHARED)):
        gradients = {}
        for label, side in SIDES.items():  # this also warms up
            seconds(side, model, batch)
            gradients[label] = torch.cat([p.grad.flatten().double() for p in model.parameters()])
        theirs, ours = gradients.values()
        print(f"{name}: the gradients differ by {(ours - theirs).norm() / theirs.norm():.1e}")
        del gradients, theirs, ours
        times = [
            {label: seconds(SIDES[label], model, batch) for label in in_turns(SIDES, index)}
            for index in range(rounds)
        ]
        medians = ", ".join(f"{side} {median(t[side] for t in times):.1f} s" for side in SIDES)
        print(f"{name}: {medians}; {_spread([t['transformers'] / t['exact'] for t in times])}")


def compare_memory(_: int) -> None:
    for name, batch in (("shared", SHARED), ("nothing shared", UNSHARED)):
        peaks = ", ".join(f"{side} {_peak(side, batch, False):.0f} MiB" for side in SIDES)
        print(f"{name}: {peaks}")


def scale_up(rounds: int) -> None:
    """One group against ten, with checkpointing."""
    model, batches = (
        load(checkpoints=True),
        {size: replace(SHARED, groups=size) for size in (1, 10)},
    )
    seconds(in_exact_mode, model, SHARED)
    times = [
        {size: seconds(in_exact_mode, model, batches[size]) for size in in_turns(batches, index)}
        for index in range(rounds)
    ]
    print(f"ten groups over one, in time: {_spread([t[10] / t[1] for t in times])}")
    rows = 9 * (SHARED.prompt + SHARED.n * (SHARED.new - 1))
    inputs = rows * model.config.num_hidden_layers * model.config.hidden_size * 4 / 2**20
    one, ten = (_peak("exact", batch, True) for batch in batches.values())
    print(f"peaks of {one:.0f} and {ten:.0f} MiB; the layers' inputs grow by {inputs:.0f} MiB")


def _spread(ratios: list[float]) -> str:
    return f"median ratio {median(ratios):.2f}, from {min(ratios):.2f} to {max(ratios):.2f}"


def _peak(side: str, batch: Batch, checkpoints: bool) -> float:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_peak_of_this_process, (side, batch, checkpoints))


def _peak_of_this_process(side: str, batch: Batch, checkpoints: bool) -> float:
    seconds(SIDES[side], load(checkpoints), batch)
    return peak_rss_mib()


def main() -> None:
    parts = {"time": compare_times, "memory": compare_memory, "scaling": scale_up}
    parser = argparse.ArgumentParser(prog="python -m bench.exact_training", description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    arguments = parser.parse_args()
    keep_freed_memory()  # but not in the processes that measure memory
    for name, measure in parts.items():
        if arguments.only in (None, name):
            measure(arguments.rounds)


if __name__ == "__main__":
    main()
