"""`rollout-engine selftest`: its checks on the CPU back end, its report, and what it survives."""

import json
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch

from rollout_engine.cli.main import main
from rollout_engine.selftest import exact_checks, model_checks, sizes, supervisor, targets, timing
from rollout_engine.selftest.catalogue import checks
from rollout_engine.selftest.entries import Entry, Stage
from rollout_engine.selftest.models import random_model, shape_spec
from rollout_engine.selftest.report import Report
from rollout_engine.selftest.subject import Subject

CPU = Subject("cpu", "cpu")
CHECKS = checks(CPU)
SCRIPT = Path(__file__).parent.parent / "scripts" / "selftest.py"

# The real worker, with entries that go wrong in each way.
FAULTY_WORKER = """
import dataclasses, os, sys
from rollout_engine.selftest import worker
def measure(subject):
    yield {"first": 1}
    yield {"second": 2}
faults = {
    "speed/ceilings": measure,
    "kernels/norm/float16": lambda subject: 1 / 0,
    "kernels/norm/float32": lambda subject: print("dying", flush=True) or os._exit(9),
}
real = worker.plan
worker.plan = lambda subject: {
    name: dataclasses.replace(entry, run=faults.get(name, entry.run))
    for name, entry in real(subject).items()
}
worker.main(*sys.argv[1:])
"""
# It starts at once, and does what an entry's name says.
QUICK_WORKER = """
import faulthandler, json, os, signal, subprocess, sys, time
faulthandler.register(signal.SIGTERM, chain=True)
def say(**message):
    print(json.dumps(message), flush=True)
for line in sys.stdin:
    say(status="running", figures={"pid": os.getpid(), "start": time.time()})
    if line.startswith("hang"):
        say(status="running", figures={"child": subprocess.Popen(["sleep", "99"]).pid})
        time.sleep(99)
    if line.startswith("crash"):
        os._exit(3)
    time.sleep(0.3 * line.startswith("slow"))
    say(status="passed", figures={"end": time.time()}, last=line.startswith("last"))
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", CHECKS)
def test_check(name):
    assert isinstance(CHECKS[name](CPU), dict)  # a check raises if it fails


def test_a_report_with_figures_an_error_and_a_crash(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(supervisor, "_WORKER", (sys.executable, "-c", FAULTY_WORKER))
    flags = ["--only", "ceilings", "kernels/norm", "--out", str(tmp_path / "report")]
    assert main(["selftest", *flags, "--build-seconds=30"]) == 1
    report = json.loads((tmp_path / "report").read_text())
    assert (report["format_version"], report["passed"], report["complete"]) == (2, False, True)
    assert (report["system"]["backend"], report["system"]["device"]) == ("cpu", "cpu")
    assert report["seconds"] > report["build_seconds"] == 30
    measured, passed, error, crash = report["checks"]
    assert (measured["status"], measured["figures"]) == ("measured", {"first": 1, "second": 2})
    assert passed["status"] == "passed" and passed["figures"]["error"] < 1e-5
    assert error["status"] == "failed" and "ZeroDivisionError" in error["error"]
    assert crash["error"].endswith("dying\nthe process ended with status 9")
    assert capsys.readouterr().err.endswith("1 measured\nchecks on cpu: 1 passed, 2 failed\n")


@pytest.fixture
def supervise(monkeypatch, tmp_path):
    monkeypatch.setattr(supervisor, "_WORKER", (sys.executable, "-S", "-c", QUICK_WORKER))

    def run(entries, seconds, processes=1):
        outcomes = supervisor.Supervisor(CPU, processes, str(tmp_path)).run(entries, seconds)
        return [outcome for outcome in outcomes if outcome["status"] != "running"]

    return run


def test_a_hang_starves_neither_its_stage_nor_a_later_one(supervise):
    first = ["hang", "next", "crash", "after", "hang-too", "unstarted"]
    names = {Stage.SETUP: first, Stage.BITS: ["later"]}
    entries = [Entry(name, stage, None) for stage in names for name in names[stage]]
    outcomes = supervise(entries, seconds=8)
    assert [(outcome["name"], outcome["status"]) for outcome in outcomes] == [
        ("hang", "timed out"),
        ("next", "passed"),
        ("crash", "failed"),
        ("after", "passed"),
        ("hang-too", "timed out"),
        ("later", "passed"),
        # The time that is left goes to what is unfinished.
        ("unstarted", "passed"),
        ("hang", "timed out"),
        ("hang-too", "timed out"),
    ]
    hang, _, _, after, _, later, *_ = outcomes
    assert 'File "<string>", line 10' in hang["error"]
    assert after["figures"]["pid"] != later["figures"]["pid"]
    child = hang["figures"]["child"]
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == "zombie"


def test_a_slow_build_leaves_the_first_stage_some_time(supervise):
    entries = [Entry("first", Stage.SETUP, None), Entry("later", Stage.BITS, None)]
    outcomes = supervisor.Supervisor(CPU, 1, "").run(entries, seconds=100, spent=60)
    assert [o["name"] for o in outcomes if o["status"] == "passed"] == ["first", "later"]


@pytest.mark.slow
def test_checks_share_the_device_and_measurements_have_it_alone(supervise):
    entries = [Entry(f"slow{index}", Stage.BITS, None) for index in range(4)]
    entries += [Entry(name, Stage.BITS, None, alone=True) for name in ("last", "fresh")]
    figures = {outcome["name"]: outcome["figures"] for outcome in supervise(entries, 60, 3)}
    last, fresh = figures.pop("last"), figures.pop("fresh")
    assert len({each["pid"] for each in figures.values()}) == 3
    assert max(each["end"] for each in figures.values()) <= last["start"]
    assert last["end"] <= fresh["start"] and last["pid"] != fresh["pid"]


@pytest.mark.parametrize(
    ("check", "measurement", "passed"),
    [
        ("passed", "measured", True),
        ("skipped", "timed out", True),
        ("passed", "failed", False),
        ("timed out", "measured", False),
        ("not run", "measured", False),
    ],
)
def test_what_a_report_counts_as_passed(check, measurement, passed):
    report = Report(CPU, [Entry(name, Stage.BITS, None) for name in ("a", "speed/b")], 0)
    report.add({"name": "a", "status": check})
    report.add({"name": "speed/b", "status": measurement})
    written = report.as_json(0)
    assert written["passed"] == passed
    assert written["counts"] == {"checks": {check: 1}, "measurements": {measurement: 1}}


def test_a_second_try_keeps_what_only_the_first_measured():
    report = Report(CPU, [Entry("speed/a", Stage.BITS, None)], 0)
    for figures in ({"cold": 9, "ms": {"1": 1, "2": 2}}, {"ms": {"1": 3}}):
        report.add({"name": "speed/a", "status": "timed out", "figures": figures})
    assert report.as_json(0)["checks"][0]["figures"] == {"cold": 9, "ms": {"1": 3, "2": 2}}


def test_a_target_is_met_only_if_every_case_was_measured_and_meets_it():
    def verdicts(status, on_gpu=True):
        products = {"without_tree": {"a": 0.95, "b": 0.85}, "with_tree": {"a": 0.85}}
        outcomes = {
            "speed/products/m": {"status": status, "figures": products},
            "speed/first-run/m": {"status": status, "figures": {"warm_seconds": 1.5}},
        }
        rows = targets.compare(outcomes, ["m"], on_gpu)
        assert len(list(targets.table(rows))) == 4
        return [(row["worst"], row["worst_case"], row["met"]) for row in rows]

    expected = [(0.85, "b", False), (0.85, "a", True), (None, None, None), (1.5, None, False)]
    assert verdicts("measured") == expected
    assert [met for *_, met in verdicts("timed out")] == [False, None, None, False]
    assert {met for *_, met in verdicts("measured", on_gpu=False)} == {None}


@pytest.mark.parametrize("shape", ["tiny-qwen2", "tiny-moe"])
def test_the_memory_limit_counts_every_matrix_once(shape):
    model = random_model(shape, torch.bfloat16, "cpu")
    unread = 0 if model.config.tie_word_embeddings else model.lm_head.weight.numel()
    elements = sum(parameter.numel() for parameter in model.parameters() if parameter.ndim > 1)
    assert timing.weights_read(shape_spec(shape), rows=1000) == elements - unread


def test_busy_time_counts_overlapping_kernels_once():
    assert timing.covered([(7, 9), (0, 4), (1, 2), (3, 5)]) == 7


@pytest.mark.parametrize("dtype", ["bfloat16", "fp8"])
@pytest.mark.parametrize(
    ("where", "factor", "message"),
    [("", 1.1, "the gradient has"), ("0.self_attn.k_norm", 1.25, "k_norm.weight's gradient has")],
)
def test_the_gradient_check_notices_a_wrong_scale(monkeypatch, dtype, where, factor, message):
    """The fault changes no log-probability, and hardly the direction of the whole gradient."""
    exact_logprobs = exact_checks.exact_logprobs

    def faulty(model, *arguments, **keywords):
        logprobs, hooks = exact_logprobs(model, *arguments, **keywords), []

        def scale_once(hook, gradient):
            hooks[hook].remove()
            return gradient * factor

        for name, parameter in model.named_parameters():
            if where in name:
                hooks.append(parameter.register_hook(partial(scale_once, len(hooks))))
        return logprobs

    monkeypatch.setattr(exact_checks, "exact_logprobs", faulty)
    small = exact_checks.Case(Subject("cuda", "cpu"), torch.float32)
    small.keywords["seed"] = 4  # in so small a model, FP8's noise alone can take a whole margin
    monkeypatch.setattr(exact_checks, "Case", lambda *_, **__: small)
    with pytest.raises(AssertionError, match=f"{message} transformers' scale"):
        exact_checks.exact_mode(CPU, dtype)


@pytest.fixture
def rows_of_a_gpu(monkeypatch):
    """The CPU back end, with a tiny model in a GPU's batches and contexts."""
    monkeypatch.setattr(sizes, "CPU", replace(sizes.GPU, square_product=8))
    monkeypatch.setattr(timing.probes, "bytes_per_second", lambda device: 1e9)


