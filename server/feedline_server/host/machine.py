"""What this machine, or its container, grants the server."""

import math
import os
from pathlib import Path, PurePosixPath


def usable_cores(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """The cores that this process may run on, or its CPU quota rounded up if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for line in words_in(membership, "\n"):
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # A quota may be set on any group above this one. In a container, its own group is the root.
        group = PurePosixPath(path.lstrip("/"))
        for folder in (cgroups / controllers / part for part in (group, *group.parents)):
            version_1 = words_in(folder / "cpu.cfs_quota_us") + words_in(folder / "cpu.cfs_period_us")
            match words_in(folder / "cpu.max") or version_1:
                case [quota, period] if quota.isdecimal():
                    cores = min(cores, math.ceil(int(quota) / int(period)))
    return max(cores, 1)


def words_in(path: Path, separator: str | None = None) -> list[str]:
    try:
        return [word for word in path.read_text().split(separator) if word]
    except OSError:
        return []
