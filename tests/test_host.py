from pathlib import Path

import pytest

from rollout_engine.host import usable_cores, usable_memory


def lay_out(root, files):
    for name, text in files.items():
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).write_text(text)
    return root


V2 = {"proc/self/cgroup": "0::/pod/job\n"}
V1 = {"proc/self/cgroup": "4:memory:/job\n3:cpu,cpuacct:/job\n"}
V1_PERIOD = {"sys/fs/cgroup/cpu/job/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        (V2 | {"sys/fs/cgroup/pod/job/cpu.max": "max 100000"}, 8),
        (V2 | {"sys/fs/cgroup/pod/cpu.max": "350000 100000"}, 3),
        (V2 | {"sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        (V1 | V1_PERIOD | {"sys/fs/cgroup/cpu/job/cpu.cfs_quota_us": "200000"}, 2),
        (V1 | V1_PERIOD | {"sys/fs/cgroup/cpu/job/cpu.cfs_quota_us": "-1"}, 8),
    ],
)
def test_cores_respect_affinity_and_quotas(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert usable_cores(lay_out(tmp_path, files)) == cores


@pytest.mark.parametrize(("allowed", "cores"), [(range(8), 4), ({0, 1, 2}, 3), ({1, 5}, 1)])
def test_hardware_threads_of_one_core_count_once(tmp_path, monkeypatch, allowed, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(allowed), raising=False)
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    files = {siblings.format(cpu): f"{cpu % 4},{cpu % 4 + 4}\n" for cpu in range(8)}
    assert usable_cores(lay_out(tmp_path, files)) == cores


@pytest.mark.parametrize(
    "files",
    [
        V2 | {"sys/fs/cgroup/pod/memory.max": "1000", "sys/fs/cgroup/pod/job/memory.max": "max"},
        V1 | {"sys/fs/cgroup/memory/job/memory.limit_in_bytes": "1000"},
    ],
)
def test_memory_respects_limits(tmp_path, files):
    assert usable_memory(lay_out(tmp_path, files)) == 1000