def test_the_plan_fits_its_engines_at_a_gpus_sizes(rows_of_a_gpu):
    assert model_checks.one_rule(CPU, "tiny-qwen2")["comparisons"] > 60
    figures = {k: v for part in timing.model_speed(CPU, "tiny-qwen2") for k, v in part.items()}
    assert list(figures["decode_ms"]) == [1, 2, 4, 8, 16, 32]
    assert list(figures["group_decode_ms"]) == [64, 256]
    assert figures["mean_logprob"] > -1.5  # flat logits would give -4.6


def test_the_bits_check_names_the_batch_that_changes_them(monkeypatch):
    prefill = model_checks._Workload.prefill

    def faulty(work, engine, rows):
        *first, last = prefill(work, engine, rows)
        return [*first, last * (1 + 2**-23 * (rows == 24))]

    monkeypatch.setattr(model_checks._Workload, "prefill", faulty)
    with pytest.raises(AssertionError, match=r"no bit changes in a prefill of 24 rows\."):
        model_checks.one_rule(CPU, "tiny")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--only", "kernal"], "in no check's name"),
        (["--time-limit=0"], "--time-limit"),
        (["--time-limit=5", "--build-seconds=6"], "--build-seconds"),
        (["--device=cuda"], "use device='cpu'"),
        (["--out=missing/report.json"], "missing"),
    ],
)
def test_bad_flags(flags, message, capsys):
    assert main(["selftest", *flags]) == 1
    assert message in capsys.readouterr().err


def test_the_script_names_all_that_is_missing_before_it_builds(tmp_path):
    command = [sys.executable, "-S", SCRIPT, "--build-folder", tmp_path]  # -S hides the packages
    result = subprocess.run(command, env={"CXX": "absent++"}, capture_output=True, text=True)
    assert result.returncode == 1 and not list(tmp_path.iterdir())
    for name in ("pybind11", "transformers", "triton", "cuda-bindings", "absent++"):
        assert name in result.stderr


@pytest.mark.parametrize("flag", ["--time-limt=9", "--out=missing/report.json"])
def test_the_script_refuses_a_bad_flag_before_it_builds(tmp_path, flag):
    command = [sys.executable, SCRIPT, "--device=cpu", "--build-folder", tmp_path, flag]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode and flag[6:] in result.stderr and not list(tmp_path.iterdir())
