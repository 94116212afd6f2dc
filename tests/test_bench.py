"""The benchmark harness's arithmetic and bookkeeping. Nothing here is timed or needs a peer."""

import argparse
import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pytest

from bench import report
from bench.__main__ import capped, main, parse_arguments, parse_cap
from bench.engines import GPU_PEERS, OURS, OURS_IN_INT8
from bench.harness import check_error, checked_run
from bench.peers import BenchError
from bench.results import Results, Run
from bench.roofline import Limits, ModelShape, least_seconds
from bench.summary import lead, percentile, summarise, tail_time
from bench.workers.protocol import Job
from bench.workers.sampling import sample
from bench.workloads import WORKLOADS

SMOLLM2 = ModelShape(30, 576, 1536, heads=9, kv_heads=3, head_dim=64, vocab=49152, weight_bytes=2)
# 7 body weights, 5 head weights, 4 flops a query-key pair and 8 bytes a cached token.
UNIT = ModelShape(1, 1, 1, heads=1, kv_heads=1, head_dim=1, vocab=5, weight_bytes=2)


def tail_run(engine: str, repeat: int, seconds: float) -> Run:
    return Run(engine, "tail", repeat, seconds, 500 + repeat, [128], [[128, 128]], [seconds] * 2)


@pytest.fixture
def results() -> Results:
    seconds = {"llamacpp": [4.0, 4.0, 4.0], OURS: [8.0, 1.6, 2.0], "transformers": [16.0]}
    return Results(
        date="2026-01-01",
        model="model",
        shape=SMOLLM2,
        hardware={"cpu": "cpu"},
        threads=2,
        repeats=3,
        workloads={"tail": WORKLOADS["tail"].describe()},
        logprob_errors={OURS: 1e-5},
        probes=[Limits(190, 30), Limits(180, 33)],
        runs=[tail_run(e, i, s) for e, times in seconds.items() for i, s in enumerate(times)],
    )


def test_percentiles_are_moments_at_which_a_rollout_finished() -> None:
    times = [float(t) for t in range(128, 0, -1)]
    assert [percentile(times, p) for p in (50, 90, 99, 100)] == [64, 116, 127, 128]
    assert percentile([3.0], 50) == 3.0


def test_tail_time_starts_when_nine_in_ten_have_finished() -> None:
    assert tail_time([1.0] * 8 + [2.0, 9.0]) == 7.0
    assert tail_time([5.0, 5.0]) == 0.0


def test_shape_counts_the_weights_of_smollm2() -> None:
    norms = (2 * 30 + 1) * 576
    assert SMOLLM2.body_weights + SMOLLM2.head_weights + norms == 134_515_008


def test_roofline_prefills_once_and_drops_finished_rollouts() -> None:
    prefill = 3 * 14 + 10 + 6 * 4
    decode = (2 * 24 + 2 * 4 * 4) + (24 + 5 * 4)
    seconds = least_seconds(UNIT, Limits(1e-9, math.inf), [3], [[3, 2, 1]])
    assert seconds == pytest.approx(prefill + decode)


def test_roofline_reads_a_shared_prompt_once() -> None:
    cached_tokens = (3 + 2 * 1) + (3 + 1 * 2)
    seconds = least_seconds(UNIT, Limits(math.inf, 1e-9), [3], [[3, 2, 1]])
    assert seconds == pytest.approx(3 * 24 + 8 * cached_tokens)


def test_roofline_takes_the_binding_limit_of_each_step() -> None:
    # Prefill is 76 flops against 24 bytes; the one decode step is 40 flops against 56 bytes.
    assert least_seconds(UNIT, Limits(1e-9, 1e-9), [3], [[2]]) == pytest.approx(76 + 56)


def test_summary_takes_medians_and_compares_with_the_best_peer(results: Results) -> None:
    summaries = summarise(results, "tail")
    ours = summaries[0]
    assert (ours.engine, ours.throughput, ours.slowest, ours.fastest) == (OURS, 128, 32, 160)
    assert (ours.p99, ours.peak_mib) == (2.0, 502)
    assert results.limits == Limits(190, 33)
    assert ours.share_of_limit == pytest.approx(128 / ours.limit)
    assert lead(summaries) == (2.0, "llamacpp")
    assert lead(summaries[:1]) is None
    assert lead(summaries[1:]) is None


def test_report_shows_the_ratio_and_how_often_each_engine_ran(results: Results) -> None:
    text = " ".join(report.render(results).split())
    assert "2.00x the best peer, llama.cpp f16" in text
    assert "| rollout_engine | 3 | 128 | 32-160 |" in text
    assert "| transformers fp32 | 1 | 16 |" in text


def test_report_also_compares_with_the_best_batch_invariant_peer(results: Results) -> None:
    assert "batch-invariant" not in report.render(results)
    seconds = {"vllm": 1.0, "vllm-invariant": 5.0, "sglang-invariant": 3.0}
    results.runs += [tail_run(engine, 0, taken) for engine, taken in seconds.items()]
    text = report.render(results)
    assert "0.50x the best peer, vLLM." in text
    assert "1.50x the best batch-invariant peer, SGLang deterministic." in text


def test_the_released_results_are_still_read() -> None:
    released = Results.load(Path(__file__).parent / "stored/benchmarks-v1.json")
    assert "the best peer, OpenVINO GenAI" in report.render(released)


def test_saved_results_load_and_redraw(results: Results, tmp_path: Path) -> None:
    saved, picture = tmp_path / "results.json", tmp_path / "plot.png"
    results.save(saved)
    assert Results.load(saved) == results
    main(["--redraw", str(saved), "--plot", str(picture)])
    assert picture.read_bytes().startswith(b"\x89PNG")

    saved.write_text('{"format_version": 0}')
    with pytest.raises(SystemExit, match="format version"):
        main(["--redraw", str(saved)])


