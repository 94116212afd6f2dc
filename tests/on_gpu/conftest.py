import pytest
import torch

from rollout_engine import EngineConfig


def pytest_sessionstart():
    if not torch.cuda.is_available():
        pytest.exit("these tests need a GPU, and torch sees none", returncode=1)


@pytest.fixture(autouse=True)
def small_caches(monkeypatch):
    """Several engines are open at once, and more if pytest runs several processes."""
    monkeypatch.setitem(EngineConfig.__init__.__kwdefaults__, "kv_cache_tokens", 16384)
    monkeypatch.setitem(EngineConfig.__init__.__kwdefaults__, "max_step_tokens", 1024)
