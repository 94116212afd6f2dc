"""The workers for vLLM and SGLang, run against the stand-ins in stand_ins/, and the GPU's sharing.

With ROLLOUT_ENGINE_VLLM_SOURCE and ROLLOUT_ENGINE_SGLANG_SOURCE set to the packages' folders, the
stand-ins also check every name that the workers use against that source.
"""

import sys
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from time import sleep
from types import SimpleNamespace

import psutil
import pytest
import torch
from stand_ins.peer_source import toy_logprobs
from transformers import AutoModelForCausalLM

from bench import gpu_share, harness, machine, random_weights
from bench.__main__ import main
from bench.engines import GPU_PEERS, OURS, WorkerProcess, set_up_on_gpu, without_missing
from bench.gpu_share import GpuShare
from bench.peers import BenchError
from bench.results import Results
from bench.roofline import Limits, ModelShape
from bench.workers import waiting
from bench.workers.protocol import Job
from rollout_engine.worker import backends

STAND_INS = Path(__file__).with_name("stand_ins")
PYTHONS = dict.fromkeys(["vllm", "sglang"], Path(sys.executable))
QWEN3_8B = ModelShape(36, 4096, 12288, 32, 8, 128, 151936, weight_bytes=2)
SHARE = GpuShare(cache_tokens=8192, token_bytes=64)


@pytest.fixture
def installed(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(STAND_INS))


def started(engine, share=SHARE):
    return closing(WorkerProcess(set_up_on_gpu(engine, PYTHONS, Path("model"), "cuda", share), 1))


