"""This process: the cores and memory that it may use, container limits included."""

import ctypes
import math
import os
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores, since hardware threads of one core share its vector units."""
    cpus = (
        os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    )
    limits = [len({_core_of(cpu, root) for cpu in cpus})]
    for folder in _cgroups(root, "cpu"):
        quota = _read(folder / "cpu.max") or [
            *_read(folder / "cpu.cfs_quota_us"),
            *_read(folder / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2 and quota[0].isdigit():  # "max" and -1 mean no limit
            # Rounded down: threads that spin while they wait would use up a partial core's quota.
            limits.append(max(1, math.floor(int(quota[0]) / int(quota[1]))))
    return min(limits)


def usable_memory(root: Path = Path("/")) -> int:
    """In bytes."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for folder in _cgroups(root, "memory"):
        words = _read(folder / "memory.max") + _read(folder / "memory.limit_in_bytes")
        limits += [int(word) for word in words if word.isdigit()]
    return min(limits)


def available_memory(root: Path = Path("/")) -> int:
    """The bytes that this process could still take. Cached files count as free."""
    free = _fields(root / "proc/meminfo").get("MemAvailable:")
    rooms = [usable_memory(root) if free is None else free * 1024]
    for folder in _cgroups(root, "memory"):
        limit = _read(folder / "memory.max") + _read(folder / "memory.limit_in_bytes")
        used = _read(folder / "memory.current") + _read(folder / "memory.usage_in_bytes")
        if limit and used and limit[0].isdigit():
            stat, lists = _fields(folder / "memory.stat"), ("active_file", "inactive_file")
            cached = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in lists)
            rooms.append(int(limit[0]) - int(used[0]) + cached)
    return max(0, min(rooms))


def _core_of(cpu: int, root: Path) -> str:
    """A name that the hardware threads of one core share. Only Linux tells which those are."""
    siblings = _read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    return siblings[0] if siblings else str(cpu)


def _fields(path: Path) -> dict[str, int]:
    """Each number in the file, by the word before it."""
    return {name: int(word) for name, word in pairwise(_read(path)) if word.isdigit()}


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's control groups (v1 and v2) and their ancestors, whose limits bind it too."""
    for entry in _read(root / "proc/self/cgroup"):
        _, _, rest = entry.partition(":")
        controllers, _, path = rest.partition(":")
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            yield from (mount / folder for folder in (group, *group.parents))


def _read(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def trim_heap() -> None:
    """Gives the holes in glibc's heap back to the system. Other C libraries lack the call."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
