"""When the probes run, and what is remembered of them. A stand-in takes their place."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import triton

from rollout_engine import ArgumentError, EngineConfig, KernelError, RolloutEngine
from rollout_engine.distributed.sharding import Shard
from rollout_engine.errors import CHECK_VARIABLE
from rollout_engine.kernels.cuda.target import Interpreter
from rollout_engine.models.config import ModelConfig
from rollout_engine.models.registry import model_spec
from rollout_engine.training import exact_logprobs
from rollout_engine.worker.backends import open_backend, open_training_kernels
from rollout_engine.worker.tuning import cache, first_run
from rollout_engine.worker.tuning.driver import driver_version
from rollout_engine.worker.tuning.suite import Suite

CHOICES = {"linear of 16 rows": "Config(stages=4)"}
ADDED_CHOICES = {"linear of 4096 rows": "Config(stages=3)"}
CONFIG = EngineConfig(backend="cuda", device="cpu")


@pytest.fixture(autouse=True)
def runs(monkeypatch, tmp_path):
    runs = []

    def tune(*arguments):
        runs.append(arguments)
        return SimpleNamespace(choices=CHOICES if arguments[-1] is Suite.ENGINE else ADDED_CHOICES)

    monkeypatch.setattr(first_run, "tune", tune)
    monkeypatch.setattr(first_run, "_known", {})
    monkeypatch.setenv(CHECK_VARIABLE, "1")
    monkeypatch.setenv(cache.FOLDER_VARIABLE, str(tmp_path))
    return runs


@pytest.fixture
def start(model):
    """Returns the choices that a new process gets."""

    def start(dtype=torch.float32, part=None, **options):
        first_run._known.clear()
        target, spec = Interpreter(), model_spec(model.config)
        if part:
            spec = Shard(ModelConfig(spec, dtype, False), *part).model_config.spec
        first_run.check_and_tune(target, EngineConfig(**options), spec, dtype)
        return target.choices

    return start


def test_exact_mode_takes_an_engines_run_and_adds_its_own(model, runs, monkeypatch):
    model_config = ModelConfig(model_spec(model.config), torch.float32, False)
    assert open_backend(CONFIG, model_config).kernels.target.choices == CHOICES
    for _ in range(2):
        kernels = open_training_kernels(CONFIG, model_config.spec, torch.float32, 7).forward
        assert kernels.target.choices == CHOICES | ADDED_CHOICES
        assert [suite for *_, suite in runs] == [Suite.ENGINE, Suite.EXACT_MODE]
        monkeypatch.setattr(cache, "key_for", None)  # within a process, no file is read again


def test_loras_kernels_are_checked_when_the_first_adapter_comes(model, runs):
    factors = {
        f"model.layers.0.self_attn.q_proj.lora_{name}.weight": torch.ones(shape)
        for name, shape in (("A", (1, 60)), ("B", (60, 1)))
    }
    engine = RolloutEngine.from_model(model, backend="cuda", device="cpu")
    assert [suite for *_, suite in runs] == [Suite.ENGINE]
    for name in "ab":
        engine.load_adapter(name, factors, peft_config={"r": 1, "lora_alpha": 1})
    assert [suite for *_, suite in runs] == [Suite.ENGINE, Suite.LORA]
    assert runs[0][0].choices == CHOICES | ADDED_CHOICES


def test_a_failure_reaches_the_caller_every_time(model, monkeypatch, tmp_path):
    def tune(*_):
        raise KernelError("attention", ("_attend",), "cpu", "it differs")

    monkeypatch.setattr(first_run, "tune", tune)
    with pytest.raises(KernelError, match="_attend"):
        RolloutEngine.from_model(model, backend="cuda", device="cpu")
    with pytest.raises(KernelError, match="_attend"):
        exact_logprobs(model, torch.tensor([[1, 2]]), backend="cuda")
    assert not list(tmp_path.iterdir())


def test_the_variable_turns_it_off_and_the_interpreter_skips_it(start, runs, monkeypatch):
    monkeypatch.setenv(CHECK_VARIABLE, "0")
    assert not start() and not first_run._is_wanted(torch.device("cuda:0"))
    monkeypatch.delenv(CHECK_VARIABLE)
    assert not start() and first_run._is_wanted(torch.device("cuda:0")) and not runs
    monkeypatch.setenv(CHECK_VARIABLE, "off")
    with pytest.raises(ArgumentError, match="must be 0 or 1"):
        start()


def test_a_result_serves_only_what_it_was_found_for(start, runs, monkeypatch):
    others = [{"dtype": torch.bfloat16}, {"kv_dtype": "fp8"}, {"batch_invariant": False}]
    others += [{"part": (0, 2)}, {"part": (1, 2)}]
    for options in [{}, {"max_running": 3}, *others, *others]:
        assert start(**options) == CHOICES
    assert len(runs) == 6
    for owner, name, value in (
        (triton, "__version__", "9.0.0"),
        (Interpreter, "capability", (8, 0)),
        (cache, "_source_digest", lambda: "edited"),
        (cache, "driver_version", lambda: "999.1"),
    ):
        monkeypatch.setattr(owner, name, value)
        start()
    assert len(runs) == 10


def test_the_version_of_the_driver(tmp_path):
    assert driver_version(tmp_path) == "unknown"
    path = tmp_path / "proc/driver/nvidia/version"
    path.parent.mkdir(parents=True)
    path.write_text("NVRM version: NVIDIA UNIX x86_64 Kernel Module  570.86.15\nGCC version: 12.3")
    assert driver_version(tmp_path) == "570.86.15"


def test_the_context_and_the_rotary_table_do_not_matter(model):
    spec = model_spec(model.config)
    other = replace(spec, context=7, rope=replace(spec.rope, scale=2.0))
    assert first_run._sizes(spec) == first_run._sizes(other)
    assert first_run._sizes(spec) != first_run._sizes(replace(spec, hidden_size=8))


DAMAGES = {
    "empty": lambda text: b"",
    "cut": lambda text: text[:-9],
    "binary": lambda text: b"\xff\xfe\x00" + text,
    "nested": lambda text: b"[" * 100_000,
    "a list": lambda text: b"[1]",
    "another candidate": lambda text: text.replace(b"stages=4", b"stages=5"),
    "another version": lambda text: text.replace(b'"format_version": 1', b'"format_version": 2'),
    "another GPU": lambda text: json.dumps(cache._contents({"gpu": "other"}, {"a": "b"})).encode(),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_is_replaced(start, runs, tmp_path, damage):
    start()
    [path] = tmp_path.rglob("*.json")
    path.write_bytes(DAMAGES[damage](path.read_bytes()))
    assert start() == start() == CHOICES and len(runs) == 2


def test_a_folder_that_cannot_be_written_does_no_harm(start, runs, tmp_path):
    (tmp_path / "tuning").write_text("a file is in the way, even for root")
    assert start() == start() == CHOICES and len(runs) == 2


def test_the_default_folder_is_the_user_s(start, monkeypatch, tmp_path):
    monkeypatch.delenv(cache.FOLDER_VARIABLE)
    monkeypatch.setenv("HOME", str(tmp_path))
    for variable, folder in (("", ".cache"), (str(tmp_path / "moved"), "moved")):
        monkeypatch.setenv("XDG_CACHE_HOME", variable)
        start()
        assert len(list((tmp_path / folder / "rollout_engine" / "tuning").iterdir())) == 1


def test_writers_that_start_together_tear_and_lose_nothing(tmp_path):
    """They share no lock, so threads stand for processes."""
    together, versions = threading.Barrier(4), [{"case": str(i) * 50_000} for i in range(4)]

    def write(index):
        together.wait()
        cache.store({"rank": str(index)}, versions[index])
        for _ in range(10):
            cache.store({"rank": "any"}, versions[index])
            assert cache.load({"rank": "any"}) in versions

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    assert [cache.load({"rank": str(index)}) for index in range(4)] == versions
    assert len(list((tmp_path / "tuning").iterdir())) == 5


def test_threads_that_start_together_share_one_run(model, runs):
    spec = model_spec(model.config)
    with ThreadPoolExecutor(4) as pool:
        opened = list(
            pool.map(
                lambda _: open_training_kernels(CONFIG, spec, torch.float32, 1).forward, range(4)
            )
        )
    assert len(runs) == 2  # an engine's, and exact mode's
    assert all(kernels.target.choices == CHOICES | ADDED_CHOICES for kernels in opened)
