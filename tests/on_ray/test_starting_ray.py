"""A Ray that we start keeps to this machine, and one that runs already is joined."""

import os
import tempfile
from pathlib import Path

import pytest
from guarded import Machine


@pytest.fixture
def machine():
    with tempfile.TemporaryDirectory() as folder:  # tmp_path is too long for Ray's sockets
        yield Machine(Path(folder))


def test_a_pool_contacts_no_other_host_and_leaves_the_users_settings_alone(machine):
    facts = machine.run("""
import ray
from ray._private.accelerators import tpu
from tiny import make_model
from rollout_engine import ReplicaPool

# As on a machine with a /dev/accel. Ray's questions about it are only written down.
questions = []
tpu._get_tpu_metadata = lambda key: questions.append(key)
tpu.TPUAcceleratorManager.get_current_node_num_accelerators = staticmethod(lambda: 1)
model, before = make_model(), dict(os.environ)
with ReplicaPool.from_model(model, replicas=1, threads=1) as pool:
    pool.generate_group([1, 2, 3], max_new_tokens=4)
    task = ray.remote(num_cpus=0)(lambda: os.environ["HOME"])
    changed = sorted({name for name, _ in before.items() ^ os.environ.items()})
    home = ray.get(task.remote())
    report(listening=survey(), changed=changed, workers_home=home, questions=questions)
""")
    assert (machine.programs_that_would_probe(), facts["questions"]) == (set(), [])
    assert machine.hosts_tried() == set()
    assert facts["listening"] == ["127.0.0.1"]
    assert facts["changed"] == []
    assert facts["workers_home"] == str(machine.home)
    assert [path.name for path in machine.home.iterdir()] == ["ray_bootstrap_config.yaml"]


def test_ray_gets_its_settings_from_us_and_only_while_it_starts(monkeypatch):
    """No Ray starts here, so the settings of isolated.sh can be taken away."""
    import ray
    from ray._private import ray_constants, services

    from rollout_engine.distributed.ray_cluster import start_ray

    seen = {}

    def init(**options):
        seen.update(os.environ, node=services.get_node_ip_address(), **options)
        raise TimeoutError

    monkeypatch.setattr(ray, "init", init)
    monkeypatch.setattr(ray._private.worker, "_global_node", None)
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda *_: "outward")
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.delenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    before = dict(os.environ)
    with pytest.raises(TimeoutError):
        start_ray(include_dashboard=True, resources={"mark": 7})
    assert seen["RAY_USAGE_STATS_ENABLED"] == seen["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    assert (seen["node"], seen["include_dashboard"]) == ("127.0.0.1", False)
    assert seen["resources"] == {"TPU": 0, "mark": 7}
    assert dict(os.environ) == before and ray_constants.ENABLE_RAY_CLUSTER


def test_a_running_cluster_is_joined(machine):
    machine.environment["RAY_AUTH_TOKEN"] = "a token that the user has"
    facts = machine.run("""
import subprocess, sys, ray
from pathlib import Path
from rollout_engine.distributed.ray_cluster import start_ray

start_ray(num_cpus=1, resources={"mark": 7})
address = ray.get_runtime_context().gcs_address
JOIN = '''
import ray
from rollout_engine.distributed.ray_cluster import start_ray
start_ray()
assert ray.cluster_resources()["mark"] == 7
'''

def joins(**variables):
    return subprocess.run([sys.executable, "-c", JOIN], env=os.environ | variables).returncode == 0

by_variable = joins(RAY_ADDRESS=address)
Path(os.environ["RAY_TMPDIR"], "ray", "ray_current_cluster").write_text(address)  # as `ray start`
report(by_variable=by_variable, by_record=joins())
""")
    assert facts == {"by_variable": True, "by_record": True}


def test_the_user_can_start_another_ray_afterwards(machine):
    facts = machine.run("""
import ray
from pathlib import Path
from rollout_engine.distributed.ray_cluster import start_ray

answers = []
for token in (None, None, "a token that the user makes later"):
    if token:
        Path.home().joinpath(".ray").mkdir()
        Path.home().joinpath(".ray", "auth_token").write_text(token)
    start_ray(num_cpus=1)
    answers.append(ray.get(ray.remote(lambda: 42).remote()))
    ray.shutdown()
report(answers=answers)
""")
    assert facts == {"answers": [42, 42, 42]}
    assert machine.hosts_tried() == set()
