"""What a JSON schema costs: on the workload `step`, and in each of two grammar libraries."""

import json
import time
from collections.abc import Callable
from statistics import fmean, quantiles
from typing import Any

import numpy as np

from bench import MODEL, in_turns
from bench.checkpoint import Checkpoint
from bench.paired import Run, keywords_of, run_cases, spread, timed
from bench.workloads import WORKLOADS
from rollout_engine import RolloutEngine
from rollout_engine.sampling.grammar_text import json_schema_grammar
from rollout_engine.sampling.grammar_tokenizer import grammar_tokenizer

ROUNDS = 4
STEP = {
    "type": "object",
    "properties": {"explanation": {"type": "string"}, "result": {"type": "string"}},
    "required": ["explanation", "result"],
    "additionalProperties": False,
}
SCHEMA = {
    "type": "object",
    "properties": {
        "steps": {"type": "array", "items": STEP, "minItems": 1},
        "answer": {"type": "string"},
    },
    "required": ["steps", "answer"],
    "additionalProperties": False,
}
# As a dataset might have one for each prompt.
BOUNDED = SCHEMA | {
    "properties": {
        "steps": {"type": "array", "items": {"type": "string", "maxLength": 200}, "maxItems": 8},
        "answer": {"type": "string", "pattern": "^-?[0-9]+$"},
    }
}

Follower = tuple[Callable[[], object], Callable[[int], object]]  # computes a mask, takes a token


def step() -> None:
    """A schema changes the lengths, and so the batches. The second figure takes that away."""
    checkpoint, engine = Checkpoint(MODEL), RolloutEngine.from_pretrained(MODEL)
    engine.generate_group("Warm up", json_schema=SCHEMA, max_new_tokens=8)
    runs: dict[str, list[Run]] = {"schema": [], "free": [], "free, at the schema's lengths": []}
    for index in range(ROUNDS):
        job = WORKLOADS["step"].job(checkpoint, index)
        for name in in_turns(["schema", "free"], index):
            engine.clear_cache()
            schema = SCHEMA if name == "schema" else None
            runs[name].append(timed(engine, job.prompts, json_schema=schema, **keywords_of(job)))
        engine.clear_cache()
        lengths = [len(r.token_ids) for group in runs["schema"][-1].groups for r in group]
        prompts = [prompt for prompt in job.prompts for _ in range(job.n)]
        runs["free, at the schema's lengths"].append(
            timed(engine, prompts, max_new_tokens=lengths, ignore_eos=True, seed=job.seed)
        )
    for name, theirs in runs.items():
        ratio = spread([_rate(a) / _rate(b) for a, b in zip(runs["schema"], theirs, strict=True)])
        tokens = fmean(run.stats.generated_tokens for run in theirs)
        steps = fmean(run.stats.forward_steps for run in theirs)
        print(
            f"  {name}: {fmean(map(_rate, theirs)):.0f} tokens/s, {tokens:.0f} tokens in "
            f"{steps:.0f} steps; the schema's rate over this one is {ratio}"
        )


def libraries() -> None:
    """Both follow the same rollouts, on one thread. It needs `pip install xgrammar`."""
    checkpoint, engine = Checkpoint(MODEL), RolloutEngine.from_pretrained(MODEL)
    prompts = WORKLOADS["step"].job(checkpoint, 0).prompts[:4]
    compilers = {
        "llguidance": _llguidance(engine.tokenizer),
        "xgrammar": _xgrammar(engine.tokenizer),
    }
    for label, schema in (("free strings", SCHEMA), ("bounded strings", BOUNDED)):
        groups = engine.generate_groups(
            prompts, n=8, json_schema=schema, max_new_tokens=128, seed=0
        )
        for name, compile_schema in compilers.items():
            start = time.perf_counter()
            new_follower = compile_schema(json.dumps(schema))
            compiling = time.perf_counter() - start
            times = [
                seconds
                for group in groups
                for rollout in group
                for seconds in _follow(new_follower(), rollout.token_ids[:-1])
            ]
            print(
                f"  {label}, {name}: compiles in {compiling * 1e3:.1f} ms; each of {len(times):,} "
                "tokens takes "
                f"{fmean(times) * 1e6:.0f} µs on average, and "
                f"{quantiles(times, n=100)[-1] * 1e6:.0f} µs at the 99th percentile"
            )


def _rate(run: Run) -> float:
    return run.stats.generated_tokens / run.seconds


def _follow(follower: Follower, tokens: list[int]) -> list[float]:
    compute_mask, take = follower
    times = []
    for token in tokens:
        start = time.perf_counter()
        compute_mask()
        if not take(token):
            break  # the libraries differ in a few escapes
        times.append(time.perf_counter() - start)
    return times


def _llguidance(tokenizer: Any) -> Callable[[str], Callable[[], Follower]]:
    from llguidance import LLMatcher

    tokens = grammar_tokenizer(tokenizer, len(tokenizer))

    def compile_schema(schema: str) -> Callable[[], Follower]:
        compiled = LLMatcher(tokens, json_schema_grammar(schema), log_level=0)

        def new_follower() -> Follower:
            matcher = compiled.deep_copy()
            return matcher.compute_bitmask, matcher.consume_token

        return new_follower

    return compile_schema


def _xgrammar(tokenizer: Any) -> Callable[[str], Callable[[], Follower]]:
    import xgrammar

    tokens = xgrammar.TokenizerInfo.from_huggingface(tokenizer)
    compiler = xgrammar.GrammarCompiler(tokens, max_threads=1)
    bitmask = np.zeros(xgrammar.get_bitmask_shape(1, len(tokenizer)), np.int32)

    def compile_schema(schema: str) -> Callable[[], Follower]:
        compiled = compiler.compile_json_schema(schema, any_whitespace=False)

        def new_follower() -> Follower:
            matcher = xgrammar.GrammarMatcher(compiled)
            return lambda: matcher.fill_next_token_bitmask(bitmask), matcher.accept_token

        return new_follower

    return compile_schema


if __name__ == "__main__":
    run_cases("bench.constraints", __doc__, {"step": step, "libraries": libraries})
