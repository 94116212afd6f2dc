import os
import signal

# Before Triton is imported. These tests are the CPU's; a GPU has `rollout-engine selftest`.
os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")

import pytest
from hypothesis import HealthCheck, settings
from tiny import EOS, make_model, make_tokenizer

from rollout_engine import EngineConfig, RolloutEngine, _native
from rollout_engine.training.fp8_arithmetic import arithmetic_on

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


# A shell starts background jobs with Ctrl-C ignored, and tests that send it would wait for ever.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_report_header():
    return f"instruction sets: {', '.join(_native.instruction_sets())}"


# These sets differ only in their products in FP8, int8 and bf16. The tests of those take every
# set, and the other tests take the best of each family.
FAMILIES = {
    name: name.replace("zen4", "avx512").split("-")[0] for name in _native.instruction_sets()
}
SETS = [next(n for n in FAMILIES if FAMILIES[n] == f) for f in dict.fromkeys(FAMILIES.values())]


@pytest.fixture(params=SETS)
def instruction_set(request, monkeypatch):
    """Runs a test on each instruction set that this processor has."""
    monkeypatch.setenv("ROLLOUT_ENGINE_ISA", request.param)
    return request.param


@pytest.fixture(params=_native.instruction_sets())
def isa(request, monkeypatch):
    """The same, with every set of each family."""
    monkeypatch.setenv("ROLLOUT_ENGINE_ISA", request.param)
    arithmetic_on.cache_clear()
    yield
    arithmetic_on.cache_clear()


@pytest.fixture(params=[*SETS, "reference"])
def backend(request, monkeypatch):
    """As `instruction_set`, and on the reference back end."""
    if request.param == "reference":
        return "reference"
    monkeypatch.setenv("ROLLOUT_ENGINE_ISA", request.param)
    return "cpu"


@pytest.fixture
def one_token_a_step(monkeypatch):
    """For tests that count steps: speculation is off unless they ask for it."""
    monkeypatch.setitem(EngineConfig.__init__.__kwdefaults__, "speculation", "off")


@pytest.fixture(scope="session")
def tokenizer():
    return make_tokenizer()


@pytest.fixture(scope="session")
def model():
    return make_model(eos_token_id=EOS, pad_token_id=EOS)


@pytest.fixture(scope="session")
def trained():
    """`model` with other weights."""
    return make_model(seed=1, eos_token_id=EOS, pad_token_id=EOS)


@pytest.fixture
def engine(model, tokenizer):
    with RolloutEngine.from_model(model, tokenizer) as engine:
        yield engine


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory, model, tokenizer):
    folder = tmp_path_factory.mktemp("tiny")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
