"""What FP8 and the 16-bit types do to log-probabilities and gradients, on `step`'s prompts."""

from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from bench import MODEL
from bench.checkpoint import Checkpoint
from bench.paired import run_cases
from bench.workloads import WORKLOADS
from rollout_engine import GroupTensors, RolloutEngine
from rollout_engine.kernels.fp8 import quantise
from rollout_engine.kernels.quantised import BLOCKS, GROUPS
from rollout_engine.kernels.weight_scales import quantise_weight
from rollout_engine.training import convert_to_fp8, exact_logprobs, mismatch_report

PLOT = Path("build/bench/mismatch.png")
EDGES = (0, 64, 128, 256, 512, 1024)  # of the table's positions
Trainer = tuple[Callable[[], Any], Callable[[Any, GroupTensors], Tensor]]  # makes, and scores


def unconverted() -> Any:
    return AutoModelForCausalLM.from_pretrained(MODEL).float()


def converted() -> Any:
    return convert_to_fp8(unconverted())


def rounded(inputs_too: bool) -> Any:
    """FP8's values in the forward pass, under a backward pass in fp32."""

    def round_input(layer: nn.Module, arguments: tuple[Tensor]) -> Tensor:
        [x] = arguments
        values = quantise(x.detach().flatten(0, -2), GROUPS).dequantise().view(x.shape)
        return values + (x - x.detach())

    model = unconverted()
    for layer in model.model.layers.modules():
        if isinstance(layer, nn.Linear):
            blocks = quantise_weight(layer.weight, partial(quantise, tiling=BLOCKS))
            layer.weight.data = blocks.dequantise()
            if inputs_too:
                layer.register_forward_pre_hook(round_input)
    return model


@cache
def rollouts(dtype: str, n: int, tokens: int, **types: Any) -> list[GroupTensors]:
    """Of eight prompts. A single rollout is made to go on to `tokens`."""
    prompts = WORKLOADS["step"].job(Checkpoint(MODEL), 0).prompts[:8]
    least = tokens if n == 1 else 0
    with RolloutEngine.from_pretrained(MODEL, dtype=dtype, **types) as engine:
        groups = engine.generate_groups(
            prompts, n=n, min_new_tokens=least, max_new_tokens=tokens, seed=0
        )
    return [group.to_tensors() for group in groups]


def by_transformers(model: Any, batch: GroupTensors) -> Tensor:
    kept = batch.completion_ids.shape[1] + 1
    logits = model(batch.input_ids, use_cache=False, logits_to_keep=kept).logits
    logprobs: Tensor = logits[:, :-1].log_softmax(-1).gather(2, batch.completion_ids[..., None])
    return logprobs[..., 0]


TRAINERS: dict[str, Trainer] = {
    "unconverted": (unconverted, by_transformers),
    "converted": (converted, by_transformers),
    "exact": (unconverted, exact_logprobs),
}


@torch.no_grad()
def gaps(name: str, batches: list[GroupTensors], trainer: Trainer) -> Tensor:
    """Prints a row of the table, and returns the mean gap at each position."""
    model = trainer[0]()
    theirs = torch.cat([trainer[1](model, batch) for batch in batches])
    ours = torch.cat([batch.tempered_logprobs for batch in batches])
    by_position, report = (theirs - ours).abs().mean(0), mismatch_report(theirs, ours)
    edges = [edge for edge in EDGES if edge <= len(by_position)]
    cells = ", ".join(f"{a}-{b - 1}: {by_position[a:b].mean():.2g}" for a, b in pairwise(edges))
    print(f"  {name}: {cells}; {report}", flush=True)
    return by_position


def mismatch() -> None:
    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes, width = figure.subplots(), 32
    for name, trainer in TRAINERS.items():
        means = gaps(name, rollouts("fp8", 1, EDGES[-1]), trainer).view(-1, width).mean(1)
        axes.plot(range(width // 2, EDGES[-1], width), means, ".-", label=name)
    axes.set(xlabel="position in the completion", ylabel="mean |trainer - rollout| log-prob.")
    axes.legend(title="FP8 rollouts; the trainer is", frameon=False, ncols=3, loc=(0.3, 0.1))
    PLOT.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(PLOT, dpi=110)
    print(f"  plot: {PLOT}")


def caches() -> None:
    for kv_dtype in ("float32", "float16", "bfloat16", "fp8"):
        gaps(kv_dtype, rollouts("bfloat16", 1, 256, kv_dtype=kv_dtype), TRAINERS["unconverted"])


def rounded_inputs() -> None:
    batches = rollouts("bfloat16", 1, 256, compute_dtype="bfloat16")
    for name in ("unconverted", "exact"):
        gaps(name, batches, TRAINERS[name])


def gradient(trainer: Trainer) -> Tensor:
    """Of a GRPO step with arbitrary advantages."""
    model, advantages = trainer[0](), torch.linspace(-1, 1, 4)[:, None]
    for batch in rollouts("fp8", 4, 96)[:4]:
        (trainer[1](model, batch) * batch.completion_mask * advantages).sum().backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def gradients() -> None:
    def cosine(a: Tensor, b: Tensor) -> str:
        return f"{torch.cosine_similarity(a.double(), b.double(), dim=0):.6f}"

    expected = gradient(TRAINERS["unconverted"])
    trainers: dict[str, Trainer] = {
        "exact, float32": (unconverted, partial(exact_logprobs, dtype="float32")),
        "exact, fp8": TRAINERS["exact"],
        "FP8 weights alone": (partial(rounded, inputs_too=False), by_transformers),
    }
    for name, trainer in trainers.items():
        print(f"  {name}: {cosine(gradient(trainer), expected)}", flush=True)
    forward = gradient((partial(rounded, inputs_too=True), by_transformers))
    both = gradient(TRAINERS["converted"])
    print(f"  FP8 forward pass alone: {cosine(forward, expected)}")
    print(f"  converted: {cosine(both, expected)}; against the last: {cosine(both, forward)}")


if __name__ == "__main__":
    cases = {
        "mismatch": mismatch,
        "caches": caches,
        "gradients": gradients,
        "rounded_inputs": rounded_inputs,
    }
    run_cases("bench.fp8_error", __doc__, cases)
