"""The cores and the memory that this machine, or its container, grants the server."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def usable_cores(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """The cores that this process may run on, or its CPU quota rounded up if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _control_groups("cpu", cgroups, membership):
        version_1 = words_in(group / "cpu.cfs_quota_us") + words_in(group / "cpu.cfs_period_us")
        match words_in(group / "cpu.max") or version_1:
            case [quota, period] if quota.isdecimal():
                cores = min(cores, math.ceil(int(quota) / int(period)))
    return max(cores, 1)


def granted_memory(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """The machine's bytes of memory, or its container's limit if that is less."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _control_groups("memory", cgroups, membership):
        words = words_in(group / "memory.max") or words_in(group / "memory.limit_in_bytes")
        sizes += map(int, filter(str.isdecimal, words))
    return min(sizes)


def words_in(path: Path, separator: str | None = None) -> list[str]:
    """The words of a file, or none if it cannot be read."""
    try:
        return [word for word in path.read_text().split(separator) if word]
    except OSError:
        return []


def _control_groups(controller: str, cgroups: Path, membership: Path) -> Iterator[Path]:
    """The folders of this process's control group and of all groups above it, any of which may set a limit."""
    for line in words_in(membership, "\n"):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # Version 2 names no controllers.
            group = PurePosixPath(path.lstrip("/"))
            yield from (cgroups / controllers / part for part in (group, *group.parents))
