import os

import pytest

from feedline_server.host.machine import usable_cores


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/pod/box", {"pod/cpu.max": "50000 100000", "pod/box/cpu.max": "max 100000"}, 1),
        ("3:cpu,cpuacct:/x\n2:memory:/x", {"cpu,cpuacct/cpu.cfs_quota_us": "400000"}, 4),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}, 16),
        ("", {}, 16),
    ],
)
def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16), raising=False)
    for name, text in {"cgroup": membership, "cpu,cpuacct/cpu.cfs_period_us": "100000", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path, tmp_path / "cgroup") == cores
