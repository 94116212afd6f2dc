"""How much of a device each way of making an engine takes."""

from dataclasses import replace

import pytest
import torch

from rollout_engine import ReplicaPool, RolloutEngine
from rollout_engine.cli.main import main
from rollout_engine.worker import backends
from rollout_engine.worker.memory import MemoryBudget
from rollout_engine.worker.worker import Worker


@pytest.mark.parametrize(
    ("options", "share"),
    [
        ({}, 0.5),
        ({"device_fraction": 0.9}, 1),
        ({"device_fraction": 0.9, "memory_fraction": 0.2}, 0.2),
    ],
)
def test_the_library_leaves_half_unless_it_is_given_a_bound(model, monkeypatch, options, share):
    monkeypatch.setattr(backends, "usable_memory", lambda: 10**7)
    config = RolloutEngine.from_model(model, **options).config
    left = options.get("device_fraction", 1) * 10**7 - 4 * model.num_parameters()
    assert config.memory_fraction == share
    assert 0 <= min(share * 10**7, left) - config.kv_cache_tokens * 320 < 16 * 320


@pytest.mark.parametrize("command", ["generate", "hogwild"])
@pytest.mark.parametrize(
    ("flags", "share"), [([], 1), (["--memory-fraction", "0.3"], 0.3), (["--device", "cpu"], 0.5)]
)
def test_a_command_takes_all_of_a_gpu(monkeypatch, command, flags, share):
    def refuse(model, **options):
        raise SystemExit(options["memory_fraction"])

    monkeypatch.setattr(backends, "has_gpu", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(RolloutEngine, "from_pretrained", refuse)
    with pytest.raises(SystemExit) as stop:
        main([command, "--model", "any", "--prompt", "a", *flags])
    assert stop.value.code == share


@pytest.mark.parametrize(
    ("device", "options", "share"),
    [
        ("cuda", {}, 1),
        ("cuda", {"actor_options": {"num_cpus": 4}}, 1),
        ("cuda", {"actor_options": {"num_gpus": 0.5}}, 0.5),
        ("cuda", {"actor_options": {"num_gpus": 1}, "tensor_parallel_size": 2}, 0.5),
        ("cuda", {"memory_fraction": 0.3}, 0.3),
        ("cpu", {}, 0.5),
    ],
)
def test_replicas_take_all_of_the_gpus_that_they_own(model, monkeypatch, device, options, share):
    def without_ray(pool, config, model_config):
        worker = Worker(config, model_config)
        room = MemoryBudget.of_host(10**7, worker.device_info.memory.token_bytes)
        worker.device_info = replace(worker.device_info, device=torch.device(device), memory=room)
        return worker

    monkeypatch.setattr(ReplicaPool, "_open_executor", without_ray)
    monkeypatch.setattr(ReplicaPool, "_new_scheduler", RolloutEngine._new_scheduler)
    tokens = ReplicaPool.from_model(model, **options).config.kv_cache_tokens
    assert tokens * 320 == pytest.approx(share * 10**7, rel=0.01)


def test_ranks_are_bound_by_the_least_free_and_by_the_largest_shard():
    room = MemoryBudget.of_gpu(80, 1)
    beside_a_trainer = replace(room, free_bytes=10, taken_bytes=20)
    largest = replace(room, free_bytes=50, taken_bytes=30)
    assert MemoryBudget.tightest([beside_a_trainer, largest]) == replace(largest, free_bytes=10)
    assert largest.shared_by(2).taken_bytes == 60
