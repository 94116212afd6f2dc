"""Runs a workload on every engine, taking turns so that the machine's noise falls on all alike."""

import sys
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bench import RANDOM, machine
from bench.engines import GPU_PEERS, OURS, QUANTISED, Setup, WorkerProcess
from bench.peers import BenchError
from bench.results import Results, Run
from bench.workers.protocol import Job
from bench.workloads import WARM_UP, Workload

if TYPE_CHECKING:
    from bench.checkpoint import Checkpoint

# The largest error in a log-probability, by the narrowest type in an engine's arithmetic and cache.
# Each is two to five times what docs/benchmarks.md reports, so that a narrower type is refused.
_FP32_ERROR, _FP16_ERROR, _BF16_ERROR, _BF16_ERROR_ON_RANDOM_WEIGHTS = 2e-4, 0.015, 0.5, 0.2
_INT8_ERROR = 2.0  # this only refuses an engine that computes another model


@dataclass
class Harness:
    checkpoint: "Checkpoint"
    setups: Mapping[str, Setup]
    results: Results
    out: Path
    device: str

    def measure(self, workload: Workload, repeats: Mapping[str, int]) -> None:
        """Runs each engine `repeats[engine]` times, in a process that serves no other workload.

        On a GPU, ours runs that often beside each peer.
        """
        engines = [engine for engine in self.setups if repeats[engine]]
        self.results.workloads[workload.name] = workload.describe()
        self.results.probes.append(machine.measure_limits(self.results.threads, self.device))
        others = [engine for engine in engines if engine != OURS]
        # A GPU's memory does not hold them all, so there ours meets one peer at a time.
        lineups = [others] if self.device == "cpu" or not others else [[peer] for peer in others]
        with ExitStack() as whole:
            ours = {OURS: self._start(OURS, workload, whole)} if OURS in engines else {}
            for lineup in lineups:
                with ExitStack() as stack:
                    loaded = {engine: self._start(engine, workload, stack) for engine in lineup}
                    self._take_turns(ours | loaded, workload, repeats)

    def _take_turns(
        self, workers: Mapping[str, WorkerProcess], workload: Workload, repeats: Mapping[str, int]
    ) -> None:
        for repeat in range(max(repeats[engine] for engine in workers)):
            job = workload.job(self.checkpoint, repeat)
            due = [engine for engine in workers if repeat < repeats[engine]]
            first = repeat % len(due)  # no engine always goes first
            for engine in due[first:] + due[:first]:
                reply = workers[engine].run(job)
                self._record(checked_run(engine, workload.name, repeat, job, reply))

    def _start(self, engine: str, workload: Workload, stack: ExitStack) -> WorkerProcess:
        """Loads and warms an engine, and checks that it computes the model it was given."""
        process = WorkerProcess(self.setups[engine], self.results.threads)
        worker = stack.enter_context(closing(process))
        self.results.versions[engine] = worker.wait_until_loaded()
        without_tokenizer = self.checkpoint.name.startswith(RANDOM)
        warm_up = replace(WARM_UP, prompt_tokens=40) if without_tokenizer else WARM_UP
        job = warm_up.job(self.checkpoint, 0)
        reply = worker.run(job)
        if engine not in self.results.logprob_errors:
            errors = self.checkpoint.logprob_errors(job, reply["token_ids"], reply["logprobs"])
            error = float(errors.max())
            check_error(engine, error, self.device, self.checkpoint.name)
            self.results.logprob_errors[engine] = error
        if self.device != "cpu" and (engine == OURS or engine in GPU_PEERS):
            worker.run(workload.job(self.checkpoint, -1))  # they may compile for a size of step
        return worker

    def _record(self, run: Run) -> None:
        self.results.runs.append(run)
        self.results.save(self.out)
        turn = f"{run.workload} {run.repeat + 1}/{self.results.repeats}"
        figures = f"{run.throughput:6.0f} tok/s {run.seconds:6.1f} s {run.peak_mib:6.0f} MiB"
        print(f"{turn:<10} {run.engine:<18}{figures}", file=sys.stderr, flush=True)


def check_error(engine: str, error: float, device: str, model: str) -> None:
    """Refuses an engine that is less exact than its set-up says, since that could buy it speed."""
    if engine in QUANTISED:
        limit = _INT8_ERROR
    elif device != "cpu" or engine == "transformers-bf16":
        limit = _BF16_ERROR_ON_RANDOM_WEIGHTS if model.startswith(RANDOM) else _BF16_ERROR
    else:
        limit = _FP32_ERROR if engine in (OURS, "transformers") else _FP16_ERROR
    if not error <= limit:
        raise BenchError(f"{engine}'s log-probabilities are off by {error:.2g}, over {limit}")


def checked_run(engine: str, workload: str, repeat: int, job: Job, reply: dict[str, Any]) -> Run:
    """Refuses a reply that holds more or less work than the job asked for."""
    rollouts = reply["token_ids"]
    lengths = [len(tokens) for tokens in rollouts]
    expected = len(job.prompts) * job.n
    if len(rollouts) != expected or len(reply["finish_times"]) != expected:
        raise BenchError(f"{engine} did not finish exactly {expected} rollouts of {workload}")
    if [len(logprobs) for logprobs in reply["logprobs"]] != lengths:
        raise BenchError(f"{engine} did not give one log-probability a token on {workload}")
    for tokens in rollouts:
        stops = (i + 1 for i, token in enumerate(tokens) if token in job.stop_ids)
        if len(tokens) != (due := min([job.max_new_tokens, *stops])):
            raise BenchError(f"{engine} gave {len(tokens)} tokens on {workload}, not {due}")
    return Run(
        engine=engine,
        workload=workload,
        repeat=repeat,
        seconds=round(reply["seconds"], 4),
        peak_mib=round(reply["peak_mib"], 1),
        prompt_lengths=[len(prompt) for prompt in job.prompts],
        lengths=[lengths[i : i + job.n] for i in range(0, expected, job.n)],
        finish_times=[round(moment, 3) for moment in reply["finish_times"]],
    )