@pytest.mark.parametrize("engine", GPU_PEERS)
def test_a_worker_does_exactly_each_job(installed, engine):
    fixed = Job([[3, 4], [5], [6, 7, 8]], n=4, max_new_tokens=60, stop_ids=[], seed=7)
    stopped = replace(fixed, stop_ids=[1, 2, 3, *range(100, 400)])
    with started(engine) as worker:
        assert worker.wait_until_loaded() == {GPU_PEERS[engine][0]: "stand-in"}
        jobs = [fixed, stopped, stopped]
        replies = [worker.run(job) for job in jobs]
    for job, reply in zip(jobs, replies, strict=True):
        harness.checked_run(engine, "toy", 0, job, reply)
        rollouts = enumerate(reply["token_ids"])
        assert reply["logprobs"] == [toy_logprobs(job.prompts[i // 4], r) for i, r in rollouts]
        assert 0 < reply["finish_times"][0] < reply["finish_times"][-1] <= reply["seconds"]
    assert len(set(map(tuple, replies[0]["token_ids"]))) == 12
    assert (replies[1]["token_ids"] == replies[2]["token_ids"]) == ("invariant" in engine)


def test_closing_a_worker_ends_the_processes_that_it_started(installed):
    with started("sglang") as worker:
        worker.wait_until_loaded()
        [scheduler] = psutil.Process(worker._process.pid).children()
        reply = worker.run(Job([[3]], n=1, max_new_tokens=1, stop_ids=[], seed=0))
        own = psutil.Process(worker._process.pid).memory_info().rss
        assert reply["peak_mib"] * 2**20 > own + scheduler.memory_info().rss / 2
    with suppress(psutil.NoSuchProcess):
        assert any(scheduler.status() == psutil.STATUS_ZOMBIE or sleep(0.05) for _ in range(200))


def test_a_smaller_cache_than_the_others_is_refused(installed):
    refused = pytest.raises(BenchError, match="holds 1000000 tokens")
    with started("sglang", GpuShare(2 * 10**6, 64)) as worker, refused:
        worker.wait_until_loaded()


def test_a_cache_that_is_never_cleared_is_an_error(monkeypatch):
    monkeypatch.setattr(waiting, "_PATIENCE_SECONDS", 0)
    with pytest.raises(RuntimeError, match="did not clear"):
        waiting.until_cleared(lambda: False)


def test_a_missing_peer_is_skipped_with_a_line(tmp_path, capsys):
    pythons = {}
    for package, variables in (("vllm", ""), ("sglang", f"PYTHONPATH={STAND_INS}")):
        pythons[package] = tmp_path / package
        pythons[package].write_text(f'#!/bin/sh\nexec env -i {variables} {sys.executable} -S "$@"')
        pythons[package].chmod(0o755)
    assert without_missing([OURS, *GPU_PEERS], pythons) == [OURS, "sglang", "sglang-invariant"]
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith(f"skipping vLLM: {pythons['vllm']} has no vllm")


def test_bad_arguments_are_named(capsys):
    with pytest.raises(SystemExit, match="vllm runs only on a GPU"):
        main(["--engines", "vllm"])
    with pytest.raises(SystemExit):
        main(["--device=cuda", "--sglang-python=/no/such/python"])
    assert "'/no/such/python' is not a program" in capsys.readouterr().err


def test_two_engines_fit_in_a_gpu_or_are_refused():
    free, parameters = 79 << 30, 8_190_000_000
    share = GpuShare.of(free, parameters, QWEN3_8B)
    assert share.token_bytes == 144 << 10
    assert 0.75 * free < 2 * (2 * parameters + share.cache_tokens * share.token_bytes) < 0.85 * free
    with pytest.raises(BenchError, match="too little for two engines"):
        GpuShare.of(24 << 30, parameters, QWEN3_8B)


def test_a_peer_sees_only_the_chosen_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    setup = set_up_on_gpu("vllm", PYTHONS, Path("model"), "cuda:1", SHARE)
    assert setup.variables["CUDA_VISIBLE_DEVICES"] == "6"
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert gpu_share.visible_alone("cuda:1") == "1"


def test_on_a_gpu_ours_meets_one_peer_at_a_time(installed, monkeypatch, tmp_path):
    """The whole command, with the GPU and the workers replaced."""
    make, loaded, together, setups = random_weights.make, [], set(), []

    class Worker:
        def __init__(self, setup, threads):
            setups.append(setup)
            loaded.append(self)
            self.module = setup.module
            if setup.module != "ours":
                saved = AutoModelForCausalLM.from_pretrained(setup.model).state_dict()
                made = make("random:tiny", "cpu").state_dict()
                assert all(torch.equal(saved[name], weight) for name, weight in made.items())

        def wait_until_loaded(self):
            return {}

        def run(self, job):
            together.add(tuple(worker.module for worker in loaded))
            rollouts = [[0] * job.max_new_tokens] * (len(job.prompts) * job.n)
            figures = {"finish_times": [1] * len(rollouts), "seconds": 1, "peak_mib": 1}
            return {"token_ids": rollouts, "logprobs": rollouts} | figures

        def close(self):
            loaded.remove(self)

    monkeypatch.setattr(harness, "WorkerProcess", Worker)
    monkeypatch.setattr(backends, "choose_backend", lambda config: ("cuda", "cuda:0"))
    monkeypatch.setattr(random_weights, "make", lambda name, device: make(name, "cpu"))
    monkeypatch.setattr(
        random_weights.RandomCheckpoint, "logprob_errors", lambda *_: torch.zeros(1)
    )
    monkeypatch.setattr(gpu_share, "free_bytes", lambda device: 8 << 30)
    monkeypatch.setattr(machine, "describe", lambda device: {"gpu": "none"})
    monkeypatch.setattr(machine, "measure_limits", lambda *_: Limits(1, 1))
    monkeypatch.setattr("bench.__main__.plot", SimpleNamespace(draw=lambda *_: None))
    out, cache = tmp_path / "results.json", tmp_path / "cache"
    flags = ["--device=cuda", "--model=random:tiny", "--workloads=tail", "--repeats=2"]
    main([*flags, f"--out={out}", f"--cache={cache}", "--engines", OURS, "vllm", "sglang"])

    results = Results.load(out)
    assert together == {("ours",), ("ours", "vllm"), ("ours", "sglang")}
    turns = [OURS, "vllm", "vllm", OURS, OURS, "sglang", "sglang", OURS]
    assert [run.engine for run in results.runs] == turns
    assert all(results.hardware["kv_cache_tokens"] in setup.arguments for setup in setups)
    assert not loaded and not list(cache.iterdir())
