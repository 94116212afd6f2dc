"""A rehearsal of the self-test's plan for a GPU, in the interpreter and in this process."""

import json
import os
import sys

import pytest

from rollout_engine.cache.layout import PAGE_SIZE
from rollout_engine.errors import CHECK_VARIABLE, KernelError
from rollout_engine.selftest import first_run, probes, targets, worker, workload
from rollout_engine.selftest.attention_speed import decode_layout
from rollout_engine.selftest.models import shape_spec
from rollout_engine.selftest.plan import plan
from rollout_engine.selftest.subject import Subject
from rollout_engine.worker.tuning import first_run as engines_first_run
from rollout_engine.worker.tuning import tuner
from rollout_engine.worker.tuning.suite import probes_for

SUBJECT = Subject("cuda", "cpu")
PLAN = plan(SUBJECT)

# A tool that notes its arguments and prints `output`. It fails on commands that hold `fails_on`.
STAND_IN = """#!{python} -S
import json, sys
print(json.dumps(sys.argv[1:]), file=open(sys.argv[0] + ".calls", "a"))
print({output!r})
sys.exit({fails_on!r} in " ".join(sys.argv[1:]))
"""
NCU_OUTPUT = """==PROF== Connected to process 7 (python)
"ID","Kernel Name","Grid Size","Section Name","Metric Name","Metric Unit","Metric Value"
"0","_linear","(132, 1, 1)","Command line profiler metrics","gpu__time_duration.sum","ns","12,480"
"1","_linear","(64, 2, 1)","Command line profiler metrics","gpu__time_duration.sum","ns","n/a"
"""


def one_probe(*arguments):
    """The others take long, and have tests of their own."""
    return {name: probe for name, probe in probes_for(*arguments).items() if "QKV" in name}


@pytest.fixture(autouse=True, scope="module")
def quick_and_apart(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for variable in ("ROLLOUT_ENGINE_CACHE_DIR", "TRITON_CACHE_DIR"):
            patch.setenv(variable, str(tmp_path_factory.mktemp("cache")))
        patch.setattr(probes, "bytes_per_second", lambda device: 1e9)  # it would take a gigabyte
        patch.setattr(tuner, "probes_for", one_probe)
        yield


def outcome_of(name):
    """As the supervisor would have it, through JSON."""
    messages = [json.loads(json.dumps(message)) for message in worker.run(SUBJECT, PLAN[name])]
    figures = {k: v for message in messages for k, v in message.get("figures", {}).items()}
    return messages[-1] | {"figures": figures}


def test_the_measurements_give_a_figure_for_every_target():
    kinds = ("first-run", "attention", "products", "model")
    outcomes = {f"speed/{kind}/tiny": outcome_of(f"speed/{kind}/tiny") for kind in kinds}
    for outcome in outcomes.values():
        assert outcome["status"] == "measured", outcome["error"]
        assert outcome["figures"].get("probe_error") is None
    rows = targets.compare(outcomes, ["tiny"], on_gpu=True)
    assert len(rows) == len(targets.GOALS)
    assert all(row["worst"] > 0 and row["met"] is not None for row in rows)
    assert all(outcomes["speed/model/tiny"]["figures"]["kernel_ms"].values())
    assert outcomes["speed/attention/tiny"]["figures"]["backward_microseconds"]["4 tokens"] > 0


@pytest.mark.parametrize("name", ["setup/graphs", "setup/sleep", "bits/tiny-qwen2"])
def test_check(name):
    outcome = outcome_of(name)
    assert outcome["status"] == "passed", outcome["error"]


@pytest.mark.parametrize(
    "name",
    [
        "speed/ceilings",
        "speed/compile/fp8",
        pytest.param("speed/lora/tiny", marks=pytest.mark.exhaustive),
    ],
)
def test_measurement(name):
    outcome = outcome_of(name)
    assert outcome["status"] == "measured" and outcome["figures"], outcome["error"]


def test_every_candidate_has_a_hash_of_its_bits():
    cases = outcome_of("speed/candidates/tiny-qwen2")["figures"]["cases"]
    assert cases and all(trial["bits"] for trials in cases.values() for trial in trials)


def test_the_first_run_is_cold_even_after_other_entries(monkeypatch):
    runs, tune = [], engines_first_run.tune
    monkeypatch.setattr(engines_first_run, "tune", lambda *a, **k: runs.append(1) or tune(*a, **k))
    for _ in range(2):
        monkeypatch.setattr(engines_first_run, "_known", {})  # as in a new process
        assert list(next(first_run.cold_and_warm(SUBJECT, "tiny-qwen2"))) == ["cold_seconds"]
    assert len(runs) == 2


def test_a_failed_probe_leaves_the_canonical_kernels_to_be_measured(monkeypatch):
    def fail(*_):
        raise KernelError("a norm", (), "cpu", "it is wrong")

    monkeypatch.setattr(engines_first_run, "check_and_tune", fail)
    with first_run.tuned(SUBJECT, shape_spec("tiny")) as fault:
        assert fault.endswith("it is wrong") and os.environ[CHECK_VARIABLE] == "0"


def test_shared_and_unshared_decode_do_the_same_work():
    shared, unshared = (decode_layout(3, 8, 2048, sharing) for sharing in (True, False))
    for layout, prompts in ((shared, 3), (unshared, 24)):
        segments = layout.segments
        assert (segments["length"] * segments["rows"]).sum() == (layout.positions + 1).sum()
        assert len(set(layout.pages)) * PAGE_SIZE == prompts * 2048 + 24 * 80
    assert shared.positions.tolist() == unshared.positions.tolist()


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))

    def install(tool, output="", fails_on="nothing"):
        path = tmp_path / tool
        path.write_text(STAND_IN.format(python=sys.executable, output=output, fails_on=fails_on))
        path.chmod(0o755)
        return tmp_path / f"{tool}.calls"

    return install


def test_the_tools_get_a_workload_that_runs(install):
    calls = install("compute-sanitizer")
    assert outcome_of("memcheck/tiny")["status"] == "passed"
    *flags, python, _, module, backend, device, shape = json.loads(calls.read_text())
    assert "--error-exitcode=1" in flags and (python, module) == (sys.executable, workload.__name__)
    workload.main(backend, device, shape)


def test_an_error_in_our_kernels_is_told_from_a_tool_that_cannot_work(install):
    assert outcome_of("memcheck/tiny")["status"] == "skipped"
    install("compute-sanitizer", "Invalid __global__ read", fails_on="workload")
    outcome = outcome_of("memcheck/tiny")
    assert outcome["status"] == "failed" and "Invalid __global__ read" in outcome["error"]
    install("compute-sanitizer", "Device not supported", fails_on="")
    outcome = outcome_of("memcheck/tiny")
    assert outcome["status"] == "skipped" and "Device not supported" in outcome["error"]


def test_the_counters_of_each_launch(install):
    install("ncu", NCU_OUTPUT)
    assert outcome_of("speed/ncu/tiny")["figures"]["launches"] == [
        {"kernel": "_linear", "grid": "(132, 1, 1)", "nanoseconds": 12480},
        {"kernel": "_linear", "grid": "(64, 2, 1)", "nanoseconds": None},
    ]
    install("ncu", "==WARNING== No kernels were profiled.")
    assert outcome_of("speed/ncu/tiny")["status"] == "failed"
