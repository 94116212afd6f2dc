"""How far each quantised engine's log-probabilities lie from those of transformers in fp32."""

import argparse
import os
from contextlib import closing
from dataclasses import replace

from bench import MODEL, peers
from bench.checkpoint import Checkpoint
from bench.engines import LABELS, QUANTISED, WorkerProcess, set_up_on_cpu
from bench.workloads import WORKLOADS
from rollout_engine.host import usable_cores


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.int8_error", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    checkpoint = Checkpoint(parser.parse_args().model)
    job = replace(WORKLOADS["step"].job(checkpoint, 0), n=2, max_new_tokens=192)
    for engine in QUANTISED:
        setup = set_up_on_cpu(engine, peers.default_cache(), checkpoint.folder)
        with closing(WorkerProcess(setup, usable_cores())) as worker:
            worker.wait_until_loaded()
            reply = worker.run(job)
        errors = checkpoint.logprob_errors(job, reply["token_ids"], reply["logprobs"])
        mean = f"{errors.mean():.4f} ± {errors.std() / len(errors) ** 0.5:.4f}"
        print(f"{LABELS[engine]}: mean {mean}, largest {errors.max():.2f}, {len(errors)} tokens")


if __name__ == "__main__":
    os.environ.update(peers.NO_TELEMETRY)
    main()