def test_the_lowest_matching_cap_wins() -> None:
    caps = [parse_cap(text) for text in ("transformers=1", "step=2", "transformers:step=0")]
    pairs = [(e, w) for e in (OURS, "transformers") for w in ("tail", "step")]
    assert [capped(3, caps, *pair) for pair in pairs] == [3, 2, 1, 0]


@pytest.mark.parametrize("text", ["step", "step=-1", "steps=1", "step:tail=1"])
def test_malformed_caps_are_refused(text: str) -> None:
    with pytest.raises(argparse.ArgumentTypeError):
        parse_cap(text)


def test_prompts_are_reproducible_and_new_in_each_repeat() -> None:
    checkpoint: Any = SimpleNamespace(ordinary_ids=range(10, 1000))
    first, again, second = (WORKLOADS["group"].job(checkpoint, repeat) for repeat in (0, 0, 1))
    assert first == again
    assert first.prompts != second.prompts
    assert [len(prompt) for prompt in first.prompts] == [128] * 8


def test_a_run_must_do_exactly_the_work_asked() -> None:
    def check(job: Job, rollouts: list[list[int]]) -> Run:
        reply = {"token_ids": rollouts, "logprobs": rollouts, "finish_times": [1.0] * len(rollouts)}
        return checked_run(OURS, "step", 0, job, reply | {"seconds": 1.0, "peak_mib": 1.0})

    job = Job([[7]], n=2, max_new_tokens=3, stop_ids=[2], seed=0)
    assert check(job, [[5, 2], [5, 5, 5]]).lengths == [[2, 3]]
    for wrong in ([[5, 2]], [[5, 2], [5, 5]], [[5, 2], [2, 5, 5]], [[5, 2], [5, 5, 5, 2]]):
        with pytest.raises(BenchError):
            check(job, wrong)
    with pytest.raises(BenchError):
        check(replace(job, stop_ids=[]), [[5, 2], [5, 5, 5]])


def test_the_sampler_for_llamacpp_inverts_the_distribution() -> None:
    logits = np.random.default_rng(0).normal(size=700).astype(np.float32)
    probabilities = np.exp(logits.astype(np.float64))
    probabilities /= probabilities.sum()
    middles = np.cumsum(probabilities) - probabilities / 2
    tokens, logprobs = zip(*(sample(logits, middle) for middle in middles), strict=True)
    assert tokens == tuple(range(700))
    assert logprobs == pytest.approx(np.log(probabilities), abs=1e-5)
    assert sample(logits, math.nextafter(1.0, 0.0))[0] == 699


@pytest.mark.parametrize(
    ("engine", "device", "model", "observed", "too_much"),
    [
        (OURS, "cpu", "SmolLM2", 4.3e-5, 2.7e-3),
        ("transformers", "cpu", "SmolLM2", 1.1e-5, 2.7e-3),
        ("openvino-fp16", "cpu", "SmolLM2", 3.5e-3, 0.058),
        ("transformers-bf16", "cpu", "SmolLM2", 0.25, 0.82),
        ("vllm", "cuda:0", "random:qwen3-0.6b", 0.055, 0.3),
        (OURS, "cpu", "SmolLM2", 0, math.nan),
    ],
)
def test_an_engine_must_be_as_exact_as_its_types(engine, device, model, observed, too_much):
    check_error(engine, observed, device, model)
    with pytest.raises(BenchError, match="off by"):
        check_error(engine, too_much, device, model)


@pytest.mark.slow
def test_a_run_on_random_weights(tmp_path: Path) -> None:
    files = ["--out", str(tmp_path / "results.json"), "--plot", str(tmp_path / "plot.png")]
    main(["--model=random:tiny-int8", "--workloads", "tail", "--repeats=1", "--threads=1", *files])
    results = Results.load(tmp_path / "results.json")
    assert {run.engine: run.lengths for run in results.runs} == {
        OURS: [[128, 128]],
        OURS_IN_INT8: [[128, 128]],
        "transformers-bf16": [[128, 128]],
    }
    assert results.logprob_errors[OURS] < 1e-4


def test_a_gpu_gets_random_weights_and_a_long_tailed_workload() -> None:
    args = parse_arguments(["--device=cuda"])
    assert args.model == "random:qwen3-1.7b"
    assert args.engines == [OURS, "transformers-bf16", *GPU_PEERS]
    assert not GPU_PEERS.keys() & parse_arguments([]).engines
    assert args.workloads == ["group", "tail", "long", "wide"]
    assert parse_arguments([]).workloads == ["group", "tail", "long", "step"]
    checkpoint: Any = SimpleNamespace(ordinary_ids=range(60000), stop_ids=[60000])
    job = WORKLOADS["wide"].job(checkpoint, 0)
    assert (len(job.prompts) * job.n, job.max_new_tokens, len(set(job.stop_ids))) == (
        256,
        4096,
        101,
    )


def test_int8_meets_every_peer_and_has_its_own_limit(results: Results) -> None:
    seconds = {OURS_IN_INT8: 1.0, "llamacpp-q8_0": 1.5}
    results.runs += [tail_run(engine, 0, taken) for engine, taken in seconds.items()]
    text = report.render(results)
    assert "rollout_engine runs at 2.00x the best peer, llama.cpp f16." in text
    assert "rollout_engine int8 runs at 1.50x the best peer, llama.cpp q8_0." in text
    least = partial(least_seconds, SMOLLM2, Limits(100, math.inf, 400), [1], [[1]])
    assert least(in_int8=True) == pytest.approx(least() / 4, rel=0.01)
