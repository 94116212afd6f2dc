"""Products in bf16 beside the default, which multiplies in fp32. The two engines take turns."""

from functools import partial

from bench import MODEL, in_turns
from bench.checkpoint import Checkpoint
from bench.paired import keywords_of, run_cases, spread, timed
from bench.workloads import WORKLOADS
from rollout_engine import RolloutEngine


def compare(workload: str, rounds: int) -> None:
    checkpoint, speed_ups = Checkpoint(MODEL), []
    engines = {
        name: RolloutEngine.from_pretrained(MODEL, compute_dtype=name, speculation="off")
        for name in ("auto", "bfloat16")
    }
    for index in range(-1, rounds):  # the first round warms up
        job = WORKLOADS[workload].job(checkpoint, index)
        seconds = {
            name: timed(engines[name], job.prompts, **keywords_of(job)).seconds
            for name in in_turns(engines, index)
        }
        speed_ups.append(seconds["auto"] / seconds["bfloat16"])
    print(f"  speed-up {spread(speed_ups[1:])}", flush=True)


CASES = {"tail": partial(compare, "tail", 8), "group": partial(compare, "group", 4)}

if __name__ == "__main__":
    run_cases("bench.compute_dtype", __doc__, CASES)
