"""What unmerged LoRA costs and saves on SmolLM2, at rank 16 on all linear layers, in fp32."""

import argparse
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from transformers import AutoModelForCausalLM

from bench import MODEL, in_turns
from bench.checkpoint import Checkpoint
from bench.paired import keywords_of, spread, timed
from bench.workloads import WARM_UP, WORKLOADS
from rollout_engine import RolloutEngine
from rollout_engine.selftest.probes import seconds

CONFIG = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
ADAPTERS = [f"adapter-{index}" for index in range(8)]
SYNCS_A_ROUND = 3


def new_policy() -> Any:
    model = AutoModelForCausalLM.from_pretrained(MODEL).float().eval()
    return get_peft_model(model, CONFIG)


def redraw(policy: Any, seed: int) -> dict[str, torch.Tensor]:
    """Stands in for training, since PEFT starts every B at zero. Returns the state dict."""
    generator = torch.Generator().manual_seed(seed)
    state: dict[str, torch.Tensor] = get_peft_model_state_dict(policy)
    for name, factor in state.items():
        if "lora_B" in name:
            factor.normal_(std=0.01, generator=generator)
    return state


def rates(policy: Any, rounds: int) -> None:
    """The base engine has never had an adapter, and the other holds all eight throughout."""
    checkpoint, workload = Checkpoint(MODEL), WORKLOADS["group"]
    base, adapted = (RolloutEngine.from_pretrained(MODEL, speculation="off") for _ in range(2))
    for seed, name in enumerate(ADAPTERS):
        adapted.load_adapter(name, redraw(policy, seed), peft_config=CONFIG)
    dealt = [ADAPTERS[prompt % len(ADAPTERS)] for prompt in range(workload.prompts)]
    variants: dict[str, tuple[RolloutEngine, Any]] = {
        "base": (base, None),
        "one adapter": (adapted, ADAPTERS[0]),
        "eight adapters": (adapted, dealt),
    }
    for engine in (base, adapted):
        job = WARM_UP.job(checkpoint, 0)
        engine.generate_groups(job.prompts, **keywords_of(job))
    measured: dict[str, list[float]] = {name: [] for name in variants}
    for index in range(rounds):
        job = workload.job(checkpoint, index)
        for name in in_turns(variants, index):
            engine, adapter = variants[name]
            engine.clear_cache()
            run = timed(engine, job.prompts, adapter=adapter, **keywords_of(job))
            tokens = sum(len(rollout.token_ids) for group in run.groups for rollout in group)
            measured[name].append(tokens / run.seconds)
    print(f"`group` in tokens a second, and over the base model's rate; {rounds} rounds")
    for name, own in measured.items():
        ratios = [a / b for a, b in zip(own, measured["base"], strict=True)]
        print(f"  {name:<36}{median(own):8.0f}    {spread(ratios)}", flush=True)


def syncs(policy: Any, rounds: int) -> None:
    """The merged weights go to an engine in fp32, since bf16 would round the adapter away."""
    unmerged = RolloutEngine.from_pretrained(MODEL)
    merged = RolloutEngine.from_pretrained(MODEL, dtype="float32")
    weights = {
        name.replace(".base_layer", ""): parameter.detach()
        for name, parameter in policy.get_base_model().named_parameters()
        if "lora_" not in name
    }
    state = redraw(policy, 0)

    def merged_sync() -> None:
        policy.merge_adapter()
        merged.update_weights(weights)
        policy.unmerge_adapter()

    actions: dict[str, Callable[[], object]] = {
        "the adapter alone": lambda: unmerged.update_weights(state, peft_config=CONFIG),
        "merge, update and unmerge": merged_sync,
        "the update of all weights alone": lambda: merged.update_weights(weights),
    }
    for action in actions.values():
        action()
    times: dict[str, list[float]] = {name: [] for name in actions}
    for index in range(SYNCS_A_ROUND * rounds):
        for name in in_turns(actions, index):
            times[name].append(seconds(actions[name], "cpu"))
    print(f"A sync in ms, and over the adapter's time; {SYNCS_A_ROUND * rounds} rounds")
    for name, own in times.items():
        ratios = [a / b for a, b in zip(own, times["the adapter alone"], strict=True)]
        print(f"  {name:<36}{1e3 * median(own):8.1f}    {spread(ratios)}", flush=True)


@torch.inference_mode()
def largest_error(policy: Any, prompt: list[int], rollout: Any) -> float:
    tokens = list(rollout.token_ids)
    logits = policy(torch.tensor([prompt + tokens[:-1]]), logits_to_keep=len(tokens)).logits[0]
    expected = logits.log_softmax(dim=-1)[range(len(tokens)), tokens]
    return float((expected - torch.tensor(rollout.logprobs)).abs().max())


def errors(policy: Any, rounds: int) -> None:
    """The base model's distance shows how much there was to get wrong."""
    checkpoint, engine = Checkpoint(MODEL), RolloutEngine.from_pretrained(MODEL)
    prompts = WORKLOADS["step"].job(checkpoint, 0).prompts[:rounds]
    engine.update_weights(redraw(policy, 0), peft_config=CONFIG)
    groups = engine.generate_groups(prompts, n=2, max_new_tokens=128, seed=0)
    pairs = [(list(group.prompt_ids), rollout) for group in groups for rollout in group]
    tokens = sum(len(rollout.token_ids) for _, rollout in pairs)
    print(f"The largest difference of {tokens:,} sampled log-probabilities")
    print(f"  {'from PEFT in fp32':<36}{max(largest_error(policy, *p) for p in pairs):8.1e}")
    with policy.disable_adapter():
        print(f"  {'from the base model':<36}{max(largest_error(policy, *p) for p in pairs):8.1e}")


def main() -> None:
    cases = {"rates": rates, "syncs": syncs, "errors": errors}
    parser = argparse.ArgumentParser(prog="python -m bench.lora", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--rounds", type=int, default=6)
    arguments = parser.parse_args()
    if arguments.rounds < 2:
        parser.error("a standard error needs at least 2 rounds")
    for name in arguments.cases:  # unmerging rounds the weights, so each case has its own policy
        cases[name](new_policy(), arguments.rounds)


if __name__ == "__main__":
    main()
