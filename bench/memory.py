"""Repeats the `group` workload on new prompts, with the prefix cache on, and prints the memory."""

import argparse

import numpy as np

from bench import MODEL
from bench.workers.__main__ import peak_rss_mib
from bench.workloads import WORKLOADS
from rollout_engine import RolloutEngine


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.memory", description=__doc__)
    parser.add_argument("--repeats", type=int, default=20, help="default: %(default)s")
    repeats = parser.parse_args().repeats

    workload, rng = WORKLOADS["group"], np.random.default_rng(0)
    assert workload.prompt_tokens
    with RolloutEngine.from_pretrained(MODEL, speculation="off") as engine:
        print(f"loaded     peak {peak_rss_mib():7.1f} MiB")
        for repeat in range(1, repeats + 1):
            shape = (workload.prompts, workload.prompt_tokens)
            prompts = rng.integers(len(engine.tokenizer), size=shape)
            engine.generate_groups(
                prompts, n=workload.n, max_new_tokens=workload.max_new_tokens, ignore_eos=True
            )
            print(f"repeat {repeat:<3} peak {peak_rss_mib():7.1f} MiB", flush=True)


if __name__ == "__main__":
    main()
