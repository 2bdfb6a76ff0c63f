"""The memory and cores that this process may really use, inside a container too."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil


def available_memory(root: Path = Path("/")) -> int:
    room = [int(psutil.virtual_memory().available)]
    for group in _control_groups(root, "memory"):
        limit = _numbers(group / "memory.max") or _numbers(group / "memory.limit_in_bytes")
        usage = _numbers(group / "memory.current") or _numbers(group / "memory.usage_in_bytes")
        if limit and usage:
            room.append(max(0, limit[0] - usage[0] + _file_cache(group)))
    return min(room)


def usable_cores(root: Path = Path("/")) -> int:
    """Physical ones: two threads on one core share its vector unit."""
    cores = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        cores.append(len(os.sched_getaffinity(0)))
    for group in _control_groups(root, "cpu"):
        version_one = _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        match _numbers(group / "cpu.max") or version_one:
            case [quota, period]:
                cores.append(math.ceil(quota / period))
    return min(cores)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and its ancestors, each of which may set a limit, in cgroup versions 1 and 2."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / level for level in (group, *group.parents))


def _file_cache(group: Path) -> int:
    """It counts as used, but the kernel gives it up on demand."""
    stats = dict(line.split() for line in _text(group / "memory.stat").splitlines())
    return sum(int(stats.get(f"total_{name}", stats.get(name, 0))) for name in ("active_file", "inactive_file"))


def _numbers(path: Path) -> list[int]:
    """Those that a file holds, without the `max` or `-1` that stand for no limit."""
    return [int(word) for word in _text(path).split() if word.isdecimal()]


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
