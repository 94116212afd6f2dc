"""The time of `step` with half of each group pruned, over its time with none."""

from dataclasses import replace
from statistics import fmean

from bench import MODEL, in_turns
from bench.checkpoint import Checkpoint
from bench.paired import Run, keywords_of, spread, timed
from bench.workloads import WORKLOADS
from rollout_engine import Pruner, RolloutEngine

ROUNDS, DETECT_AT = 3, (32, 64)


def trained(engine: RolloutEngine, detect_at: int) -> Pruner:
    """On arbitrary rewards: the head costs its time, and favours no length."""
    pruner = Pruner(detect_at, keep=0.5, warmup_steps=1, steering=0)
    group = engine.generate_group(
        [1], n=4, max_new_tokens=detect_at, ignore_eos=True, pruner=pruner
    )
    pruner.observe([group], [[0, 1, 0, 1]])
    return pruner


def check_survivors(pruned: Run, whole: Run) -> None:
    for group, unpruned in zip(pruned.groups, whole.groups, strict=True):
        for rollout in group.survivors():
            if replace(rollout, survival_probability=1.0) != unpruned[rollout.index]:
                raise SystemExit("pruning changed a survivor")


def main() -> None:
    checkpoint, engine = Checkpoint(MODEL), RolloutEngine.from_pretrained(MODEL)
    pruners = {0: None, **{length: trained(engine, length) for length in DETECT_AT}}
    runs: dict[int, list[Run]] = {length: [] for length in pruners}
    for index in range(ROUNDS):
        job = WORKLOADS["step"].job(checkpoint, index)
        for length in in_turns(pruners, index):
            engine.clear_cache()
            runs[length].append(
                timed(engine, job.prompts, pruner=pruners[length], **keywords_of(job))
            )
    lengths = [len(r.token_ids) for run in runs[0] for group in run.groups for r in group]
    print(f"answers of {fmean(lengths):.0f} tokens on average")
    for length in DETECT_AT:
        pairs = list(zip(runs[length], runs[0], strict=True))
        for pair in pairs:
            check_survivors(*pair)
        speed_up = spread([whole.seconds / ours.seconds for ours, whole in pairs])
        tokens = spread([a.stats.generated_tokens / b.stats.generated_tokens for a, b in pairs])
        print(f"detect_at={length}: speed-up {speed_up}, tokens generated {tokens}")


if __name__ == "__main__":
    main()
